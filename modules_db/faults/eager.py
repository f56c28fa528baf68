"""Faults of torch that need no compiler."""

from modules_db.faults._kit import (
    CPU_KERNELS,
    EVERY_EAGER_DEVICE,
    cannot_run,
    fails,
    fault,
    nn,
    processor_may_have,
    processor_may_lack,
)

# Only a wrong zero in the output without gradients is this fault.
_ZERO_FOR_A_PADDED_ROW = r"output differs: worst at .*\w 0[, ]"
_ADDITIVE_MASK = {"sample": "additive_mask", "mode": "eval"}
_PADDED = {"sample": "padded", "mode": "eval"}

FAULTS = [
    fault(
        "CTCLoss's gradient is right only behind a log_softmax",
        "_ctc_loss_backward",
        fails("grad", nn("CTCLoss"), r"^d\(output\)/d\(input 'log_probs'\) is wrong", device=None),
        report="pytorch/pytorch#52241",
    ),
    fault(
        "the epsilon under a cosine underflows in float16, so a vector of zeros gives NaN",
        "cosine_similarity",
        fails("edge_values", nn("CosineSimilarity"), "is nan", dtype="float16", sample="default"),
        fails("edge_values", nn("CosineEmbeddingLoss"), "is nan", dtype="float16"),
    ),
    fault(
        "CrossMapLRN2d never drops the first channel from its window",
        "CrossMapLRN2d.forward",
        fails("forward", nn("CrossMapLRN2d"), "differs", sample="options", device=None),
    ),
    fault(
        "CrossMapLRN2d's backward sums over the wrong channels",
        "CrossMapLRN2d.backward",
        fails("grad", nn("CrossMapLRN2d"), "is wrong", device=None),
    ),
    fault(
        "weight_norm's backward treats the saved norm as a constant, so its second derivative is wrong",
        "_weight_norm_interface_backward",
        fails("gradgrad", ["weight_norm"], "is wrong", sample=("default", "columns"), device=None),
    ),
    fault(
        "forward mode raises for weight_norm over the whole weight, whose norm gets a tangent of another shape",
        "norm",
        fails("forward_ad", ["weight_norm"], "different size", sample="whole_no_batch", device=CPU_KERNELS),
        report="pytorch/pytorch#191787",
    ),
    fault(
        "forward mode applied twice to layer_norm gives a wrong second derivative",
        "native_layer_norm",
        fails("forward_ad", nn("LayerNorm"), "jacfwd", device=EVERY_EAGER_DEVICE),
        report="pytorch/pytorch#196700",
    ),
    fault(
        "the no-grad fast path of TransformerEncoderLayer reads an additive mask as a boolean one",
        "_transformer_encoder_layer_fwd",
        fails("grad_mode vmap", nn("TransformerEncoderLayer"), "output differs", **_ADDITIVE_MASK, device=CPU_KERNELS),
        fails("fsdp", nn("TransformerEncoderLayer"), "output differs", **_ADDITIVE_MASK),
        report="pytorch/pytorch#118628",
    ),
    fault(
        "without gradients, TransformerEncoder turns padded rows into a nested tensor, and returns zeros for them",
        "_nested_tensor_from_mask",
        fails("grad_mode jit_trace export", nn("TransformerEncoder"), _ZERO_FOR_A_PADDED_ROW, **_PADDED),
        fails("aot_autograd", nn("TransformerEncoder"), "without gradients: .*NestedTensor", **_PADDED),
        fails("compile inductor", nn("TransformerEncoder"), _ZERO_FOR_A_PADDED_ROW, **_PADDED, torch=">=2.13"),
        report="pytorch/pytorch#132136",
    ),
    fault(
        "batch_norm's backward reads a strided weight as if it were dense, for (N, C), (N, C, 1) and channels-last",
        "native_batch_norm_backward",
        fails(
            "noncontiguous",
            nn("BatchNorm1d", "LazyBatchNorm1d"),
            "strided parameters",
            sample="cumulative",
            device=CPU_KERNELS,
            dtype=("float32", "float64"),
        ),
    ),
    fault(
        "instance_norm's backward misreads a channels-last cotangent for a batch of one",
        "native_batch_norm_backward",
        fails("noncontiguous", nn("InstanceNorm2d"), "transposed cotangents", sample="no_batch", device=CPU_KERNELS),
        fails("grad", nn("InstanceNorm2d"), "non-contiguous cotangent", sample="no_batch", device="simulated"),
    ),
    fault(
        "nll_loss2d's backward raises for an input that is not contiguous",
        "nll_loss2d_backward",
        fails(
            "noncontiguous large_offsets memory_format",
            nn("NLLLoss", "NLLLoss2d"),
            "grad_input must be contiguous",
            sample="spatial_none",
            device=CPU_KERNELS,
        ),
        report="pytorch/pytorch#175084",
    ),
    fault(
        "max_unpool's backward raises for indices that are not contiguous",
        "max_unpool2d, max_unpool3d",
        fails("noncontiguous", nn("MaxUnpool2d", "MaxUnpool3d"), "view size", device=CPU_KERNELS),
        fails("memory_format", nn("MaxUnpool3d"), "view size", sample="options_no_batch", device=CPU_KERNELS),
        report="pytorch/pytorch#154341",
    ),
    fault(
        "max_pool3d raises for an input without a batch axis whose strides are channels-last",
        "max_pool3d_with_indices",
        fails("memory_format", nn("MaxPool3d"), "Unsupported memory format", sample="no_batch", device=CPU_KERNELS),
    ),
    fault(
        "the orthogonal parametrization cannot be made on the meta device",
        "parametrizations.orthogonal",
        fails("meta_init meta_load", ["orthogonal"], "raised", sample=("default", "cayley"), device=EVERY_EAGER_DEVICE),
    ),
    fault(
        "the chunked loss has no second or forward derivative, and gives zero in place of an error",
        "linear_cross_entropy",
        fails(
            "gradgrad forward_ad",
            nn("LinearCrossEntropyLoss"),
            "no gradient|forward mode 0",
            device=CPU_KERNELS,
            sample="chunked",
            torch=">=2.13",
        ),
        fails("jit_trace", nn("LinearCrossEntropyLoss"), "at second order", sample="chunked", torch=">=2.13"),
    ),
    fault(
        "in bfloat16, layer_norm's backward loses accuracy in the weight's gradient as the rows grow",
        "native_layer_norm_backward",
        fails("twin", ["ConvNeXtBlock"], "norm.weight", dtype="bfloat16", device=CPU_KERNELS),
    ),
    fault(
        "once the softmax saturates, the backward of fused attention on the CPU loses four digits in float32",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        # Whether the error exceeds the tolerance depends on the weights, so a strict expected failure would not hold.
        cannot_run("twin", ["SlidingWindowAttention"], dtype="float32", device=CPU_KERNELS),
    ),
    fault(
        "on a processor without AVX-512, a convolution sums its weight's gradient over the batch in bfloat16",
        "convolution_backward",
        cannot_run(
            "twin",
            ["CausalConvolution", "PatchEmbedding"],
            dtype="bfloat16",
            device=CPU_KERNELS,
            active_if=processor_may_lack("avx512bw"),
        ),
    ),
    fault(
        "a lazy InstanceNorm that is loaded before its first call keeps num_features=0, and rejects every input",
        "LazyInstanceNorm1d",
        fails("state_dict", nn("LazyInstanceNorm*d"), "to match num_features", sample="tracking"),
    ),
    fault(
        "under autocast, AdaptiveLogSoftmaxWithLoss raises because it mixes dtypes",
        "index_copy_",
        fails("autocast", nn("AdaptiveLogSoftmaxWithLoss"), "same dtype", device=EVERY_EAGER_DEVICE),
        report="pytorch/pytorch#44724",
    ),
    fault(
        "under autocast, LSTM raises on a processor for which oneDNN has no bfloat16",
        "mkldnn_rnn_layer",
        cannot_run(
            "autocast",
            nn("LSTM"),
            sample=("default_no_batch", "dropout_no_batch"),
            active_if=processor_may_lack("avx512_bf16"),
        ),
        report="AOSSIE-Org/OpenVerifiableLLM#100",
    ),
    fault(
        "on a processor with AMX, a transposed convolution in bfloat16 gives no bias to rows that only "
        "output_padding adds",
        "conv_transpose2d",
        cannot_run(
            "forward precision",
            nn("ConvTranspose2d", "ConvTranspose3d"),
            sample="output_size_no_batch",
            dtype="bfloat16",
            torch=">=2.15",
            device=CPU_KERNELS,
            active_if=processor_may_have("amx_bf16"),
        ),
    ),
    fault(
        "pixel_unshuffle gives an empty batch the wrong shape, so both backward passes raise",
        "pixel_unshuffle",
        fails("edge_values", nn("PixelShuffle", "PixelUnshuffle"), "empty batch: backward raised"),
        report="pytorch/pytorch#192816",
    ),
    fault(
        "TransformerEncoderLayer raises for an empty batch with a mask, in eval mode",
        "MultiheadAttention.merge_masks",
        fails("edge_values", nn("TransformerEncoderLayer"), "cannot reshape", sample="relu", mode="eval"),
    ),
    fault(
        "under activation checkpointing, RReLU's gradient comes from uninitialised noise",
        "rrelu_with_noise",
        fails("checkpoint", nn("RReLU"), "gradient of input", sample=("default", "scalar_no_batch"), mode="train"),
        report="pytorch/pytorch#193671",
    ),
    fault(
        "activation checkpointing raises for a PackedSequence among the arguments",
        "utils.checkpoint",
        fails("checkpoint", nn("RNN", "GRU", "LSTM"), "AssertionError", sample="packed_no_batch", torch="==2.9.*"),
    ),
    fault(
        "under activation checkpointing, spectral_norm iterates again, and differentiates another weight",
        "parametrizations.spectral_norm",
        fails("checkpoint", ["spectral_norm"], "gradient of parameter", sample="options", mode="train"),
    ),
]
