"""A hand-written backward with a bug, and its fix: `gradspec run examples/custom_backward.py --check grad`."""

import torch
from torch import nn

from gradspec import ModuleInfo, randn


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, cotangent.mean(0)  # The bug: every row uses the bias, so this must be a sum.


class FixedAddBias(AddBias):
    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, cotangent.sum(0)


class Shift(nn.Module):
    def __init__(self, width, function):
        super().__init__()
        self.bias, self.function = nn.Parameter(torch.randn(width)), function

    def forward(self, x):
        return self.function.apply(x, self.bias)


def network(function):
    return nn.Sequential(nn.Linear(6, 6), Shift(6, function), nn.Tanh())


entries = [
    ModuleInfo(network, name="Buggy", init=(AddBias,), inputs=(randn(4, 6),)),
    ModuleInfo(network, name="Fixed", init=(FixedAddBias,), inputs=(randn(4, 6),)),
]
