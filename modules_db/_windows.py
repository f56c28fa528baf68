"""Sliding windows as plain indexing, from which the references of convolutions, pools and pads are built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: For one axis: for each output position, the input positions that it reads. -1 is outside.
Taps = list[list[int]]


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    listed = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return listed * rank if len(listed) == 1 else listed


def source(position: int, size: int, mode: str = "zeros") -> int:
    """Where a position in the padding takes its value from."""
    if 0 <= position < size:
        return position
    if mode == "reflect":
        return -position if position < 0 else 2 * (size - 1) - position
    return {"replicate": 0 if position < 0 else size - 1, "circular": position % size}.get(mode, -1)


def starts(size: int, span: int, stride: int, before: int, after: int, ceil: bool = False) -> list[int]:
    """Where each window begins. With `ceil`, the last may hang over the end, but must not start in the padding."""
    steps = (size + before + after - span) / stride
    found = [at * stride - before for at in range((math.ceil(steps) if ceil else math.floor(steps)) + 1)]
    return found[:-1] if ceil and found[-1] >= size else found


def sliding(
    size: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int = 1,
    ceil: bool = False,
    mode: str = "zeros",
) -> Taps:
    begins = starts(size, dilation * (kernel - 1) + 1, stride, *padding, ceil)
    return [[source(begin + dilation * tap, size, mode) for tap in range(kernel)] for begin in begins]


def positions(sizes: Sequence[int], taps: Sequence[Taps]) -> Tensor:
    """Flat input positions with shape (*output sizes, window), and -1 outside."""
    flat = torch.zeros(1, dtype=torch.int64)
    for size, axis in zip(sizes, taps, strict=True):
        earlier = flat[..., None, :, None]
        here = torch.tensor(axis)[:, None, :]
        flat = torch.where((earlier < 0) | (here < 0), -1, earlier * size + here).flatten(-2)
    return flat


def windows(x: Tensor, taps: Sequence[Taps], fill: float = 0.0) -> tuple[Tensor, Tensor]:
    """The values of each window over the last axes, and their `positions`."""
    at = positions(x.shape[-len(taps) :], taps).to(x.device)
    return torch.where(at < 0, fill, x.flatten(-len(taps))[..., at.clamp(min=0)]), at


def one_hot(at: Tensor, count: int, like: Tensor) -> Tensor:
    return (at.to(like.device)[..., None] == torch.arange(count, device=like.device)).to(like.dtype)
