"""Losses that compare tensors element by element, or by distance."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import CustomGradient, ModuleInfo
from modules_db._kit import NO_FLOAT16, Maker, Reference, Sample, call, entry, refuses, sample, takes
from modules_db.activations import relu, sigmoid
from modules_db.linear import cosine, distance

Inputs = Callable[[Maker, tuple[int, ...]], tuple[Any, ...]]


def reduced(m: Any, losses: Tensor) -> Tensor:
    return {"none": losses, "sum": losses.sum()}.get(m.reduction, losses.sum() / losses.numel())


def unreduced(module_cls: Any) -> dict[str, Any]:
    """In the old spelling where there is one, so that some sample uses it."""
    return {"size_average": False, "reduce": False} if takes(module_cls, "reduce") else {"reduction": "none"}


def loss(
    module_cls: Any,
    each: Reference,
    inputs: Inputs = lambda t, shape: (t(*shape), t(*shape)),
    options: Callable[[Maker], dict[str, Any]] = lambda t: {},
    more: Callable[[Maker], dict[str, Sample]] = lambda t: {},
    **flags: Any,
) -> ModuleInfo:
    """One sample for each reduction. `options` go with inputs of shape (4, 5)."""

    def samples(t: Maker) -> dict[str, Sample]:
        return {
            "default": sample(call(), *inputs(t, (3, 5))),
            "options_none": sample(call(**options(t), **unreduced(module_cls)), *inputs(t, (4, 5))),
            "sum_no_batch": sample(call(reduction="sum"), *inputs(t, (5,))),
            **more(t),
        }

    return entry(module_cls, lambda m, *args: reduced(m, each(m, *args)), samples, **flags)


def _weighted(m: Any, losses: Tensor) -> Tensor:
    return losses if m.weight is None else losses * m.weight


def _binary(x: Tensor, y: Tensor, positive: Any = None) -> Tensor:
    return -((1 if positive is None else positive) * y * x.log() + (1 - y) * (1 - x).log())


def _smooth(gap: Tensor, width: float) -> Tensor:
    return torch.where(gap.abs() < width, gap * gap / (2 * width), gap.abs() - width / 2)


def _poisson(m: nn.PoissonNLLLoss, x: Tensor, y: Tensor) -> Tensor:
    losses = x.exp() - y * x if m.log_input else x - y * (x + m.eps).log()
    return losses + torch.where(y > 1, y * y.log() - y + (2 * math.pi * y).log() / 2, 0) if m.full else losses


def _gaussian(m: nn.GaussianNLLLoss, x: Tensor, y: Tensor, variance: Tensor) -> Tensor:
    variance = (variance if variance.dim() == x.dim() else variance[..., None]).clamp(min=m.eps)
    return (variance.log() + (x - y) ** 2 / variance + m.full * math.log(2 * math.pi)) / 2


def _divergence(m: nn.KLDivLoss, x: Tensor, y: Tensor) -> Tensor:
    losses = y.exp() * (y - x) if m.log_target else y * (y.log() - x)
    return losses * (x.numel() / len(x) if m.reduction == "batchmean" else 1)


def _triplet(m: Any, measure: Callable[[Tensor, Tensor], Tensor], anchor: Tensor, near: Tensor, far: Tensor) -> Tensor:
    apart = torch.minimum(measure(anchor, far), measure(near, far)) if m.swap else measure(anchor, far)
    return relu(m.margin + measure(anchor, near) - apart)


def _squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return ((first - second) ** 2).sum(-1)


def _cosine_embedding(m: nn.CosineEmbeddingLoss, first: Tensor, second: Tensor, sign: Tensor) -> Tensor:
    alike = cosine(first, second, -1, 1e-12)
    return torch.where(sign == 1, 1 - alike, relu(alike - m.margin))


def _probabilities(t: Maker, shape: tuple[int, ...]) -> Tensor:
    return t(*shape, low=0.1, high=0.9)


def _three(t: Maker, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return t(*shape), t(*shape), t(*shape)


def _class_weights(t: Maker) -> dict[str, Any]:
    return {"weight": t.fixed(5, low=0.5)}


_CLAMPED = CustomGradient(wrt="var", reason="the variance is clamped to eps outside autograd")

entries = [
    loss(nn.L1Loss, lambda m, x, y: (x - y).abs(), more=lambda t: {"scalar_no_batch": sample(call(), t(), t())}),
    loss(nn.MSELoss, lambda m, x, y: (x - y) ** 2),
    loss(nn.SmoothL1Loss, lambda m, x, y: _smooth(x - y, m.beta), options=lambda t: {"beta": 0.5}, dtypes=NO_FLOAT16),
    loss(nn.HuberLoss, lambda m, x, y: m.delta * _smooth(x - y, m.delta), options=lambda t: {"delta": 0.5}),
    loss(
        nn.BCELoss,
        lambda m, x, y: _weighted(m, _binary(x, y)),
        lambda t, shape: (_probabilities(t, shape), _probabilities(t, shape).detach()),
        _class_weights,
        errors=lambda t: [
            refuses(
                "range", call(), call(t(3, low=2, high=3), t.fixed(3, low=0, high=1)), RuntimeError, "between 0 and 1"
            )
        ],
    ),
    loss(
        nn.BCEWithLogitsLoss,
        lambda m, x, y: _weighted(m, _binary(sigmoid(x), y, m.pos_weight)),
        lambda t, shape: (t(*shape), _probabilities(t, shape)),
        lambda t: {**_class_weights(t), "pos_weight": t.fixed(5, low=0.5)},
        errors=lambda t: [refuses("shapes", call(), call(t(3), t(2)), ValueError, "must be the same")],
    ),
    loss(
        nn.MultiLabelSoftMarginLoss,
        lambda m, x, y: _weighted(m, _binary(sigmoid(x), y)).mean(-1),
        lambda t, shape: (t(*shape), t.ints(2, *shape).to(t.dtype)),
        _class_weights,
    ),
    loss(nn.SoftMarginLoss, lambda m, x, y: (-y * x).exp().log1p(), lambda t, shape: (t(*shape), t.signs(*shape))),
    loss(
        nn.HingeEmbeddingLoss,
        lambda m, x, y: torch.where(y == 1, x, relu(m.margin - x)),
        lambda t, shape: (t(*shape), t.signs(*shape)),
        lambda t: {"margin": 0.5},
    ),
    loss(
        nn.MarginRankingLoss,
        lambda m, first, second, y: relu(m.margin - y * (first - second)),
        lambda t, shape: (t(*shape), t(*shape), t.signs(*shape)),
        lambda t: {"margin": 0.5},
    ),
    loss(
        nn.CosineEmbeddingLoss,
        _cosine_embedding,
        lambda t, shape: (t(*shape), t(*shape), t.signs(*shape[:-1])),
        lambda t: {"margin": -0.5},
    ),
    loss(
        nn.KLDivLoss,
        _divergence,
        lambda t, shape: (t(*shape, high=0), _probabilities(t, shape)),
        lambda t: {"log_target": True},
        lambda t: {"batchmean": sample(call(reduction="batchmean"), t(3, 5, high=0), _probabilities(t, (3, 5)))},
    ),
    loss(
        nn.PoissonNLLLoss,
        _poisson,
        lambda t, shape: (t(*shape, low=0.25), t(*shape, low=0.25, high=4)),
        lambda t: {"log_input": False, "full": True, "eps": 0.125},
    ),
    loss(
        nn.GaussianNLLLoss,
        _gaussian,
        lambda t, shape: (t(*shape), t(*shape), t(*shape, low=0.5)),
        lambda t: {"full": True},
        lambda t: {
            "clamped": Sample(
                call(eps=1.0), call(t(4, 3), t(4, 3), t(4, low=0.25, high=0.75)), custom_gradients=(_CLAMPED,)
            )
        },
        errors=lambda t: [refuses("negative", call(), call(t(3), t(3), t(3, high=-1)), ValueError, "negative")],
    ),
    loss(
        nn.TripletMarginLoss,
        lambda m, *three: _triplet(m, lambda first, second: distance(first, second, m.p, m.eps), *three),
        _three,
        lambda t: {"margin": 2.0, "p": 3.0, "eps": 0.125, "swap": True},
        errors=lambda t: [refuses("margin", call(margin=-1.0), None, ValueError, "margin")],
    ),
    loss(
        nn.TripletMarginWithDistanceLoss,
        lambda m, *three: _triplet(
            m, _squared_distance if m.swap else lambda first, second: distance(first, second, 2, 1e-6), *three
        ),
        _three,
        lambda t: {"distance_function": _squared_distance, "margin": 4.0, "swap": True},
    ),
]
