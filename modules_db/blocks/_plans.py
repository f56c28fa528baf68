"""How the blocks are sharded: two with DTensor, and one with collectives of its own."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def _deal_halves(packed: nn.Linear, ranks: int) -> None:
    """Orders the rows of two packed projections so that each rank's piece has its part of both."""
    weight = packed.weight.detach().unflatten(0, (2, ranks, -1))
    packed.weight = nn.Parameter(weight.transpose(0, 1).flatten(0, 2))


def _columns_then_rows(module: nn.Module, mesh: Any, columns: list[str], rows: str) -> nn.Module:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(module, mesh, {name: ColwiseParallel() for name in columns} | {rows: RowwiseParallel()})


def by_heads(attention: Any, mesh: Any) -> nn.Module:
    _deal_halves(attention.key_value, mesh.size())
    attention.heads //= mesh.size()
    attention.groups //= mesh.size()
    return _columns_then_rows(attention, mesh, ["query", "key_value"], "out")


def by_hidden_units(mlp: Any, mesh: Any) -> nn.Module:
    _deal_halves(mlp.packed, mesh.size())
    return _columns_then_rows(mlp, mesh, ["packed"], "down")


def _summed(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent, None


class OwnExperts(nn.Module):
    """Each rank routes every position, and runs the experts that it holds."""

    def __init__(self, whole: Any, mesh: Any) -> None:
        super().__init__()
        self.group = mesh.get_group()
        self.chosen = whole.chosen
        self.router = whole.router
        self.experts = nn.Parameter(whole.experts.detach().chunk(mesh.size())[mesh.get_local_rank()].clone())
        self.first = mesh.get_local_rank() * len(self.experts)

    def _used_by_all(self, x: Tensor) -> Tensor:
        """Each rank's experts give only a part of its gradient."""
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: _summed(gradient, self.group))
        return x

    def forward(self, x: Tensor) -> Tensor:
        scores, indices = self.router(x).topk(self.chosen)
        own = (indices - self.first).clamp(0, len(self.experts) - 1)
        shares = self._used_by_all(scores.softmax(-1)) * (own == indices - self.first)
        outputs = F.gelu((self._used_by_all(x)[..., None, :, None] * self.experts[own]).sum(-2))
        return _SumOverRanks.apply((shares[..., None] * outputs).sum(-2), self.group)
