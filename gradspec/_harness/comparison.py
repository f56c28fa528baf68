"""Compares two observations. Before it blames, it measures how far rounding alone moves each tensor."""

from __future__ import annotations

import contextlib
import math

import attrs
import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing
from gradspec._core.calls import call_tensors
from gradspec._core.compare import Sides, Tolerance, leaf_difference, relative_bound, scale_of
from gradspec._core.dtypes import epsilon, is_inexact, widest
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NoVerdict
from gradspec._core.tensors import dense, largest
from gradspec._harness.observation import GRADIENT, OUTPUT, SECOND_ORDER, Key, Observation

_MOST_LINES = 4
_LOOSE, _HALF_PRECISION = 0.2, 1e-4
# Rounds of (relative shake in eps, runs, how many times the measured movement is allowed).
# The second finds the kinks that lie within rounding of the sample.
_SHAKES = ((1, 4, 4.0), (4, 12, 1.5))


@attrs.define
class _Judge:
    actual: Observation
    expected: Observation
    sides: Sides
    precision: torch.dtype
    extra: Tolerance | None
    exact_dtype: bool
    slack: dict[Key, float] = attrs.Factory(dict)

    def _loudest_gradient(self) -> float:
        """A gradient that cancels to zero keeps the rounding of the terms that cancelled."""
        gradients = self.expected.tensors(GRADIENT, SECOND_ORDER).values()
        outputs = [scale_of(each) for each in self.expected.tensors(OUTPUT).values() if is_inexact(each.dtype)]
        given = [each for each in call_tensors(self.expected.arguments) if each.device.type == "cpu"]
        inputs = [scale_of(dense(each.detach())) for each in given if is_inexact(each.dtype)]
        return max([*map(scale_of, gradients), max(outputs, default=0.0) / max([1.0, *inputs])])

    def allowance(self, key: Key, expected: Tensor) -> Tolerance:
        if not is_inexact(expected.dtype):
            return Tolerance().widened(self.extra)
        dtype = max(expected.dtype, self.precision, key=epsilon)
        bound = relative_bound(dtype)
        floor = 2 * epsilon(dtype) * self._loudest_gradient() if key[0] in (GRADIENT, SECOND_ORDER) else 0.0
        atol = bound * scale_of(expected) + floor + self.slack.get(key, 0.0) + torch.finfo(dtype).tiny * bound
        return Tolerance(atol, bound).widened(self.extra)

    def line(self, key: Key) -> str | None:
        label, expected = self.expected.parts[key]
        if key not in self.actual.parts:
            return f"{label} is missing: only {self.sides[1]} has it"
        actual = self.actual.parts[key].value
        if not self.exact_dtype and isinstance(actual, Tensor) and isinstance(expected, Tensor):
            actual, expected = _within_range(actual, expected)
        return leaf_difference(
            label, actual, expected, lambda _, tensor: self.allowance(key, tensor), self.sides, self.exact_dtype
        )

    def lines(self, keys: list[Key]) -> dict[Key, str]:
        return {key: line for key in keys if (line := self.line(key))}

    def find_narrowing(self) -> None:
        assert self.expected.shaken is not None
        with contextlib.suppress(CheckFailed, NoVerdict), FindNarrowing(self.precision) as found:
            self.expected.shaken(0.0, 0)
        self.precision = found.coarsest

    def shake(self, keys: list[Key], amount: float, runs: int, factor: float) -> None:
        assert self.expected.shaken is not None
        for run in range(runs):
            try:
                moved = self.expected.shaken(amount * epsilon(self.precision), run).parts
            except (CheckFailed, NoVerdict):  # The shake left the module's domain.
                continue
            for key in keys:
                before, after = self.expected.parts[key].value, moved[key].value if key in moved else None
                if after is not None and _alike(before, after) and is_inexact(before.dtype):
                    self.slack[key] = max(self.slack.get(key, 0.0), factor * largest(_gap(after, before)))


def _alike(first: object, second: object) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape


def _gap(first: Tensor, second: Tensor) -> Tensor:
    common = torch.promote_types(first.dtype, second.dtype)
    wide = widest(common) if is_inexact(common) else torch.float64
    return (first.to(wide) - second.to(wide)).abs()


def _within_range(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """What the narrow dtype cannot hold is no fault, and the lowest float of any dtype is a mask."""
    if not (actual.is_floating_point() and expected.is_floating_point()) or actual.dtype == expected.dtype:
        return actual, expected
    limits = torch.finfo(max(actual.dtype, expected.dtype, key=epsilon))
    first, second = (side.clamp(min=limits.min).masked_fill(side > limits.max, math.inf) for side in (actual, expected))
    return first, second


def compare(
    actual: Observation,
    expected: Observation,
    sides: Sides,
    precision: torch.dtype,
    extra: Tolerance | None = None,
    exact_dtype: bool = True,
) -> list[str]:
    """Raises CheckFailed unless `actual` has every part of `expected`, up to rounding. Returns notes."""
    if not expected.parts:
        raise NotApplicable("the module returns nothing to compare")
    got, wanted = actual.of_kind(OUTPUT), expected.of_kind(OUTPUT)
    if wanted and got.keys() != wanted.keys():
        first, second = (", ".join(part.label for part in side.values()) or "nothing" for side in (got, wanted))
        raise CheckFailed(f"the output differs in structure: {sides[0]} has {first}; {sides[1]} has {second}")
    judge = _Judge(actual, expected, sides, precision if is_inexact(precision) else torch.float64, extra, exact_dtype)
    wrong = judge.lines(list(expected.parts))
    if wrong and expected.shaken is not None:
        judge.find_narrowing()
        for shake in _SHAKES:
            if wrong := judge.lines(list(wrong)):
                judge.shake(list(wrong), *shake)
        wrong = judge.lines(list(wrong))
    if wrong:
        raise _failure(judge, wrong)
    parts = expected.parts
    # A result that cancels to zero is all rounding, and is rightly held to no more than that.
    residue = 1e3 * epsilon(judge.precision)
    loose = [
        parts[key].label
        for key, slack in judge.slack.items()
        if slack > max(_LOOSE * scale_of(parts[key].value), residue)
    ]
    if not loose:
        return []
    doubt = f"{loose[0]} differs, but rounding alone moves it as far (a kink or a tie?)"
    if epsilon(judge.precision) > _HALF_PRECISION:  # There, some unit of any network is within rounding of a kink.
        return [doubt]
    raise Inconclusive(f"{doubt}; choose a sample away from it")


def _failure(judge: _Judge, wrong: dict[Key, str]) -> CheckFailed:
    failure = CheckFailed("\n".join(list(wrong.values())[:_MOST_LINES]))
    if rest := [judge.expected.parts[key].label for key in list(wrong)[_MOST_LINES:]]:
        failure.add_line(f"also: {', '.join(rest[:8])}{', ...' if rest[8:] else ''}")
    key = next(iter(wrong))
    (label, expected), actual = judge.expected.parts[key], judge.actual.parts.get(key, (None, None))[1]
    if actual is not None and _alike(actual, expected) and expected.numel():
        gap, allowed = _gap(actual, expected), judge.allowance(key, expected)
        right = (actual == expected) | (actual.isnan() & expected.isnan()) | (gap <= allowed.atol)
        failure.error_map = error_map(label, gap.masked_fill(right, 0))
    return failure
