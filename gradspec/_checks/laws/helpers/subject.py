"""The module that a law is tried on: in float64 where it runs in that, and with its random draws under control."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._backends.widening import Widen
from gradspec._checks.shared.inputs import draws_numbers
from gradspec._core.differences import Sides
from gradspec._core.dtypes import dtype_name, widest
from gradspec._harness.locate import fails
from gradspec._harness.observation import GRADIENT, OUTPUT
from gradspec._harness.trial import Trial
from gradspec._modules.casting import cast_call, cast_module
from gradspec._modules.cloning import clone_module

Run = Callable[..., Any]


def _widened(trial: Trial, module: nn.Module) -> tuple[Trial, nn.Module]:
    if torch.float64 not in trial.device.missing_dtypes:
        wide_call = cast_call(trial.call, torch.float64)
        wide = attrs.evolve(trial.with_call(wide_call), dtype=widest(trial.dtype))
        wide_module = cast_module(clone_module(module), torch.float64)
        if not fails(wide.under(Widen).probing, lambda trial: trial.observe(wide_module)):
            return wide.under(Widen), wide_module
    trial.probing.observe(module)  # A module that fails in its own dtype is at fault.
    trial.note(f"compared at the rounding of {dtype_name(trial.dtype)}, since it does not run in float64")
    return trial, module


class Subject:
    def __init__(self, trial: Trial) -> None:
        #: The sample as it was made, whose tensors know their declared range.
        self.sample_call = trial.call
        #: `probe` is the module on the device of `trial.probing`.
        self.trial, self.probe = _widened(trial, trial.probing.build())
        self.module = self.on_device(self.probe)

    def on_device(self, probe: nn.Module) -> nn.Module:
        return self.trial.move(clone_module(probe))

    @functools.cached_property
    def is_random(self) -> bool:
        return draws_numbers(self.trial.probing, self.probe)

    @functools.cached_property
    def steady_probe(self) -> nn.Module | None:
        """For calls of different shapes, whose draws cannot be the same: in eval mode if it draws, or None if still."""
        if not self.is_random:
            return self.probe
        evaluating = clone_module(self.probe)
        evaluating.eval()
        if draws_numbers(self.trial.probing, evaluating):
            self.trial.note("it draws random numbers even in eval mode, so calls of different shapes were not compared")
            return None
        self.trial.note("it draws random numbers, so calls of different shapes were compared in eval mode")
        return evaluating

    @functools.cached_property
    def steady(self) -> nn.Module | None:
        return None if self.steady_probe is None else self.on_device(self.steady_probe)

    def require_same(self, module: nn.Module, actual: Run, expected: Run, sides: Sides) -> None:
        """Both get the sample, and must give the same outputs and gradients under the same draws."""
        holds_draws = self.is_random and module is self.module
        wanted = (self.trial.recording_draws() if holds_draws else self.trial).observe(module, run=expected)
        got = self.trial.replaying(wanted).observe(module, run=actual)
        self.trial.compare(got, wanted.only(OUTPUT, GRADIENT), sides)
