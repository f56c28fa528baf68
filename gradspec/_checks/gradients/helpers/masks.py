"""Float masks that require grad only because a spec such as `rand` makes every float tensor do so."""

from __future__ import annotations

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._engine import GraphPass, ModuleFunction, Trial


def _is_mask(name: str, values: Tensor) -> bool:
    """Whether the values are zeros and ones, or zeros and large negative numbers, or a soft mask of that name."""
    if values.is_complex() or not values.numel():
        return False
    is_zero = values == 0
    for is_other in (values == 1, values <= -tolerances.MASK_MAGNITUDE):
        if is_zero.any() and is_other.any() and (is_zero | is_other).all():
            return True
    return "mask" in name.lower() and bool(((values >= 0) & (values <= 1)).all())


def waive_masks_without_gradient(trial: Trial, function: ModuleFunction, forward: GraphPass) -> set[tuple[int, int]]:
    """Returns the (variable, output) pairs of the masks for which backward gives no gradient at all.

    No caller trains a mask, so that is no bug. A gradient that backward does give is checked as any other, and the
    first input is never taken for a mask.
    """
    later_inputs = range(1, len(function.inputs))
    masks = [index for index in later_inputs if _is_mask(function.variables[index].name, function.values[index])]
    if not masks:
        return set()
    gradients = forward.pull([torch.ones_like(output) for output in forward.outputs])
    masks = [index for index in masks if gradients[index] is None]
    for index in masks:
        variable = function.variables[index]
        trial.waive("mask_gradient", f"{variable} is a mask, and gets no gradient", tensors=[f"gradient of {variable}"])
    return {(index, output) for index in masks for output in range(len(forward.outputs))}
