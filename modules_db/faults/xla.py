"""Faults of torch_xla 2.9."""

import functools

from modules_db.faults import _kit
from modules_db.faults._kit import BATCH_NORMS, fault, nn

fails = functools.partial(_kit.fails, device="xla", torch="==2.9.*")
cannot_run = functools.partial(_kit.cannot_run, device="xla", torch="==2.9.*")

_BACKWARD = "grad gradgrad device_parity compile_once replicas spmd"
_ALL = f"forward {_BACKWARD}"
_VALUES = "forward device_parity replicas spmd"
_ELUS = nn("ELU", "CELU", "SELU")
_INSTANCE_NORMS = nn("InstanceNorm*d", "LazyInstanceNorm*d")

FAULTS = [
    fault(
        "the gradients of ELU, CELU and SELU are wrong below zero, unless they work in place",
        "elu_backward",
        fails(
            "grad gradgrad device_parity replicas",
            _ELUS,
            "is wrong|gradient of input",
            sample=("default", "scalar_no_batch"),
        ),
        fails("bounded_shapes spmd", _ELUS, "gradient of input", sample="default"),
    ),
    fault(
        "running_var takes the biased variance",
        "native_batch_norm",
        fails(_VALUES, BATCH_NORMS, "running_var", sample=("default", "cumulative"), mode="train"),
        fails(_VALUES, _INSTANCE_NORMS, "running_var", sample="tracking", mode="train"),
    ),
    fault(
        "batch_norm's backward raises in eval mode",
        "native_batch_norm_backward",
        fails(_BACKWARD, BATCH_NORMS, "size of mean", sample=("default", "cumulative"), mode="eval"),
        fails(_BACKWARD, _INSTANCE_NORMS, "size of mean", sample="tracking", mode="eval"),
        report="pytorch/xla#3361",
    ),
    fault(
        "softmax raises for a 0-d input",
        "_softmax, _log_softmax",
        fails(_ALL, nn("Softmax", "Softmin", "LogSoftmax"), "out of range", sample="scalar_no_batch"),
        report="pytorch/xla#3061",
    ),
    fault(
        "a lazy module that is moved before its first call loses its uninitialised parameters",
        "Module.to",
        fails("device_parity", nn("LazyLinear", "LazyConv*d", "LazyConvTranspose*d"), "lazy module"),
    ),
    fault(
        "bilinear upsampling ignores a fractional scale_factor, and goes by the sizes",
        "upsample_bilinear2d",
        fails(f"{_VALUES} grad gradgrad", nn("Upsample"), "differs|is wrong", sample="bilinear_by_factor"),
        report="pytorch/xla#8897",
    ),
    fault(
        "the backward of max pooling has no derivative, and gives none without a word",
        "max_pool2d, max_pool3d",
        fails("gradgrad device_parity", nn("MaxPool2d", "MaxPool3d"), "cotangent of", sample=("default", "no_batch")),
    ),
    fault(
        "max_unpool raises for an input without a batch axis",
        "max_unpool2d, max_unpool3d",
        fails(_ALL, nn("MaxUnpool*d"), "Check failed", sample="options_no_batch"),
    ),
    fault(
        "negative padding raises",
        "replication_pad, reflection_pad",
        fails(_ALL, nn("ReplicationPad*d"), "Invalid dimension", sample="cropping"),
        fails(_ALL, nn("ReflectionPad*d"), "lhs_padding", sample="cropping"),
    ),
    fault(
        "compiled with openxla, KLDivLoss is cut off from the graph",
        "kl_div",
        fails("device_parity", nn("KLDivLoss"), "openxla", sample="default"),
    ),
    fault(
        "the mean of mse_loss divides by the bound of a dynamic size",
        "mse_loss",
        fails("bounded_shapes", nn("MSELoss"), "output differs", sample="default"),
    ),
    fault(
        "pixel_shuffle raises for an input without a batch axis",
        "pixel_shuffle",
        fails(_ALL, nn("PixelShuffle"), "divisible", sample="no_batch"),
        fails(_BACKWARD, nn("PixelUnshuffle"), "divisible", sample="no_batch"),
    ),
    fault(
        "with momentum=None, every step compiles a new graph",
        "batch_norm",
        fails("compile_once", BATCH_NORMS, "new graph", sample="cumulative", mode="train"),
    ),
    fault(
        "the operation falls back to the CPU, which turns a dynamic size into a fixed one",
        "avg_pool2d, max_pool2d, rrelu_with_noise",
        fails("bounded_shapes", nn("AvgPool1d"), "new graph", sample=("ceil_mode", "padded")),
        fails("bounded_shapes", nn("MaxPool1d"), "new graph", sample="options"),
        fails("bounded_shapes", nn("RReLU"), "new graph", sample="default", mode="eval"),
    ),
    fault(
        "nll_loss crashes the process for an input without a batch axis",
        "nll_loss_forward",
        cannot_run("", nn("NLLLoss", "NLLLoss2d", "CrossEntropyLoss"), sample="sum_no_batch"),
    ),
    fault(
        "with a frozen weight, embedding_bag's mode 'max' gives other values than on the CPU",
        "_embedding_bag_forward_only",
        fails("device_parity", nn("EmbeddingBag"), "frozen", sample="max_with_empty_bag_no_batch"),
        report="pytorch/xla#7588",
    ),
    fault(
        "there are no sparse tensors, so an embedding with sparse gradients has no backward",
        "_sparse_coo_tensor_with_dims_and_tensors",
        fails("grad device_parity compile_once replicas", nn("Embedding"), "_sparse_coo_tensor", sample="sparse"),
    ),
    fault(
        "a slice raises if it starts further from the end than the axis is long",
        "slice",
        fails("causality incremental", ["SlidingWindowAttention"], "out of range"),
        report="tenstorrent/tt-xla#3049",
    ),
    fault(
        "layer_norm loses accuracy with the square of the input's mean, as a variance taken in one pass does",
        "native_layer_norm",
        fails("twin", ["AdaptiveNorm"], "with the inputs plus"),
    ),
    fault(
        "AdaptiveLogSoftmaxWithLoss has shapes that depend on the targets, so new targets compile a new graph",
        "nonzero",
        fails("compile_once", nn("AdaptiveLogSoftmaxWithLoss"), "new graph", sample=("default", "options")),
    ),
]
