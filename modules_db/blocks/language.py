"""From token ids to a loss."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import Causal, FunctionInput, Incremental, Law, ModuleInput, randint
from modules_db.blocks._kit import WIDTH, block, take_step
from modules_db.blocks.attention import Cache, GroupedQueryAttention, PlainGroupedQueryAttention
from modules_db.blocks.feed_forward import Float32RMSNorm, PlainRMSNorm

_IGNORED = -100
_VOCABULARY = 11


class TinyDecoder(nn.Module):
    """An embedding, one layer of attention and a head."""

    norm_cls = Float32RMSNorm
    attention_cls = GroupedQueryAttention

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.norm = self.norm_cls(width)
        self.attention = self.attention_cls(width, heads=2, groups=1)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        states = self.embedding(ids)
        states = states + self.attention(self.norm(states))
        return {"logits": self.head(states), "states": states}

    def step(self, cache: Cache | None, ids: Tensor) -> tuple[Tensor, Cache]:
        states = self.embedding(ids)
        attended, cache = self.attention.step(cache, self.norm(states))
        return self.head(states + attended), cache


class PlainTinyDecoder(TinyDecoder):
    norm_cls = PlainRMSNorm
    attention_cls = PlainGroupedQueryAttention


class TokenLoss(nn.Module):
    """The mean cross entropy of the tokens that have a label. `count` is that of the whole accumulated batch."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, vocabulary)

    def total(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=_IGNORED, reduction="sum")

    def forward(self, states: Tensor, labels: Tensor, count: Tensor | None = None) -> Tensor:
        logits = self.head(states)
        total = self.total(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)
        return total / ((labels != _IGNORED).sum() if count is None else count)


class PlainTokenLoss(TokenLoss):
    def total(self, logits: Tensor, labels: Tensor) -> Tensor:
        chosen = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return ((logits.logsumexp(-1) - chosen) * (labels != _IGNORED)).sum()


def _accumulated(module: nn.Module, states: Tensor, labels: Tensor) -> Tensor:
    count = (labels != _IGNORED).sum()
    return module(states[:1], labels[:1], count) + module(states[1:], labels[1:], count)


def _loss_samples(module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **_: Any) -> Any:
    states = torch.randn(3, 4, WIDTH, dtype=dtype, device=device, requires_grad=requires_grad)
    labels = torch.randint(_VOCABULARY, (3, 4), device=device)
    labels[0, 1:] = _IGNORED
    return [ModuleInput(FunctionInput(WIDTH, _VOCABULARY), FunctionInput(states, labels))]


entries = [
    block(
        TinyDecoder,
        init=(_VOCABULARY, WIDTH),
        inputs=randint(2, 6, high=_VOCABULARY),
        twin=PlainTinyDecoder,
        laws=[Causal(dim=1), Incremental(take_step, dim=1, output="logits")],
    ),
    block(
        TokenLoss,
        module_inputs_func=_loss_samples,
        twin=PlainTokenLoss,
        laws=Law("accumulated", lambda m, states, labels: m(states, labels), _accumulated),
    ),
]
