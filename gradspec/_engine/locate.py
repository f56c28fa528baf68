"""Finds the first submodule that fails a check on its own, given the inputs that it really receives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NoResult
from gradspec._engine.case import Case
from gradspec._engine.proving import CheckFunction
from gradspec._engine.trial import Trial
from gradspec._modules.attributes import hook_tables
from gradspec._modules.instances import instance_entry, recording_calls_of
from gradspec._spec.declarations import CustomGradient

_INHERITED_OPTIONS = (
    "gradcheck_nondet_tol",
    "deterministic_eval",
    "fullgraph",
    "differentiable",
    "supports_forward_ad",
    "backward",
    "allow_cpu_fallback",
    "lenient",
)
_INHERITED_FIELDS = (
    "device",
    "device_index",
    "training",
    "seed",
    "sample_seed",
    "tolerance",
    "forbid_fallback",
    "sets_default_device",
)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children, and in place of a container that does nothing itself, its own."""
    for name, child in module.named_children():
        if type(child).forward in (nn.Module.forward, nn.Sequential.forward) and not any(hook_tables(child)):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def trial_of(trial: Trial, module: nn.Module, call: FunctionInput, path: str = "", **options: Any) -> Trial:
    """The same case for a part of the module, or for another one. `options` are those of its entry."""
    case = trial.case
    prefix = f"{case.prefix}{path}." if path else case.prefix
    declared = [
        CustomGradient(wrt=prefix + name, reason="declared for the whole")
        for name, _ in module.named_parameters()
        if any(each.covers_variable(prefix + name, []) for each in case.custom_gradients)
    ]
    inherited = {name: getattr(case.entry, name) for name in _INHERITED_OPTIONS}
    inherited |= {"supports_gradgrad": case.entry.claim("supports_gradgrad"), "custom_gradients": declared}
    fields = {name: getattr(case, name) for name in _INHERITED_FIELDS}
    return Trial.of(Case.of_instance(instance_entry(module, call, **inherited | options), prefix=prefix, **fields))


def parts_of(trial: Trial) -> Iterator[tuple[Trial, str]]:
    """A trial for each call of a layer, in order, with the user's line that made the call."""
    module = trial.probing.build()
    layers = dict(_layers(module))
    if not layers:
        return
    with recording_calls_of(layers) as calls, contextlib.suppress(CheckFailed):
        trial.probing.observe(module, order=None)
    for name, call, line in calls:
        yield trial_of(trial, layers[name], call, name), line


def failure_of(trial: Trial, check: Callable[[Trial], object]) -> CheckFailed | None:
    try:
        check(trial)
    except CheckFailed as failure:
        return failure.with_traceback(None)
    except NoResult:
        raise
    except Exception:  # A part that cannot be checked alone is not to blame.
        return None
    return None


def fails(trial: Trial, check: Callable[[Trial], object]) -> bool:
    return failure_of(trial, check) is not None


class PartSearch:
    """Goes down from the whole to the innermost part that fails. It counts its tries, and never reads the clock."""

    def __init__(self, check: CheckFunction, most_tries: int) -> None:
        self._check = check
        self._most_tries = most_tries
        self._tries = 0
        #: Says where it stopped, if its tries ran out.
        self.unfinished: list[str] = []
        #: The innermost line of the user's that calls the part.
        self.calling_line = ""

    def first_failing_part(self, trial: Trial) -> Trial:
        """The given trial if there is none."""
        for part, line in parts_of(trial):
            self._tries += 1
            if self._tries > self._most_tries:
                stop = f"ended after {self._most_tries} tries, before {part.case.path!r}"
                self.unfinished.append(f"the search for the faulty submodule {stop}")
                break
            if fails(part, self._check):
                self.calling_line = line or self.calling_line
                return self.first_failing_part(part)
        return trial
