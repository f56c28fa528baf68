"""Modules that wrap others: Sequential, DataParallel, and parametrizations of a Linear's weight."""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from gradspec import CustomGradient
from modules_db._kit import FULL, Maker, Sample, call, entry, sample
from modules_db.linear import linear

_SERIES_TERMS = 40
_POWER_ITERATION = CustomGradient(
    wrt="parametrizations.weight.original", reason="the power iteration is outside autograd"
)


def weight_norm(in_features: int, out_features: int, dim: int | None = 0) -> nn.Module:
    return parametrizations.weight_norm(nn.Linear(in_features, out_features), dim=dim)  # type: ignore[arg-type]


def spectral_norm(
    in_features: int, out_features: int, n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> nn.Module:
    return parametrizations.spectral_norm(nn.Linear(in_features, out_features), "weight", n_power_iterations, eps, dim)


def orthogonal(
    in_features: int, out_features: int, orthogonal_map: str | None = None, use_trivialization: bool = True
) -> nn.Module:
    layer = nn.Linear(in_features, out_features)
    return parametrizations.orthogonal(layer, "weight", orthogonal_map, use_trivialization=use_trivialization)


def _with_weight(m: Any, weight: Tensor, x: Tensor) -> Tensor:
    return linear(types.SimpleNamespace(weight=weight, bias=m.bias), x)


def _weight_norm(m: Any, x: Tensor) -> Tensor:
    held = m.parametrizations.weight
    length = held.original0
    direction = held.original1
    squares = (
        (direction * direction).sum()
        if length.dim() == 0
        else (direction * direction).sum(1 - held[0].dim, keepdim=True)
    )
    return _with_weight(m, length * direction / squares.sqrt(), x)


def _spectral_norm(m: Any, x: Tensor) -> Tensor:
    weight = m.parametrizations.weight.original
    held = m.parametrizations.weight[0]
    matrix = weight.T if held.dim else weight
    left = held._u
    right = held._v
    for _ in range(held.n_power_iterations if m.training else 0):
        left = (matrix.detach() * right).sum(1)
        left = left / (left * left).sum().sqrt()
        right = (matrix.detach() * left[:, None]).sum(0)
        right = right / (right * right).sum().sqrt()
    return _with_weight(m, weight / (left[:, None] * matrix * right).sum(), x)


def _rotation(kind: str, tall: Tensor) -> Tensor:
    rows, columns = tall.shape
    rotation = identity = torch.eye(rows, dtype=tall.dtype)
    if kind == "householder":
        for normal in (tall.tril(-1) + identity[:, :columns]).T:
            rotation = rotation @ (identity - 2 * normal[:, None] * normal / (normal @ normal))
        return rotation[:, :columns] * tall.diagonal().detach().trunc()
    lower = tall.tril() @ identity[:columns]
    skew = lower - lower.T
    term = identity
    if kind == "cayley":
        return ((identity - skew / 2).inverse() @ (identity + skew / 2))[:, :columns]
    for power in range(1, _SERIES_TERMS):
        term = term @ skew / power
        rotation = rotation + term
    return rotation[:, :columns]


def _orthogonal(m: Any, x: Tensor) -> Tensor:
    free = m.parametrizations.weight.original
    held = m.parametrizations.weight[0]
    is_wide = free.shape[0] < free.shape[1]
    frame = _rotation(held.orthogonal_map.name, free.T if is_wide else free)
    frame = held.base @ frame if hasattr(held, "base") else frame
    return _with_weight(m, frame.T if is_wide else frame, x)


def _chain(m: Any, x: Tensor) -> Tensor:
    for layer in m:
        x = linear(layer, x) if isinstance(layer, nn.Linear) else x.tanh()
    return x


def _sequences(t: Maker) -> dict[str, Sample]:
    shared = nn.Linear(3, 3)
    return {
        "default": sample(call(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)), t(2, 5)),
        "one_layer_twice_no_batch": sample(call(OrderedDict(first=shared, squash=nn.Tanh(), again=shared)), t(3)),
    }


def _spectral_samples(t: Maker) -> dict[str, Sample]:
    declared = (_POWER_ITERATION,) if t.training else ()
    return {
        "default": Sample(call(5, 3), call(t(2, 5)), custom_gradients=declared),
        "options": Sample(call(3, 2, n_power_iterations=2, eps=1e-6, dim=1), call(t(1, 3)), custom_gradients=declared),
    }


entries = [
    entry(nn.Sequential, _chain, _sequences),
    entry(
        nn.DataParallel,
        lambda m, input: linear(m.module, input),
        lambda t: {
            "default": sample(call(nn.Linear(5, 3)), t(2, 5)),
            "keyword": sample(call(nn.Linear(3, 1), dim=1), input=t(1, 2, 3)),
        },
        # Where there is a GPU, DataParallel moves its module there, so it has no CPU cases.
        device_dtypes={"cpu": (), "xla": ()} if torch.cuda.device_count() else {"xla": torch.float32},
    ),
    entry(
        weight_norm,
        _weight_norm,
        lambda t: {
            "default": sample(call(5, 3), t(2, 5)),
            "columns": sample(call(3, 2, dim=1), t(1, 3)),
            "whole_no_batch": sample(call(3, 2, dim=None), t(3)),
        },
    ),
    entry(spectral_norm, _spectral_norm, _spectral_samples, train_and_eval_differ=True),
    entry(
        orthogonal,
        _orthogonal,
        lambda t: {
            "default": sample(call(3, 3), t(2, 3)),
            "cayley": sample(call(5, 3, "cayley"), t(2, 5)),
            "householder": sample(call(2, 3, "householder", use_trivialization=False), t(1, 2)),
        },
        dtypes=FULL,
    ),
]
