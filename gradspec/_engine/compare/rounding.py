"""An allowance that, before it blames, measures how far rounding alone moves each tensor."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import attrs
import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing
from gradspec._core import tolerances
from gradspec._core.calls import call_tensors
from gradspec._core.dtypes import epsilon, is_half, is_inexact
from gradspec._core.errors import CheckFailed, Inconclusive, NoVerdict
from gradspec._core.tensors import as_comparable, dense, has_information
from gradspec._core.tolerances import RoundingProbe, Tolerance, largest_scale, residue_bound, same_algorithm, scale_of
from gradspec._engine.compare.compare import Allowance, Pair
from gradspec._engine.compare.errors import ErrorSizes, allowance_used, allowed_errors
from gradspec._engine.compare.form import Sides
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import GRADIENT, SECOND_ORDER, Key, Observation, Perturbation, largest_input_size


def largest_gradient(seen: Observation) -> float:
    """The size of the terms of a gradient that cancels to zero, whose rounding it keeps."""
    outputs = [each for each in seen.outputs.values() if is_inexact(each.dtype)]
    places = {each.device for each in seen.outputs.values()}
    given = [each for each in call_tensors(seen.arguments) if each.device in places and is_inexact(each.dtype)]
    inputs = largest_scale(dense(each.detach()) for each in given)
    return max(largest_scale(seen.tensors(GRADIENT, SECOND_ORDER).values()), largest_scale(outputs) / max(1.0, inputs))


def coarsest_inside(seen: Observation, dtype: torch.dtype) -> torch.dtype:
    """The narrowest dtype that the step computes in, if that is narrower than `dtype`."""
    with contextlib.suppress(CheckFailed, NoVerdict), FindNarrowing(dtype) as narrowing:
        if seen.rerun is not None:
            seen.rerun(Perturbation(0.0))
    return narrowing.coarsest


def perturbed_tensors(seen: Observation, perturbation: Perturbation, pairs: Iterable[Pair]) -> dict[Key, Tensor]:
    """Of these pairs, from a rerun. There are none if the perturbation leaves the module's domain."""
    try:
        parts = seen.rerun(perturbation).parts if seen.rerun else {}
    except (CheckFailed, NoVerdict):
        return {}
    found = {pair: as_comparable(parts[pair.key].value) for pair in pairs if pair.key in parts}
    return {pair.key: each for pair, each in found.items() if getattr(each, "shape", None) == pair.expected.shape}


class Rounding(Allowance):
    def __init__(self, expected: Observation, precision: torch.dtype, by_rule: Tolerance | None) -> None:
        self._expected = expected
        #: The dtype whose rounding is allowed.
        self._precision = precision if is_inexact(precision) else torch.float64
        self._by_rule = by_rule
        #: How far rounding was seen to move a part.
        self._movement: dict[Key, ErrorSizes] = {}
        #: The values that rounding was seen to give a discrete part.
        self._flips: defaultdict[Key, list[Tensor]] = defaultdict(list)
        #: The share of the largest gradient that long sums may leave of one whose terms cancel, once that is asked.
        self._residue_of_sums = 0.0

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return largest_gradient(self._expected)

    def _residue(self, dtype: torch.dtype) -> float:
        return max(residue_bound(dtype), self._residue_of_sums) * self._largest_gradient

    def _is_all_rounding(self, pair: Pair) -> bool:
        """A gradient whose terms cancel. They may share one error, which then adds up faster than any noise does."""
        if not pair.is_gradient or pair.key not in self._movement:
            return False
        scale = scale_of(pair.expected)
        is_negligible = scale <= self._residue(self._precision)
        return is_negligible and self._movement[pair.key].largest > tolerances.LOOSEST_ALLOWANCE * scale

    def bound(self, pair: Pair) -> Tolerance:
        if pair.is_discrete:
            return Tolerance().widened(self._by_rule)
        dtype = max(pair.actual.dtype, pair.expected.dtype, self._precision, key=epsilon)
        if not is_half(dtype) and self._is_all_rounding(pair):
            return Tolerance(self._residue(dtype)).widened(self._by_rule)
        # In half precision, two eps of the largest gradient would be all of many another.
        cancels = pair.is_gradient and (not is_half(dtype) or self._expected.rerun is None)
        return same_algorithm(pair.expected, dtype, self._largest_gradient if cancels else 0.0).widened(self._by_rule)

    def _with_movement(self, pair: Pair) -> Tolerance:
        bound = self.bound(pair)
        return Tolerance(bound.atol + self._movement.get(pair.key, ErrorSizes()).largest, bound.rtol)

    def share_used(self, pair: Pair) -> float:
        used = allowance_used(pair.actual, pair.expected, self._with_movement(pair))
        if used > 1 and pair.key in self._flips:
            return used if pair.outside(self._flips[pair.key]).any() else 1.0
        if pair.key not in self._movement or used > 1:
            return used
        # What one element on a kink is allowed must not be allowed to all.
        unmeasured = allowed_errors(pair.expected, self.bound(pair)).norm().item() or sys.float_info.min
        error = ErrorSizes.of(pair.actual, pair.expected)
        movement = self._movement[pair.key]
        return max(used, error.norm / (unmeasured + movement.norm), error.along / (unmeasured + movement.along))

    def second_looks(self) -> Iterator[Callable[[list[Pair]], None]]:
        if self._expected.rerun is not None:
            yield self._find_precision
            yield from (functools.partial(self._measure, probe) for probe in tolerances.ROUNDING_PROBES)
            yield self._measure_long_sums

    def _measure_long_sums(self, wrong: list[Pair]) -> None:
        terms = largest_input_size(self._expected)
        if terms > tolerances.SHORT_SUM and not is_half(self._precision):
            probe = tolerances.long_sums(terms)
            self._residue_of_sums = tolerances.RESIDUE_OF_LONG_SUMS * probe.backward_in_eps * epsilon(self._precision)
            self._measure(probe, wrong)

    def _find_precision(self, _wrong: list[Pair]) -> None:
        self._precision = coarsest_inside(self._expected, self._precision)

    def _measure(self, probe: RoundingProbe, wrong: list[Pair]) -> None:
        eps = epsilon(self._precision)
        for number in range(probe.runs):
            perturbation = Perturbation(probe.size_in_eps * eps, number, probe.backward_in_eps * eps)
            for key, moved in perturbed_tensors(self._expected, perturbation, wrong).items():
                if not is_inexact(moved.dtype):
                    self._flips[key].append(moved)
                    continue
                seen = ErrorSizes.of(moved, as_comparable(self._expected.parts[key].value))
                self._movement[key] = self._movement.get(key, ErrorSizes()).at_least(seen, probe.factor)

    def _would_pass_zero(self, pair: Pair) -> bool:
        return self.share_used(attrs.evolve(pair, actual=torch.zeros_like(pair.actual))) <= 1

    def is_informative(self, pair: Pair) -> bool:
        return has_information(pair.expected) and (pair.used == 0 or not self._would_pass_zero(pair))

    def conclude(self, pairs: Iterable[Pair], evidence: Evidence) -> None:
        for pair in pairs:
            if pair.key in self._movement:
                self._require_decided(pair, evidence)

    def _require_decided(self, pair: Pair, evidence: Evidence) -> None:
        """A result that cancels to zero is all rounding, and is rightly held to no more than that."""
        scale = scale_of(pair.expected)
        movement = self._movement[pair.key].largest
        if is_half(self._precision):
            is_decided = not self._would_pass_zero(pair)
        else:
            residue = tolerances.RESIDUE_IN_EPS * epsilon(self._precision)
            is_decided = movement <= max(tolerances.LOOSEST_ALLOWANCE * scale, residue)
        if is_decided:
            return
        size = scale if is_half(self._precision) else max(scale, movement)
        if pair.is_gradient and size <= self._residue(self._precision):
            evidence.note(f"not judged, since it is no larger than its rounding: the {pair.label}")
            return
        raise Inconclusive(
            f"{pair.label} differs, but rounding alone moves it as far (a kink or a tie?); choose a sample away from it"
        )

    def described(self, pair: Pair, sides: Sides) -> tuple[str, int]:
        # If only its norm is too large, no element is beyond the measured allowance.
        measured = self._with_movement(pair)
        has_wrong_element = allowance_used(pair.actual, pair.expected, measured) > 1
        return pair.described(measured if has_wrong_element else self.bound(pair), sides)
