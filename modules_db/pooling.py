"""Pooling and unpooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import FULL, REAL, Maker, Sample, call, entry, refuses, sample
from modules_db._windows import Taps, one_hot, per_axis, sliding, starts, windows

_SIZES = (6, 5, 4)


def _axes(m: Any, x: Tensor, rank: int) -> list[tuple[int, int, int, int, int]]:
    """For each axis: size, kernel, stride, padding and dilation."""
    options = (m.kernel_size, m.stride or m.kernel_size, getattr(m, "padding", 0), getattr(m, "dilation", 1))
    return list(zip(x.shape[-rank:], *(per_axis(each, rank) for each in options), strict=True))


def _taps(m: Any, x: Tensor, rank: int) -> list[Taps]:
    return [sliding(size, k, s, (p, p), d, m.ceil_mode) for size, k, s, p, d in _axes(m, x, rank)]


def _adaptive_taps(m: Any, x: Tensor, rank: int) -> list[Taps]:
    taps = []
    for size, wanted in zip(x.shape[-rank:], per_axis(m.output_size, rank), strict=True):
        count = wanted or size
        spans = [list(range(at * size // count, math.ceil((at + 1) * size / count))) for at in range(count)]
        taps.append([span + [-1] * (size - len(span)) for span in spans])
    return taps


def _largest(m: Any, x: Tensor, taps: Sequence[Taps]) -> Any:
    values, at = windows(x, taps, -math.inf)
    best = values.argmax(-1, keepdim=True)
    largest = values.gather(-1, best)[..., 0]
    indices = at.expand_as(values).gather(-1, best)[..., 0]
    return (largest, indices) if m.return_indices else largest


def _average(rank: int, m: Any, x: Tensor) -> Tensor:
    values, at = windows(x, _taps(m, x, rank))
    counts = (at >= 0).sum(-1)
    if m.count_include_pad:  # The padding counts, but what hangs over it with ceil_mode does not.
        counts = torch.ones((), dtype=torch.int64)
        for size, k, s, p, _ in _axes(m, x, rank):
            counts = counts[..., None] * torch.tensor(
                [min(k, size + p - start) for start in starts(size, k, s, p, p, m.ceil_mode)]
            )
    return values.sum(-1) / (getattr(m, "divisor_override", None) or counts)


def _adaptive_average(rank: int, m: Any, x: Tensor) -> Tensor:
    values, at = windows(x, _adaptive_taps(m, x, rank))
    return values.sum(-1) / (at >= 0).sum(-1)


def _power_sum(rank: int, m: Any, x: Tensor) -> Tensor:
    return (windows(x, _taps(m, x, rank))[0] ** m.norm_type).sum(-1) ** (1 / m.norm_type)


def _unpool(rank: int, m: Any, x: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
    sizes = output_size or [(size - 1) * s - 2 * p + k for size, k, s, p, _ in _axes(m, x, rank)]
    spread = x.flatten(-rank)[..., None] * one_hot(indices.flatten(-rank), math.prod(sizes), x)
    return spread.sum(-2).unflatten(-1, tuple(sizes))


def _fractional(rank: int, m: Any, x: Tensor) -> Any:
    """Graham's pseudo-random windows. Without given samples it draws as the module does, from the same seed."""
    planes = x.reshape(-1, *x.shape[-rank:])
    sizes = x.shape[-rank:]
    shifts = (
        torch.rand(len(planes), rank, dtype=x.dtype) if m._random_samples is None else m._random_samples.view(-1, rank)
    )
    counts = m.output_size or [int(size * ratio) for size, ratio in zip(sizes, m.output_ratio, strict=True)]
    found = []
    for plane, shift in zip(planes, (shifts.flip(-1) if rank == 2 else shifts).tolist(), strict=True):
        taps = []
        for size, kernel, count, u in zip(sizes, m.kernel_size, counts, shift, strict=True):
            step = (size - kernel) / max(count - 1, 1)
            begins = [int((at + u) * step) - int(u * step) for at in range(count - 1)] + [size - kernel]
            taps.append([list(range(begin, begin + kernel)) for begin in begins])
        result = _largest(m, plane, taps)
        found.append(result if m.return_indices else (result,))
    results = tuple(torch.stack(column).view(*x.shape[:-rank], *counts) for column in zip(*found, strict=True))
    return results if m.return_indices else results[0]


def _distinct(t: Maker, *shape: int) -> Tensor:
    """No two values of a plane are equal even in bfloat16, so that the index of a maximum is defined."""
    count = math.prod(shape)
    planes = [torch.randperm(min(count, 240)) for _ in range(math.ceil(count / 240))]
    return t.of((torch.cat(planes)[:count].view(shape) - min(count, 240) // 2) / 32)


def _unpool_samples(t: Maker, rank: int) -> dict[str, Sample]:
    def with_indices(*shape: int, room: int) -> tuple[Tensor, Tensor]:
        chosen = torch.rand(*shape[:-rank], room).argsort(-1)[..., : math.prod(shape[-rank:])]
        return t(*shape), chosen.reshape(shape).to(t.device)

    return {
        "default": sample(call(2), *with_indices(2, 3, *[2] * rank, room=4**rank)),
        "options_no_batch": sample(
            call(3, stride=2, padding=1), *with_indices(1, *[2] * rank, room=4**rank), output_size=[4] * rank
        ),
    }


def _family(rank: int) -> list[ModuleInfo]:
    sizes = _SIZES[:rank]
    odd = (3, 2, 2)[:rank]

    def named(kind: str, reference: Any, samples: Any, errors: Any = None, **options: Any) -> ModuleInfo:
        return entry(getattr(nn, f"{kind}{rank}d"), functools.partial(reference, rank), samples, errors, **options)

    def too_much_padding(t: Maker) -> list[Any]:
        return [refuses("padding", call(2, padding=2), call(t(1, 1, *sizes)), RuntimeError, "at most half")]

    def averages(t: Maker) -> dict[str, Sample]:
        return {
            "default": sample(call(odd), t(2, 3, *sizes)),
            "ceil_mode": sample(call(3, 2, ceil_mode=True), t(1, 2, *[6] * rank)),
            "padded": sample(call(3, stride=2, padding=1, ceil_mode=True), t(2, 1, *sizes)),
            "padding_left_out_no_batch": sample(call(3, padding=1, count_include_pad=False), t(2, *sizes)),
            **({"divisor": sample(call(2, divisor_override=3), t(2, 1, *sizes))} if rank > 1 else {}),
        }

    def maxima(t: Maker) -> dict[str, Sample]:
        options = {"stride": 2, "padding": 1, "dilation": 2, "return_indices": True, "ceil_mode": True}
        return {
            "default": sample(call(odd), _distinct(t, 2, 2, *sizes)),
            "options": sample(call(2, **options), _distinct(t, 2, 1, *sizes)),
            "no_batch": sample(call(2, stride=1), _distinct(t, 1, *sizes)),
        }

    def adaptive(t: Maker, **options: Any) -> dict[str, Sample]:
        return {
            "default": sample(call(1), _distinct(t, 2, 2, *sizes)),
            "uneven": sample(call((4, None, 3)[:rank], **options), _distinct(t, 2, 1, *sizes)),
            "larger_no_batch": sample(call(3), _distinct(t, 2, *[2] * rank)),
        }

    def powers(t: Maker) -> dict[str, Sample]:
        return {
            "default": sample(call(2, 2), t(2, 3, *sizes)),
            "options_no_batch": sample(call(1.5, 2, stride=1, ceil_mode=True), t(1, *sizes, low=0.25)),
        }

    def fractions(t: Maker) -> dict[str, Sample]:
        shifts = t.fixed(2, 1, rank, low=0, high=1)
        return {
            "default": sample(call(2, output_size=odd), _distinct(t, 2, 2, *sizes)),
            "ratio_no_batch": sample(call(odd, output_ratio=0.5, return_indices=True), _distinct(t, 1, *sizes)),
            "given_samples_no_batch": sample(
                call(2, output_size=2, _random_samples=shifts), _distinct(t, 2, 1, *sizes)
            ),
        }

    average_dtypes = FULL if rank == 3 else REAL  # The CPU has no avg_pool3d in half precision.
    found = [
        named("AvgPool", _average, averages, too_much_padding, dtypes=average_dtypes),
        named("MaxPool", lambda rank, m, x: _largest(m, x, _taps(m, x, rank)), maxima, too_much_padding),
        named("AdaptiveAvgPool", _adaptive_average, adaptive),
        named(
            "AdaptiveMaxPool",
            lambda rank, m, x: _largest(m, x, _adaptive_taps(m, x, rank)),
            functools.partial(adaptive, return_indices=True),
        ),
        named("LPPool", _power_sum, powers, dtypes=average_dtypes),
        named("MaxUnpool", _unpool, lambda t: _unpool_samples(t, rank)),
    ]
    if rank > 1:
        no_size = [refuses("no_size", call(2), None, ValueError, "requires specifying either")]
        found.append(
            named("FractionalMaxPool", _fractional, fractions, lambda t: no_size, dtypes=FULL, deterministic_eval=False)
        )
    return found


entries = [each for rank in (1, 2, 3) for each in _family(rank)]
