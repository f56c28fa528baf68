"""Causes that would fail many checks alike, and are one finding: no float64, and no backward."""

from __future__ import annotations

import attrs
import torch

from gradspec._core.dtypes import at_precision, is_double, is_half
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY

#: Starts the cause of a failure whose gradient is lost by accident, as through `.item()`. No option should silence it.
LOST_GRADIENT = "the gradient is lost through"


def in_single_precision(trial: Trial) -> Trial:
    """Returns the same case in float32, with the sample as the entry makes it in that."""
    dtype = at_precision(trial.dtype, torch.float32)
    sample = trial.case.samples(dtype=dtype).get(trial.case.sample_name, trial.sample)
    return Trial.of(attrs.evolve(trial.case, dtype=dtype, sample=sample))


def _failure_outside_float32(trial: Trial) -> CheckFailed | None:
    """Returns what a step raises in the case's dtype, if the same step runs in float32."""
    try:
        trial.probing.step()
    except CheckFailed as failure:
        return failure if in_single_precision(trial).probing.attempt() else None
    return None


def float64_obstacle(trial: Trial) -> CheckFailed | None:
    """Returns what a float64 case raises, if the entry has float32 too and the module runs in that."""
    has_single = at_precision(trial.dtype, torch.float32) in trial.entry.supported_dtypes(trial.device.name)
    if not is_double(trial.dtype) or not has_single or trial.sample.forward_input is None:
        return None
    return _failure_outside_float32(trial)


def half_obstacle(trial: Trial) -> CheckFailed | None:
    """Returns what a lenient entry's case in a 16-bit dtype raises, if the same sample runs in float32."""
    if not trial.entry.lenient or not is_half(trial.dtype) or trial.sample.forward_input is None:
        return None
    return _failure_outside_float32(trial)


def _lacks_backward(trial: Trial) -> bool:
    """Whether backward is not implemented, or gives no gradient for any input or parameter."""
    try:
        seen = trial.probing.step()
    except CheckFailed as failure:
        return isinstance(failure.__cause__, NotImplementedError) and trial.probing.attempt(FORWARD_ONLY) is not None
    return bool(seen.leaves) and seen.missing == seen.leaves.keys()


def advise_on_missing_backward(trial: Trial, failure: CheckFailed) -> None:
    """Suggests `differentiable=False` for a failure of backward, if the module gives no gradient at all."""
    is_about_backward = (
        failure.kind in (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT) or "backward raised" in failure.summary
    )
    if is_about_backward and not failure.cause.startswith(LOST_GRADIENT) and _lacks_backward(trial):
        failure.cause = f"{trial.entry.name}: no gradient passes through it"
        failure.advise("no gradient passes through it; if it is meant for inference only,", "differentiable=False")
