"""Other sources of a true gradient, for where finite differences on the module cannot decide."""

from __future__ import annotations

from gradspec._core.errors import CheckFailed, within
from gradspec._harness.observation import GRADIENT
from gradspec._harness.trial import Trial
from gradspec._spec.samples import reference_call


def agrees_with_reference(trial: Trial) -> bool:
    """By autograd on the sample's reference. False if that has no gradient to give."""
    if trial.sample.reference_fn is None or trial.custom_gradients:
        return False
    module = trial.on_cpu.build()
    try:
        expected = trial.on_cpu.observe(module, run=reference_call(trial.sample, module)).only(GRADIENT)
    except CheckFailed:
        return False
    if expected.missing or not all(each.isfinite().all() for each in expected.gradients.values()):
        return False
    with within("against the gradient of the reference"):
        trial.compare(trial.observe(trial.build()), expected, ("backward", "reference"))
    return True
