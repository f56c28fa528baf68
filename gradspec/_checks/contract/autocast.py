"""`autocast`: mixed precision against float32."""

from __future__ import annotations

import functools
from collections.abc import Collection

import attrs
import torch
from torch import Tensor

from gradspec._backends.autocast import (
    CudaPolicy,
    FastHalfProducts,
    FindCollapsedIntegers,
    autocast_dtype,
    other_device_of_decorator,
)
from gradspec._backends.devices import is_missing_half_kernel
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import affordable_size, declared_axes
from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon, is_inexact
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NoVerdict, Unavailable, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import computable, has_information, largest
from gradspec._core.tolerances import largest_scale, scale_of
from gradspec._engine import Trial, require_same_form
from gradspec._engine.observation import GRADIENT, OUTPUT, Key, Observation, Parts, Perturbation, replaying
from gradspec._engine.variants.axes import unrepeating
from gradspec._engine.variants.variant import FORWARD_ONLY, RECORDING, Variant, forward_under, under

_SIDES = ("autocast", "float32")
# Each layer rounds its operands and its result, so the error of a correct network grows with its depth. Results within
# these bounds pass at once. Beyond them, reruns measure how far rounding moves this module, which costs several steps.
#: For an output, in eps of the 16-bit dtype: of its norm, and of its scale for any one element.
_OUTPUT_NORM_IN_EPS = 4
_OUTPUT_ELEMENT_IN_EPS = 8
#: For a gradient, as a share of its norm. Rounding flips the ReLUs near zero, and each flip changes a whole path.
_GRADIENT_NORM = 0.3
#: A tensor may be off by this many times what one rounding of all inputs and weights moves it, as in `precision`.
_MOVEMENT_FACTOR = tolerances.ROUNDING_PROBES[0].factor
#: A 16-bit dtype counts exactly up to 2 / eps. At four times that, eight neighbouring positions can get one value.
_LONG_AXIS_IN_COUNTS = 4


def _autocast_step(trial: Trial, expected: Observation, *variants: Variant) -> Observation:
    """Run forward under autocast and backward outside it, as a training loop does, with the same random numbers."""
    device_type = trial.case.place.type
    draws = [replaying(expected)] if expected.draws else []
    speed = [under(FastHalfProducts)] if device_type == "cpu" and FastHalfProducts.is_needed(trial.is_large) else []
    return trial.step(forward_under(lambda: torch.autocast(device_type)), *draws, *speed, *variants)


@attrs.define(slots=False)
class _Comparison:
    """One step under autocast beside the same step in float32. It tries the cheap ways to clear a tensor first."""

    trial: Trial
    actual: Observation
    expected: Observation
    half: torch.dtype

    @functools.cached_property
    def _perturbed(self) -> Observation | None:
        """The float32 step with inputs, weights and gradients moved by one 16-bit rounding, or None if that raises."""
        eps = epsilon(self.half)
        try:
            return self.expected.rerun(Perturbation(eps, in_backward=eps / 2)) if self.expected.rerun else None
        except (CheckFailed, NoVerdict):
            return None

    def _error(self, seen: Observation | None, key: Key) -> Tensor:
        """Return the size of each element's difference from float32. It is NaN where the shapes differ."""
        wanted = computable(self.expected.parts[key].value)
        got = seen.parts[key].value if seen is not None and key in seen.parts else None
        if not isinstance(got, Tensor) or got.shape != wanted.shape:
            return torch.full_like(wanted, torch.nan).abs()
        got = computable(got).to(wanted.dtype)
        return (got - wanted).abs().masked_fill(got == wanted, 0)  # The -inf of a mask equals itself.

    def _is_close_output(self, key: Key) -> bool:
        wanted = computable(self.expected.parts[key].value)
        if not is_inexact(wanted.dtype) or not wanted.numel():
            return torch.equal(computable(self.actual.parts[key].value), wanted)
        error = self._error(self.actual, key)
        eps = epsilon(self.half)
        is_close_in_norm = error.norm() <= _OUTPUT_NORM_IN_EPS * eps * wanted.norm()
        if is_close_in_norm and error.max() <= _OUTPUT_ELEMENT_IN_EPS * eps * scale_of(wanted):
            return True
        movement = _MOVEMENT_FACTOR * self._error(self._perturbed, key)
        would_fail_a_zero = movement.norm() < wanted.norm()
        return bool(would_fail_a_zero and error.norm() <= movement.norm() and error.max() <= movement.max())

    def _compare_in_full(self, keys: Collection[Key]) -> None:
        """Let the engine measure these tensors' rounding and kinks, which takes up to 17 more steps."""
        actual = self.actual.where(keys.__contains__)
        expected = self.expected.where(keys.__contains__)
        self.trial.compare(actual, expected, _SIDES, precision=self.half, exact_dtype=False)

    def require_same_outputs(self) -> None:
        outputs = self.expected.only(OUTPUT)
        require_same_form(self.actual, outputs, _SIDES, exact_dtype=False)
        tensors = [key for key, part in outputs.parts.items() if isinstance(part.value, Tensor)]
        doubtful = [key for key in tensors if not self._is_close_output(key)]
        if doubtful:
            self._compare_in_full(doubtful)
        cleared = outputs.where(lambda key: key not in doubtful)
        self.trial.evidence.record(any(map(has_information, cleared.outputs.values())))

    def _require_gradients_exist(self, gradients: Parts, largest_gradient: float) -> None:
        """Require that autocast loses no gradient, and makes none infinite or NaN."""
        lost = []
        not_finite = []
        for key, (label, wanted) in gradients.items():
            got = self.actual.parts[key].value
            has_vanished = not got.any() and largest(wanted) > tolerances.NOTICEABLE_GRADIENT * largest_gradient
            if key[1] in self.actual.missing or has_vanished:
                lost.append(label)
            elif not got.isfinite().all() and wanted.isfinite().all():
                not_finite.append(label)
        for labels, problem, kind in (
            (lost, "lost", Kind.MISSING_GRADIENT),
            (not_finite, "not finite", Kind.NOT_FINITE),
        ):
            if labels:
                failure = CheckFailed(f"the {labels[0]} is {problem}", kind=kind, tensor=labels[0])
                failure.tensors = tuple(labels)
                raise failure

    def require_same_gradients(self) -> None:
        gradients = self.expected.where(lambda key: key[0] == GRADIENT and key[1] not in self.expected.missing).parts
        largest_gradient = largest_scale(part.value for part in gradients.values())
        self._require_gradients_exist(gradients, largest_gradient)
        doubtful = []
        undecided = []
        for key, (_, wanted) in gradients.items():
            error = self._error(self.actual, key).norm()
            if error <= _GRADIENT_NORM * wanted.norm():
                continue
            # Where the terms of a gradient cancel, as for a bias before a normalisation, only their rounding is left.
            if largest(wanted) <= tolerances.residue_bound(torch.float32) * largest_gradient:
                undecided.append(key)
                continue
            movement = _MOVEMENT_FACTOR * self._error(self._perturbed, key).norm()
            if not error <= movement:
                doubtful.append(key)
            elif movement >= wanted.norm():
                undecided.append(key)
        if doubtful:
            try:
                self._compare_in_full(doubtful)
            except Inconclusive:
                undecided += doubtful
        if labels := sorted(gradients[key].label for key in undecided):
            reason = f"no larger than its rounding in {dtype_name(self.half)}, so only checked to be finite"
            self.trial.waive("lost_in_rounding", f"{reason}: {listed(labels)}", tensors=labels)


def _require_like_float32(trial: Trial, half: torch.dtype, *variants: Variant) -> None:
    """Compare one step under autocast, and under these variants, with the same step in float32."""
    expected = trial.step()
    if expected.drew:
        expected = trial.step(RECORDING)
    with within("under autocast"):
        comparison = _Comparison(trial, _autocast_step(trial, expected, *variants), expected, half)
        comparison.require_same_outputs()
        comparison.require_same_gradients()


def _holds(trial: Trial, half: torch.dtype, *variants: Variant) -> bool:
    """Whether the comparison passes. It leaves nothing in the trial's evidence."""
    try:
        _require_like_float32(attrs.evolve(trial, evidence=type(trial.evidence)()), half, *variants)
    except (CheckFailed, Inconclusive):
        return False
    return True


def _collapsed_integers(trial: Trial, half: torch.dtype) -> FindCollapsedIntegers:
    """Search forward for the line at which autocast rounds whole numbers, such as positions."""
    search = FindCollapsedIntegers(half)
    trial.attempt(FORWARD_ONLY, forward_under(lambda: torch.autocast(trial.case.place.type)), under(lambda: search))
    return search


def _name_collapsed_integers(trial: Trial, failure: CheckFailed, half: torch.dtype) -> bool:
    """Add the line at which autocast rounds whole numbers to the failure. Return whether there is one."""
    collapse = _collapsed_integers(trial, half)
    if collapse.line:
        failure.details.append(
            f"integers up to {collapse.largest:g} are rounded to {dtype_name(half)} at the line below, so neighbours "
            "get one value; compute that step with autocast turned off"
        )
        failure.locate(source=collapse.line)
    return bool(collapse.line)


def _judge(trial: Trial, half: torch.dtype) -> None:
    """Compare, and before a failure is raised, rule out the causes that are not the module's."""
    device_type = trial.case.place.type
    try:
        _require_like_float32(trial, half)
    except CheckFailed as failure:
        if not failure.circumstances:  # It fails without autocast too.
            raise
        if is_missing_half_kernel(failure.summary):
            raise Unavailable(f"torch has no {dtype_name(half)} kernel here: {failure.summary}") from None
        if other := other_device_of_decorator(failure.__cause__, device_type):
            raise Unavailable(f"its Function supports autocast on {other} alone: {failure.summary}") from None
        has_known_cause = failure.kind is Kind.WRONG_VALUE and _name_collapsed_integers(trial, failure, half)
        if device_type == "cpu" and _holds(trial, half, under(CudaPolicy)):
            failure.details.append("only on the CPU: under CUDA's autocast, that step would stay in float32")
            return trial.fail_unless_lenient(failure)
        may_be_chance = failure.kind in (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT) and not has_known_cause
        if may_be_chance and all(_holds(trial.with_call(trial.other_call(draw)), half) for draw in (1, 2)):
            raise Inconclusive(
                f"{failure.headline}\nit agrees at two other inputs, so rounding may have crossed a kink or a tie here"
            ) from None
        raise


def _require_long_axes(trial: Trial, half: torch.dtype) -> None:
    """Compare the outputs where each declared axis is longer than the 16-bit dtype can count."""
    size = int(_LONG_AXIS_IN_COUNTS * 2 / epsilon(half))
    for axis in declared_axes(trial):
        if axis.size >= size or size > affordable_size(trial, axis):
            continue
        long = trial.varied(FORWARD_ONLY, Variant(call=unrepeating(trial.case, axis, size)))
        # The module may have a longest length. And long sums lose digits in any network, so only a known cause counts
        # at a size that the entry did not give.
        if long.attempt() is not None and _collapsed_integers(long, half).line:
            with within(f"at size {size}"):
                _judge(long, half)


@register_check("autocast", group="contract", devices="eager", dtypes="one", weights="moved", locate=True)
def check_autocast(trial: Trial) -> None:
    """Under autocast, forward and backward run, and agree with float32 as far as 16 bits allow.

    Outputs and gradients are compared by value, and no gradient may be lost or not finite. `dynamic_axes` are also
    tried at a size that the 16-bit dtype cannot count to, where positions that pass through a matmul collapse.

    Catches: a hand-written backward that mixes a bfloat16 cotangent with saved float32 tensors.

    Message:

        under autocast: backward raised RuntimeError: expected m1 and m2 to have the same dtype, ...

    Fix: Decorate the Function with `torch.amp.custom_fwd` and `custom_bwd`. Compute a step that needs float32 inside
    `torch.autocast(x.device.type, enabled=False)`.
    """
    if trial.dtype != torch.float32:
        raise NotApplicable("autocast acts on float32 only")
    half = autocast_dtype(trial.case.place)
    if half is None:
        raise Unavailable(f"autocast casts nothing on {trial.device.name}")
    _judge(trial, half)
    _require_long_axes(trial, half)
