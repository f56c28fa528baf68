"""Other sources of a true gradient, for where finite differences on the module cannot decide."""

from __future__ import annotations

import torch

from gradspec._checks.shared.references import independent_gradients
from gradspec._core.errors import within
from gradspec._harness.observation import GRADIENT
from gradspec._harness.trial import Trial


def agrees_with_reference(trial: Trial) -> bool:
    """By autograd on the sample's reference. False if that has no independent gradient to give."""
    expected = independent_gradients(trial, torch.float64) or independent_gradients(trial, trial.dtype)
    if expected is None:
        return False
    with within("against the gradient of the reference"):
        trial.compare(
            trial.observe(trial.build()), expected.only(GRADIENT), ("backward", "reference"), exact_dtype=False
        )
    return True
