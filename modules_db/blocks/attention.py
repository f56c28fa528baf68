"""Attention: grouped queries with rotary positions, sliding windows, a padded memory, and a linear kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import Causal, FunctionInput, Incremental, Law, ModuleInput, Padding
from modules_db.blocks._kit import STATES, WIDTH, block, real_positions, take_step
from modules_db.blocks._plans import by_heads

_BASE = 100.0
#: The number of positions so far, and their keys and values.
Cache = tuple[int, Tensor, Tensor]


def _angles(x: Tensor, start: int) -> Tensor:
    """Positions by pairs of channels, in float32 at least."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    pairs = x.shape[-1] // 2
    rates = _BASE ** (-torch.arange(pairs, device=x.device, dtype=dtype) / pairs)
    return (start + torch.arange(x.shape[-2], device=x.device, dtype=dtype))[:, None] * rates


def rotate(x: Tensor, start: int = 0) -> Tensor:
    angles = _angles(x, start).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


def rotate_by_matrix(x: Tensor) -> Tensor:
    angles = _angles(x, 0)
    matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    pairs = torch.stack(x.chunk(2, -1), -1)
    return torch.cat((matrices * pairs[..., None, :]).sum(-1).unbind(-1), -1).to(x.dtype)


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _merged(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _weighted_mean(query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor) -> Tensor:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    return scores.masked_fill(~is_visible, -math.inf).softmax(-1) @ value


def _ages(queries: int, keys: int, device: torch.device) -> Tensor:
    """How far each key lies before each query, where the queries are the last positions."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


class RotaryPositions(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return rotate(x)

    def step(self, start: int | None, x: Tensor) -> tuple[Tensor, int]:
        return rotate(x, start or 0), (start or 0) + x.shape[-2]


class PlainRotaryPositions(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return rotate_by_matrix(x)


class GroupedQueryAttention(nn.Module):
    """Causal, with rotary positions and a cache. With `window`, a query sees that many positions."""

    def __init__(self, width: int, heads: int, groups: int, window: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.groups = groups
        self.window = window
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width // heads * groups, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.step(None, x)[0]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, value = self.key_value(x).chunk(2, -1)
        return _heads(self.query(x), self.heads), _heads(key, self.groups), _heads(value, self.groups)

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        ages = _ages(queries, keys, device)
        return ages >= 0 if self.window is None else (ages >= 0) & (ages < self.window)

    def step(self, cache: Cache | None, x: Tensor) -> tuple[Tensor, Cache]:
        start = 0 if cache is None else cache[0]
        query, key, value = self.project(x)
        key = rotate(key, start)
        if cache is not None:
            key = torch.cat([cache[1], key], 2)
            value = torch.cat([cache[2], value], 2)
        shared = self.heads // self.groups
        mixed = F.scaled_dot_product_attention(
            rotate(query, start),
            key.repeat_interleave(shared, 1),
            value.repeat_interleave(shared, 1),
            self.visible(x.shape[1], key.shape[2], x.device),
        )
        oldest = 0 if self.window is None else -self.window
        return self.out(_merged(mixed)), (start + x.shape[1], key[:, :, oldest:], value[:, :, oldest:])


class PlainGroupedQueryAttention(GroupedQueryAttention):
    """One head at a time."""

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x)
        query = rotate_by_matrix(query)
        key = rotate_by_matrix(key)
        is_visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        if self.window is not None:
            is_visible = is_visible.triu(1 - self.window)
        groups = [head * self.groups // self.heads for head in range(self.heads)]
        mixed = [
            _weighted_mean(query[:, head], key[:, group], value[:, group], is_visible)
            for head, group in enumerate(groups)
        ]
        return self.out(torch.cat(mixed, -1))


class SlidingWindowAttention(GroupedQueryAttention):
    def __init__(self, width: int, window: int) -> None:
        super().__init__(width, heads=2, groups=2, window=window)


class PlainSlidingWindowAttention(PlainGroupedQueryAttention, SlidingWindowAttention):
    pass


class CrossAttention(nn.Module):
    """`mask` is true at the real positions of the memory."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_visible)

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        key, value = self.key_value(memory).chunk(2, -1)
        query = _heads(self.query(x), self.heads)
        return _merged(self.attend(query, _heads(key, self.heads), _heads(value, self.heads), mask[:, None, None]))


class PlainCrossAttention(CrossAttention):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor) -> Tensor:
        return _weighted_mean(query, key, value, is_visible)


class LinearAttention(nn.Module):
    """Causal attention with a positive feature map in place of the softmax, so its state has a fixed size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, 3 * width)

    def features(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.projection(x).chunk(3, -1)
        # A last channel of ones makes the normaliser one more column of the values.
        return 1 + query.square(), 1 + key.square(), F.pad(value, (0, 1), value=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.step(None, x)[0]

    def step(self, state: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = self.features(x)
        sums = (key[..., None] * value[..., None, :]).cumsum(1)
        if state is not None:
            sums = sums + state
        mixed = (query[..., None] * sums).sum(-2)
        return mixed[..., :-1] / mixed[..., -1:], sums[:, -1:]


class PlainLinearAttention(LinearAttention):
    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.features(x)
        mixed = (query @ key.mT).tril() @ value
        return mixed[..., :-1] / mixed[..., -1:]


_DECODES = [Causal(dim=1), Incremental(take_step, dim=1)]
_SHUFFLED = [3, 0, 4, 1, 2]


def _cross_attention_samples(module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **_: Any) -> Any:
    x = torch.randn(2, 3, WIDTH, dtype=dtype, device=device, requires_grad=requires_grad)
    memory = torch.randn(2, 5, WIDTH, dtype=dtype, device=device, requires_grad=requires_grad)
    return [ModuleInput(FunctionInput(WIDTH, 2), FunctionInput(x, memory, real_positions(5, 5, 2).to(device)))]


entries = [
    block(
        RotaryPositions,
        inputs=STATES,
        twin=PlainRotaryPositions,
        dynamic_axes={"x": 1},
        laws=[*_DECODES, Law("keeps lengths", lambda m, x: m(x).norm(dim=-1), lambda m, x: x.norm(dim=-1))],
    ),
    block(
        GroupedQueryAttention,
        init=(WIDTH, 4, 2),
        inputs=STATES,
        twin=PlainGroupedQueryAttention,
        dynamic_axes={"x": 1},
        laws=_DECODES,
        parallel=by_heads,
    ),
    block(SlidingWindowAttention, init=(WIDTH, 3), inputs=STATES, twin=PlainSlidingWindowAttention, laws=_DECODES),
    block(
        CrossAttention,
        module_inputs_func=_cross_attention_samples,
        twin=PlainCrossAttention,
        laws=[
            Padding("mask", dim=1),
            Law(
                "memory has no order",
                lambda m, x, memory, mask: m(x, memory, mask),
                lambda m, x, memory, mask: m(x, memory[:, _SHUFFLED], mask[:, _SHUFFLED]),
            ),
        ],
    ),
    block(LinearAttention, init=WIDTH, inputs=STATES, twin=PlainLinearAttention, dynamic_axes={"x": 1}, laws=_DECODES),
]
