"""Judges a result's error against the truth, by the error that a plain implementation makes in the same dtype."""

from __future__ import annotations

import contextlib
import math
import operator

import attrs
import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing
from gradspec._core import tolerances
from gradspec._core.differences import allowance_used, as_comparable, number, signed_errors, tensor_difference
from gradspec._core.dtypes import dtype_name, epsilon, is_double, is_half, is_inexact
from gradspec._core.error_map import error_map, error_pattern
from gradspec._core.errors import CheckFailed, NoVerdict, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import index_label, peak, unravel
from gradspec._core.tolerances import Tolerance, ill_conditioned, residue_bound, twin_floor
from gradspec._harness.comparison import ErrorSizes, largest_gradient, require_same_form, telling_keys, within_range
from gradspec._harness.observation import GRADIENT, Key, Observation, Perturbation
from gradspec._harness.trial import Trial

_SIDES = ("the module", "the twin")


def stays_finite(truth: Observation, peer: Observation | None) -> bool:
    """Whether the twin has no NaN, and overflows in the narrow dtype nowhere."""
    for key, (_, value) in truth.parts.items():
        if isinstance(value, Tensor) and is_inexact(value.dtype):
            narrow = value if peer is None else peer.parts[key].value
            if math.isfinite(peak(value) + peak(narrow)):
                continue
            if value.isnan().any() or (value.isfinite() & ~narrow.isfinite()).any():
                return False
    return True


def _larger(first: ErrorSizes, second: ErrorSizes) -> ErrorSizes:
    return ErrorSizes(*map(max, first, second))


class _Part:
    """One tensor, with its true value and what it is allowed."""

    def __init__(self, label: str, actual: Tensor, truth: Tensor, peer: Tensor | None, dtype: torch.dtype) -> None:
        self.label = label
        self.actual, self.truth = within_range(actual, truth)
        self.dtype = max(dtype, actual.dtype, key=epsilon)
        self.error = ErrorSizes.of(self.actual, self.truth)
        is_all_finite = math.isfinite(peak(self.actual) + peak(self.truth))
        self.is_finite = is_all_finite or not (self.actual.isfinite() ^ self.truth.isfinite()).any()
        self.peers_error = ErrorSizes() if peer is None else ErrorSizes.of(*within_range(peer, truth))
        self.size = ErrorSizes.of_zero(self.truth)
        #: The larger of the peer's error and of what one rounding of the inputs does to the truth.
        self.yardstick = self.peers_error
        self.kinks = ErrorSizes()
        #: The error of each element that needs no excuse, since the dtype underflows or terms cancel.
        self.unit = torch.finfo(self.dtype).tiny

    @property
    def allowed(self) -> ErrorSizes:
        root = math.sqrt(self.truth.numel())
        units = (self.unit, self.unit * root, self.unit * root)
        # By chance, much of a small tensor's rounding may lie along it.
        yardstick = self.yardstick._replace(along=max(self.yardstick.along, self.yardstick.norm / 2))
        terms = zip(yardstick, self.size, units, self.kinks, strict=True)
        floor = twin_floor(self.dtype)
        return ErrorSizes(
            *(tolerances.TWIN_FACTOR * (own + floor * size + unit) + kinks for own, size, unit, kinks in terms)
        )

    @property
    def used(self) -> float:
        return max(map(operator.truediv, self.error, self.allowed)) if self.is_finite else math.inf

    @property
    def is_well_conditioned(self) -> bool:
        return self.yardstick.norm <= ill_conditioned(self.dtype) * self.size.norm + self.unit * self.truth.numel()

    @property
    def is_informative(self) -> bool:
        """Whether a zero would have failed."""
        return any(map(operator.gt, self.size, self.allowed))

    def failure(self, kind: Kind) -> CheckFailed:
        errors = signed_errors(self.actual, self.truth).abs()
        ordinary = self.peers_error.largest + twin_floor(self.dtype) * self.size.largest
        wrong = errors >= min(ordinary or math.inf, errors.max().item())
        at = int(errors.argmax())
        got = self.actual.reshape(-1)[at].item()
        wanted = self.truth.reshape(-1)[at].item()
        norm = self.size.norm or 1.0
        peer = f"the twin's in {dtype_name(self.dtype)}"
        if self.is_finite:
            summary = (
                f"is off by {self.error.norm / norm:.1e} of its norm, and {peer} by {self.peers_error.norm / norm:.1e}"
            )
        else:
            summary = "and the twin's are not finite in the same places"
        failure = CheckFailed(
            f"{self.label} {summary}",
            f"worst at {index_label(at, errors.shape) or 'its one element'}: the module {number(got, wanted)}, "
            f"the twin in float64 {number(wanted, got)}",
            f"wrong in {error_pattern(wrong)}",
            kind=kind if self.is_finite else Kind.NOT_FINITE,
            tensor=self.label,
        )
        failure.locate(element=unravel(at, errors.shape))
        failure.error_map = error_map(self.label, errors.masked_fill(~wrong, 0))
        failure.allowance_used = self.used
        return failure


@attrs.define
class Accuracy:
    trial: Trial
    actual: Observation
    #: The twin in float64, and in the case's dtype if it runs in that.
    truth: Observation
    peer: Observation | None
    #: If not, tensors on which the twin is ill conditioned are left out.
    is_sample: bool

    def judge(self) -> None:
        require_same_form(self.actual, self.truth, _SIDES, exact_dtype=False)
        dtype = self.trial.device.matmul_precision(self.trial.dtype)
        parts = self._floating_parts(dtype)
        if wrong := self._wrong(parts):
            self._allow_for_cancellation(wrong)
        if is_double(dtype) and self._wrong(wrong):
            self._allow_for_narrowing(wrong)
        if wrong := self._wrong(wrong):
            self._measure_rounding(wrong)
        if wrong := self._wrong(wrong):
            key, *others = wrong
            failure = wrong[key].failure(Kind.WRONG_GRADIENT if key[0] == GRADIENT else Kind.WRONG_VALUE)
            failure.details += [f"also: {listed(wrong[each].label for each in others)}"] if others else []
            raise failure
        self._require_discrete_outputs()
        judged = [part for part in parts.values() if part.used <= 1]
        is_informative = any(parts[key].is_informative for key in telling_keys(self.truth) if key in parts)
        self.trial.evidence.record(is_informative, max((part.used for part in judged), default=None))

    def _floating_parts(self, dtype: torch.dtype) -> dict[Key, _Part]:
        parts = {}
        for key, (label, truth) in self.truth.parts.items():
            if isinstance(truth, Tensor) and is_inexact(truth.dtype) and truth.numel():
                peer = None if self.peer is None else self.peer.parts[key].value
                parts[key] = _Part(label, as_comparable(self.actual.parts[key].value), truth, peer, dtype)
        return parts

    def _wrong(self, parts: dict[Key, _Part]) -> dict[Key, _Part]:
        by_rule = self.trial.context.tolerance
        return {
            key: part
            for key, part in parts.items()
            if part.used > 1
            and (self.is_sample or part.is_well_conditioned)
            and (by_rule is None or allowance_used(part.actual, part.truth, by_rule) > 1)
        }

    def _require_discrete_outputs(self) -> None:
        """Indices count only where rounding leaves them alone: the twin must give the same ones in both dtypes."""
        for key, (label, truth) in self.truth.parts.items():
            if isinstance(truth, Tensor) and not is_inexact(truth.dtype) and not is_half(self.trial.dtype):
                is_steady = self.peer is not None and torch.equal(self.peer.parts[key].value, truth)
                found = tensor_difference(label, self.actual.parts[key].value, truth, Tolerance(), _SIDES)
                if found and is_steady and self.is_sample:
                    raise found.as_failure()

    def _allow_for_cancellation(self, parts: dict[Key, _Part]) -> None:
        """A gradient that is truly zero comes out as the rounding of the terms that cancel."""
        largest = largest_gradient(self.truth)
        for key, part in parts.items():
            if key[0] == GRADIENT and part.size.largest <= residue_bound(torch.float64) * largest:
                part.unit = max(part.unit, twin_floor(part.dtype) * largest)

    def _allow_for_narrowing(self, parts: dict[Key, _Part]) -> None:
        """Many modules compute in float32 whatever they are given. Only in float64 is that worse than the twin."""
        narrowing = FindNarrowing(torch.float64)
        if self.actual.rerun is not None:
            with contextlib.suppress(CheckFailed, NoVerdict), narrowing:
                self.actual.rerun(Perturbation(0.0))
        if narrowing.coarsest in (torch.float32, torch.complex64):
            self.trial.note("the module computes in float32 inside, and was held to that")
            for part in parts.values():
                part.dtype = torch.float32

    def _perturbed_truth(self, perturbation: Perturbation, parts: dict[Key, _Part]) -> dict[Key, Tensor]:
        assert self.truth.rerun is not None
        try:
            moved = self.truth.rerun(perturbation).parts
        except (CheckFailed, NoVerdict):
            return {}
        return {key: moved[key].value for key in parts if moved[key].value.shape == parts[key].truth.shape}

    def _measure_rounding(self, parts: dict[Key, _Part]) -> None:
        eps = max(epsilon(part.dtype) for part in parts.values())
        size = tolerances.TWIN_CONDITIONING.size_in_eps * eps
        for number_ in range(tolerances.TWIN_CONDITIONING.runs):
            for key, moved in self._perturbed_truth(Perturbation(size, number_, size), parts).items():
                parts[key].yardstick = _larger(parts[key].yardstick, ErrorSizes.of(moved, self.truth.parts[key].value))
        size = tolerances.TWIN_KINKS.size_in_eps * eps
        for number_ in range(tolerances.TWIN_KINKS.runs):
            ahead, behind = (self._perturbed_truth(Perturbation(each, number_), parts) for each in (size, -size))
            for key in ahead.keys() & behind.keys():
                # A second difference: a smooth response cancels, and a jump stays.
                truth = self.truth.parts[key].value
                parts[key].kinks = _larger(parts[key].kinks, ErrorSizes.of(ahead[key] + behind[key] - truth, truth))
