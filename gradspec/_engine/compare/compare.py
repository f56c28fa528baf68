"""The one comparison of two observations, and the simplest tolerance."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator

import attrs
import torch
from torch import Tensor

from gradspec._core.dtypes import at_precision, epsilon, is_float8, is_inexact
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, listed, number
from gradspec._core.faults import Kind
from gradspec._core.tensors import (
    as_comparable,
    computable,
    has_finite_element,
    has_information,
    index_label,
    largest,
    unravel,
)
from gradspec._core.tolerances import Tolerance, same_algorithm
from gradspec._core.waivers import Waiver
from gradspec._engine.compare.errors import allowance_used, allowed_errors, signed_errors, within_range, wrong_elements
from gradspec._engine.compare.form import Sides, require_same_form
from gradspec._engine.compare.sensitivity import is_all_rounding
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, SECOND_ORDER, WRITTEN, Key, Observation

# A message describes this many tensors, and names as many more.
_MOST_LINES = 4
_MOST_NAMED = 4


@attrs.define(eq=False)
class Pair:
    """The two sides of one tensor."""

    key: Key
    label: str
    actual: Tensor
    expected: Tensor
    #: For indices, integers and float8, which rounding moves by whole steps or not at all.
    is_discrete: bool
    #: The worst error as a multiple of what is allowed. Above 1, the tensor is wrong.
    used: float = 0.0

    @property
    def is_gradient(self) -> bool:
        """Whether it is a gradient of any order."""
        return self.key[0] in (GRADIENT, SECOND_ORDER)

    def outside(self, others: Iterable[Tensor]) -> Tensor:
        """Returns a mask of the actual elements that lie outside the span of the expected tensor and these others."""
        span = torch.stack([tensor.to(self.expected) for tensor in (self.expected, *map(computable, others))]).double()
        lowest = span.amin(0)
        highest = span.amax(0)
        actual = self.actual.double()
        is_inside = (lowest <= actual) & (actual <= highest) & (lowest < highest)
        return wrong_elements(self.actual, self.expected, Tolerance()) & ~is_inside

    def failure(self, text: str, worst: int, errors: Tensor, *details: str) -> CheckFailed:
        """Returns the failure for this tensor. `worst` is a flat index, and `errors` is zero at right elements."""
        kind = Kind.WRONG_GRADIENT if self.is_gradient else Kind.WRONG_VALUE
        failure = CheckFailed(text, *details, kind=kind, tensor=self.label)
        failure.locate(element=unravel(worst, errors.shape))
        failure.error_map = error_map(self.label, errors)
        failure.allowance_used = self.used
        return failure

    def values_at(self, index: int) -> tuple[str, str]:
        """Returns the actual and the expected element at a flat index, with enough digits to tell them apart."""
        got = self.actual.reshape(-1)[index].item()
        wanted = self.expected.reshape(-1)[index].item()
        return number(got, wanted), number(wanted, got)

    def described(self, tolerance: Tolerance, sides: Sides) -> tuple[str, int]:
        """Returns a line about the worst element outside the tolerance, and its flat index."""
        errors = signed_errors(self.actual, self.expected).abs()
        allowed = allowed_errors(self.expected, tolerance)
        wrong = errors > allowed
        worst = int(errors.masked_fill(~wrong, -1).argmax())
        got, wanted = self.values_at(worst)
        place = f"worst at {index_label(worst, errors.shape)}, " if errors.dim() else ""
        counts = f"allowed {allowed.reshape(-1)[worst].item():.2g}; {int(wrong.sum())} of {wrong.numel()} elements"
        return f"{self.label} differs: {place}{sides[0]} {got}, {sides[1]} {wanted} ({counts})", worst


#: Gets the pairs that are still wrong, and may find a reason to allow them more.
SecondLook = Callable[[list[Pair]], None]


def waive_pairs(evidence: Evidence, rule: str, reason: str, pairs: list[Pair], leaves_unchecked: bool = False) -> None:
    """Records a waiver that covers these tensors and no other. Without any, it records nothing."""
    if pairs:
        labels = tuple(pair.label for pair in pairs)
        text = f"{reason}: the {listed(labels, _MOST_NAMED)}"
        evidence.waive(Waiver(rule=rule, reason=text, tensors=labels, leaves_unchecked=leaves_unchecked))


class Allowance(abc.ABC):
    """A policy for how far two tensors may be apart."""

    @abc.abstractmethod
    def bound(self, pair: Pair) -> Tolerance:
        """Returns what each element is allowed before anything is measured."""

    def share_used(self, pair: Pair) -> float:
        """Returns the pair's worst error as a multiple of what is allowed."""
        return allowance_used(pair.actual, pair.expected, self.bound(pair))

    def second_looks(self) -> Iterator[SecondLook]:
        """Yields the measurements to make while some pair is still wrong, the cheapest first."""
        yield from ()

    def is_informative(self, pair: Pair) -> bool:
        """Whether a match means anything, in that a tensor of zeros would not have matched."""
        return has_information(pair.expected)

    def conclude(self, pairs: list[Pair], evidence: Evidence) -> None:  # noqa: B027 (most have nothing to add)
        """Is called if no pair is wrong. It records the waivers, or raises Inconclusive if nothing was decided."""

    def described(self, pair: Pair, sides: Sides) -> tuple[str, int]:
        """Returns a line about the pair's worst element, and its flat index."""
        return pair.described(self.bound(pair), sides)

    def failure(self, wrong: list[Pair], sides: Sides) -> CheckFailed:
        """Returns the failure for these pairs. If an output is wrong, gradients and buffers are only named."""
        outputs = [pair for pair in wrong if pair.key[0] == OUTPUT]
        shown = (outputs or wrong)[:_MOST_LINES]
        first = shown[0]
        details = [self.described(pair, sides)[0] for pair in shown[1:]]
        not_shown = [pair.label for pair in wrong if pair not in shown]
        if not_shown:
            details.append(f"also: {listed(not_shown, _MOST_NAMED)}")
        is_wrong = wrong_elements(first.actual, first.expected, self.bound(first))
        errors = signed_errors(first.actual, first.expected).abs().masked_fill(~is_wrong, 0)
        return first.failure(*self.described(first, sides), errors, *details)


@attrs.frozen
class Fixed(Allowance):
    """A tolerance that needs no measurement."""

    #: Gets the expected tensor, in the coarser of the two dtypes.
    tolerance: Callable[[Tensor], Tolerance] = same_algorithm
    at_least: Tolerance | None = None

    def bound(self, pair: Pair) -> Tolerance:
        coarser = max(pair.expected.dtype, pair.actual.dtype, key=epsilon)
        return self.tolerance(pair.expected.to(at_precision(pair.expected.dtype, coarser))).widened(self.at_least)


def _telling_keys(seen: Observation) -> set[Key]:
    """Returns the keys of the results that count towards a pass. There are none if the outputs are all NaN.

    Indices and buffers often stay the same when values are wrong, so they count only if there is nothing better.
    """
    outputs = {key: part.value for key, part in seen.of_kind(OUTPUT).items() if isinstance(part.value, Tensor)}
    floating = {key: output for key, output in outputs.items() if is_inexact(output.dtype)}
    if floating and not any(map(has_finite_element, floating.values())):
        return set()
    best_results = floating or outputs or seen.of_kind(OUTPUT, BUFFER)
    quantised = [key for key, output in outputs.items() if is_float8(output.dtype)]
    return {*best_results, *quantised, *seen.of_kind(GRADIENT, SECOND_ORDER, WRITTEN)}


def _pairs(actual: Observation, expected: Observation) -> Iterator[Pair]:
    """Yields a pair for each part of `expected` that is a tensor or a number."""
    for key, (label, value) in expected.parts.items():
        wanted = as_comparable(value)
        if isinstance(wanted, Tensor):
            got = as_comparable(actual.parts[key].value).to(wanted.device)
            is_discrete = not is_inexact(wanted.dtype)
            yield Pair(key, label, *within_range(computable(got), computable(wanted)), is_discrete)


def _still_wrong(pairs: list[Pair], allowance: Allowance) -> list[Pair]:
    """Updates `used` of each pair, and returns those that exceed the tolerance."""
    for pair in pairs:
        is_equal = pair.actual.dtype == pair.expected.dtype and torch.equal(pair.actual, pair.expected)
        pair.used = 0.0 if is_equal else allowance.share_used(pair)
    return [pair for pair in pairs if pair.used > 1]


def _missing_only_in(first: Observation, second: Observation, pairs: list[Pair]) -> list[Pair]:
    """Returns the gradients that backward gave in `second` and not in `first`."""
    names = first.missing - second.missing
    if not names:
        return []
    candidates = [pair for pair in pairs if pair.key[0] == GRADIENT and pair.key[1] in names]
    # An observation that sums several steps takes `missing` from the first only, so confirm that the gradient is zero.
    return [pair for pair in candidates if not has_information(first.parts[pair.key].value)]


def _is_real_gradient(pair: Pair, expected: Observation) -> bool:
    """Whether the expected gradient is measurably more than zero or the rounding of terms that cancel."""
    return has_information(pair.expected) and expected.rerun is not None and not is_all_rounding(expected, pair.key)


def _missing_gradient_failure(lost: list[Pair], sides: Sides) -> CheckFailed:
    """Returns the failure for gradients that are missing, though too small to exceed the tolerance."""
    first = lost[0]
    size = number(largest(first.expected))
    failure = CheckFailed(
        f"{first.label} is missing: {sides[0]} None, {sides[1]} up to {size}",
        "it is small, but it is not rounding, and optimizers such as Adam rescale it",
        kind=Kind.MISSING_GRADIENT,
        tensor=first.label,
    )
    if lost[1:]:
        failure.details.append(f"also: {listed((pair.label for pair in lost[1:]), _MOST_NAMED)}")
    failure.tensors = tuple(pair.label for pair in lost)
    return failure


def compare(
    actual: Observation,
    expected: Observation,
    allowance: Allowance,
    sides: Sides,
    evidence: Evidence,
    exact_dtype: bool = True,
) -> None:
    """Compares each part of `expected` with that of `actual`, and adds the result to the evidence.

    A gradient that only `expected` has is wrong at any size, unless it is zero or nothing but rounding.

    Raises:
        CheckFailed: If some part differs by more than the allowance.
        Inconclusive: If the allowance had to grow so wide that agreement means nothing.
    """
    require_same_form(actual, expected, sides, exact_dtype)
    pairs = list(_pairs(actual, expected))
    wrong = _still_wrong(pairs, allowance)
    for look_again in allowance.second_looks():
        if not wrong:
            break
        look_again(wrong)
        wrong = _still_wrong(wrong, allowance)

    missing = _missing_only_in(actual, expected, pairs)
    if wrong:
        failure = allowance.failure(wrong, sides)
        failure.tensors = tuple(pair.label for pair in wrong)
        not_given = [pair.key[1] for pair in missing if pair in wrong]
        if not_given:
            failure.details.append(f"backward gave no gradient at all for {listed(not_given, _MOST_NAMED)}")
        raise failure
    lost = [pair for pair in missing if _is_real_gradient(pair, expected)]
    if lost:
        raise _missing_gradient_failure(lost, sides)
    one_sided = missing + _missing_only_in(expected, actual, pairs)
    waive_pairs(evidence, "none_for_zero", "None on one side, and zero but for rounding on the other", one_sided)

    allowance.conclude(pairs, evidence)
    telling = set() if evidence.is_informative else _telling_keys(expected)
    is_informative = any(allowance.is_informative(pair) for pair in pairs if pair.key in telling)
    evidence.record(is_informative, max((pair.used for pair in pairs), default=None))


def difference(
    actual: Observation, expected: Observation, allowance: Allowance, sides: Sides = ("", ""), exact_dtype: bool = True
) -> CheckFailed | None:
    """Returns the failure that `compare` would raise, or None. It adds nothing to a case's evidence."""
    try:
        compare(actual, expected, allowance, sides, Evidence(), exact_dtype)
    except CheckFailed as failure:
        return failure
    return None
