"""Entries whose sizes and options are ranges: `gradspec explore modules_db.ranges --check inductor`."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradspec import FunctionInput, ModuleInfo, between, one_of, randn
from modules_db.blocks import attention, feed_forward, mixers, vision

_SPATIAL_RANKS = (1, 2, 3)
_BATCH = between(1, 2)
_CHANNELS = between(1, 3)
_KERNEL = between(1, 3)
_STRIDE = between(1, 3)


def _either() -> Any:
    return one_of(False, True)


def _ranged(module_cls: Any, init: FunctionInput, *inputs: Any) -> ModuleInfo:
    return ModuleInfo(module_cls, init=init, inputs=inputs, dtypes="float32")


def _image(rank: int, channels: Any = _CHANNELS) -> Any:
    return randn(_BATCH, channels, *(between(1, 7) for _ in range(rank)))


def _windowed(rank: int) -> list[ModuleInfo]:
    groups = between(1, 2)
    window = (_KERNEL, _STRIDE, between(0, 1))
    convolution = (groups * _CHANNELS, groups * between(1, 2), *window)
    modes = one_of("zeros", "reflect", "replicate", "circular")
    padding = tuple(between(-1, 2) for _ in range(2 * rank))
    constructors = {
        "AvgPool": FunctionInput(*window, ceil_mode=_either(), count_include_pad=_either()),
        "MaxPool": FunctionInput(*window, dilation=between(1, 2), ceil_mode=_either()),
        "LPPool": FunctionInput(2, _KERNEL, _STRIDE, ceil_mode=_either()),
        "AdaptiveAvgPool": FunctionInput(between(1, 5)),
        "AdaptiveMaxPool": FunctionInput(between(1, 5)),
        "ReflectionPad": FunctionInput(padding),
        "ReplicationPad": FunctionInput(padding),
        "CircularPad": FunctionInput(padding),
        "Conv": FunctionInput(*convolution, dilation=between(1, 2), groups=groups, padding_mode=modes),
        "ConvTranspose": FunctionInput(*convolution, between(0, 1), groups, dilation=between(1, 2)),
    }
    return [
        _ranged(getattr(nn, f"{name}{rank}d"), init, _image(rank, convolution[0] if "Conv" in name else _CHANNELS))
        for name, init in constructors.items()
    ]


def _resizing(rank: int, mode: str) -> ModuleInfo:
    corners = None if mode.startswith(("nearest", "area")) else _either()
    init = FunctionInput(scale_factor=one_of(1.0, 2.0, 0.5, 1.5, 0.7, 1.1), mode=mode, align_corners=corners)
    return ModuleInfo(
        nn.Upsample, name=f"nn_Upsample_{mode.replace('-', '_')}", init=init, inputs=_image(rank), dtypes="float32"
    )


def _shortcut() -> ModuleInfo:
    """That of a residual block, on images large enough for oneDNN's own kernels."""
    channels = one_of(4, 8, 12)
    side = one_of(2, 4, 8, 16, 32)
    image = randn(one_of(1, 2, 4), channels, side, side)
    init = FunctionInput(channels, channels, 1, stride=2)
    return ModuleInfo(nn.Conv2d, name="nn_Conv2d_shortcut", init=init, inputs=image, dtypes="float32")


def _blocks() -> list[ModuleInfo]:
    groups = between(1, 2)
    heads = groups * between(1, 2)
    width = 2 * heads * between(1, 2)
    states = randn(_BATCH, between(1, 9), width)
    patch = between(1, 3)
    return [
        _ranged(attention.GroupedQueryAttention, FunctionInput(width, heads, groups, one_of(None, 1, 3)), states),
        _ranged(attention.LinearAttention, FunctionInput(width), states),
        _ranged(mixers.ChunkedScan, FunctionInput(width, between(1, 5)), states),
        _ranged(mixers.CausalConvolution, FunctionInput(width, between(1, 4)), states),
        _ranged(feed_forward.GatedMLP, FunctionInput(width, between(1, 17)), states),
        _ranged(vision.ConvNeXtBlock, FunctionInput(_CHANNELS + 2), _image(2, _CHANNELS + 2)),
        _ranged(vision.PatchEmbedding, FunctionInput(_CHANNELS, between(1, 5), patch), _image(2)),
    ]


_GROUPS = between(1, 3)
entries = [
    *(entry for rank in _SPATIAL_RANKS for entry in _windowed(rank)),
    *(_resizing(2, mode) for mode in ("nearest", "nearest-exact", "area", "bilinear", "bicubic")),
    _resizing(1, "linear"),
    _resizing(3, "trilinear"),
    _ranged(nn.Unfold, FunctionInput(_KERNEL, between(1, 2), between(0, 2), _STRIDE), _image(2)),
    _ranged(nn.LocalResponseNorm, FunctionInput(between(1, 5), alpha=1.0), _image(1, between(1, 6))),
    _ranged(nn.GroupNorm, FunctionInput(_GROUPS, _GROUPS * _CHANNELS), _image(2, _GROUPS * _CHANNELS)),
    _shortcut(),
    *_blocks(),
]
