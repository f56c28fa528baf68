"""An allowance from the error that a plain implementation, the peer, makes in the same dtype."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon, is_double
from gradspec._core.error_map import error_pattern
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import has_information, index_label, peak
from gradspec._core.tolerances import Tolerance, ill_conditioned, residue_bound, twin_floor
from gradspec._engine.compare.compare import Allowance, Pair
from gradspec._engine.compare.errors import ErrorSizes, allowance_used, signed_errors, within_range
from gradspec._engine.compare.form import Sides
from gradspec._engine.compare.rounding import coarsest_inside, largest_gradient, perturbed_tensors
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import Key, Observation, Perturbation, largest_input_size


class _Yardstick:
    """What one floating tensor is allowed."""

    def __init__(self, pair: Pair, peer: Tensor | None, dtype: torch.dtype, largest_input: int) -> None:
        self.count = pair.expected.numel()
        #: Each element of a small result may be a sum of this many.
        self.terms = largest_input / self.count
        self.dtype = max(dtype, pair.actual.dtype, key=epsilon)
        self.error = ErrorSizes.of(pair.actual, pair.expected)
        is_all_finite = math.isfinite(peak(pair.actual) + peak(pair.expected))
        self.is_finite = is_all_finite or not (pair.actual.isfinite() ^ pair.expected.isfinite()).any()
        self.peers_error = ErrorSizes() if peer is None else ErrorSizes.of(*within_range(peer, pair.expected))
        self.size = ErrorSizes.of_zero(pair.expected)
        #: The larger of the peer's error and of what one rounding of the inputs does to the truth.
        self.usual = self.peers_error
        self.kinks = ErrorSizes()
        #: The error of each element that needs no excuse, since the dtype underflows or terms cancel.
        self.unit = torch.finfo(self.dtype).tiny

    @property
    def allowed(self) -> ErrorSizes:
        root = math.sqrt(self.count)
        units = (self.unit, self.unit * root, self.unit * root)
        # By chance, much of a small tensor's rounding may lie along it.
        usual = self.usual._replace(along=max(self.usual.along, self.usual.norm / 2))
        terms = zip(usual, self.size, units, self.kinks, strict=True)
        floor = twin_floor(self.dtype, self.terms)
        return ErrorSizes(
            *(tolerances.TWIN_FACTOR * (own + floor * size + unit) + kinks for own, size, unit, kinks in terms)
        )

    @property
    def is_well_conditioned(self) -> bool:
        return self.usual.norm <= ill_conditioned(self.dtype) * self.size.norm + self.unit * self.count


class Peer(Allowance):
    """`truth` is the twin in float64, and `peer` the twin in the case's dtype, if it runs in that.

    Away from the sample, `peaks_at_sample` is given, and tensors on which the twin is ill conditioned are left out.
    """

    def __init__(
        self,
        actual: Observation,
        truth: Observation,
        peer: Observation | None,
        dtype: torch.dtype,
        by_rule: Tolerance | None,
        peaks_at_sample: Mapping[Key, float] | None,
    ) -> None:
        self._actual = actual
        self._truth = truth
        self._peer = peer
        self._dtype = dtype
        self._by_rule = by_rule
        self._peaks_at_sample = peaks_at_sample
        self._yardsticks: dict[Key, _Yardstick] = {}
        self._flips: defaultdict[Key, list[Tensor]] = defaultdict(list)
        self._notes: list[str] = []

    def _peers(self, pair: Pair) -> Tensor | None:
        return (
            None
            if self._peer is None or pair.key not in self._peer.parts
            else self._peer.parts[pair.key].value.to(pair.expected.device)
        )

    def _yardstick(self, pair: Pair) -> _Yardstick:
        if pair.key not in self._yardsticks:
            largest_input = largest_input_size(self._truth)
            self._yardsticks[pair.key] = _Yardstick(pair, self._peers(pair), self._dtype, largest_input)
        return self._yardsticks[pair.key]

    def bound(self, pair: Pair) -> Tolerance:
        return Tolerance().widened(self._by_rule)

    def share_used(self, pair: Pair) -> float:
        if pair.is_discrete:
            # At a tie or on the edge of a step, whatever the twin gives under rounding is right.
            flips = [*self._flips[pair.key], *([] if (peer := self._peers(pair)) is None else [peer])]
            by_rule = allowance_used(pair.actual, pair.expected, self.bound(pair))
            return by_rule if by_rule <= 1 or pair.outside(flips).any() else 1.0
        if not pair.expected.numel():
            return 0.0
        stick = self._yardstick(pair)
        used = max(map(operator.truediv, stick.error, stick.allowed)) if stick.is_finite else math.inf
        if used > 1 and self._peaks_at_sample is not None and not stick.is_well_conditioned:
            return 0.0
        if used > 1 and self._by_rule is not None:
            return min(used, allowance_used(pair.actual, pair.expected, self._by_rule))
        return used

    def is_informative(self, pair: Pair) -> bool:
        if pair.is_discrete or not pair.expected.numel():
            return has_information(pair.expected)
        stick = self._yardstick(pair)
        return any(map(operator.gt, stick.size, stick.allowed))

    def second_looks(self) -> Iterator[Callable[[list[Pair]], None]]:
        for look in (self._allow_for_cancellation, self._allow_for_narrowing, self._measure_rounding):
            yield functools.partial(self._at_floating, look)
        yield self._find_flips

    def _find_flips(self, wrong: list[Pair]) -> None:
        discrete = [pair for pair in wrong if pair.is_discrete]
        size = tolerances.TWIN_KINKS.size_in_eps * epsilon(self._dtype)
        for number, share in itertools.product(range(tolerances.TWIN_KINKS.runs + 1 if discrete else 0), (size, -size)):
            # The first has no noise, which for some of a million elements would undo the shift in every run.
            perturbation = Perturbation(share if number else 0.0, number, before_quantising=share)
            for key, moved in perturbed_tensors(self._truth, perturbation, discrete).items():
                self._flips[key].append(moved)

    def _at_floating(self, look: Callable[[list[Pair]], None], wrong: list[Pair]) -> None:
        if floating := [pair for pair in wrong if pair.key in self._yardsticks]:
            look(floating)

    def _allow_for_cancellation(self, wrong: list[Pair]) -> None:
        """A gradient that is truly zero comes out as the rounding of the terms that cancel.

        And `exp(x) - 1` keeps the error that it has at the sample, however small the input becomes.
        """
        largest = largest_gradient(self._truth)
        for pair in wrong:
            stick = self._yardstick(pair)
            at_sample = (self._peaks_at_sample or {}).get(pair.key, 0.0)
            one_rounding = min(epsilon(stick.dtype), epsilon(torch.float32)) * at_sample
            stick.unit = max(stick.unit, min(one_rounding, tolerances.TWIN_MOST_CANCELLED * stick.size.largest))
            if pair.is_gradient and stick.size.largest <= residue_bound(torch.float64) * largest:
                stick.unit = max(stick.unit, twin_floor(stick.dtype) * largest)

    def _allow_for_narrowing(self, wrong: list[Pair]) -> None:
        """Many modules compute in float32 whatever they are given. Only in float64 is that worse than the twin."""
        if is_double(self._dtype) and coarsest_inside(self._actual, torch.float64) in (torch.float32, torch.complex64):
            self._notes.append("the module computes in float32 inside, and was held to that")
            for pair in wrong:
                self._yardstick(pair).dtype = torch.float32

    def _measure_rounding(self, wrong: list[Pair]) -> None:
        eps = max(epsilon(self._yardstick(pair).dtype) for pair in wrong)
        truth = {pair.key: self._truth.parts[pair.key].value for pair in wrong}
        size = tolerances.TWIN_CONDITIONING.size_in_eps * eps
        for number in range(tolerances.TWIN_CONDITIONING.runs):
            for key, moved in perturbed_tensors(self._truth, Perturbation(size, number, size), wrong).items():
                stick = self._yardsticks[key]
                stick.usual = stick.usual.at_least(ErrorSizes.of(moved, truth[key]))
        size = tolerances.TWIN_KINKS.size_in_eps * eps
        for number in range(tolerances.TWIN_KINKS.runs):
            ahead, behind = (
                perturbed_tensors(self._truth, Perturbation(each, number, before_quantising=each), wrong)
                for each in (size, -size)
            )
            for key in ahead.keys() & behind.keys():
                # A second difference: a smooth response cancels, and a jump stays.
                stick = self._yardsticks[key]
                stick.kinks = stick.kinks.at_least(ErrorSizes.of(ahead[key] + behind[key] - truth[key], truth[key]))

    def conclude(self, pairs: Iterable[Pair], evidence: Evidence) -> None:
        for note in self._notes:
            evidence.note(note)

    def failure(self, wrong: list[Pair], sides: Sides) -> CheckFailed:
        floating = [pair for pair in wrong if pair.key in self._yardsticks]
        if not floating:
            return super().failure(wrong, sides)
        pair, *others = floating
        stick = self._yardstick(pair)
        errors = signed_errors(pair.actual, pair.expected).abs()
        ordinary = stick.peers_error.largest + twin_floor(stick.dtype) * stick.size.largest
        is_wrong = errors >= min(ordinary or math.inf, errors.max().item())
        at = int(errors.argmax())
        got, wanted = pair.values_at(at)
        element = index_label(at, errors.shape) or "its one element"
        norm = stick.size.norm or 1.0
        summary = (
            f"is off by {stick.error.norm / norm:.1e} of its norm, "
            f"and the twin's in {dtype_name(stick.dtype)} by {stick.peers_error.norm / norm:.1e}"
        )
        failure = pair.failure(
            f"{pair.label} " + (summary if stick.is_finite else "and the twin's are not finite in the same places"),
            at,
            errors.masked_fill(~is_wrong, 0),
            f"worst at {element}: the module {got}, the twin in float64 {wanted}",
            f"wrong in {error_pattern(is_wrong)}",
            *([f"also: {listed(each.label for each in others)}"] if others else []),
        )
        failure.kind = failure.kind if stick.is_finite else Kind.NOT_FINITE
        return failure
