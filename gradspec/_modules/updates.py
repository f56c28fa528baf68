"""Changes a module's weights in place, as training does."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradspec._core.dtypes import is_inexact
from gradspec._core.rng import generator
from gradspec._core.tensors import dense, is_plain, largest, overlaps

# A step of descent moves the element with the largest gradient this far: enough to show, and too little to diverge.
_LEARNING_RATE = 0.02
# How far a long training moves a weight, as a share of its size.
_LEAST_DRIFT = 0.05
_MOST_DRIFT = 0.25


@torch.no_grad()
def update_weights(module: nn.Module, change_of: Callable[[nn.Parameter], Tensor | None]) -> None:
    """Adds `change_of(parameter)` to each parameter for which that is not None.

    As with an optimizer, the parameters keep their identity and their version counters advance.
    """
    for parameter in module.parameters():
        change = change_of(parameter)
        if change is not None:
            parameter.add_(change)


def descend(module: nn.Module) -> None:
    """Takes a step against `.grad`, of one size for each tensor, so that no tiny or huge gradient spoils it."""

    def change_of(parameter: nn.Parameter) -> Tensor | None:
        if parameter.grad is None or not is_plain(parameter):
            return None
        gradient = dense(parameter.grad).nan_to_num(0.0, 0.0, 0.0)
        return gradient.div_(largest(gradient) or 1.0).mul_(-_LEARNING_RATE)

    update_weights(module, change_of)


def retrain(module: nn.Module, seed: int) -> None:
    """Moves every trainable weight by a random share of its size, as a long training would."""
    source = generator(seed, "retrain")

    def change_of(parameter: nn.Parameter) -> Tensor | None:
        is_movable = is_inexact(parameter.dtype) and is_plain(parameter) and not overlaps(parameter)
        if not parameter.requires_grad or not is_movable:
            return None
        shares = torch.empty(parameter.shape, device="cpu").uniform_(_LEAST_DRIFT, _MOST_DRIFT, generator=source)
        return shares.to(parameter.device) * torch.where(parameter == 0, 1, parameter)

    update_weights(module, change_of)
