"""Compares two observations. Before it blames, it measures how far rounding alone moves each tensor."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable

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
from gradspec._core.dtypes import epsilon, is_half, is_inexact
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NoVerdict, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import dense, largest
from gradspec._core.tolerances import Tolerance, largest_scale, same_algorithm, scale_of
from gradspec._harness.evidence import Evidence
from gradspec._harness.observation import GRADIENT, OUTPUT, SECOND_ORDER, Key, Observation, Perturbation

_MOST_LINES = 4
_MOST_NAMED = 8
_GRADIENTS = (GRADIENT, SECOND_ORDER)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if is_inexact(dtype) else torch.float64


def _within_range(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """What the narrow dtype cannot hold is no fault, and the lowest float of any dtype is a mask."""
    if not (actual.is_floating_point() and expected.is_floating_point()) or actual.dtype == expected.dtype:
        return actual, expected
    limits = torch.finfo(max(actual.dtype, expected.dtype, key=epsilon))
    first, second = (side.clamp(min=limits.min).masked_fill(side > limits.max, math.inf) for side in (actual, expected))
    return first, second


def largest_gradient(seen: Observation) -> float:
    """The size of the terms of a gradient that cancels to zero, whose rounding it keeps."""
    outputs = largest_scale(each for each in seen.outputs.values() if is_inexact(each.dtype))
    given = [each for each in call_tensors(seen.arguments) if each.device.type == "cpu" and is_inexact(each.dtype)]
    inputs = largest_scale(dense(each.detach()) for each in given)
    return max(largest_scale(seen.tensors(*_GRADIENTS).values()), outputs / max(1.0, inputs))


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
    _movement: dict[Key, float] = attrs.field(factory=dict, init=False)
    _used: dict[Key, float] = attrs.field(factory=dict, init=False)

    def judge(self, evidence: Evidence) -> None:
        """Raises CheckFailed or Inconclusive, or adds to the evidence."""
        if not self.expected.parts:
            raise NotApplicable("the module returns nothing to compare")
        require_same_form(self.actual, self.expected, self.sides, self.exact_dtype)
        for key, (_, value) in self.expected.parts.items():
            if isinstance(wanted := as_comparable(value), Tensor):
                self._pairs[key] = _within_range(as_comparable(self.actual.parts[key].value), wanted)
        wrong = self._outside_allowance(self._pairs)
        if wrong and self.expected.rerun is not None:
            wrong = self._unexplained_by_rounding(wrong, self.expected.rerun)
        if wrong:
            raise self._failure(wrong)
        self._require_decided(evidence)
        evidence.record(True, max(self._used.values(), default=None))

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return largest_gradient(self.expected)

    def _allowance(self, key: Key) -> Tolerance:
        actual, expected = self._pairs[key]
        if not is_inexact(expected.dtype):
            return Tolerance().widened(self.extra)
        dtype = max(actual.dtype, expected.dtype, self.precision, key=epsilon)
        bounds = same_algorithm(expected, dtype, self._largest_gradient if key[0] in _GRADIENTS else 0.0)
        return Tolerance(bounds.atol + self._movement.get(key, 0.0), bounds.rtol).widened(self.extra)

    def _outside_allowance(self, keys: Iterable[Key]) -> list[Key]:
        for key in keys:
            actual, expected = self._pairs[key]
            is_equal = actual.dtype == expected.dtype and torch.equal(actual, expected)
            self._used[key] = 0.0 if is_equal else allowance_used(actual, expected, self._allowance(key))
        return [key for key in keys if self._used[key] > 1]

    def _unexplained_by_rounding(self, wrong: list[Key], rerun: Callable[[Perturbation], Observation]) -> list[Key]:
        with contextlib.suppress(CheckFailed, NoVerdict), FindNarrowing(self.precision) as narrowing:
            rerun(Perturbation(0.0))
        self.precision = narrowing.coarsest
        for probe in tolerances.ROUNDING_PROBES:
            wrong = self._outside_allowance(wrong)
            for number in range(probe.runs if wrong else 0):
                with contextlib.suppress(CheckFailed, NoVerdict):  # The perturbation left the module's domain.
                    moved = rerun(Perturbation(probe.size_in_eps * epsilon(self.precision), number))
                    self._record_movement(wrong, moved, probe.factor)
        return self._outside_allowance(wrong)

    def _record_movement(self, keys: list[Key], moved: Observation, factor: float) -> None:
        for key in keys:
            before = self.expected.parts[key].value
            after = moved.parts[key].value if key in moved.parts else None
            if isinstance(before, Tensor) and isinstance(after, Tensor) and after.shape == before.shape:
                movement = factor * largest(signed_errors(after, before)) if is_inexact(before.dtype) else 0.0
                self._movement[key] = max(self._movement.get(key, 0.0), movement)

    def _require_decided(self, evidence: Evidence) -> None:
        # A result that cancels to zero is all rounding, and is rightly held to no more than that.
        residue = tolerances.RESIDUE_IN_EPS * epsilon(self.precision)
        for key, movement in self._movement.items():
            if movement > max(tolerances.LOOSEST_ALLOWANCE * scale_of(self._pairs[key][1]), residue):
                doubt = (
                    f"{self.expected.parts[key].label} differs, but rounding alone moves it as far (a kink or a tie?)"
                )
                if not is_half(self.precision):
                    raise Inconclusive(f"{doubt}; choose a sample away from it")
                evidence.note(doubt)
                return

    def _difference(self, key: Key) -> Difference:
        found = tensor_difference(self.expected.parts[key].label, *self._pairs[key], self._allowance(key), self.sides)
        assert found is not None
        return attrs.evolve(found, kind=Kind.WRONG_GRADIENT) if key[0] in _GRADIENTS else found

    def _failure(self, wrong: list[Key]) -> CheckFailed:
        first, *others = map(self._difference, wrong[:_MOST_LINES])
        failure = first.as_failure(*(each.text for each in others))
        if rest := [self.expected.parts[key].label for key in wrong[_MOST_LINES:]]:
            failure.details.append(f"also: {listed(rest, _MOST_NAMED)}")
        actual, expected = self._pairs[wrong[0]]
        errors = signed_errors(actual, expected).abs()
        is_right = errors <= allowed_errors(expected, self._allowance(wrong[0]))
        failure.error_map = error_map(first.label, errors.masked_fill(is_right, 0))
        return failure
