"""Convolutions, their transposes and lazy forms, Fold and Unfold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import REAL_AND_COMPLEX, Maker, Sample, call, entry, refuses, sample
from modules_db._windows import Taps, one_hot, per_axis, positions, sliding, windows


def _with_bias(m: Any, result: Tensor) -> Tensor:
    return result if m.bias is None else result + m.bias.view(-1, *[1] * len(m.kernel_size))


def _padding(m: Any, axis: int) -> tuple[int, int]:
    if isinstance(m.padding, str):
        total = m.dilation[axis] * (m.kernel_size[axis] - 1) if m.padding == "same" else 0
        return total // 2, total - total // 2
    return m.padding[axis], m.padding[axis]


def _convolve(m: Any, x: Tensor) -> Tensor:
    rank = len(m.kernel_size)
    taps = [
        sliding(size, m.kernel_size[axis], m.stride[axis], _padding(m, axis), m.dilation[axis], mode=m.padding_mode)
        for axis, size in enumerate(x.shape[-rank:])
    ]
    patches, at = windows(x, taps)
    # Axes: group, output channel, input channel, position, tap.
    patches = patches.reshape(*x.shape[: -rank - 1], m.groups, 1, m.weight.shape[1], -1, at.shape[-1])
    weight = m.weight.reshape(m.groups, -1, m.weight.shape[1], 1, at.shape[-1])
    return _with_bias(m, (patches * weight).sum((-3, -1)).reshape(*x.shape[: -rank - 1], -1, *at.shape[:-1]))


def _scattered(patches: Tensor, sizes: Sequence[int], taps: Sequence[Taps]) -> Tensor:
    """Adds the last two axes, position and tap, into the places that `taps` name."""
    spread = one_hot(positions(sizes, taps).flatten(), math.prod(sizes), patches)
    return (patches.flatten(-2)[..., None] * spread).sum(-2).unflatten(-1, tuple(sizes))


def _convolve_transposed(m: Any, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
    rank = len(m.kernel_size)
    axes = list(zip(x.shape[-rank:], m.kernel_size, m.stride, m.padding, m.dilation, m.output_padding, strict=True))
    sizes = output_size or [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in axes]
    taps = [sliding(size, k, s, (p, p), d)[:n] for size, (n, k, s, p, d, _) in zip(sizes, axes, strict=True)]
    # Axes: group, input channel, output channel, position, tap.
    values = x.reshape(*x.shape[: -rank - 1], m.groups, -1, 1, math.prod(x.shape[-rank:]), 1)
    weight = m.weight.reshape(m.groups, -1, m.weight.shape[1], 1, math.prod(m.kernel_size))
    return _with_bias(m, _scattered((values * weight).sum(-4).flatten(-4, -3), sizes, taps))


def _patch_taps(m: Any, sizes: Sequence[int]) -> list[Taps]:
    options = (per_axis(each, 2) for each in (m.kernel_size, m.stride, m.padding, m.dilation))
    return [sliding(size, k, s, (p, p), d) for size, k, s, p, d in zip(sizes, *options, strict=True)]


def _unfold(m: nn.Unfold, x: Tensor) -> Tensor:
    return windows(x, _patch_taps(m, x.shape[-2:]))[0].flatten(-3, -2).mT.flatten(-3, -2)


def _fold(m: nn.Fold, x: Tensor) -> Tensor:
    sizes = per_axis(m.output_size, 2)
    patches = x.unflatten(-2, (-1, math.prod(per_axis(m.kernel_size, 2))))
    return _scattered(patches.mT, sizes, _patch_taps(m, sizes))


def _forward_samples(t: Maker, rank: int) -> dict[str, Sample]:
    sizes = (5, 4, 3)[:rank]
    options = {"stride": (2, 1, 2)[:rank], "padding": (1, 2, 1)[:rank], "dilation": 2, "groups": 2, "bias": False}
    return {
        "default": sample(call(3, 2, (3, 2, 1)[:rank]), t(2, 3, *sizes)),
        "options": sample(call(4, 2, 2, **options), t(2, 4, *sizes)),
        "same_circular": sample(call(1, 3, 2, padding="same", padding_mode="circular"), t(1, 1, *sizes)),
        "reflect_no_batch": sample(call(2, 1, 3, padding=1, padding_mode="reflect"), t(2, *sizes)),
    }


def _transposed_samples(t: Maker, rank: int) -> dict[str, Sample]:
    sizes = (3, 2, 2)[:rank]
    options = {"stride": 2, "padding": 1, "output_padding": (1, 0, 1)[:rank], "groups": 2, "bias": False, "dilation": 2}
    return {
        "default": sample(call(3, 2, (3, 2, 1)[:rank]), t(2, 3, *sizes)),
        "options": sample(call(4, 2, 2, **options), t(2, 4, *sizes)),
        "output_size_no_batch": sample(call(2, 1, 2, stride=2), t(2, *sizes), output_size=[2 * n + 1 for n in sizes]),
    }


def lazily(samples: dict[str, Sample], names: Sequence[str]) -> dict[str, Sample]:
    """A lazy module infers its first argument, and then is the ordinary one."""
    return {
        name: attrs.evolve(samples[name], init=call(*samples[name].init.args[1:], **samples[name].init.kwargs))
        for name in names
        if name in samples
    }


def _family(rank: int, transposed: bool) -> list[ModuleInfo]:
    name = f"Conv{'Transpose' if transposed else ''}{rank}d"
    reference, samples = (_convolve_transposed, _transposed_samples) if transposed else (_convolve, _forward_samples)
    bad_mode = refuses(
        "padding_mode",
        call(2, 2, 1, padding_mode="reflect" if transposed else "mirror"),
        None,
        ValueError,
        "padding.mode",
    )

    def errors(t: Maker) -> list[Any]:
        return [
            bad_mode,
            refuses("groups", call(3, 2, 1, groups=2), None, ValueError, "divisible by groups"),
            refuses("channels", call(3, 2, 1), call(t(1, 2, *[2] * rank)), RuntimeError, "to have 3 channels"),
        ]

    return [
        entry(
            getattr(nn, name),
            reference,
            lambda t: samples(t, rank),
            errors,
            dtypes=REAL_AND_COMPLEX,
            module_memformat_affects_out=rank == 2,
        ),
        entry(
            getattr(nn, f"Lazy{name}"),
            reference,
            lambda t: lazily(samples(t, rank), ["options", "default" if transposed else "same_circular"]),
        ),
    ]


entries = [
    *(each for transposed in (False, True) for rank in (1, 2, 3) for each in _family(rank, transposed)),
    entry(
        nn.Unfold,
        _unfold,
        lambda t: {
            "default": sample(call((2, 3)), t(2, 3, 3, 5)),
            "options_no_batch": sample(call(2, dilation=2, padding=(1, 0), stride=(2, 1)), t(1, 5, 4)),
        },
        lambda t: [refuses("small_input", call(4), call(t(1, 1, 3, 3)), RuntimeError, "sliding blocks")],
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.Fold,
        _fold,
        lambda t: {
            "default": sample(call((3, 5), (2, 3)), t(2, 12, 6)),
            "options_no_batch": sample(call((5, 4), 2, dilation=2, padding=(1, 0), stride=(2, 1)), t(4, 6)),
        },
        lambda t: [refuses("blocks", call((3, 3), 2), call(t(1, 4, 5)), RuntimeError, "sliding blocks")],
        dtypes=REAL_AND_COMPLEX,
    ),
]
