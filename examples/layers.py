"""A small library of layers, with an entry for each: `gradspec run examples/layers.py`."""

import torch
from torch import nn

from gradspec import FunctionInput, ModuleInfo, ModuleInput, randmask, randn


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class AttentionPool(nn.Module):
    """A learnt weighted mean over the positions that `keep` marks."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.score, self.dropout = nn.Linear(width, 1, bias=False), nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        shares = self.score(x).squeeze(-1).masked_fill(~keep, -torch.inf).softmax(-1)
        return (self.dropout(shares).unsqueeze(-1) * x).sum(-2)


def rms_norm_reference(module, params, x):
    return params[0] * x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + module.eps).sqrt()


entries = [
    ModuleInfo(RMSNorm, init=(8,), inputs=(randn(2, 3, 8),), reference_fn=rms_norm_reference, batch_dim=0),
    ModuleInfo(
        AttentionPool,
        samples=[
            ModuleInput(FunctionInput(4), FunctionInput(randn(2, 5, 4), keep=randmask(2, 5))),
            ModuleInput(FunctionInput(4, dropout=0.25), FunctionInput(randn(3, 5, 4), randmask(3, 5)), "dropout"),
        ],
        train_and_eval_differ=True,
        batch_dim=0,
    ),
]
