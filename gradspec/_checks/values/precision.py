"""`precision`: a narrow dtype against a wider one."""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.references import independent_gradients
from gradspec._checks.shared.twins import TwinComparison
from gradspec._core.dtypes import dtype_name, is_double, is_half, is_inexact, widest
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported
from gradspec._harness.observation import Observation
from gradspec._harness.trial import Trial
from gradspec._modules.casting import cast_call, cast_module
from gradspec._modules.cloning import clone_module


def _in_dtype(trial: Trial, module: nn.Module, dtype: torch.dtype) -> Observation:
    wide = cast_module(clone_module(module), dtype)
    return trial.on_cpu.recording_draws().observe(wide, cast_call(trial.call, dtype))


def _wider_results(trial: Trial, module: nn.Module) -> tuple[Observation, str]:
    """The best truth that there is, and its name."""
    try:
        return _in_dtype(trial, module, torch.float64), dtype_name(widest(trial.dtype))
    except CheckFailed as failure:
        cause = f"it does not run in float64: {failure.summary}"
    trial.observe(trial.move(clone_module(module)))  # A module that fails in its own dtype is at fault.
    if (reference := independent_gradients(trial.recording_draws(), torch.float64)) is not None:
        trial.note(f"compared with the reference, since {cause}")
        return reference, "the reference in float64"
    if is_half(trial.dtype):
        with contextlib.suppress(CheckFailed):
            single = _in_dtype(trial, module, torch.float32)
            trial.note(f"compared with float32, since {cause}")
            return single, "float32"
    raise Unsupported(cause)


@register_check("precision", group="values", devices="eager", dtypes="below_64_bits", weights="both", locate=True)
def check_precision(trial: Trial) -> None:
    """A narrow dtype is as close to float64 as its rounding and the conditioning allow.

    Outputs, gradients and buffers are compared on the same rounded inputs and draws. If the module has no float64, the
    truth is the reference, float32 or the twin. It cannot see an overflow that the sample does not reach.

    Catches: a variance computed as the mean of squares less the squared mean, in bfloat16.

    Message:

        output differs: worst at [1], bfloat16 -64, float64 1.323 (allowed 0.16; 4 of 4 elements)

    Fix: Use a stable formula, or compute that step in float32. If the dtype is not meant to work, leave it out of
    `dtypes`.
    """
    if is_double(trial.dtype) or not is_inexact(trial.dtype):
        raise NotApplicable(f"there is nothing wider than {dtype_name(trial.dtype)} to compare with")
    module = trial.on_cpu.build()
    try:
        expected, truth = _wider_results(trial, module)
    except Unsupported as refusal:
        if trial.entry.twin is None:
            raise
        TwinComparison(trial, module).require(trial.call, is_sample=True)
        trial.note(f"compared with the twin, since {refusal}")
        return
    actual = trial.replaying(expected).observe(trial.move(module))
    trial.compare(actual, expected, (dtype_name(trial.dtype), truth), exact_dtype=False)
