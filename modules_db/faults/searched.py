"""Faults that no fixed sample shows. `gradspec explore modules_db.ranges` finds them, so they have no rule."""

from __future__ import annotations

from typing import NamedTuple


class SearchedFault(NamedTuple):
    summary: str
    operator: str
    #: Those on which it was confirmed in plain torch.
    releases: str
    smallest_sample: str
    report: str | None = None


SEARCHED_FAULTS = [
    SearchedFault(
        "a dilated window that lies wholly in the padding gets an index out of range, and backward writes there",
        "max_pool2d_with_indices",
        "2.9, 2.16",
        "MaxPool1d(2, 1, 1, dilation=2) on (2, 3, 1)",
    ),
    SearchedFault(
        "circular padding that also crops returns uninitialised memory",
        "_pad_circular",
        "2.9, 2.16",
        "CircularPad2d((1, -1, 1, -1)) on (1, 1, 1, 4)",
        "pytorch/pytorch#176254",
    ),
    SearchedFault(
        "adaptive average pooling gives an empty output, for which its backward raises",
        "_adaptive_avg_pool2d_backward",
        "2.9, 2.16",
        'Upsample(scale_factor=0.5, mode="area") on (1, 1, 1, 1)',
    ),
    SearchedFault(
        "bicubic upsampling has a wrong gradient if a scale_factor other than 1 keeps the size",
        "upsample_bicubic2d_backward",
        "2.9, 2.16",
        'Upsample(scale_factor=1.1, mode="bicubic") on (1, 1, 1, 2)',
    ),
    SearchedFault(
        "compiled, nearest and linear upsampling differ from eager if a scale_factor other than 1 keeps the size",
        "upsample_nearest2d, upsample_linear1d",
        "2.9, 2.16",
        "Upsample(scale_factor=1.1) on (1, 1, 1, 2)",
        "pytorch/pytorch#175154",
    ),
    SearchedFault(
        "with AVX2 kernels (`ONEDNN_MAX_CPU_ISA=AVX2`), a strided channels-last 1x1 convolution corrupts the heap",
        "convolution_backward",
        "2.9, 2.14, 2.16",
        "Conv2d(4, 4, 1, stride=2) on (2, 4, 8, 8)",
        "uxlfoundation/oneDNN#6035",
    ),
    SearchedFault(
        "Inductor expects other strides from the backward of replication padding, behind a convolution, and raises",
        "replication_pad2d_backward",
        "2.9, 2.16",
        'Conv2d(2, 1, 1, padding_mode="replicate") on (1, 2, 1, 2)',
    ),
    SearchedFault(
        "in ONNX, linear and bicubic upsampling differ from eager if a scale_factor other than 1 keeps the size",
        "upsample_linear1d, upsample_bicubic2d",
        "2.9, 2.16",
        'Upsample(scale_factor=1.1, mode="linear") on (1, 1, 2)',
    ),
    SearchedFault(
        "ONNX Runtime crops before it reflects or wraps, and raises if too little is left",
        "reflection_pad1d, _pad_circular",
        "2.9, 2.16",
        "ReflectionPad1d((-1, 1)) on (1, 1, 2)",
        "microsoft/onnxruntime#11828",
    ),
    SearchedFault(
        "in ONNX Runtime, a window that lies wholly in the padding gives the lowest float, where eager gives -inf",
        "max_pool3d",
        "2.9, 2.16",
        "MaxPool3d(2, 1, 1, dilation=2) on (1, 1, 1, 1, 1)",
        "microsoft/onnxruntime#16350",
    ),
    SearchedFault(
        "on XLA, average pooling with ceil_mode gives an empty output for a kernel that is larger than the input",
        "avg_pool2d",
        "2.9",
        "LPPool2d(2, 2, 2, ceil_mode=True) on (1, 1, 1, 1)",
    ),
]
