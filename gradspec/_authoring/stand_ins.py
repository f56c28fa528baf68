"""Tells what kind of tensor a recorded one is, and makes the spec that draws others like it."""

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
# Counting the distinct values sorts them, so a large tensor is only sampled.
_VALUES_COUNTED = 4096
# Standard normal values stay below this.
_NORMAL_REACH = 6


def looks_like_mask(values: Tensor) -> bool:
    """Return whether the tensor looks like an additive attention mask. Scores that were masked do not."""
    is_masked = values.is_floating_point() and bool((values < -tolerances.MASK_MAGNITUDE).any())
    return is_masked and not (values.requires_grad and looks_continuous(values.detach()))


def looks_continuous(values: Tensor) -> bool:
    """Return whether the values come from a continuous range, and not from a few levels such as 0 and 1."""
    if not values.is_floating_point():
        return values.is_complex()
    sampled = values.flatten()[:: 1 + values.numel() // _VALUES_COUNTED]
    levels = sampled.unique().numel()
    are_distinct_fractions = levels == sampled.numel() > 1 and bool(sampled.frac().all())
    return levels > _MOST_LEVELS or are_distinct_fractions


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Return short numbers just inside the range. A single value becomes the range from its half up to it."""
    if low == high:
        low, high = sorted((low / 2, high))
    scale = 10 ** (1 - math.floor(math.log10(high - low)))
    return float(f"{math.ceil(low * scale) / scale:.12g}"), float(f"{math.floor(high * scale) / scale:.12g}")


def spec_like(tensor: Tensor) -> TensorSpec:
    """Return a spec with the tensor's shape and range, or a normal one if the values could be standard normal."""
    shape = tuple(tensor.shape)
    normal = TensorSpec("normal", shape, requires_grad=tensor.requires_grad)
    if tensor.is_complex() or not tensor.numel():
        return normal
    low, high = (bound.item() for bound in tensor.detach().aminmax())
    if not tensor.is_floating_point():
        return TensorSpec("integer", shape, low, high + 1)
    is_masked = low < -tolerances.MASK_MAGNITUDE or not math.isfinite(high - low)
    could_be_normal = -_NORMAL_REACH < low < -1 and 1 < high < _NORMAL_REACH
    if is_masked or could_be_normal or low == high == 0:
        return normal
    return TensorSpec("uniform", shape, *_round_range(low, high), requires_grad=tensor.requires_grad)
