"""The trials that a law is tried on: in float64 where it runs in that, and with its random draws under control."""

from __future__ import annotations

import torch

from gradspec._backends.widening import Widen
from gradspec._checks.shared.inputs import draws_numbers
from gradspec._core.dtypes import dtype_name
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT
from gradspec._engine.variants.variant import EVAL_MODE, IN_FLOAT64, Run, Variant, under


def widened(trial: Trial) -> Trial:
    """Returns the trial in float64 if the module runs in that. It records its random numbers, if it draws any."""
    wide = trial.varied(IN_FLOAT64, under(Widen))
    if torch.float64 in trial.device.missing_dtypes or wide.probing.attempt() is None:
        trial.probing.step()  # If it raises in its own dtype too, that is the failure.
        reason = f"compared at the rounding of {dtype_name(trial.dtype)}, since it does not run in float64"
        trial.waive("no_float64", reason)
        wide = trial
    return wide.recording_draws() if draws_numbers(wide.probing) else wide


def steady(trial: Trial) -> Trial | None:
    """Returns a trial without randomness, for calls of different shapes, whose random numbers cannot be the same.

    A random module is put into eval mode. If it is random there too, the result is None.
    """
    if not trial.variant.records_draws:
        return trial
    evaluating = trial.varied(EVAL_MODE)
    if draws_numbers(evaluating.probing):
        reason = "it draws random numbers even in eval mode, so calls of different shapes were not compared"
        trial.waive("random_in_eval_mode", reason, leaves_unchecked=True)
        return None
    reason = "it draws random numbers, so calls of different shapes were compared in eval mode"
    trial.waive("layers_in_eval_mode", reason)
    return evaluating.varied(Variant(records_draws=False))


def require_same(trial: Trial, actual: Run, expected: Run, expected_side: str = "") -> None:
    """Both get the sample, and must give the same outputs and gradients under the same draws."""
    trial.varied(Variant(run=expected, side=expected_side)).invariant_under(
        Variant(run=actual), only=(OUTPUT, GRADIENT)
    )
