"""Finds the first submodule that fails a check on its own, given the inputs that it really receives."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gradspec._backends.devices import Device
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed
from gradspec._harness.instances import instance_entry, recording_calls_of
from gradspec._harness.trial import CaseContext, Trial
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.entry import ModuleInfo, call_sample_function

SEARCH_SECONDS = 30.0
CheckFunction = Callable[[Trial], None]


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children, and in place of a container that is never called, its own."""
    for name, child in module.named_children():
        if type(child).forward is nn.Module.forward:
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def instance_trial(entry: ModuleInfo, device: Device, training: bool, seed: int, context: CaseContext) -> Trial:
    """The case of an entry with one sample and one dtype."""
    (sample,) = call_sample_function(entry.module_inputs_func, entry, entry.dtypes[0], training)
    return Trial(entry, sample, device, entry.dtypes[0], training, seed, context)


def trial_of(trial: Trial, module: nn.Module, call: FunctionInput, path: str = "", **options: Any) -> Trial:
    """The same case for a part of the module, or for another one. `options` are those of its entry."""
    whole = trial.entry
    declared = [
        CustomGradient(wrt=name, reason="declared for the whole")
        for name, _ in module.named_parameters()
        if any(each.covers_variable(f"{path}.{name}", []) for each in trial.custom_gradients)
    ]
    inherited = dict(  # noqa: C408 (they are keywords)
        supports_gradgrad=whole.claim("supports_gradgrad"),
        gradcheck_nondet_tol=whole.gradcheck_nondet_tol,
        deterministic_eval=whole.deterministic_eval,
        fullgraph=whole.fullgraph,
        supports_forward_ad=whole.supports_forward_ad,
        custom_gradients=declared,
        backward=whole.backward,
        allow_cpu_fallback=whole.allow_cpu_fallback,
    )
    entry = instance_entry(module, call, **inherited | options)
    context = CaseContext(tolerance=trial.context.tolerance, forbid_fallback=trial.context.forbid_fallback)
    part = instance_trial(entry, trial.device, trial.training, trial.seed, context)
    return part.on(trial.device, trial.conditions.replica)


def fails(trial: Trial, check: Callable[[Trial], object]) -> bool:
    try:
        check(trial)
    except CheckFailed:
        return True
    except Exception:  # A part that cannot be checked alone is not to blame.
        return False
    return False


class PartSearch:
    """Goes down from the whole to the innermost part that fails, for as long as its time lasts."""

    def __init__(self, check: CheckFunction) -> None:
        self._check = check
        self._deadline = time.monotonic() + SEARCH_SECONDS
        #: Says where it stopped, if its time ran out.
        self.unfinished: list[str] = []
        #: The innermost line of the user's that calls the part.
        self.calling_line = ""

    def first_failing_part(self, trial: Trial, path: str = "") -> tuple[str, Trial]:
        """The path of that submodule and its trial; the given ones if there is none."""
        module = trial.on_cpu.build()
        layers = dict(_layers(module))
        if not layers:
            return path, trial
        with recording_calls_of(layers) as calls, contextlib.suppress(CheckFailed):
            trial.on_cpu.observe(module, order=None)
        for name, call, line in calls:
            inner_path = f"{path}.{name}".lstrip(".")
            if time.monotonic() > self._deadline:
                stop = f"the search for the faulty submodule ran out of its {SEARCH_SECONDS:g} s before {inner_path!r}"
                self.unfinished.append(stop)
                break
            part = trial_of(trial, layers[name], call, name)
            if fails(part, self._check):
                self.calling_line = line or self.calling_line
                return self.first_failing_part(part, inner_path)
        return path, trial
