"""Linear maps, embeddings and distances."""

from __future__ import annotations

import itertools
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec import CustomGradient, skip
from modules_db._kit import REAL_AND_COMPLEX, Maker, Sample, call, entry, refuses, sample
from modules_db._windows import one_hot

_PADDING_ROW = CustomGradient(wrt="weight", reason="the row padding_idx gets no gradient")
_BY_FREQUENCY = CustomGradient(wrt="weight", reason="scale_grad_by_freq divides each row's gradient by its count")
_RENORMED = CustomGradient(wrt="weight", reason="max_norm rescales rows in place, outside autograd")
_WRITES_IN_EVAL = skip("train_eval", sample="max_norm", reason="max_norm rescales rows in eval mode too, by design")


def linear(m: Any, input: Tensor) -> Tensor:
    product = (input[..., None, :] * m.weight).sum(-1)
    return product if m.bias is None else product + m.bias


def distance(first: Tensor, second: Tensor, p: float, eps: float) -> Tensor:
    return ((first - second + eps).abs() ** p).sum(-1) ** (1 / p)


def cosine(first: Tensor, second: Tensor, dim: int, eps: float) -> Tensor:
    first, second = torch.broadcast_tensors(first, second)
    lengths = [(each * each).sum(dim).sqrt().clamp(min=eps) for each in (first, second)]
    return (first * second).sum(dim) / (lengths[0] * lengths[1])


def _bilinear(m: nn.Bilinear, first: Tensor, second: Tensor) -> Tensor:
    product = (first[..., None, :, None] * m.weight * second[..., None, None, :]).sum((-2, -1))
    return product if m.bias is None else product + m.bias


def _rows(m: Any, indices: Tensor) -> Tensor:
    table = m.weight
    if m.max_norm is not None:
        lengths = (table.abs() ** m.norm_type).sum(-1, keepdim=True) ** (1 / m.norm_type)
        table = torch.where(lengths > m.max_norm, table * m.max_norm / (lengths + 1e-7), table)
    return (one_hot(indices, m.num_embeddings, table)[..., None] * table).sum(-2)


def _bags(
    m: nn.EmbeddingBag, indices: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
) -> Tensor:
    rows = _rows(m, indices.flatten())
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    edges = list(range(0, indices.numel(), indices.shape[-1])) if offsets is None else offsets.tolist()
    edges += [] if offsets is not None and m.include_last_offset else [indices.numel()]
    bags = []
    for start, stop in itertools.pairwise(edges):
        bag = rows[
            [
                at
                for at in range(start, stop)
                if indices.flatten()[at] != (-1 if m.padding_idx is None else m.padding_idx)
            ]
        ]
        reduce = getattr(bag, "amax" if m.mode == "max" else m.mode)
        bags.append(reduce(0) if len(bag) else bag.sum(0))
    return torch.stack(bags)


def _declared(made: Sample, declaration: CustomGradient) -> Sample:
    return attrs.evolve(made, custom_gradients=(declaration,))


def _skipping_padding(m: nn.Embedding, cotangent: Tensor, indices: Tensor) -> Tensor:
    chosen = one_hot(indices.flatten(), m.num_embeddings, cotangent) * (indices.reshape(-1, 1) != m.padding_idx)
    return chosen.T @ cotangent.flatten(0, -2)


def _averaged_by_count(m: nn.Embedding, cotangent: Tensor, indices: Tensor) -> Tensor:
    chosen = one_hot(indices.flatten(), m.num_embeddings, cotangent)
    return (chosen / chosen.sum(0).clamp(min=1)).T @ cotangent.flatten(0, -2)


def _embedding_samples(t: Maker) -> dict[str, Sample]:
    repeated = t.exactly([[1, 0, 1], [4, 1, 2]])
    return {
        "default": sample(call(5, 3), t.ints(5, 2, 4)),
        "stride_0": sample(call(5, 3), t.ints(5, 1, 4).expand(3, 4)),
        "scalar_no_batch": sample(call(5, 1), t.ints(5)),
        "padding_idx": _declared(
            sample(call(5, 3, padding_idx=1), repeated), attrs.evolve(_PADDING_ROW, reference=_skipping_padding)
        ),
        "by_frequency_no_batch": _declared(
            sample(call(5, 3, scale_grad_by_freq=True), repeated),
            attrs.evolve(_BY_FREQUENCY, reference=_averaged_by_count),
        ),
        "max_norm": _declared(sample(call(5, 3, max_norm=0.25, norm_type=1.0), repeated), _RENORMED),
        "sparse": sample(call(5, 3, sparse=True), repeated),
        "frozen": sample(call(5, 3, _weight=t.fixed(5, 3), _freeze=True), t.ints(5, 3)),
    }


def _bag_samples(t: Maker) -> dict[str, Sample]:
    flat = t.exactly([3, 1, 0, 1, 4])
    repeated = t.exactly([[1, 0, 1], [4, 1, 2]])
    return {
        "default": sample(call(5, 3), t.ints(5, 2, 4)),
        # With three bags of one row, some maximum is negative for nearly all weights. XLA gets those wrong.
        "max_with_empty_bag_no_batch": sample(call(5, 3, mode="max"), flat, t.exactly([0, 1, 2, 3, 3])),
        "weighted_no_batch": sample(
            call(5, 3, mode="sum", include_last_offset=True, _weight=t.fixed(5, 3)),
            flat,
            t.exactly([0, 2, 5]),
            per_sample_weights=t(5),
        ),
        "padding_idx": sample(call(5, 3, padding_idx=1), repeated),
        "by_frequency_no_batch": _declared(sample(call(5, 3, scale_grad_by_freq=True), repeated), _BY_FREQUENCY),
        "max_norm": _declared(sample(call(5, 3, max_norm=0.25, norm_type=1.0), repeated), _RENORMED),
        "sparse": sample(call(5, 3, sparse=True, mode="sum"), repeated),
    }


entries = [
    entry(
        nn.Linear,
        linear,
        lambda t: {
            "default": sample(call(5, 3), t(2, 4, 5)),
            "keyword_no_bias": sample(call(3, 1, bias=False), input=t(4, 3)),
            "no_batch": sample(call(5, 3), t(5)),
        },
        lambda t: [refuses("features", call(5, 3), call(t(2, 4)), RuntimeError, "cannot be multiplied")],
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.LazyLinear,
        linear,
        lambda t: {"default": sample(call(3), t(2, 5)), "no_bias_no_batch": sample(call(1, bias=False), t(3))},
    ),
    entry(
        nn.Bilinear,
        _bilinear,
        lambda t: {
            "default": sample(call(3, 4, 5), t(2, 1, 3), t(2, 1, 4)),
            "no_bias_no_batch": sample(call(3, 2, 1, bias=False), t(3), t(2)),
        },
        lambda t: [
            refuses("batches", call(3, 4, 5), call(t(2, 3), t(1, 4)), RuntimeError, "batch dimensions do not match")
        ],
    ),
    entry(
        nn.Identity,
        lambda m, x: x,
        lambda t: {"default": sample(call(7, ignored=True), t(2, 3))},
        dtypes=REAL_AND_COMPLEX,
    ),
    entry(
        nn.Embedding,
        _rows,
        _embedding_samples,
        lambda t: [refuses("padding_idx", call(5, 3, padding_idx=5), None, AssertionError, "within num_embeddings")],
        skips=[_WRITES_IN_EVAL],
    ),
    entry(
        nn.EmbeddingBag,
        _bags,
        _bag_samples,
        lambda t: [refuses("no_offsets", call(5, 3), call(t.ints(5, 4)), ValueError, "offsets has to be a 1D Tensor")],
        supports_gradgrad=False,
        skips=[_WRITES_IN_EVAL],
    ),
    entry(
        nn.CosineSimilarity,
        lambda m, first, second: cosine(first, second, m.dim, m.eps),
        lambda t: {
            "default": sample(call(), t(2, 5), t(2, 5)),
            "broadcast": sample(call(dim=-1, eps=1e-3), t(2, 3, 5), t(1, 5)),
        },
    ),
    entry(
        nn.PairwiseDistance,
        lambda m, first, second: distance(first, second, m.norm, m.eps)[(..., None) if m.keepdim else ...],
        lambda t: {
            "default": sample(call(), t(2, 5), t(2, 5)),
            "options": sample(call(p=3.0, eps=0.125, keepdim=True), t(3, 4), t(3, 4)),
            "no_batch": sample(call(p=1.0), t(5), t(5)),
        },
    ),
]
