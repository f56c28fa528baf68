"""Larger, smaller and shifted values of an input, inside the range that it is meant for."""

from __future__ import annotations

import math

from torch import Tensor

from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._spec.tensor_specs import declared_range


def valid_range(tensor: Tensor) -> tuple[float, float]:
    """The declared one. Without that, values of one sign keep it, and those from 0 to 1 may be probabilities."""
    if declared := declared_range(tensor):
        return declared
    low = tensor.detach().real.min().item()
    high = tensor.detach().real.max().item()
    if low >= 0:
        return 0.0, 1.0 if high <= 1 else math.inf
    return -math.inf, 0.0 if high <= 0 else math.inf


def rescaled(tensor: Tensor, factor: float, shift: float = 0.0) -> Tensor | None:
    """`tensor * factor + shift` as a new leaf, or None if that leaves its range."""
    if not is_plain(tensor) or not is_inexact(tensor.dtype) or not tensor.numel():
        return None
    low, high = valid_range(tensor)
    values = tensor.detach() * factor + shift
    if not (low <= values.real.min().item() and values.real.max().item() <= high):
        return None
    return values.requires_grad_(tensor.requires_grad)
