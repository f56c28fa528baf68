"""`precision`: a narrow dtype against a wider one."""

from __future__ import annotations

import torch

from gradspec._checks.registry import register_check
from gradspec._core.dtypes import dtype_name, is_double, is_inexact, widest
from gradspec._core.errors import CheckFailed, NotApplicable, summarize
from gradspec._harness.casting import cast_call, cast_module
from gradspec._harness.cloning import clone_module
from gradspec._harness.trial import Trial


@register_check("precision", group="values", devices="eager", dtypes="below_64_bits", weights="both", locate=True)
def check_precision(trial: Trial) -> None:
    if is_double(trial.dtype) or not is_inexact(trial.dtype):
        raise NotApplicable(f"there is nothing wider than {dtype_name(trial.dtype)} to compare with")
    module = trial.on_cpu.build()
    wide = cast_module(clone_module(module), torch.float64)
    try:
        expected = trial.on_cpu.recording_draws().observe(wide, cast_call(trial.call, torch.float64))
    except CheckFailed as failure:
        trial.observe(trial.move(module))
        raise NotApplicable(f"it does not run in float64: {summarize(failure.__cause__ or failure)}") from None
    actual = trial.replaying(expected).observe(trial.move(module))
    trial.compare(actual, expected, (dtype_name(trial.dtype), dtype_name(widest(trial.dtype))), exact_dtype=False)
