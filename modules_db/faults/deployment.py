"""Faults of the ONNX exporter and of AOTInductor."""

from modules_db.faults._kit import fails, fault, nn

_LOSSES = nn("CrossEntropyLoss", "LinearCrossEntropyLoss")

FAULTS = [
    fault(
        "the ONNX exporter ignores divisor_override",
        "avg_pool2d, avg_pool3d",
        fails("onnx", nn("AvgPool2d", "AvgPool3d"), "output differs", sample="divisor"),
    ),
    fault(
        "the ONNX exporter ignores label_smoothing",
        "cross_entropy_loss",
        fails("onnx", nn("CrossEntropyLoss"), "output differs", sample="smoothed"),
        fails("onnx", nn("LinearCrossEntropyLoss"), "output differs", sample="options", torch=">=2.13"),
    ),
    fault(
        "the ONNX graph of cross_entropy does not load for an input without a batch axis",
        "cross_entropy_loss",
        fails("onnx", _LOSSES, "ShapeInferenceError", sample="sum_no_batch"),
    ),
    fault(
        "the ONNX graph of cross_entropy is invalid for probabilities as targets",
        "cross_entropy_loss",
        fails("onnx", nn("CrossEntropyLoss"), "INVALID_GRAPH", sample="probabilities"),
    ),
    fault(
        "the ONNX graphs of Fold and Unfold fail for an input without a batch axis",
        "col2im, im2col",
        fails("onnx", nn("Fold", "Unfold"), "ONNXRuntimeError", sample="options_no_batch"),
    ),
    fault(
        "the ONNX graph of a stacked LSTM with projections does not load",
        "lstm",
        fails("onnx", nn("LSTM"), "ONNXRuntimeError", sample="stacked", mode="eval"),
    ),
    fault(
        "the ONNX graph of scatter_reduce keeps one of the values in place of their mean",
        "scatter_reduce",
        fails("onnx", ["MessagePassing"], "output differs", sample="mean"),
        report="onnx/onnx#5100",
    ),
    fault(
        "AOTInductor raises for a resize_as_ of an empty tensor, which CrossMapLRN2d makes",
        "resize_as_",
        fails("aot_inductor", nn("CrossMapLRN2d"), "storage of a tensor"),
    ),
    fault(
        "AOTInductor raises for an embedding with max_norm",
        "embedding_renorm_",
        fails("aot_inductor", nn("Embedding", "EmbeddingBag"), "raised", sample="max_norm"),
    ),
]
