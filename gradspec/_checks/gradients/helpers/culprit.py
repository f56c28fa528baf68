"""Finds the autograd Function that a wrong gradient comes from."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradspec._backends.autograd import custom_nodes, function_of, node_name, recording_calls
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import CheckFailed
from gradspec._core.function_module import FunctionModule
from gradspec._harness.locate import CheckFunction, fails, trial_of
from gradspec._harness.trial import Trial

_MOST_TRIED = 8


def _calls_of(trial: Trial, module: nn.Module, function: Any) -> list[FunctionInput]:
    calls: list[FunctionInput] = []
    with recording_calls(function, lambda args: calls.append(copy_call(FunctionInput(*args)))):
        trial.on_cpu.observe(module, order=None)
    return calls


def name_function_at_fault(check: CheckFunction, trial: Trial, failure: CheckFailed) -> None:
    """It is the first that fails the check on its own, with the arguments that it got."""
    module = trial.on_cpu.build()
    nodes = custom_nodes(trial.on_cpu.observe(module, order=None).raw_outputs())
    names = {function_of(node): node_name(node) for node in reversed(nodes)}
    for function, name in list(names.items())[:_MOST_TRIED]:
        calls = _calls_of(trial, module, function)[:_MOST_TRIED]
        if any(fails(trial_of(trial, FunctionModule(function.apply), call), check) for call in calls):
            failure.locate(culprit=name)
            return
