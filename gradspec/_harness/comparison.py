"""Compares two observations. Before it blames, it measures how far rounding alone moves each tensor."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing
from gradspec._core import tolerances
from gradspec._core.calls import call_tensors
from gradspec._core.differences import (
    Difference,
    Sides,
    allowance_used,
    allowed_errors,
    as_comparable,
    form_difference,
    signed_errors,
    structure_difference,
    tensor_difference,
)
from gradspec._core.dtypes import epsilon, is_half, is_inexact, widest
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NoVerdict, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_real_vector, dense, has_information, largest, peak
from gradspec._core.tolerances import Tolerance, largest_scale, residue_bound, same_algorithm, scale_of
from gradspec._harness.evidence import Evidence
from gradspec._harness.observation import BUFFER, GRADIENT, OUTPUT, SECOND_ORDER, Key, Observation, Perturbation

_MOST_LINES = 4
_MOST_NAMED = 4
_GRADIENTS = (GRADIENT, SECOND_ORDER)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if is_inexact(dtype) else torch.float64


def within_range(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """What the narrow dtype cannot hold is no fault, and the lowest float of any dtype is a mask."""
    if not (actual.is_floating_point() and expected.is_floating_point()) or actual.dtype == expected.dtype:
        return actual, expected
    limits = torch.finfo(max(actual.dtype, expected.dtype, key=epsilon))
    if peak(actual) <= limits.max and peak(expected) <= limits.max:
        return actual, expected
    first, second = (side.clamp(min=limits.min).masked_fill(side > limits.max, math.inf) for side in (actual, expected))
    return first, second


def largest_gradient(seen: Observation) -> float:
    """The size of the terms of a gradient that cancels to zero, whose rounding it keeps."""
    outputs = largest_scale(each for each in seen.outputs.values() if is_inexact(each.dtype))
    given = [each for each in call_tensors(seen.arguments) if each.device.type == "cpu" and is_inexact(each.dtype)]
    inputs = largest_scale(dense(each.detach()) for each in given)
    return max(largest_scale(seen.tensors(*_GRADIENTS).values()), outputs / max(1.0, inputs))


def telling_keys(seen: Observation) -> list[Key]:
    """The parts whose agreement can prove something. Beside outputs that are all NaN, none can."""
    outputs = {key: part.value for key, part in seen.of_kind(OUTPUT).items() if isinstance(part.value, Tensor)}
    floating = {key: each for key, each in outputs.items() if is_inexact(each.dtype)}
    if floating and not any(each.isfinite().any() for each in floating.values()):
        return []
    return [*(floating or outputs or seen.of_kind(OUTPUT, BUFFER)), *seen.of_kind(*_GRADIENTS)]


def require_same_form(actual: Observation, expected: Observation, sides: Sides, exact_dtype: bool = True) -> None:
    """Fails unless `actual` has each part of `expected`, of the same type, shape and dtype."""
    got = actual.of_kind(OUTPUT)
    wanted = expected.of_kind(OUTPUT)
    if wanted and got.keys() != wanted.keys():
        labels = [[part.label for part in side.values()] for side in (got, wanted)]
        raise structure_difference("the output", labels[0], labels[1], sides).as_failure()
    for key, (label, value) in expected.parts.items():
        if key not in actual.parts:
            text = f"{label} is missing: only {sides[1]} has it, and {sides[0]} does not"
            raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=label)
        if found := form_difference(label, actual.parts[key].value, value, sides, exact_dtype):
            raise found.as_failure()


def _without_masks(tensor: Tensor) -> Tensor:
    """As a real vector, with zero for mask values and for what is not finite."""
    vector = as_real_vector(tensor)
    if peak(vector) < tolerances.MASK_MAGNITUDE:
        return vector
    return vector.masked_fill(~(vector.abs() <= scale_of(tensor)), 0.0)


class ErrorSizes(NamedTuple):
    """Three sizes of one error. A unit that crosses a kink changes the first most, and the last hardly at all."""

    largest: float = 0.0
    norm: float = 0.0
    #: The length of its component along the true tensor, as a wrong factor gives.
    along: float = 0.0

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor) -> ErrorSizes:
        errors = as_real_vector(signed_errors(actual, expected)).nan_to_num_(0.0, 0.0, 0.0)
        truth = _without_masks(expected.to(widest(actual.dtype)) if actual.is_complex() else expected)
        along = abs(errors.dot(truth).item()) / (truth.norm().item() or 1.0)
        return cls(largest(errors), errors.norm().item(), along)

    @classmethod
    def of_zero(cls, expected: Tensor) -> ErrorSizes:
        """The error of a result that is all zero."""
        truth = _without_masks(expected)
        norm = truth.norm().item()
        return cls(largest(truth), norm, norm)


@attrs.define
class Comparison:
    actual: Observation
    expected: Observation
    sides: Sides
    #: The dtype whose rounding is allowed.
    precision: torch.dtype = attrs.field(converter=_floating)
    #: From the user's rules.
    extra: Tolerance | None
    exact_dtype: bool
    #: The two sides of each part that is numeric.
    _pairs: dict[Key, tuple[Tensor, Tensor]] = attrs.field(factory=dict, init=False)
    #: How far rounding was seen to move a part.
    _movement: dict[Key, ErrorSizes] = attrs.field(factory=dict, init=False)
    _used: dict[Key, float] = attrs.field(factory=dict, init=False)

    def judge(self, evidence: Evidence) -> None:
        """Raises CheckFailed or Inconclusive, or adds to the evidence."""
        if not self.expected.parts:
            raise NotApplicable("the module returns nothing to compare")
        require_same_form(self.actual, self.expected, self.sides, self.exact_dtype)
        for key, (_, value) in self.expected.parts.items():
            if isinstance(wanted := as_comparable(value), Tensor):
                self._pairs[key] = within_range(as_comparable(self.actual.parts[key].value), wanted)
        wrong = self._outside_allowance(self._pairs)
        if wrong and self.expected.rerun is not None:
            wrong = self._unexplained_by_rounding(wrong, self.expected.rerun)
        if wrong:
            raise self._failure(wrong)
        for key in self._movement:
            self._require_decided(key, evidence)
        is_informative = evidence.is_informative or any(map(self._is_informative, telling_keys(self.expected)))
        evidence.record(is_informative, max(self._used.values(), default=None))

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return largest_gradient(self.expected)

    def _is_all_rounding(self, key: Key) -> bool:
        """A gradient whose terms cancel. They may share one error, which then adds up faster than any noise does."""
        if key[0] not in _GRADIENTS or key not in self._movement:
            return False
        scale = scale_of(self._pairs[key][1])
        is_negligible = scale <= residue_bound(self.precision) * self._largest_gradient
        return is_negligible and self._movement[key].largest > tolerances.LOOSEST_ALLOWANCE * scale

    def _bound(self, key: Key) -> Tolerance:
        """What is allowed besides the measured movement."""
        actual, expected = self._pairs[key]
        if not is_inexact(expected.dtype):
            return Tolerance().widened(self.extra)
        dtype = max(actual.dtype, expected.dtype, self.precision, key=epsilon)
        if not is_half(dtype) and self._is_all_rounding(key):
            return Tolerance(residue_bound(dtype) * self._largest_gradient).widened(self.extra)
        # In half precision, two eps of the largest gradient would be all of many another.
        cancels = key[0] in _GRADIENTS and (not is_half(dtype) or self.expected.rerun is None)
        return same_algorithm(expected, dtype, self._largest_gradient if cancels else 0.0).widened(self.extra)

    def _allowance(self, key: Key) -> Tolerance:
        bound = self._bound(key)
        return Tolerance(bound.atol + self._movement.get(key, ErrorSizes()).largest, bound.rtol)

    def _share_used(self, key: Key, actual: Tensor) -> float:
        expected = self._pairs[key][1]
        if actual.dtype == expected.dtype and torch.equal(actual, expected):
            return 0.0
        used = allowance_used(actual, expected, self._allowance(key))
        if key not in self._movement or used > 1:
            return used
        # What one element on a kink is allowed must not be allowed to all.
        unmeasured = allowed_errors(expected, self._bound(key)).norm().item() or sys.float_info.min
        error = ErrorSizes.of(actual, expected)
        movement = self._movement[key]
        return max(used, error.norm / (unmeasured + movement.norm), error.along / (unmeasured + movement.along))

    def _outside_allowance(self, keys: Iterable[Key]) -> list[Key]:
        for key in keys:
            self._used[key] = self._share_used(key, self._pairs[key][0])
        return [key for key in keys if self._used[key] > 1]

    def _unexplained_by_rounding(self, wrong: list[Key], rerun: Callable[[Perturbation], Observation]) -> list[Key]:
        with contextlib.suppress(CheckFailed, NoVerdict), FindNarrowing(self.precision) as narrowing:
            rerun(Perturbation(0.0))
        self.precision = narrowing.coarsest
        eps = epsilon(self.precision)
        in_backward = tolerances.BACKWARD_ROUNDING_IN_EPS * eps
        for probe in tolerances.ROUNDING_PROBES:
            wrong = self._outside_allowance(wrong)
            for number in range(probe.runs if wrong else 0):
                with contextlib.suppress(CheckFailed, NoVerdict):  # The perturbation left the module's domain.
                    moved = rerun(Perturbation(probe.size_in_eps * eps, number, in_backward))
                    self._record_movement(wrong, moved, probe.factor)
        return self._outside_allowance(wrong)

    def _record_movement(self, keys: list[Key], moved: Observation, factor: float) -> None:
        for key in keys:
            before = as_comparable(self.expected.parts[key].value)
            after = as_comparable(moved.parts[key].value) if key in moved.parts else None
            if isinstance(after, Tensor) and after.shape == before.shape and is_inexact(before.dtype):
                pairs = zip(self._movement.get(key, ErrorSizes()), ErrorSizes.of(after, before), strict=True)
                self._movement[key] = ErrorSizes(*(max(known, factor * seen) for known, seen in pairs))

    def _would_pass_zero(self, key: Key) -> bool:
        return self._share_used(key, self._pairs[key][1].nan_to_num(0.0) * 0) <= 1

    def _is_informative(self, key: Key) -> bool:
        if key not in self._pairs or not has_information(self._pairs[key][1]):
            return False
        return self._used[key] == 0 or not self._would_pass_zero(key)

    def _require_decided(self, key: Key, evidence: Evidence) -> None:
        """A result that cancels to zero is all rounding, and is rightly held to no more than that."""
        label = self.expected.parts[key].label
        scale = scale_of(self._pairs[key][1])
        if is_half(self.precision):
            is_decided = not self._would_pass_zero(key)
        else:
            residue = tolerances.RESIDUE_IN_EPS * epsilon(self.precision)
            is_decided = self._movement[key].largest <= max(tolerances.LOOSEST_ALLOWANCE * scale, residue)
        if is_decided:
            return
        size = scale if is_half(self.precision) else max(scale, self._movement[key].largest)
        if key[0] in _GRADIENTS and size <= residue_bound(self.precision) * self._largest_gradient:
            evidence.note(f"not judged, since it is no larger than its rounding: the {label}")
            return
        raise Inconclusive(
            f"{label} differs, but rounding alone moves it as far (a kink or a tie?); choose a sample away from it"
        )

    def _difference(self, key: Key) -> Difference:
        label = self.expected.parts[key].label
        found = tensor_difference(label, *self._pairs[key], self._allowance(key), self.sides)
        # If only its norm is too large, no element is beyond the measured allowance.
        found = found or tensor_difference(label, *self._pairs[key], self._bound(key), self.sides)
        assert found is not None
        kind = Kind.WRONG_GRADIENT if key[0] in _GRADIENTS else found.kind
        return attrs.evolve(found, kind=kind, allowance_used=self._used[key])

    def _failure(self, wrong: list[Key]) -> CheckFailed:
        """Gradients and buffers follow from the outputs, so where an output is wrong they are only named."""
        causes = [key for key in wrong if key[0] == OUTPUT] or wrong
        first, *others = map(self._difference, causes[:_MOST_LINES])
        failure = first.as_failure(*(each.text for each in others))
        if rest := [self.expected.parts[key].label for key in wrong if key not in causes[:_MOST_LINES]]:
            failure.details.append(f"also: {listed(rest, _MOST_NAMED)}")
        actual, expected = self._pairs[causes[0]]
        errors = signed_errors(actual, expected).abs()
        is_right = errors <= allowed_errors(expected, self._bound(causes[0]))
        failure.error_map = error_map(first.label, errors.masked_fill(is_right, 0))
        return failure
