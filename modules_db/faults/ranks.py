"""Faults of torch's modules that show only on several ranks."""

from modules_db.faults._kit import fails, fault, nn

FAULTS = [
    fault(
        "an embedding's max_norm rescales each rank's own rows, so DDP's weights drift apart, and FSDP drops the write",
        "embedding_renorm_",
        fails("ddp fsdp", nn("Embedding", "EmbeddingBag"), "parameter 'weight' differs", sample="max_norm"),
    ),
    fault(
        "AdaptiveLogSoftmaxWithLoss skips a cluster that a rank has no target in, and the other rank waits for it",
        "AdaptiveLogSoftmaxWithLoss.forward",
        fails("ddp fsdp", nn("AdaptiveLogSoftmaxWithLoss"), "in vain|do not match", sample=("default", "options")),
    ),
]
