"""How far two tensors are apart, worked out on their own device."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.dtypes import epsilon, is_inexact, widest
from gradspec._core.tensors import as_real_vector, largest, peak
from gradspec._core.tolerances import Tolerance, scale_of

# The float64 copies of a whole embedding table would be several times the module.
_ELEMENTS_AT_A_TIME = 2**18


def _in_64_bits(dtype: torch.dtype) -> torch.dtype:
    """Returns complex128 for a complex dtype, and float64 for any other."""
    return widest(dtype) if is_inexact(dtype) else torch.float64


def signed_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns `actual - expected` in 64 bits.

    Equal infinities and NaN beside NaN give zero. Any other pair that is not finite gives infinity.
    """
    common = torch.promote_types(actual.dtype, expected.dtype)
    errors = actual.to(_in_64_bits(common)) - expected.to(_in_64_bits(common))
    if not is_inexact(common):  # Large integers that differ can be one float64.
        return errors.masked_fill_((errors == 0) & (actual != expected), 1.0)
    if math.isfinite(peak(errors)):
        return errors
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.masked_fill_(~errors.isfinite(), torch.inf).masked_fill_(same, 0.0)


def allowed_errors(expected: Tensor, tolerance: Tolerance) -> Tensor:
    """Returns `atol + rtol * |expected|` for each element. One that is not finite gets `atol`."""
    sizes = expected.to(_in_64_bits(expected.dtype)).abs()
    return sizes.nan_to_num_(0.0, 0.0).mul_(tolerance.rtol).add_(tolerance.atol)


def allowance_used(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> float:
    """Returns the worst error as a multiple of what its element is allowed. Above 1, the two differ."""
    if not expected.numel() or (actual.dtype == expected.dtype and torch.equal(actual, expected)):
        return 0.0
    if expected.numel() > _ELEMENTS_AT_A_TIME and actual.shape == expected.shape:
        pieces = (side.reshape(-1).split(_ELEMENTS_AT_A_TIME) for side in (actual, expected))
        return max(allowance_used(got, wanted, tolerance) for got, wanted in zip(*pieces, strict=True))
    shares = signed_errors(actual, expected).abs().div_(allowed_errors(expected, tolerance))
    return shares.masked_fill_(shares.isnan(), 0.0).max().item()  # An exact element with no tolerance gives 0 / 0.


def wrong_elements(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Tensor:
    """Returns a mask of the elements that exceed the tolerance."""
    return signed_errors(actual, expected).abs() > allowed_errors(expected, tolerance)


def within_range(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Returns two tensors of different dtypes, with both limited to the range of the narrower one.

    To overflow where the true value does not fit is no bug. And the lowest float of any dtype is a mask.
    """
    if not (actual.is_floating_point() and expected.is_floating_point()) or actual.dtype == expected.dtype:
        return actual, expected
    limits = torch.finfo(max(actual.dtype, expected.dtype, key=epsilon))
    if peak(actual) <= limits.max and peak(expected) <= limits.max:
        return actual, expected

    def limited(tensor: Tensor) -> Tensor:
        return tensor.clamp(min=limits.min).masked_fill(tensor > limits.max, math.inf)

    return limited(actual), limited(expected)


def _without_masks(tensor: Tensor) -> Tensor:
    """Returns the tensor as a real vector, with zero for mask values and for what is not finite."""
    vector = as_real_vector(tensor)
    if peak(vector) < tolerances.MASK_MAGNITUDE:
        return vector
    return vector.masked_fill(~(vector.abs() <= scale_of(tensor)), 0.0)


class ErrorSizes(NamedTuple):
    """Three sizes of one error. A unit that crosses a kink changes the first most, and the last hardly at all."""

    #: That of its worst element.
    largest: float = 0.0
    norm: float = 0.0
    #: The length of its component along the true tensor, as a wrong factor gives.
    along: float = 0.0

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor) -> ErrorSizes:
        """Returns the sizes of `actual - expected`, leaving out the elements that are not finite."""
        errors = as_real_vector(signed_errors(actual, expected)).nan_to_num_(0.0, 0.0, 0.0)
        truth = _without_masks(expected.to(widest(actual.dtype)) if actual.is_complex() else expected)
        along = abs(errors.dot(truth).item()) / (truth.norm().item() or 1.0)
        return cls(largest(errors), errors.norm().item(), along)

    @classmethod
    def of_zero(cls, expected: Tensor) -> ErrorSizes:
        """Returns the error of a result that is all zero, which is the size of the tensor itself."""
        truth = _without_masks(expected)
        norm = truth.norm().item()
        return cls(largest(truth), norm, norm)

    def at_least(self, other: ErrorSizes, factor: float = 1.0) -> ErrorSizes:
        """Returns each size, or `factor` times the other's if that is more."""
        return ErrorSizes(*(max(own, factor * theirs) for own, theirs in zip(self, other, strict=True)))
