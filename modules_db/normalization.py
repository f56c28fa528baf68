"""Normalisation layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import FULL, Maker, Sample, call, entry, refuses, sample, takes
from modules_db.convolutions import lazily


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred / ((centred * centred).mean(tuple(axes), keepdim=True) + eps).sqrt()


def _scaled(m: Any, x: Tensor, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if m.weight is None else x * m.weight[spread]
    return x if getattr(m, "bias", None) is None else x + m.bias[spread]


def layer_norm(m: Any, x: Tensor) -> Tensor:
    return _scaled(m, _standardized(x, range(-len(m.normalized_shape), 0), m.eps))


def _track(m: Any, x: Tensor, axes: Sequence[int], trailing: int) -> None:
    """Moves the running statistics toward the mean and the unbiased variance, averaged over instances."""
    mean = x.detach().mean(tuple(axes), keepdim=True)
    count = x.numel() // mean.numel()
    variance = ((x.detach() - mean) ** 2).sum(tuple(axes), keepdim=True) / (count - 1)
    share = 1 / (int(m.num_batches_tracked) + 1) if m.momentum is None else m.momentum
    for running, seen in ((m.running_mean, mean), (m.running_var, variance)):
        per_channel = seen.movedim(-trailing - 1, 0).reshape(len(running), -1).mean(1)
        running += share * (per_channel - running)


def _by_statistics(m: Any, x: Tensor, axes: Sequence[int], trailing: int) -> Tensor:
    if m.training and m.track_running_stats:
        _track(m, x, axes, trailing)
    if m.training or not m.track_running_stats:
        return _scaled(m, _standardized(x, axes, m.eps), trailing)
    spread = (..., *[None] * trailing)
    return _scaled(m, (x - m.running_mean[spread]) / (m.running_var[spread] + m.eps).sqrt(), trailing)


def _batch_norm(m: Any, x: Tensor) -> Tensor:
    return _by_statistics(m, x, [0, *range(2, x.dim())], x.dim() - 2)


def _instance_norm(rank: int, m: Any, x: Tensor) -> Tensor:
    return _by_statistics(m, x, range(-rank, 0), rank)


def _group_norm(m: nn.GroupNorm, x: Tensor) -> Tensor:
    return _scaled(m, _standardized(x.reshape(len(x), m.num_groups, -1), [-1], m.eps).view(x.shape), x.dim() - 2)


def _rms_norm(m: nn.RMSNorm, x: Tensor) -> Tensor:
    eps = torch.finfo(x.dtype).eps if m.eps is None else m.eps
    return _scaled(m, x / ((x * x).mean(tuple(range(-len(m.normalized_shape), 0)), keepdim=True) + eps).sqrt())


def _response_norm(before: int, m: Any, x: Tensor) -> Tensor:
    """`before` of the `size` neighbouring channels come before the channel itself."""
    energy = [(x[:, max(at - before, 0) : at - before + m.size] ** 2).sum(1) for at in range(x.shape[1])]
    return x / (m.k + m.alpha / m.size * torch.stack(energy, 1)) ** m.beta


def _without_bias(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Newer releases can leave the bias out."""
    return call(*args, **kwargs, **({"bias": False} if takes(module_cls, "bias") else {}))


def _batch_samples(t: Maker, module_cls: Any, rank: int) -> dict[str, Sample]:
    sizes = (5, 1, 2)[:rank]
    return {
        "default": sample(call(3), t(2, 3, *sizes)),
        "cumulative": sample(
            _without_bias(module_cls, 2, eps=0.125, momentum=None), t(5, 2, *(sizes if rank > 1 else ()))
        ),
        "plain_no_batch": sample(call(2, affine=False, track_running_stats=False), t(3, 2, *sizes)),
    }


def _instance_samples(t: Maker, module_cls: Any, rank: int, is_lazy: bool = False) -> dict[str, Sample]:
    sizes = (5, 1, 2)[:rank]
    tracking = {"eps": 0.125, "momentum": 0.25, "affine": True, "track_running_stats": True}
    return {
        "default": sample(
            call(3, **({"affine": False, "track_running_stats": False} if is_lazy else {})), t(2, 3, *sizes)
        ),
        "tracking": sample(_without_bias(module_cls, 2, **tracking), t(3, 2, *sizes)),
        "no_batch": sample(call(2, affine=True), t(2, *sizes)),
    }


def _family(rank: int) -> list[ModuleInfo]:
    batch = getattr(nn, f"BatchNorm{rank}d")
    instance = getattr(nn, f"InstanceNorm{rank}d")
    per_instance = functools.partial(_instance_norm, rank)
    options: dict[str, Any] = {"train_and_eval_differ": True}

    def wrong_rank(t: Maker) -> list[Any]:
        return [refuses("rank", call(3), call(t(3)), ValueError, "expected .*D input")]

    return [
        entry(
            batch,
            _batch_norm,
            lambda t: _batch_samples(t, batch, rank),
            wrong_rank,
            **options,
        ),
        entry(
            getattr(nn, f"LazyBatchNorm{rank}d"),
            _batch_norm,
            lambda t: lazily(_batch_samples(t, batch, rank), ["default", "cumulative", "plain_no_batch"]),
            **options,
        ),
        entry(instance, per_instance, lambda t: _instance_samples(t, instance, rank), wrong_rank, **options),
        entry(
            getattr(nn, f"LazyInstanceNorm{rank}d"),
            per_instance,
            lambda t: lazily(_instance_samples(t, instance, rank, is_lazy=True), ["default", "tracking"]),
            **options,
        ),
    ]


entries = [
    *(each for rank in (1, 2, 3) for each in _family(rank)),
    entry(
        nn.SyncBatchNorm,
        _batch_norm,
        lambda t: _batch_samples(t, nn.SyncBatchNorm, 2),
        train_and_eval_differ=True,
    ),
    entry(
        nn.GroupNorm,
        _group_norm,
        lambda t: {
            "default": sample(call(2, 4), t(2, 4, 3, 1)),
            "one_group": sample(_without_bias(nn.GroupNorm, 1, 5, eps=0.125), t(3, 5)),
            "plain": sample(call(3, 3, affine=False), t(1, 3, 5)),
        },
        lambda t: [refuses("groups", call(2, 3), None, ValueError, "divisible")],
    ),
    entry(
        nn.LayerNorm,
        layer_norm,
        lambda t: {
            "default": sample(call(5), t(2, 3, 5)),
            "no_bias": sample(call((3, 2), eps=0.125, bias=False), t(2, 1, 3, 2)),
            "plain_no_batch": sample(call(5, elementwise_affine=False), t(5)),
        },
        lambda t: [refuses("shape", call(5), call(t(2, 4)), RuntimeError, "normalized_shape")],
        supports_forward_ad=True,
    ),
    entry(
        nn.RMSNorm,
        _rms_norm,
        lambda t: {
            "default": sample(call(5), t(2, 3, 5)),
            "plain_no_batch": sample(call((3, 2), eps=0.125, elementwise_affine=False), t(3, 2)),
        },
    ),
    entry(
        nn.LocalResponseNorm,
        lambda m, x: _response_norm(m.size // 2, m, x),
        lambda t: {
            "default": sample(call(3), t(2, 4, 3)),
            "options": sample(call(2, alpha=0.5, beta=0.5, k=2.0), t(2, 3, 1, 2)),
        },
        lambda t: [refuses("rank", call(2), call(t(2, 3)), ValueError, "3D or higher")],
        dtypes=FULL,
    ),
    entry(
        nn.CrossMapLRN2d,
        lambda m, x: _response_norm(m.size // 2, m, x),
        lambda t: {
            "default": sample(call(3), t(2, 2, 3, 1)),
            "options": sample(call(3, alpha=0.5, beta=0.5, k=2.0), t(2, 5, 1, 2)),
        },
        supports_gradgrad=False,
    ),
]
