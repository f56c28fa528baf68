"""The usual tolerance: a fixed bound first and, before a difference is reported, the measured effect of rounding."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

import attrs
import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon, is_half, is_inexact
from gradspec._core.errors import Inconclusive
from gradspec._core.tensors import has_information
from gradspec._core.tolerances import RoundingProbe, Tolerance, residue_bound, same_algorithm, scale_of
from gradspec._engine.compare.compare import Allowance, Pair, SecondLook, waive_pairs
from gradspec._engine.compare.errors import ErrorSizes, allowance_used, allowed_errors
from gradspec._engine.compare.form import Sides
from gradspec._engine.compare.sensitivity import (
    largest_gradient,
    largest_input,
    movement_in_rerun,
    movement_under,
    narrowings,
    perturbed_tensors,
)
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import BUFFER, Key, Observation, Perturbation, largest_input_size

# If long sums are the cause, all the runs that search for kinks are wasted. Most kinks show in the first two.
_KINK_RUNS_BEFORE_LONG_SUMS = 2


class Rounding(Allowance):
    """Allows what two correct runs of one computation may differ by.

    Args:
        expected: The observation whose rounding is measured.
        precision: The dtype whose rounding is allowed.
        by_rule: The user's own tolerance, which is allowed in any case.
        narrower: The other observation, if the narrow dtypes inside it are allowed for as well.
    """

    def __init__(
        self,
        expected: Observation,
        precision: torch.dtype,
        by_rule: Tolerance | None,
        narrower: Observation | None = None,
    ) -> None:
        self._expected = expected
        self._narrower = narrower
        self._precision = precision if is_inexact(precision) else torch.float64
        self._by_rule = by_rule
        #: For each part that depends on a narrower dtype inside the module, that dtype.
        self._narrowed: dict[Key, torch.dtype] = {}
        #: How far rounding was seen to move a part.
        self._movement: dict[Key, ErrorSizes] = {}
        #: The values that rounding was seen to give a discrete part.
        self._flips: defaultdict[Key, list[Tensor]] = defaultdict(list)
        #: For a gradient whose terms cancel, the share of the largest gradient that long sums may leave of it.
        self._residue_of_sums: dict[Key, float] = {}
        #: The parts whose terms cancel, and that are allowed the rounding of those terms.
        self._cancelled: set[Key] = set()

    # What is allowed

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return largest_gradient(self._expected)

    def _precision_of(self, pair: Pair) -> torch.dtype:
        """Returns the dtype whose rounding this tensor is allowed."""
        return self._narrowed.get(pair.key, self._precision)

    def _residue(self, pair: Pair, dtype: torch.dtype) -> float:
        """Returns the size below which this gradient may be nothing but rounding in `dtype`."""
        return max(residue_bound(dtype), self._residue_of_sums.get(pair.key, 0.0)) * self._largest_gradient

    def _is_cancelled_gradient(self, pair: Pair) -> bool:
        """Whether the gradient's terms cancel. They may share one error, which adds up faster than any noise does."""
        if not pair.is_gradient or pair.key not in self._movement:
            return False
        scale = scale_of(pair.expected)
        is_negligible = scale <= self._residue(pair, self._precision_of(pair))
        return is_negligible and self._movement[pair.key].largest > tolerances.LOOSEST_ALLOWANCE * scale

    def bound(self, pair: Pair) -> Tolerance:
        if pair.is_discrete:
            return Tolerance().widened(self._by_rule)
        dtype = max(pair.actual.dtype, pair.expected.dtype, self._precision_of(pair), key=epsilon)
        if not is_half(dtype) and self._is_cancelled_gradient(pair):
            return Tolerance(self._residue(pair, dtype)).widened(self._by_rule)
        # In half precision, two eps of the largest gradient would be all of many another. It is measured instead.
        may_cancel = pair.is_gradient and (not is_half(dtype) or self._expected.rerun is None)
        size_of_terms = self._largest_gradient if may_cancel else 0.0
        return same_algorithm(pair.expected, dtype, size_of_terms).widened(self._by_rule)

    def _with_movement(self, pair: Pair) -> Tolerance:
        """Returns the fixed bound plus the measured movement."""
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
        used = max(used, error.norm / (unmeasured + movement.norm))
        if pair.key in self._cancelled and movement.largest >= scale_of(pair.expected):
            return used  # The expected tensor is noise, and its direction means nothing.
        return max(used, error.along / (unmeasured + movement.along))

    # Measuring, for the tensors that exceed the fixed bound

    def second_looks(self) -> Iterator[SecondLook]:
        if self._expected.rerun is None:
            return
        yield self._find_narrowing
        conditioning, kinks = tolerances.ROUNDING_PROBES
        terms = largest_input_size(self._expected)
        long_sums = tolerances.long_sums(terms) if terms > tolerances.SHORT_SUM else None
        # Each rerun is a look of its own, so that they stop as soon as they explain the difference.
        for number in range(conditioning.runs):
            yield functools.partial(self._measure, conditioning, number)
        for number in range(kinks.runs):
            if long_sums is not None and number == _KINK_RUNS_BEFORE_LONG_SUMS:
                yield functools.partial(self._try_long_sums, long_sums)
            yield functools.partial(self._measure, kinks, number)
        if long_sums is not None:
            for number in range(long_sums.runs):
                yield functools.partial(self._measure_long_sums, long_sums, number)
        yield self._measure_cancellation

    def _add_movement(self, key: Key, movement: ErrorSizes, factor: float = 1.0) -> None:
        """Allows `factor` times this movement to the part, unless it is allowed more already."""
        self._movement[key] = self._movement.get(key, ErrorSizes()).at_least(movement, factor)

    def _find_narrowing(self, wrong: list[Pair]) -> None:
        """Allows the rounding of a narrower dtype inside the module to the tensors that depend on it."""
        keys = [pair.key for pair in wrong]
        found = narrowings(self._expected, self._precision, keys)
        if self._narrower is not None:
            found = narrowings(self._narrower, self._precision, keys) | found
        for key, narrowing in found.items():
            if narrowing.dtype is None:
                self._add_movement(key, narrowing.movement)
            else:
                self._narrowed[key] = narrowing.dtype

    def _measure(self, probe: RoundingProbe, number: int, wrong: list[Pair]) -> None:
        """Reruns once with noise on the inputs and weights, and allows each tensor a multiple of how far it moves."""
        pairs_by_precision = defaultdict(list)
        for pair in wrong:
            pairs_by_precision[self._precision_of(pair)].append(pair)
        for precision, pairs in pairs_by_precision.items():
            eps = epsilon(precision)
            perturbation = Perturbation(probe.size_in_eps * eps, number, probe.backward_in_eps * eps)
            floating = [pair.key for pair in pairs if not pair.is_discrete]
            for key, movement in movement_in_rerun(self._expected, perturbation, floating).items():
                self._add_movement(key, movement, probe.factor)
            discrete = [pair.key for pair in pairs if pair.is_discrete]
            if discrete:
                for key, moved in perturbed_tensors(self._expected, perturbation, discrete).items():
                    self._flips[key].append(moved)

    def _measure_long_sums(self, probe: RoundingProbe, number: int, wrong: list[Pair]) -> None:
        """As `_measure`, with the stronger noise of a long sum. In half precision, kernels sum in float32."""
        in_full_precision = [pair for pair in wrong if not is_half(self._precision_of(pair))]
        for pair in in_full_precision:
            noise = probe.backward_in_eps * epsilon(self._precision_of(pair))
            self._residue_of_sums[pair.key] = tolerances.RESIDUE_OF_LONG_SUMS * noise
        self._measure(probe, number, in_full_precision)

    def _try_long_sums(self, probe: RoundingProbe, wrong: list[Pair]) -> None:
        """Takes the first run for long sums early, and keeps its result only for the tensors that it settles.

        Its strong noise may cross kinks, and leave a tensor undecided that weaker noise would have explained.
        """
        movements = dict(self._movement)
        flips = {key: list(values) for key, values in self._flips.items()}
        self._measure_long_sums(probe, 0, wrong)
        for pair in wrong:
            is_measured = not pair.is_discrete and pair.key in self._movement
            if is_measured and self.share_used(pair) <= 1 and (self._is_decided(pair) or self._is_zero(pair)):
                movements[pair.key] = self._movement[pair.key]
            else:
                self._residue_of_sums.pop(pair.key, None)
        self._movement = movements
        self._flips = defaultdict(list, flips)

    def _measure_cancellation(self, wrong: list[Pair]) -> None:
        """Allows the rounding of intermediate results to true zeros, and to running statistics.

        The mean of a normalised tensor is at or near zero for every input, so noise on the inputs does not move it. For
        any other tensor this allowance would excuse an unstable formula.
        """
        input_scale = largest_input(self._expected)
        tiny = tolerances.LARGEST_RESIDUE * max(1.0, input_scale)
        pairs_by_precision = defaultdict(list)
        for pair in wrong:
            if not pair.is_discrete and (pair.key[0] == BUFFER or scale_of(pair.expected) <= tiny):
                pairs_by_precision[self._precision_of(pair)].append(pair)

        probe = tolerances.INTERMEDIATE_PROBE
        for precision, pairs in pairs_by_precision.items():
            noise = probe.size_in_eps * epsilon(precision)
            perturbations = [Perturbation(0.0, number, in_results=noise) for number in range(probe.runs)]
            movements = movement_under(self._expected, perturbations, [pair.key for pair in pairs])
            for pair in pairs:
                moved_by = movements[pair.key].largest
                # A mean is as exact as its terms are. It is an unstable formula only if those are far above the inputs.
                is_ordinary_mean = pair.key[0] == BUFFER and moved_by <= noise * max(1.0, input_scale)
                if is_ordinary_mean or _is_true_zero(pair, moved_by, precision, input_scale):
                    self._add_movement(pair.key, movements[pair.key], probe.factor)
                    self._cancelled.add(pair.key)

    # What a pass means

    def _would_pass_zero(self, pair: Pair) -> bool:
        """Whether the tolerance is so wide that zeros in place of the actual tensor would pass."""
        return self.share_used(attrs.evolve(pair, actual=torch.zeros_like(pair.actual))) <= 1

    def is_informative(self, pair: Pair) -> bool:
        return has_information(pair.expected) and (pair.used == 0 or not self._would_pass_zero(pair))

    def conclude(self, pairs: list[Pair], evidence: Evidence) -> None:
        undecided = [pair for pair in pairs if pair.key in self._movement and not self._is_decided(pair)]
        for pair in undecided:
            if not self._is_zero(pair):
                raise Inconclusive(
                    f"{pair.label} differs, but rounding alone moves it as far (a kink or a tie?); "
                    "choose a sample away from it"
                )
        waive_pairs(evidence, "zero_by_rounding", "not judged, since it is no larger than its rounding", undecided)
        cancelled = [pair for pair in pairs if pair.key in self._cancelled and pair not in undecided]
        waive_pairs(evidence, "zero_by_rounding", "held only to the rounding of its terms, which cancel", cancelled)
        for dtype in _distinct(self._narrowed.values()):
            narrowed = [pair for pair in pairs if self._narrowed.get(pair.key) == dtype]
            reason = f"held to {dtype_name(dtype)}, in which the module computes it"
            waive_pairs(evidence, "narrow_dtype_inside", reason, narrowed)
        flipped = [pair for pair in pairs if pair.key in self._flips]
        waive_pairs(evidence, "tie", "differs only as far as rounding changes it (a tie?)", flipped)

    def _is_decided(self, pair: Pair) -> bool:
        """Whether the measured tolerance is narrow enough for a pass to mean something."""
        precision = self._precision_of(pair)
        if is_half(precision):
            return not self._would_pass_zero(pair)
        residue = tolerances.RESIDUE_IN_EPS * epsilon(precision)
        return self._movement[pair.key].largest <= max(tolerances.LOOSEST_ALLOWANCE * scale_of(pair.expected), residue)

    def _is_zero(self, pair: Pair) -> bool:
        """Whether the tensor cancels to zero. It is then all rounding, and is rightly held to no more than that."""
        if pair.key in self._cancelled:
            return True
        precision = self._precision_of(pair)
        size = scale_of(pair.expected)
        if not is_half(precision):
            size = max(size, self._movement[pair.key].largest)
        return pair.is_gradient and size <= self._residue(pair, precision)

    def described(self, pair: Pair, sides: Sides) -> tuple[str, int]:
        # If only its norm is too large, no element is beyond the measured tolerance.
        measured = self._with_movement(pair)
        has_wrong_element = allowance_used(pair.actual, pair.expected, measured) > 1
        return pair.described(measured if has_wrong_element else self.bound(pair), sides)


def _is_true_zero(pair: Pair, moved_by: float, precision: torch.dtype, input_scale: float) -> bool:
    """Whether the expected tensor is zero but for rounding, given how far rounding in `precision` moves it."""
    # What the expected side's own rounding leaves of a zero is smaller by the ratio of the two precisions.
    own_rounding = moved_by * epsilon(pair.expected.dtype) / epsilon(precision)
    # A guard such as `+ 1e-7` leaves that much of a zero in any dtype.
    guard = epsilon(torch.float32) * min(1.0, input_scale)
    residue = tolerances.ZERO_IN_EPS * max(own_rounding, guard)
    return scale_of(pair.expected) <= min(residue, tolerances.INTERMEDIATE_PROBE.factor * moved_by)


def _distinct(dtypes: Iterable[torch.dtype]) -> list[torch.dtype]:
    """Returns each dtype once, in order."""
    return list(dict.fromkeys(dtypes))
