"""Modules that move values about: padding, resampling, shuffling and reshaping."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import REAL_AND_COMPLEX, Maker, Sample, call, entry, refuses, sample
from modules_db._windows import per_axis, source, windows

_PAD_MODES = {
    "Constant": "zeros",
    "Zero": "zeros",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Circular": "circular",
}
_CUBIC = -0.75


def _pad(mode: str, m: Any, x: Tensor) -> Tensor:
    pairs = list(zip(m.padding[0::2], m.padding[1::2], strict=True))[::-1]
    if mode == "circular":  # It crops first, and wraps what is left.
        for axis, (before, after) in enumerate(pairs, -len(pairs)):
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    axes = zip(x.shape[-len(pairs) :], pairs, strict=True)
    taps = [[[source(at, size, mode)] for at in range(-before, size + after)] for size, (before, after) in axes]
    return windows(x, taps, getattr(m, "value", 0.0))[0][..., 0]


def _padding(kind: str, rank: int) -> ModuleInfo:
    sizes = (5, 3, 3)[:rank]
    value = (1.5,) if kind == "Constant" else ()

    def samples(t: Maker) -> dict[str, Sample]:
        return {
            "default": sample(call(1, *value), t(2, 1, *sizes)),
            "uneven_no_batch": sample(call((2, 0, 1, 2, 0, 1)[: 2 * rank], *value), t(2, *sizes)),
            "cropping": sample(call((-1, 1, 0, -1, 1, 0)[: 2 * rank], *value), t(1, 2, *sizes)),
        }

    def errors(t: Maker) -> list[Any]:
        return [refuses("too_wide", call(6), call(t(1, 1, *sizes)), RuntimeError, "[Pp]adding")]

    return entry(
        getattr(nn, f"{kind}Pad{rank}d"),
        functools.partial(_pad, _PAD_MODES[kind]),
        samples,
        errors if kind in ("Reflection", "Circular") else None,
        dtypes=REAL_AND_COMPLEX,
    )


def _keys_kernel(distance: float) -> float:
    if distance <= 1:
        return (_CUBIC + 2) * distance**3 - (_CUBIC + 3) * distance**2 + 1
    return _CUBIC * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def _weights(m: Any, at: int, size: int, count: int, step: float) -> list[tuple[int, float]]:
    """The input positions that one output position mixes, with their weights."""
    if m.mode.startswith("nearest"):
        return [(math.floor((at + 0.5 * (m.mode == "nearest-exact")) * step), 1.0)]
    place = at * (size - 1) / max(count - 1, 1) if m.align_corners else (at + 0.5) * step - 0.5
    left = math.floor(place)
    if m.mode == "bicubic":
        return [(each, _keys_kernel(abs(place - each))) for each in range(left - 1, left + 3)]
    return [(left, left + 1 - place), (left + 1, place - left)]


def _upsample(m: Any, x: Tensor) -> Tensor:
    rank = x.dim() - 2
    for axis, (wanted, factor) in enumerate(
        zip(per_axis(m.size, rank), per_axis(m.scale_factor, rank), strict=True), 2
    ):
        size = x.shape[axis]
        count = wanted or math.floor(size * factor)
        step = size / count if wanted or m.recompute_scale_factor else 1 / factor
        matrix = torch.zeros(count, size, dtype=torch.float64)
        for at in range(count):
            for place, weight in _weights(m, at, size, count, step):
                matrix[at, source(place, size, "replicate")] += weight
        x = (x.movedim(axis, -1)[..., None, :] * matrix.to(x.dtype)).sum(-1).movedim(-1, axis)
    return x


def _pixel_shuffle(m: nn.PixelShuffle, x: Tensor) -> Tensor:
    r = m.upscale_factor
    channel, row, column = torch.meshgrid(
        torch.arange(x.shape[-3] // r**2), torch.arange(x.shape[-2] * r), torch.arange(x.shape[-1] * r), indexing="ij"
    )
    return x[..., (channel * r + row % r) * r + column % r, row // r, column // r]


def _pixel_unshuffle(m: nn.PixelUnshuffle, x: Tensor) -> Tensor:
    r = m.downscale_factor
    channel, row, column = torch.meshgrid(
        torch.arange(x.shape[-3] * r**2), torch.arange(x.shape[-2] // r), torch.arange(x.shape[-1] // r), indexing="ij"
    )
    return x[..., channel // r**2, row * r + channel // r % r, column * r + channel % r]


def _channel_shuffle(m: nn.ChannelShuffle, x: Tensor) -> Tensor:
    return x[:, [at % m.groups * (x.shape[1] // m.groups) + at // m.groups for at in range(x.shape[1])]]


def _flatten(m: nn.Flatten, x: Tensor) -> Tensor:
    return x.reshape(*x.shape[: m.start_dim], -1, *x.shape[m.end_dim % x.dim() + 1 :])


def _unflatten(m: Any, x: Tensor) -> Tensor:
    return x.reshape(*x.shape[: m.dim], *m.unflattened_size, *x.shape[m.dim % x.dim() + 1 :])


def _by_size_or_factor(t: Maker) -> dict[str, Sample]:
    return {"default": sample(call(size=(5, 7)), t(2, 1, 3, 4)), "factor": sample(call(scale_factor=2), t(1, 2, 3, 2))}


entries = [
    *(_padding(kind, rank) for kind in _PAD_MODES for rank in (1, 2, 3)),
    entry(
        nn.Upsample,
        _upsample,
        lambda t: {
            "default": sample(call(scale_factor=2), t(2, 2, 3, 1)),
            "nearest_exact": sample(call(size=7, mode="nearest-exact"), t(2, 1, 3)),
            "linear": sample(call(scale_factor=1.5, mode="linear", recompute_scale_factor=True), t(2, 1, 5)),
            "bilinear": sample(call(size=(5, 7), mode="bilinear"), t(2, 1, 3, 4)),
            "bilinear_by_factor": sample(call(scale_factor=1.5, mode="bilinear"), t(1, 2, 3, 5)),
            "bicubic": sample(call(size=(5, 3), mode="bicubic", align_corners=True), t(1, 2, 3, 4)),
            "trilinear": sample(call(scale_factor=2, mode="trilinear"), t(1, 1, 2, 3, 2)),
        },
        lambda t: [
            refuses(
                "both", call(size=4, scale_factor=2), call(t(1, 1, 2)), ValueError, "only one of size or scale_factor"
            )
        ],
    ),
    entry(nn.UpsamplingNearest2d, _upsample, _by_size_or_factor),
    entry(nn.UpsamplingBilinear2d, _upsample, _by_size_or_factor),
    entry(
        nn.PixelShuffle,
        _pixel_shuffle,
        lambda t: {"default": sample(call(2), t(2, 8, 1, 3)), "no_batch": sample(call(3), t(9, 2, 1))},
        lambda t: [refuses("channels", call(2), call(t(1, 3, 2, 2)), RuntimeError, "divisible")],
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.PixelUnshuffle,
        _pixel_unshuffle,
        lambda t: {"default": sample(call(2), t(2, 3, 2, 6)), "no_batch": sample(call(3), t(1, 6, 3))},
        lambda t: [refuses("height", call(2), call(t(1, 1, 3, 2)), RuntimeError, "divisible")],
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.ChannelShuffle,
        _channel_shuffle,
        lambda t: {"default": sample(call(2), t(2, 6, 1, 3)), "one_axis": sample(call(3), t(1, 6, 5))},
        lambda t: [refuses("channels", call(2), call(t(1, 3, 2)), RuntimeError, "divisible")],
    ),
    entry(
        nn.Flatten,
        _flatten,
        lambda t: {
            "default": sample(call(), t(2, 3, 1, 5)),
            "no_batch": sample(call(start_dim=0, end_dim=1), t(2, 3, 5)),
        },
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.Unflatten,
        _unflatten,
        lambda t: {"default": sample(call(1, (3, 1, 2)), t(2, 6, 5)), "no_batch": sample(call(-1, (-1, 3)), t(6))},
        lambda t: [refuses("sizes", call(1, (2, 2)), call(t(1, 5)), RuntimeError, "multiply up")],
        dtypes=REAL_AND_COMPLEX,
    ),
]
