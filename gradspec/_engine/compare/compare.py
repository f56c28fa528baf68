"""The one comparison of two observations, and the simplest allowance."""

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
from gradspec._core.tensors import as_comparable, computable, has_information, index_label, unravel
from gradspec._core.tolerances import Tolerance, same_algorithm
from gradspec._engine.compare.errors import allowance_used, allowed_errors, signed_errors, within_range, wrong_elements
from gradspec._engine.compare.form import Sides, require_same_form
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, SECOND_ORDER, WRITTEN, Key, Observation

_MOST_LINES = 4
_MOST_NAMED = 4


@attrs.define(eq=False)
class Pair:
    """The two sides of one tensor. `used` is the worst error as a multiple of what is allowed."""

    key: Key
    label: str
    actual: Tensor
    expected: Tensor
    #: For indices, integers and float8, which rounding moves by whole steps or not at all.
    is_discrete: bool
    used: float = 0.0

    @property
    def is_gradient(self) -> bool:
        return self.key[0] in (GRADIENT, SECOND_ORDER)

    def outside(self, others: Iterable[Tensor]) -> Tensor:
        """The actual elements that lie outside the span of the expected tensor and these others."""
        span = torch.stack([each.to(self.expected) for each in (self.expected, *map(computable, others))]).double()
        actual = self.actual.double()
        is_inside = (span.amin(0) <= actual) & (actual <= span.amax(0)) & (span.amin(0) < span.amax(0))
        return wrong_elements(self.actual, self.expected, Tolerance()) & ~is_inside

    def failure(self, text: str, worst: int, errors: Tensor, *details: str) -> CheckFailed:
        """`errors` is zero where an element is right."""
        kind = Kind.WRONG_GRADIENT if self.is_gradient else Kind.WRONG_VALUE
        failure = CheckFailed(text, *details, kind=kind, tensor=self.label)
        failure.locate(element=unravel(worst, errors.shape))
        failure.error_map = error_map(self.label, errors)
        failure.allowance_used = self.used
        return failure

    def values_at(self, at: int) -> tuple[str, str]:
        got, wanted = (side.reshape(-1)[at].item() for side in (self.actual, self.expected))
        return number(got, wanted), number(wanted, got)

    def described(self, tolerance: Tolerance, sides: Sides) -> tuple[str, int]:
        """The worst element outside the tolerance in words, and its position."""
        errors = signed_errors(self.actual, self.expected).abs()
        allowed = allowed_errors(self.expected, tolerance)
        wrong = errors > allowed
        at = int(errors.masked_fill(~wrong, -1).argmax())
        got, wanted = self.values_at(at)
        place = f"worst at {index_label(at, errors.shape)}, " if errors.dim() else ""
        counts = f"allowed {allowed.reshape(-1)[at].item():.2g}; {int(wrong.sum())} of {wrong.numel()} elements"
        return f"{self.label} differs: {place}{sides[0]} {got}, {sides[1]} {wanted} ({counts})", at


class Allowance(abc.ABC):
    """How far two tensors may be apart."""

    @abc.abstractmethod
    def bound(self, pair: Pair) -> Tolerance:
        """What each element is allowed before anything is measured."""

    def share_used(self, pair: Pair) -> float:
        return allowance_used(pair.actual, pair.expected, self.bound(pair))

    def second_looks(self) -> Iterator[Callable[[list[Pair]], None]]:
        """Each may find a reason to allow more to the pairs that are still wrong."""
        yield from ()

    def is_informative(self, pair: Pair) -> bool:
        """Whether a zero in place of the tensor would have failed."""
        return has_information(pair.expected)

    def conclude(self, pairs: Iterable[Pair], evidence: Evidence) -> None:  # noqa: B027 (most have nothing to add)
        """Nothing is wrong. It may still find that nothing was decided."""

    def described(self, pair: Pair, sides: Sides) -> tuple[str, int]:
        return pair.described(self.bound(pair), sides)

    def failure(self, wrong: list[Pair], sides: Sides) -> CheckFailed:
        """Gradients and buffers follow from the outputs, so where an output is wrong they are only named."""
        first, *others = shown = ([pair for pair in wrong if pair.key[0] == OUTPUT] or wrong)[:_MOST_LINES]
        details = [self.described(pair, sides)[0] for pair in others]
        if rest := [pair.label for pair in wrong if pair not in shown]:
            details.append(f"also: {listed(rest, _MOST_NAMED)}")
        is_wrong = wrong_elements(first.actual, first.expected, self.bound(first))
        errors = signed_errors(first.actual, first.expected).abs().masked_fill(~is_wrong, 0)
        return first.failure(*self.described(first, sides), errors, *details)


@attrs.frozen
class Fixed(Allowance):
    """`tolerance` gets the expected tensor, in the coarser of the two dtypes."""

    tolerance: Callable[[Tensor], Tolerance] = same_algorithm
    at_least: Tolerance | None = None

    def bound(self, pair: Pair) -> Tolerance:
        coarser = max(pair.expected.dtype, pair.actual.dtype, key=epsilon)
        return self.tolerance(pair.expected.to(at_precision(pair.expected.dtype, coarser))).widened(self.at_least)


def _telling_keys(seen: Observation) -> set[Key]:
    """The parts whose agreement can prove something. Beside outputs that are all NaN, none can."""
    outputs = {key: part.value for key, part in seen.of_kind(OUTPUT).items() if isinstance(part.value, Tensor)}
    floating = {key: each for key, each in outputs.items() if is_inexact(each.dtype)}
    if floating and not any(each.isfinite().any() for each in floating.values()):
        return set()
    quantised = [key for key, each in outputs.items() if is_float8(each.dtype)]
    return {
        *quantised,
        *(floating or outputs or seen.of_kind(OUTPUT, BUFFER)),
        *seen.of_kind(GRADIENT, SECOND_ORDER, WRITTEN),
    }


def _pairs(actual: Observation, expected: Observation) -> Iterator[Pair]:
    for key, (label, value) in expected.parts.items():
        if isinstance(wanted := as_comparable(value), Tensor):
            got = as_comparable(actual.parts[key].value).to(wanted.device)
            is_discrete = not is_inexact(wanted.dtype)
            yield Pair(key, label, *within_range(computable(got), computable(wanted)), is_discrete)


def _still_wrong(pairs: list[Pair], allowance: Allowance) -> list[Pair]:
    for pair in pairs:
        is_equal = pair.actual.dtype == pair.expected.dtype and torch.equal(pair.actual, pair.expected)
        pair.used = 0.0 if is_equal else allowance.share_used(pair)
    return [pair for pair in pairs if pair.used > 1]


def compare(
    actual: Observation,
    expected: Observation,
    allowance: Allowance,
    sides: Sides,
    evidence: Evidence,
    exact_dtype: bool = True,
) -> None:
    """Raises CheckFailed or Inconclusive, or adds to the evidence."""
    require_same_form(actual, expected, sides, exact_dtype)
    pairs = list(_pairs(actual, expected))
    wrong = _still_wrong(pairs, allowance)
    for look_again in allowance.second_looks():
        if not wrong:
            break
        look_again(wrong)
        wrong = _still_wrong(wrong, allowance)
    if wrong:
        failure = allowance.failure(wrong, sides)
        failure.tensors = tuple(pair.label for pair in wrong)
        raise failure
    allowance.conclude(pairs, evidence)
    telling = set() if evidence.is_informative else _telling_keys(expected)
    is_informative = any(allowance.is_informative(pair) for pair in pairs if pair.key in telling)
    evidence.record(is_informative, max((pair.used for pair in pairs), default=None))


def difference(
    actual: Observation, expected: Observation, allowance: Allowance, sides: Sides = ("", ""), exact_dtype: bool = True
) -> CheckFailed | None:
    """The failure that `compare` would raise, for a caller that is not out to prove anything."""
    try:
        compare(actual, expected, allowance, sides, Evidence(), exact_dtype)
    except CheckFailed as failure:
        return failure
    return None
