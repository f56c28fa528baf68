"""`autocast`: mixed precision against float32."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from gradspec._backends.autocast import CudaPolicy, FastHalfProducts, FindCollapsedIntegers, autocast_dtype
from gradspec._backends.devices import is_missing_half_kernel
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import affordable_size, declared_axes
from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, Unavailable, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import has_information, largest
from gradspec._core.tolerances import largest_scale, scale_of
from gradspec._engine import Trial, require_same_form
from gradspec._engine.observation import GRADIENT, OUTPUT, Key, Observation, replaying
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
#: A 16-bit dtype counts exactly up to 2 / eps. At four times that, eight neighbouring positions can get one value.
_LONG_AXIS_IN_COUNTS = 4


def _autocast_step(trial: Trial, expected: Observation, *variants: Variant) -> Observation:
    """Run forward under autocast and backward outside it, as a training loop does, with the same random numbers."""
    device_type = trial.case.place.type
    draws = [replaying(expected)] if expected.draws else []
    speed = [under(FastHalfProducts)] if device_type == "cpu" and FastHalfProducts.is_needed(trial.is_large) else []
    return trial.step(forward_under(lambda: torch.autocast(device_type)), *draws, *speed, *variants)


def _is_close_output(actual: Tensor, expected: Tensor, eps: float) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    error = (actual.to(expected.dtype) - expected).abs()
    is_close_in_norm = error.norm() <= _OUTPUT_NORM_IN_EPS * eps * expected.norm()
    return bool(is_close_in_norm and error.max() <= _OUTPUT_ELEMENT_IN_EPS * eps * scale_of(expected))


def _is_close_gradient(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _GRADIENT_NORM * expected.norm())


def _doubtful(actual: Observation, expected: Observation, kind: str, is_close: Callable[..., bool]) -> set[Key]:
    """Return the keys of the tensors of this kind that a first look does not clear."""
    got, wanted = actual.tensors(kind), expected.tensors(kind)
    labels = {label for label in wanted if not is_close(got[label], wanted[label])}
    return {key for key, part in expected.of_kind(kind).items() if part.label in labels}


def _require_same_outputs(trial: Trial, actual: Observation, expected: Observation, half: torch.dtype) -> None:
    outputs = expected.only(OUTPUT)
    require_same_form(actual, outputs, _SIDES, exact_dtype=False)
    doubtful = _doubtful(actual, expected, OUTPUT, lambda got, wanted: _is_close_output(got, wanted, epsilon(half)))
    if doubtful:
        trial.compare(actual, outputs.where(doubtful.__contains__), _SIDES, precision=half, exact_dtype=False)
    cleared = outputs.where(lambda key: key not in doubtful)
    trial.evidence.record(any(map(has_information, cleared.outputs.values())))


def _require_same_gradients(trial: Trial, actual: Observation, expected: Observation, half: torch.dtype) -> None:
    given = expected.where(lambda key: key[0] == GRADIENT and key[1] not in expected.missing)
    noticeable = tolerances.NOTICEABLE_GRADIENT * largest_scale(part.value for part in given.parts.values())
    for key, (label, wanted) in given.parts.items():
        got = actual.parts[key].value
        if key[1] in actual.missing or (not got.any() and largest(wanted) > noticeable):
            raise CheckFailed(f"the {label} is lost", kind=Kind.MISSING_GRADIENT, tensor=label)
        if not got.isfinite().all() and wanted.isfinite().all():
            raise CheckFailed(f"the {label} is not finite", kind=Kind.NOT_FINITE, tensor=label)

    doubtful = _doubtful(actual, given, GRADIENT, _is_close_gradient)
    # 16 bits carry two or three digits, so where the terms of a gradient cancel, their rounding is all that is left.
    faint = {key for key in doubtful if largest(actual.parts[key].value - given.parts[key].value) <= noticeable}
    undecided = set(faint)
    if doubtful := doubtful - faint:
        try:
            trial.compare(actual, given.where(doubtful.__contains__), _SIDES, precision=half, exact_dtype=False)
        except Inconclusive:
            undecided |= doubtful
    if labels := sorted(given.parts[key].label for key in undecided):
        reason = f"no larger than its rounding in {dtype_name(half)}, so only checked to be finite: {listed(labels)}"
        trial.waive("lost_in_rounding", reason, tensors=labels)


def _require_like_float32(trial: Trial, half: torch.dtype, *variants: Variant) -> None:
    """Compare one step under autocast, and under these variants, with the same step in float32."""
    expected = trial.step()
    if expected.drew:
        expected = trial.step(RECORDING)
    with within("under autocast"):
        actual = _autocast_step(trial, expected, *variants)
        _require_same_outputs(trial, actual, expected, half)
        _require_same_gradients(trial, actual, expected, half)


def _holds(trial: Trial, half: torch.dtype, *variants: Variant) -> bool:
    """Whether the comparison passes. It leaves nothing in the trial's evidence."""
    try:
        _require_like_float32(attrs.evolve(trial, evidence=type(trial.evidence)()), half, *variants)
    except (CheckFailed, Inconclusive):
        return False
    return True


def _name_collapsed_integers(trial: Trial, failure: CheckFailed, half: torch.dtype) -> bool:
    """Add the line at which autocast rounds whole numbers to the failure. Return whether there is one."""
    search = FindCollapsedIntegers(half)
    trial.attempt(FORWARD_ONLY, forward_under(lambda: torch.autocast(trial.case.place.type)), under(lambda: search))
    if search.line:
        failure.details.append(
            f"integers up to {search.largest:g} are rounded to {dtype_name(half)} there, so neighbours get one value; "
            "compute that step with autocast turned off"
        )
        failure.locate(source=search.line)
    return bool(search.line)


def _judge(trial: Trial, half: torch.dtype) -> None:
    """Compare, and before a failure is raised, rule out the causes that are not the module's."""
    try:
        _require_like_float32(trial, half)
    except CheckFailed as failure:
        if not failure.circumstances:  # It fails without autocast too.
            raise
        if is_missing_half_kernel(failure.summary):
            raise Unavailable(f"torch has no {dtype_name(half)} kernel here: {failure.summary}") from None
        if failure.kind is Kind.WRONG_VALUE and _name_collapsed_integers(trial, failure, half):
            raise
        if trial.case.place.type == "cpu" and _holds(trial, half, under(CudaPolicy)):
            failure.details.append("only on the CPU: CUDA's autocast runs sums, softmax and norms in float32")
            return trial.fail_unless_lenient(failure)
        is_numerical = failure.kind in (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT)
        if is_numerical and all(_holds(trial.with_call(trial.other_call(draw)), half) for draw in (1, 2)):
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
        if long.attempt() is None:  # The module has a longest length.
            continue
        # Long sums lose digits in any network, so only a known cause counts at a size that the entry did not give.
        try:
            with within(f"at size {size}"), contextlib.suppress(Inconclusive):
                if _name_collapsed_integers(long, CheckFailed(""), half):
                    _require_like_float32(long, half)
        except CheckFailed as failure:
            _name_collapsed_integers(long, failure, half)
            raise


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
