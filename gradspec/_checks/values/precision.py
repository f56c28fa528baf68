"""`precision`: a narrow dtype against a wider one."""

from __future__ import annotations

import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import affordable_size, declared_axes
from gradspec._checks.shared.leniency import report_explained
from gradspec._checks.shared.references import independent_gradients
from gradspec._checks.shared.twins import TwinComparison
from gradspec._core.dtypes import dtype_name, epsilon, is_double, is_half, is_inexact, widest
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import largest
from gradspec._core.tolerances import Tolerance, residue_bound, scale_of
from gradspec._engine import Fixed, Sides, Trial, difference, largest_gradient, wrong_elements
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, Observation, has_nan, replaying
from gradspec._engine.variants.axes import unrepeating
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, RECORDING, Variant, under

# The long axis is this many times the largest count, so that a fifth of its positions lie beyond.
_COUNTS_EXCEEDED = 1.25
# For a lenient entry, errors up to these shares of a tensor's largest element are warnings. The first is what TF32
# costs on a GPU anyway, and the second is a few roundings of bfloat16. An unstable formula loses far more.
_SLIGHT_IN_SINGLE = 1e-3
_SLIGHT_IN_HALF = 0.05
# An index that the dtype cannot count to is wrong in most elements, and one near a tie in few.
_MOST_FLIPPED_SHARE = 0.05


def _wider_results(trial: Trial) -> tuple[Observation, str]:
    """Returns the most precise results that can be had, and what the message calls them."""
    # A kernel may lack float64 on the device alone.
    for place in dict.fromkeys([trial.where_float64_is, trial.on_cpu]):
        try:
            wider = place.step(RECORDING, IN_FLOAT64)
        except CheckFailed as failure:
            cause = f"it does not run in float64: {failure.summary}"
            continue
        if not has_nan(wider) or has_nan(trial.plain):
            return wider, dtype_name(widest(trial.dtype))
        cause = "it gives NaN in float64"  # As where a softmax in float32 meets a mask of float64's lowest value.
    trial.step()  # If it raises in its own dtype too, that is the failure.
    if (reference := independent_gradients(trial.recording_draws(), torch.float64)) is not None:
        trial.note(f"compared with the reference, since {cause}")
        return reference, "the reference in float64"
    if (widened := trial.where_float64_is.attempt(RECORDING, IN_FLOAT64, under(Widen))) and not has_nan(widened):
        trial.note(f"its own tensors were lifted to float64, since {cause}")
        return widened, dtype_name(widest(trial.dtype))
    if is_half(trial.dtype) and (single := trial.where_float64_is.attempt(RECORDING, Variant(dtype=torch.float32))):
        trial.waive("no_float64", f"compared with float32, since {cause}")
        return single, "float32"
    raise Unsupported(cause)


def _require_close(trial: Trial, expected: Observation, truth: str) -> None:
    """Compares the case's results with the more precise ones, under the same random numbers."""
    actual = trial.step(replaying(expected))
    try:
        _compare(trial, actual, expected, (dtype_name(trial.dtype), truth))
    except CheckFailed as failure:
        if not trial.entry.lenient or not (explanation := _harmless_difference(trial, actual, expected)):
            raise
        report_explained(trial, failure, explanation, cause=f"{trial.entry.name}: {explanation}")


def _harmless_difference(trial: Trial, actual: Observation, expected: Observation) -> str:
    """Says why a difference beyond rounding is unlikely to matter. Returns "" if it may."""
    if has_nan(actual):
        return ""
    dtype = dtype_name(trial.dtype)
    share = _SLIGHT_IN_HALF if is_half(trial.dtype) else _SLIGHT_IN_SINGLE

    def slight(tensor: Tensor) -> Tolerance:
        return Tolerance(share * scale_of(tensor) if is_inexact(tensor.dtype) else 0.0)

    beyond = difference(actual, expected, Fixed(slight, trial.case.tolerance), exact_dtype=False)
    if beyond is None:
        return f"{dtype} is a little less accurate than its rounding explains"
    if not is_half(trial.dtype) or beyond.kind is Kind.WRONG_STRUCTURE:
        return ""
    got, wanted = (seen.tensors(OUTPUT, GRADIENT, BUFFER) for seen in (actual, expected))
    wrong = [label for label in beyond.tensors if label in wanted]
    if not all(got[label].isfinite().all() for label in wrong):
        return ""
    zero = residue_bound(torch.float64) * largest_gradient(expected)
    if wrong and all(label in expected.gradients and largest(wanted[label]) <= zero for label in wrong):
        return f"a gradient that cancels to zero, or lies on a kink, is not zero in {dtype}"
    # A flipped index changes whole rows of what follows from it, so where indices differ, they alone count.
    indices = [label for label in wrong if not is_inexact(wanted[label].dtype)]
    masks = [wrong_elements(got[label], wanted[label], slight(wanted[label])) for label in indices or wrong]
    if masks and all(mask.double().mean() <= _MOST_FLIPPED_SHARE for mask in masks):
        return f"in {dtype}, a few elements come out differently, as near a tie or a threshold"
    return ""


def _compare(trial: Trial, actual: Observation, expected: Observation, sides: Sides) -> None:
    """Compares up to the dtype's rounding, or up to autocast's where the module turns that on."""
    try:
        trial.compare(actual, expected, sides, exact_dtype=False)
    except CheckFailed:
        narrowing = FindNarrowing(trial.dtype)
        trial.attempt(FORWARD_ONLY, under(lambda: narrowing))
        if narrowing.autocast_dtype == trial.dtype:
            raise
        trial.compare(actual, expected, sides, exact_dtype=False, allows_autocast=True)


def _require_long_axes(trial: Trial) -> None:
    """Compares again with declared axes longer than the dtype can count, which is 2 / eps."""
    size = int(_COUNTS_EXCEEDED * 2 / epsilon(trial.dtype))
    for axis in declared_axes(trial):
        if axis.size >= size:
            continue
        expected = None
        if size <= affordable_size(trial.where_float64_is, axis):
            long = FORWARD_ONLY | Variant(call=unrepeating(trial.case, axis, size))
            expected = trial.where_float64_is.attempt(long, RECORDING, IN_FLOAT64)
        if expected is None:
            reason = f"not tried at size {size} of its declared axis, which is too costly or which it refuses"
            trial.waive("size_not_tried", reason)
            continue
        with within(f"at size {size}"):
            _require_close(trial.varied(long), expected.only(OUTPUT), "float64")


@register_check("precision", group="values", devices="eager", dtypes="below_64_bits", weights="both", locate=True)
def check_precision(trial: Trial) -> None:
    """A narrow dtype is as close to float64 as its rounding and the conditioning allow.

    Outputs, gradients and buffers are compared on the same rounded inputs and draws. If the module has no float64, the
    truth is the reference, float32 or the twin. In 16 bits, `dynamic_axes` are also tried at a size that the dtype
    cannot count to. It cannot see an overflow that the sample does not reach. For a lenient entry, a slight error is a
    warning, and so are a few elements that flip in 16 bits.

    Catches: a variance computed as the mean of squares less the squared mean, in bfloat16.

    Message:

        output differs: worst at [1], bfloat16 -64, float64 1.323 (allowed 0.16; 4 of 4 elements)

    Fix: Use a stable formula, or compute that step in float32. If the dtype is not meant to work, leave it out of
    `dtypes`.
    """
    if is_double(trial.dtype) or not is_inexact(trial.dtype):
        raise NotApplicable(f"there is nothing wider than {dtype_name(trial.dtype)} to compare with")
    try:
        expected, truth = _wider_results(trial)
    except Unsupported as refusal:
        if trial.entry.twin is None:
            raise
        TwinComparison(trial).require(trial.call, is_sample=True)
        trial.note(f"compared with the twin, since {refusal}")
        return
    _require_close(trial, expected, truth)
    if is_half(trial.dtype):
        _require_long_axes(trial)
