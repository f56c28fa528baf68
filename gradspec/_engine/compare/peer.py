"""A tolerance from the error that a plain implementation, the peer, makes in the same dtype."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon, is_double
from gradspec._core.error_map import error_pattern
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import has_information, index_label, peak
from gradspec._core.tolerances import Tolerance, ill_conditioned, residue_bound, twin_floor
from gradspec._engine.compare.compare import Allowance, Pair, SecondLook, waive_pairs
from gradspec._engine.compare.errors import ErrorSizes, allowance_used, signed_errors, within_range
from gradspec._engine.compare.form import Sides
from gradspec._engine.compare.sensitivity import largest_gradient, movement_under, narrowings, perturbed_tensors
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import Key, Observation, Perturbation, largest_input_size


class _ErrorBudget:
    """The module's error on one floating tensor, and the sizes from which its tolerance is made."""

    def __init__(self, pair: Pair, peer: Tensor | None, dtype: torch.dtype, largest_input: int) -> None:
        self.count = pair.expected.numel()
        #: Each element of a small result may be a sum of this many terms.
        self.terms = largest_input / self.count
        self.dtype = max(dtype, pair.actual.dtype, key=epsilon)
        self.error = ErrorSizes.of(pair.actual, pair.expected)
        is_all_finite = math.isfinite(peak(pair.actual) + peak(pair.expected))
        #: Whether the module's tensor is finite in the same places as the truth.
        self.is_finite = is_all_finite or not (pair.actual.isfinite() ^ pair.expected.isfinite()).any()
        self.peers_error = ErrorSizes() if peer is None else ErrorSizes.of(*within_range(peer, pair.expected))
        self.size = ErrorSizes.of_zero(pair.expected)
        #: The larger of the peer's error and of what one rounding of the inputs does to the truth.
        self.usual = self.peers_error
        #: The jumps that rounding can cause, where the sample lies next to a kink.
        self.kinks = ErrorSizes()
        #: The error that each element may have in any case, since the dtype underflows or terms cancel.
        self.unit = torch.finfo(self.dtype).tiny

    @property
    def allowed(self) -> ErrorSizes:
        """The largest errors that a correct module may have."""
        root = math.sqrt(self.count)
        units = (self.unit, self.unit * root, self.unit * root)
        # By chance, much of a small tensor's rounding may lie along it.
        usual = self.usual._replace(along=max(self.usual.along, self.usual.norm / 2))
        floor = twin_floor(self.dtype, self.terms)
        allowed = []
        for usual_error, size, unit, kinks in zip(usual, self.size, units, self.kinks, strict=True):
            allowed.append(tolerances.TWIN_FACTOR * (usual_error + floor * size + unit) + kinks)
        return ErrorSizes(*allowed)

    @property
    def share_used(self) -> float:
        """The module's error as a multiple of what is allowed."""
        if not self.is_finite:
            return math.inf
        return max(map(operator.truediv, self.error, self.allowed))

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the twin itself keeps at least half of its digits."""
        return self.usual.norm <= ill_conditioned(self.dtype) * self.size.norm + self.unit * self.count


class Peer(Allowance):
    """Allows a module a few times the error that its twin makes in the same dtype.

    Args:
        actual: The module's observation.
        truth: The twin's in float64.
        peer: The twin's in the case's dtype, if it runs in that.
        dtype: The dtype in which the module computes.
        by_rule: The user's own tolerance, which is allowed in any case.
        peaks_at_sample: For another call than the sample, each tensor's largest magnitude at the sample.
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
        self._budgets: dict[Key, _ErrorBudget] = {}
        #: The values that rounding was seen to give a discrete part.
        self._flips: defaultdict[Key, list[Tensor]] = defaultdict(list)
        #: The parts that the module computes in float32 although it was given float64.
        self._narrowed: set[Key] = set()
        #: The parts that passed only because the twin is ill conditioned on them.
        self._ill_conditioned: set[Key] = set()

    def _peer_tensor(self, pair: Pair) -> Tensor | None:
        """Returns what the twin gives for this tensor in the case's dtype, if it runs in that."""
        if self._peer is None or pair.key not in self._peer.parts:
            return None
        return self._peer.parts[pair.key].value.to(pair.expected.device)

    def _budget(self, pair: Pair) -> _ErrorBudget:
        if pair.key not in self._budgets:
            largest_input = largest_input_size(self._truth)
            self._budgets[pair.key] = _ErrorBudget(pair, self._peer_tensor(pair), self._dtype, largest_input)
        return self._budgets[pair.key]

    # What is allowed

    def bound(self, pair: Pair) -> Tolerance:
        return Tolerance().widened(self._by_rule)

    def _share_of_discrete(self, pair: Pair) -> float:
        """At a tie or on the edge of a step, whatever the twin gives under rounding is right."""
        used = allowance_used(pair.actual, pair.expected, self.bound(pair))
        if used <= 1:
            return used
        peer = self._peer_tensor(pair)
        possible = self._flips[pair.key] if peer is None else [*self._flips[pair.key], peer]
        return used if pair.outside(possible).any() else 1.0

    def _is_excused_as_ill_conditioned(self, pair: Pair) -> bool:
        """Whether a call that we made up is too hard for the twin as well, and the module's error is of a like kind.

        Where the twin has lost half of its digits, one sample of its error says little about that of another
        algorithm. A NaN, or an error that is both far larger than the twin's and of ordinary size, is still a bug.
        """
        budget = self._budget(pair)
        if self._peaks_at_sample is None or budget.is_well_conditioned or not budget.is_finite:
            return False
        negligible = ill_conditioned(budget.dtype) * self._peaks_at_sample.get(pair.key, 0.0)
        return budget.share_used <= tolerances.TWIN_ILL_CONDITIONED_FACTOR or budget.error.largest <= negligible

    def share_used(self, pair: Pair) -> float:
        if pair.is_discrete:
            return self._share_of_discrete(pair)
        if not pair.expected.numel():
            return 0.0
        used = self._budget(pair).share_used
        if used > 1 and self._is_excused_as_ill_conditioned(pair):
            self._ill_conditioned.add(pair.key)
            return 0.0
        if used > 1 and self._by_rule is not None:
            return min(used, allowance_used(pair.actual, pair.expected, self._by_rule))
        return used

    def is_informative(self, pair: Pair) -> bool:
        if pair.is_discrete or not pair.expected.numel():
            return has_information(pair.expected)
        budget = self._budget(pair)
        return pair.key not in self._ill_conditioned and any(map(operator.gt, budget.size, budget.allowed))

    # Measuring, for the tensors that exceed the twin's error

    def second_looks(self) -> Iterator[SecondLook]:
        for look in (self._allow_for_cancellation, self._allow_for_narrowing, self._measure_rounding):
            yield functools.partial(self._look_at_floating, look)
        yield self._find_flips

    def _look_at_floating(self, look: SecondLook, wrong: list[Pair]) -> None:
        """Takes that look at the floating tensors among the wrong ones, if there are any."""
        floating = [pair for pair in wrong if pair.key in self._budgets]
        if floating:
            look(floating)

    def _allow_for_cancellation(self, wrong: list[Pair]) -> None:
        """Allows the rounding of terms that cancel.

        A gradient that is truly zero comes out as that. And `exp(x) - 1` keeps the error that it has at the sample,
        however small the input becomes.
        """
        largest = largest_gradient(self._truth)
        for pair in wrong:
            budget = self._budget(pair)
            at_sample = (self._peaks_at_sample or {}).get(pair.key, 0.0)
            one_rounding = min(epsilon(budget.dtype), epsilon(torch.float32)) * at_sample
            budget.unit = max(budget.unit, min(one_rounding, tolerances.TWIN_MOST_CANCELLED * budget.size.largest))
            if pair.is_gradient and budget.size.largest <= residue_bound(torch.float64) * largest:
                budget.unit = max(budget.unit, twin_floor(budget.dtype) * largest)

    def _allow_for_narrowing(self, wrong: list[Pair]) -> None:
        """Holds the tensors that the module computes in float32 to that. Only in float64 is it worse than the twin."""
        if not is_double(self._dtype):
            return
        for key, narrowing in narrowings(self._actual, torch.float64, [pair.key for pair in wrong]).items():
            budget = self._budgets[key]
            if narrowing.dtype is torch.float32:
                budget.dtype = torch.float32
                self._narrowed.add(key)
            elif narrowing.movement.largest <= epsilon(torch.float32) * budget.size.largest:
                budget.usual = budget.usual.at_least(narrowing.movement)

    def _measure_rounding(self, wrong: list[Pair]) -> None:
        """Measures the conditioning and the kinks of the truth, for each dtype that some tensor is held to."""
        keys_by_eps = defaultdict(list)
        for pair in wrong:
            keys_by_eps[epsilon(self._budget(pair).dtype)].append(pair.key)
        for eps, keys in keys_by_eps.items():
            self._measure_conditioning(keys, tolerances.TWIN_CONDITIONING.size_in_eps * eps)
            self._measure_kinks(keys, tolerances.TWIN_KINKS.size_in_eps * eps)

    def _measure_conditioning(self, keys: list[Key], size: float) -> None:
        """Allows what noise of this size on the inputs does to the truth."""
        perturbations = [Perturbation(size, number, size) for number in range(tolerances.TWIN_CONDITIONING.runs)]
        for key, movement in movement_under(self._truth, perturbations, keys).items():
            self._budgets[key].usual = self._budgets[key].usual.at_least(movement)

    def _measure_kinks(self, keys: list[Key], size: float) -> None:
        """Allows the jumps that noise of this size causes. In a second difference, a smooth response cancels."""
        for number in range(tolerances.TWIN_KINKS.runs):
            ahead = perturbed_tensors(self._truth, Perturbation(size, number, before_quantising=size), keys)
            behind = perturbed_tensors(self._truth, Perturbation(-size, number, before_quantising=-size), keys)
            for key in ahead.keys() & behind.keys():
                truth = self._truth.parts[key].value
                budget = self._budgets[key]
                budget.kinks = budget.kinks.at_least(ErrorSizes.of(ahead[key] + behind[key] - truth, truth))

    def _find_flips(self, wrong: list[Pair]) -> None:
        """Collects the values that the twin gives a discrete tensor under rounding."""
        keys = [pair.key for pair in wrong if pair.is_discrete]
        if not keys:
            return
        size = tolerances.TWIN_KINKS.size_in_eps * epsilon(self._dtype)
        for number, share in itertools.product(range(tolerances.TWIN_KINKS.runs + 1), (size, -size)):
            # The first has no noise, which for some of a million elements would undo the shift in every run.
            perturbation = Perturbation(share if number else 0.0, number, before_quantising=share)
            for key, moved in perturbed_tensors(self._truth, perturbation, keys).items():
                self._flips[key].append(moved)

    # The verdict

    def conclude(self, pairs: list[Pair], evidence: Evidence) -> None:
        narrowed = [pair for pair in pairs if pair.key in self._narrowed]
        reason = "the module computes in float32 inside, and was held to that"
        waive_pairs(evidence, "narrow_dtype_inside", reason, narrowed)
        ill = [pair for pair in pairs if pair.key in self._ill_conditioned]
        waive_pairs(evidence, "ill_conditioned", "judged loosely at inputs where the twin loses half its digits", ill)

    def failure(self, wrong: list[Pair], sides: Sides) -> CheckFailed:
        floating = [pair for pair in wrong if pair.key in self._budgets]
        if not floating:
            return super().failure(wrong, sides)
        pair, *others = floating
        budget = self._budget(pair)
        errors = signed_errors(pair.actual, pair.expected).abs()
        ordinary = budget.peers_error.largest + twin_floor(budget.dtype) * budget.size.largest
        is_wrong = errors >= min(ordinary or math.inf, errors.max().item())
        worst = int(errors.argmax())
        got, wanted = pair.values_at(worst)
        element = index_label(worst, errors.shape) or "its one element"
        details = [
            f"worst at {element}: the module {got}, the twin in float64 {wanted}",
            f"wrong in {error_pattern(is_wrong)}",
        ]
        if others:
            details.append(f"also: {listed(other.label for other in others)}")
        failure = pair.failure(_summary(pair.label, budget), worst, errors.masked_fill(~is_wrong, 0), *details)
        if not budget.is_finite:
            failure.kind = Kind.NOT_FINITE
        return failure


def _summary(label: str, budget: _ErrorBudget) -> str:
    """Returns the first line of a failure, which sets the module's error beside the twin's."""
    if not budget.is_finite:
        return f"{label} and the twin's are not finite in the same places"
    norm = budget.size.norm or 1.0
    return (
        f"{label} is off by {budget.error.norm / norm:.1e} of its norm, "
        f"and the twin's in {dtype_name(budget.dtype)} by {budget.peers_error.norm / norm:.1e}"
    )
