"""Blocks that treat each position alone: norms, gated layers, experts and adapters."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradspec import Law, Twin, randn
from modules_db.blocks._kit import STATES, WIDTH, block
from modules_db.blocks._plans import OwnExperts, by_hidden_units

_EPS = 1e-6


class Float32RMSNorm(nn.Module):
    """Normalises in float32 at least, whatever the dtype of its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + _EPS).rsqrt()).to(x.dtype)


class PlainRMSNorm(Float32RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + _EPS).sqrt()


class GatedMLP(nn.Module):
    """SwiGLU, with the gate's and the value's projections packed into one."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.packed = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.packed(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class PlainGatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gate(x) * self.gate(x).sigmoid() * self.up(x))


def unpacked(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    gate, up = weights["packed.weight"].chunk(2)
    return {"gate.weight": gate, "up.weight": up, "down.weight": weights["down.weight"]}


class RoutedExperts(nn.Module):
    """Each position goes to its best experts. Their weights are gathered, so no shape depends on the routing."""

    def __init__(self, width: int, experts: int, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.Parameter(torch.randn(experts, width, width) / math.sqrt(width))

    def forward(self, x: Tensor) -> Tensor:
        scores, indices = self.router(x).topk(self.chosen)
        outputs = F.gelu((x[..., None, :, None] * self.experts[indices]).sum(-2))
        return (scores.softmax(-1)[..., None] * outputs).sum(-2)


class PlainRoutedExperts(RoutedExperts):
    """Runs every expert, and gives no weight to those that were not chosen."""

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x)
        ranks = (scores[..., None, :] > scores[..., None]).sum(-1)
        shares = scores.masked_fill(ranks >= self.chosen, -math.inf).softmax(-1)
        return torch.stack([shares[..., at, None] * F.gelu(x @ each) for at, each in enumerate(self.experts)]).sum(0)


class AdaptiveNorm(nn.Module):
    """A residual branch whose shift, scale and gate come from a condition, and start at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        self.branch = nn.Linear(width, width)
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)

    def normalised(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=_EPS)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(F.silu(condition))[:, None].chunk(3, -1)
        return x + gate * self.branch(self.normalised(x) * (1 + scale) + shift)


class PlainAdaptiveNorm(AdaptiveNorm):
    def normalised(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + _EPS).sqrt()


class LoRALinear(nn.Module):
    """A frozen layer and a low-rank update that starts at zero."""

    def __init__(self, width: int, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.scale = alpha / rank
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Parameter(torch.randn(rank, width) / math.sqrt(width))
        self.up = nn.Parameter(torch.zeros(width, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * F.linear(F.linear(self.dropout(x), self.down), self.up)

    def merged(self) -> nn.Linear:
        with torch.no_grad():
            self.base.weight += self.scale * self.up @ self.down
        return self.base


class PlainLoRALinear(LoRALinear):
    def forward(self, x: Tensor) -> Tensor:
        return x @ self.base.weight.T + self.base.bias + self.dropout(x) @ (self.scale * self.up @ self.down).T


_POSITIONS_ALONE = Law("positions in any order", lambda m, x: m(x).flip(1), lambda m, x: m(x.flip(1)))

entries = [
    block(
        Float32RMSNorm,
        init=WIDTH,
        inputs=STATES,
        twin=PlainRMSNorm,
        laws=Law("odd", lambda m, x: -m(x), lambda m, x: m(-x)),
    ),
    block(
        GatedMLP,
        init=(WIDTH, 12),
        inputs=STATES,
        twin=Twin(PlainGatedMLP, weights=unpacked),
        laws=_POSITIONS_ALONE,
        parallel=by_hidden_units,
    ),
    block(
        RoutedExperts,
        init=(WIDTH, 4, 2),
        inputs=STATES,
        twin=PlainRoutedExperts,
        laws=_POSITIONS_ALONE,
        parallel=OwnExperts,
        dtypes=("float32", "float64"),  # In bfloat16, scores tie, and a tie may go to either expert.
    ),
    block(
        AdaptiveNorm,
        init=WIDTH,
        inputs=(STATES, randn(2, WIDTH)),
        twin=PlainAdaptiveNorm,
        laws=Law("an offset passes through", lambda m, x, c: m(x, c) + 3, lambda m, x, c: m(x + 3, c)),
    ),
    block(
        LoRALinear,
        init=(WIDTH, 2, 4.0, 0.25),
        inputs=STATES,
        twin=PlainLoRALinear,
        laws=Law("merged", lambda m, x: m(x), lambda m, x: m.merged()(x)),
        train_and_eval_differ=True,
    ),
]
