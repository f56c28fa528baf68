"""Finds weights that start at or near one value. At zeros and ones, wrong formulas agree with right ones."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._core import tolerances
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain, overlaps

#: A weight of this size or less is as good as zero. LayerScale starts at 1e-5 or 1e-6, and usual weights at 0.02.
TINY = 5e-3
# A tensor is nearly constant if its standard deviation is this share of its mean, or less.
_NEARLY_CONSTANT = 0.05
# Of random values in 16 bits, less than this share is 0, 1 or equal to its neighbour.
_REPEATS_BY_CHANCE = 0.01
# A row or a column is near one value if it spans this share of the tensor's range. A short one may do so by chance.
_NARROW_LINE = 0.005
_SHORTEST_LINE = 4


def _is_near_one_value(mean: float, mean_square: float) -> bool:
    """Whether values with these moments are all tiny or nearly constant."""
    variance = mean_square - mean**2
    return mean_square < TINY**2 or variance <= (_NEARLY_CONSTANT * mean) ** 2


def _has_narrow_line(values: Tensor) -> bool:
    """Whether some row or column is near one value."""
    if values.dim() < 2:
        return False
    matrix = values.flatten(1)
    for axis in (0, 1):
        if matrix.shape[axis] >= _SHORTEST_LINE:
            lowest = matrix.amin(axis)
            highest = matrix.amax(axis)
            if ((highest - lowest) < _NARROW_LINE * (highest.max() - lowest.min())).any():
                return True
    return False


def _has_degenerate_part(values: Tensor) -> bool:
    """Whether part of a tensor is constant, as the gate's rows of a packed projection or a forget gate's bias are."""
    flat = values.flatten()
    repeats = (flat[1:] == flat[:-1]).count_nonzero() + (flat == 0).count_nonzero() + (flat == 1).count_nonzero()
    return bool(repeats > _REPEATS_BY_CHANCE * len(flat)) or _has_narrow_line(values)


def _is_degenerate(tensor: Tensor) -> bool:
    """Whether the tensor's values could hide a bug, and can be changed."""
    if not is_inexact(tensor.dtype) or not is_plain(tensor) or overlaps(tensor) or not tensor.numel():
        return False
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    norm = values.norm().item()
    if not norm < tolerances.AS_GOOD_AS_INFINITE:  # An additive mask, or NaN.
        return False
    is_near_one_value = _is_near_one_value(values.mean().item(), norm**2 / values.numel())
    if tensor.requires_grad:
        return is_near_one_value or _has_degenerate_part(values)
    # What is never trained may be a mask, or a constant such as a temperature. Neither hides anything.
    if values.numel() > 1:
        return is_near_one_value
    return norm < TINY or norm == 1


def degenerate_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the floating tensors of the state_dict that start at or near one value, wholly or in part."""
    found: dict[str, Tensor] = {name: tensor for name, tensor in module.named_parameters() if _is_degenerate(tensor)}
    buffers = {name: tensor for name, tensor in module.named_buffers() if _is_degenerate(tensor)}
    if buffers:
        saved = module.state_dict().keys()
        found |= {name: tensor for name, tensor in buffers.items() if name in saved}
    return found
