"""What a tensor that was seen stands for, and the spec that draws others like it."""

from __future__ import annotations

import math
import re

from torch import Tensor

from gradspec._core import tolerances
from gradspec._spec.tensor_specs import TensorSpec

#: The names of arguments that nobody differentiates by.
GIVEN_DATA = re.compile(r"target|label|mask|(^|_)(gt|true|truth|rois?|b?boxes)(_|$)|time_?steps?$", re.IGNORECASE)
# A tensor with more distinct values than this is an activation, not a table of labels.
_MOST_LEVELS = 8
_VALUES_COUNTED = 4096
# Standard normal values stay below this.
_NORMAL_REACH = 6


def looks_like_mask(values: Tensor) -> bool:
    """Like an additive one. Masked scores are not."""
    is_masked = values.is_floating_point() and bool((values < -tolerances.MASK_MAGNITUDE).any())
    return is_masked and not (values.requires_grad and looks_continuous(values.detach()))


def looks_continuous(values: Tensor) -> bool:
    if not values.is_floating_point():
        return values.is_complex()
    some = values.flatten()[:: 1 + values.numel() // _VALUES_COUNTED]
    levels = some.unique().numel()
    return levels > _MOST_LEVELS or (levels == some.numel() > 1 and bool(some.frac().all()))


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Short numbers inside the range. A single value gives those from its half up to it, which keep its sign."""
    if low == high:
        low, high = sorted((low / 2, high))
    scale = 10 ** (1 - math.floor(math.log10(high - low)))
    return float(f"{math.ceil(low * scale) / scale:.12g}"), float(f"{math.floor(high * scale) / scale:.12g}")


def spec_like(tensor: Tensor) -> TensorSpec:
    """It keeps to the range of the values, unless they could be standard normal ones."""
    shape = tuple(tensor.shape)
    normal = TensorSpec("normal", shape, requires_grad=tensor.requires_grad)
    if tensor.is_complex() or not tensor.numel():
        return normal
    low, high = (each.item() for each in tensor.detach().aminmax())
    if not tensor.is_floating_point():
        return TensorSpec("integer", shape, low, high + 1)
    is_masked = low < -tolerances.MASK_MAGNITUDE or not math.isfinite(high - low)
    if is_masked or -_NORMAL_REACH < low < -1 < 1 < high < _NORMAL_REACH or low == high == 0:
        return normal
    return TensorSpec("uniform", shape, *_round_range(low, high), requires_grad=tensor.requires_grad)
