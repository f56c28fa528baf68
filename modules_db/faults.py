"""The faults of torch and torch_xla that the database exposes. docs/faults.md is generated from these rules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradspec import Rule, skip, xfail


def _nn(*names: str) -> list[str]:
    """`BatchNorm*d` stands for the three ranks."""
    return [f"nn_{name.replace('*', rank)}" for name in names for rank in ("123" if "*" in name else "1")]


def _fault(reason: str, checks: str, entries: Iterable[str], match: str, **selectors: Any) -> Rule:
    return xfail(
        checks.split(), reason=reason, entry=entries, match=match, **{"device": "cpu", "torch": ">=2.9", **selectors}
    )


def _xla_fault(reason: str, checks: str, entries: Iterable[str], match: str, **selectors: Any) -> Rule:
    return _fault(reason, checks, entries, match, device="xla", torch="==2.9.*", **selectors)


_BACKWARD = "grad gradgrad device_parity compile_once replicas"
_ALL = f"forward {_BACKWARD}"
_BATCH_NORMS = _nn("BatchNorm*d", "LazyBatchNorm*d", "SyncBatchNorm")
_INSTANCE_NORMS = _nn("InstanceNorm*d", "LazyInstanceNorm*d")
_FAST_PATH = "the no-grad fast path of TransformerEncoderLayer reads an additive mask as a boolean one"
_NESTED = "without gradients, TransformerEncoder turns padded rows into a nested tensor, and returns zeros for them"
_TRACED_CLAMP = "a trace differentiates the clamp that GaussianNLLLoss makes under no_grad"
_CHUNKED = "the chunked loss has no second or forward derivative, and gives zero in place of an error"

_EAGER = [
    _fault(
        "CTCLoss's gradient is right only behind a log_softmax",
        "grad",
        _nn("CTCLoss"),
        "log_probs'\\) is wrong",
        device=None,
    ),
    _fault(
        "CrossMapLRN2d never drops the first channel from its window",
        "forward",
        _nn("CrossMapLRN2d"),
        "differs",
        sample="options",
        device=None,
    ),
    _fault(
        "CrossMapLRN2d's backward sums over the wrong channels", "grad", _nn("CrossMapLRN2d"), "is wrong", device=None
    ),
    _fault(
        "weight_norm's backward treats the saved norm as a constant, so its second derivative is wrong",
        "gradgrad",
        ["weight_norm"],
        "is wrong",
        sample=("default", "columns"),
        device=None,
    ),
    _fault(
        "forward mode applied twice to layer_norm gives a wrong second derivative",
        "forward_ad",
        _nn("LayerNorm"),
        "jacfwd",
    ),
    _fault(
        _FAST_PATH,
        "grad_mode vmap",
        _nn("TransformerEncoderLayer"),
        "output differs",
        sample="additive_mask",
        mode="eval",
    ),
    _fault(_NESTED, "grad_mode", _nn("TransformerEncoder"), "output differs", sample="padded", mode="eval"),
    _fault(
        "batch_norm's backward reads a strided weight as if it were dense, for 2-d inputs",
        "noncontiguous",
        _nn("BatchNorm1d", "LazyBatchNorm1d"),
        "strided parameters",
        sample="cumulative",
    ),
    _fault(
        "instance_norm's backward misreads a channels-last cotangent for a batch of one",
        "noncontiguous",
        _nn("InstanceNorm2d"),
        "transposed cotangents",
        sample="no_batch",
    ),
    _fault(
        "nll_loss2d's backward raises for an input that is not contiguous",
        "noncontiguous memory_format",
        _nn("NLLLoss", "NLLLoss2d"),
        "grad_input must be contiguous",
        sample="spatial_none",
    ),
    _fault(
        "max_unpool's backward raises for indices that are not contiguous",
        "noncontiguous",
        _nn("MaxUnpool2d", "MaxUnpool3d"),
        "view size",
    ),
    _fault(
        "max_unpool's backward raises for indices that are not contiguous",
        "memory_format",
        _nn("MaxUnpool3d"),
        "view size",
        sample="options_no_batch",
    ),
    _fault(
        "max_pool3d raises for an input without a batch axis whose strides are channels-last",
        "memory_format",
        _nn("MaxPool3d"),
        "Unsupported memory format",
        sample="no_batch",
    ),
    _fault(
        "the orthogonal parametrization cannot be made on the meta device",
        "meta_init meta_load",
        ["orthogonal"],
        "raised",
        sample=("default", "cayley"),
    ),
]

_COMPILERS = [
    _fault(
        "a script drops the renormalisation that max_norm asks for",
        "jit_script jit_autodiff",
        _nn("Embedding", "EmbeddingBag"),
        "output differs",
        sample="max_norm",
    ),
    _fault(
        "a trace freezes the count of batches that momentum=None divides by",
        "jit_trace",
        _BATCH_NORMS,
        "running_mean",
        sample="cumulative",
        mode="train",
    ),
    _fault(
        "a trace freezes the count of batches that momentum=None divides by",
        "jit_autodiff",
        _nn("SyncBatchNorm"),
        "running_mean",
        sample="cumulative",
        mode="train",
    ),
    _fault(
        _TRACED_CLAMP,
        "jit_trace",
        _nn("GaussianNLLLoss"),
        "'var' differs",
        sample="clamped",
    ),
    _fault(
        _NESTED,
        "jit_trace aot_autograd export",
        _nn("TransformerEncoder"),
        "without gradients",
        sample="padded",
        mode="eval",
    ),
    _fault(
        "TorchScript's symbolic derivatives lack the conjugate for complex numbers",
        "jit_autodiff",
        _nn("Linear", "Sigmoid", "Tanh"),
        "gradient of",
        dtype="complex64",
    ),
    _fault(
        "the backward of a traced complex convolution raises from the second call",
        "jit_trace",
        _nn("Conv*d", "ConvTranspose*d"),
        "isFloatingType",
        dtype="complex64",
    ),
    _fault(
        "the decomposition of multilabel_margin_loss is wrong",
        "compile aot_autograd",
        _nn("MultiLabelMarginLoss"),
        "output differs",
        torch="<2.14",
    ),
    _fault(
        "the decomposition of multilabel_margin_loss is wrong",
        "dynamic_shapes",
        _nn("MultiLabelMarginLoss"),
        "output differs",
        sample=("default", "options_none"),
        torch="<2.14",
    ),
    _fault(
        "the decomposition of recurrent layers leaves out the dropout between layers",
        "aot_autograd",
        _nn("RNN", "GRU", "LSTM"),
        "differs",
        sample="dropout_no_batch",
        mode="train",
    ),
    _fault(
        "the decomposition of LSTM gives the final state an extra axis",
        "aot_autograd",
        _nn("LSTM"),
        "differs in shape",
        sample="stacked",
        torch="==2.9.*",
    ),
    _fault(
        "the decomposition of LSTM gives the final state an extra axis",
        "aot_autograd",
        _nn("LSTM"),
        "differs in shape",
        sample="dropout_no_batch",
        mode="eval",
        torch="==2.9.*",
    ),
    _fault(
        "binary_cross_entropy with weights cannot be compiled for a symbolic batch size",
        "dynamic_shapes",
        _nn("BCELoss"),
        "fake tensors",
        sample="options_none",
        torch="==2.9.*",
    ),
    _fault(
        "cross_entropy with probabilities as targets is compiled again for each batch size",
        "dynamic_shapes",
        _nn("CrossEntropyLoss"),
        "compiled again",
        sample="probabilities",
        torch="==2.9.*",
    ),
    _fault(
        "fractional max pooling is compiled again for each batch size",
        "dynamic_shapes",
        _nn("FractionalMaxPool2d", "FractionalMaxPool3d"),
        "compiled again",
        sample="default",
    ),
    _fault(
        _NESTED,
        "compile",
        _nn("TransformerEncoder"),
        "without gradients",
        sample="padded",
        mode="eval",
        torch=">=2.13",
    ),
    _fault(
        _CHUNKED,
        "gradgrad forward_ad",
        _nn("LinearCrossEntropyLoss"),
        "no gradient|forward mode 0",
        sample="chunked",
        torch=">=2.13",
    ),
    # It no longer scripts, so jit_autodiff takes a trace.
    _fault(_TRACED_CLAMP, "jit_autodiff", _nn("GaussianNLLLoss"), "'var' differs", sample="clamped", torch=">=2.13"),
    _fault(_CHUNKED, "jit_trace", _nn("LinearCrossEntropyLoss"), "at second order", sample="chunked", torch=">=2.13"),
    _fault(
        "the chunked loss is compiled again for each batch size",
        "dynamic_shapes",
        _nn("LinearCrossEntropyLoss"),
        "compiled again",
        sample="chunked",
        torch=">=2.13",
    ),
]

_ELU = "the gradients of ELU, CELU and SELU are wrong below zero, unless they work in place"
_ON_THE_CPU = "the operation falls back to the CPU, which turns a dynamic size into a fixed one"
_XLA = [
    _xla_fault(
        _ELU,
        "grad gradgrad device_parity replicas",
        _nn("ELU", "CELU", "SELU"),
        "is wrong|gradient of input",
        sample=("default", "scalar_no_batch"),
    ),
    _xla_fault(_ELU, "bounded_shapes", _nn("ELU", "CELU", "SELU"), "gradient of input", sample="default"),
    _xla_fault(
        "running_var takes the biased variance",
        "forward device_parity replicas",
        _BATCH_NORMS,
        "running_var",
        sample=("default", "cumulative"),
        mode="train",
    ),
    _xla_fault(
        "running_var takes the biased variance",
        "forward device_parity replicas",
        _INSTANCE_NORMS,
        "running_var",
        sample="tracking",
        mode="train",
    ),
    _xla_fault(
        "batch_norm's backward raises in eval mode",
        _BACKWARD,
        _BATCH_NORMS,
        "size of mean",
        sample=("default", "cumulative"),
        mode="eval",
    ),
    _xla_fault(
        "batch_norm's backward raises in eval mode",
        _BACKWARD,
        _INSTANCE_NORMS,
        "size of mean",
        sample="tracking",
        mode="eval",
    ),
    _xla_fault(
        "softmax raises for a 0-d input",
        _ALL,
        _nn("Softmax", "Softmin", "LogSoftmax"),
        "out of range",
        sample="scalar_no_batch",
    ),
    _xla_fault(
        "a lazy module that is moved before its first call loses its uninitialised parameters",
        "device_parity",
        _nn("LazyLinear", "LazyConv*d", "LazyConvTranspose*d"),
        "lazy module",
    ),
    _xla_fault(
        "bilinear upsampling ignores a fractional scale_factor, and goes by the sizes",
        "forward grad gradgrad device_parity replicas",
        _nn("Upsample"),
        "differs|is wrong",
        sample="bilinear_by_factor",
    ),
    _xla_fault(
        "the backward of max pooling has no derivative, and gives none without a word",
        "gradgrad device_parity",
        _nn("MaxPool2d", "MaxPool3d"),
        "cotangent of",
        sample=("default", "no_batch"),
    ),
    _xla_fault(
        "max_unpool raises for an input without a batch axis",
        _ALL,
        _nn("MaxUnpool*d"),
        "Check failed",
        sample="options_no_batch",
    ),
    _xla_fault("negative padding raises", _ALL, _nn("ReplicationPad*d"), "Invalid dimension", sample="cropping"),
    _xla_fault("negative padding raises", _ALL, _nn("ReflectionPad*d"), "lhs_padding", sample="cropping"),
    _xla_fault(
        "compiled with openxla, KLDivLoss is cut off from the graph",
        "device_parity",
        _nn("KLDivLoss"),
        "openxla",
        sample="default",
    ),
    _xla_fault(
        "the decomposition of multilabel_margin_loss is wrong",
        "device_parity",
        _nn("MultiLabelMarginLoss"),
        "openxla",
        sample="default",
    ),
    _xla_fault(
        "the mean of mse_loss divides by the bound of a dynamic size",
        "bounded_shapes",
        _nn("MSELoss"),
        "output differs",
        sample="default",
    ),
    _xla_fault(
        "pixel_shuffle raises for an input without a batch axis",
        _ALL,
        _nn("PixelShuffle"),
        "divisible",
        sample="no_batch",
    ),
    _xla_fault(
        "pixel_shuffle raises for an input without a batch axis",
        _BACKWARD,
        _nn("PixelUnshuffle"),
        "divisible",
        sample="no_batch",
    ),
    _xla_fault(
        "with momentum=None, every step compiles a new graph",
        "compile_once",
        _BATCH_NORMS,
        "new graph",
        sample="cumulative",
        mode="train",
    ),
    _xla_fault(_ON_THE_CPU, "bounded_shapes", _nn("AvgPool1d"), "new graph", sample=("ceil_mode", "padded")),
    _xla_fault(_ON_THE_CPU, "bounded_shapes", _nn("MaxPool1d"), "new graph", sample="options"),
    _xla_fault(_ON_THE_CPU, "bounded_shapes", _nn("RReLU"), "new graph", sample="default", mode="eval"),
    skip(
        reason="nll_loss crashes the process for an input without a batch axis",
        entry=_nn("NLLLoss", "NLLLoss2d", "CrossEntropyLoss"),
        sample="sum_no_batch",
        device="xla",
        torch="==2.9.*",
    ),
]

KNOWN_FAULTS = [*_EAGER, *_COMPILERS, *_XLA]
