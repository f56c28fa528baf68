"""Losses over classes and label sequences."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from gradspec import ModuleInfo
from modules_db._kit import FULL, Maker, Sample, call, entry, refuses, sample
from modules_db._windows import one_hot
from modules_db.activations import log_softmax, relu
from modules_db.linear import linear
from modules_db.losses import loss, reduced, unreduced


def _likelihood(m: Any, log_probabilities: Tensor, target: Tensor) -> Tensor:
    scores = log_probabilities.movedim(min(1, log_probabilities.dim() - 1), -1)
    classes = scores.shape[-1]
    smoothing = getattr(m, "label_smoothing", 0.0)
    weight = 1 if m.weight is None else m.weight
    if target.is_floating_point():
        wanted = (1 - smoothing) * target.movedim(min(1, target.dim() - 1), -1) + smoothing / classes
        return reduced(m, -(weight * wanted * scores).sum(-1))
    counted = (target != (-100 if m.ignore_index is None else m.ignore_index))[..., None]
    chosen = one_hot(target, classes, scores) * counted
    losses = -(weight * ((1 - smoothing) * chosen + smoothing / classes * counted.to(scores.dtype)) * scores).sum(-1)
    return losses.sum() / (weight * chosen).sum() if m.reduction == "mean" else reduced(m, losses)


def _cross_entropy(m: Any, logits: Tensor, target: Tensor) -> Tensor:
    return _likelihood(m, log_softmax(logits, min(1, logits.dim() - 1)), target)


def _class_samples(t: Maker, module_cls: Any) -> dict[str, Sample]:
    with_ignored = t.exactly([2, 1, 0, 1, 2])
    return {
        "default": sample(call(), t(3, 5), t.ints(5, 3)),
        "weights_and_ignored": sample(call(t.fixed(3, low=0.5), ignore_index=1), t(5, 3), with_ignored),
        "spatial_none": sample(call(**unreduced(module_cls)), t(2, 3, 1, 5), t.ints(3, 2, 1, 5)),
        "sum_no_batch": sample(call(reduction="sum"), t(5), t.ints(5)),
    }


def _cross_entropy_samples(t: Maker) -> dict[str, Sample]:
    return _class_samples(t, nn.CrossEntropyLoss) | {
        "smoothed": sample(
            call(t.fixed(3, low=0.5), ignore_index=1, label_smoothing=0.25), t(4, 3), t.exactly([2, 1, 0, 2])
        ),
        "probabilities": sample(call(label_smoothing=0.25), t(3, 5), t.of(t.fixed(3, 5).softmax(-1))),
    }


def _multi_margin(m: nn.MultiMarginLoss, x: Tensor, target: Tensor) -> Tensor:
    chosen = one_hot(target, x.shape[-1], x)
    shortfall = relu(m.margin - (x * chosen).sum(-1, keepdim=True) + x) ** m.p * (1 - chosen)
    return shortfall.mean(-1) * (1 if m.weight is None else m.weight[target])


def _multi_label_margin(m: nn.MultiLabelMarginLoss, x: Tensor, target: Tensor) -> Tensor:
    listed = (target >= 0).cumprod(-1)[..., None]  # The list ends at its first -1.
    chosen = (one_hot(target, x.shape[-1], x) * listed).sum(-2)
    shortfall = relu(1 - x[..., :, None] + x[..., None, :]) * chosen[..., :, None] * (1 - chosen[..., None, :])
    return shortfall.sum((-2, -1)) / x.shape[-1]


def _label_lists(t: Maker, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    labels = torch.rand(shape).argsort(-1)
    labels[..., 2] = -1
    return t(*shape), labels.to(t.device)


def _ctc_alone(m: nn.CTCLoss, log_probabilities: Tensor, labels: list[int]) -> Tensor:
    """Sums over every path that collapses to the labels."""
    steps, classes = log_probabilities.shape
    paths = [
        path
        for path in itertools.product(range(classes), repeat=steps)
        if [label for label, _ in itertools.groupby(path) if label != m.blank] == labels
    ]
    if not paths:
        return log_probabilities.sum() * 0 + (0 if m.zero_infinity else math.inf)
    return -log_probabilities[torch.arange(steps), torch.tensor(paths)].sum(-1).exp().sum().log()


def _ctc(m: nn.CTCLoss, log_probabilities: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any) -> Tensor:
    rows = log_probabilities if log_probabilities.dim() == 3 else log_probabilities[:, None]
    steps, counts = (torch.as_tensor(each).view(-1).tolist() for each in (input_lengths, target_lengths))
    labels = (
        targets.split(counts)
        if targets.dim() == 1
        else [row[:count] for row, count in zip(targets, counts, strict=True)]
    )
    losses = torch.stack([_ctc_alone(m, rows[: steps[at], at], labels[at].tolist()) for at in range(len(steps))])
    return reduced(
        m, (losses / torch.tensor(counts) if m.reduction == "mean" else losses).view(log_probabilities.shape[1:-1])
    )


def _ctc_samples(t: Maker) -> dict[str, Sample]:
    def scores(*shape: int) -> Tensor:
        return t.of(t.fixed(*shape).log_softmax(-1))

    return {
        "default": sample(call(), scores(4, 2, 3), t.exactly([[1, 2], [2, 2]]), t.exactly([4, 3]), t.exactly([2, 1])),
        "impossible_none": sample(
            call(blank=2, reduction="none", zero_infinity=True),
            scores(3, 2, 3),
            t.exactly([0, 1, 1, 1]),
            t.exactly([3, 3]),
            t.exactly([1, 3]),
        ),
        "sum_no_batch": sample(call(reduction="sum"), scores(4, 3), t.exactly([1, 1]), t.exactly(4), t.exactly(2)),
    }


def _adaptive_softmax(m: Any, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    head = log_softmax(linear(m.head, x), -1)
    short = m.cutoffs[0]
    tails = [
        head[..., short + at, None] + log_softmax(linear(wide, linear(narrow, x)), -1)
        for at, (narrow, wide) in enumerate(m.tail)
    ]
    chosen = (torch.cat([head[..., :short], *tails], -1) * one_hot(target, m.n_classes, x)).sum(-1)
    return chosen, -chosen.mean()


def _fused(m: Any, x: Tensor, target: Tensor) -> Tensor:
    return _cross_entropy(m, linear(m.linear, x).unflatten(-1, (m.num_classes, *m.out_features)), target)


def _fused_samples(t: Maker) -> dict[str, Sample]:
    options = {"bias": True, "weight": t.fixed(3, low=0.5), "ignore_index": 1, "label_smoothing": 0.25}
    chunking = vars(nn)["LinearCrossEntropyOptions"](allow_retain_graph=True)
    return {
        "default": sample(call(4, 5), t(3, 4), t.ints(5, 3)),
        "options": sample(call(5, 3, **options), t(4, 5), t.exactly([2, 1, 0, 2])),
        "spatial_none": sample(call(4, 3, out_features=(2,), reduction="none"), t(3, 4), t.ints(3, 3, 2)),
        "sum_no_batch": sample(call(4, 5, reduction="sum"), t(4), t.ints(5)),
        "chunked": sample(call(4, 5, options=chunking), t(3, 4), t.ints(5, 3)),
    }


def _fused_entries() -> list[ModuleInfo]:
    module_cls = getattr(nn, "LinearCrossEntropyLoss", None)
    return [entry(module_cls, _fused, _fused_samples)] if module_cls else []


def _out_of_range(t: Maker) -> list[Any]:
    return [refuses("class", call(), call(t(2, 3), t.exactly([0, 3])), IndexError, "out of bounds")]


entries = [
    entry(nn.NLLLoss, _likelihood, lambda t: _class_samples(t, nn.NLLLoss), _out_of_range),
    entry(nn.NLLLoss2d, _likelihood, lambda t: _class_samples(t, nn.NLLLoss)),
    entry(nn.CrossEntropyLoss, _cross_entropy, _cross_entropy_samples, _out_of_range),
    loss(
        nn.MultiMarginLoss,
        _multi_margin,
        lambda t, shape: (t(*shape), t.ints(5, *shape[:-1])),
        lambda t: {"p": 2, "margin": 0.5, "weight": t.fixed(5, low=0.5)},
        errors=lambda t: [refuses("power", call(p=3), None, ValueError, "only p == 1 and p == 2")],
        dtypes=FULL,
        supports_gradgrad=False,
    ),
    loss(nn.MultiLabelMarginLoss, _multi_label_margin, _label_lists, dtypes=FULL, supports_gradgrad=False),
    entry(nn.CTCLoss, _ctc, _ctc_samples, dtypes=FULL, batch_dim=None, supports_gradgrad=False),
    entry(
        nn.AdaptiveLogSoftmaxWithLoss,
        _adaptive_softmax,
        lambda t: {
            "default": sample(call(4, 5, [3]), t(4, 4), t.exactly([0, 4, 2, 3])),
            "options": sample(call(4, 7, [2, 4], div_value=2.0, head_bias=True), t(3, 4), t.exactly([6, 1, 3])),
            "no_batch": sample(call(4, 5, [3]), t(4), t.exactly(4)),
        },
        lambda t: [refuses("cutoffs", call(4, 5, [3, 2]), None, ValueError, "cutoffs should be")],
    ),
    *_fused_entries(),
]
