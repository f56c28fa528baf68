"""Finds the autograd Function that a wrong gradient comes from."""

from __future__ import annotations

from typing import Any

from gradspec._backends.autograd import custom_nodes, function_of, node_name, recording_calls
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import CheckFailed
from gradspec._core.function_module import FunctionModule
from gradspec._engine import Trial
from gradspec._engine.locate import fails, trial_of
from gradspec._engine.proving import CheckFunction
from gradspec._engine.variants.variant import FORWARD_ONLY

_MOST_TRIED = 8


def _calls_of(trial: Trial, function: Any) -> list[FunctionInput]:
    calls: list[FunctionInput] = []
    with recording_calls(function, lambda args: calls.append(copy_call(FunctionInput(*args)))):
        trial.probing.step(FORWARD_ONLY)
    return calls


def name_function_at_fault(check: CheckFunction, trial: Trial, failure: CheckFailed) -> None:
    """It is the first that fails the check on its own, with the arguments that it got."""
    nodes = custom_nodes(trial.probing.step(FORWARD_ONLY).raw_outputs())
    names = {function_of(node): node_name(node) for node in reversed(nodes)}
    for function, name in list(names.items())[:_MOST_TRIED]:
        calls = _calls_of(trial, function)[:_MOST_TRIED]
        if any(fails(trial_of(trial, FunctionModule(function.apply), call), check) for call in calls):
            failure.locate(culprit=name)
            return
