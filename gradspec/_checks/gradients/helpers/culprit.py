"""Finds the autograd Function that a wrong gradient comes from."""

from __future__ import annotations

import inspect
from typing import Any

from gradspec._backends.autograd import custom_nodes, function_of, node_name, recording_calls
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import CheckFailed
from gradspec._core.function_module import FunctionModule
from gradspec._core.user_code import is_users_file, users_line
from gradspec._engine import Trial
from gradspec._engine.locate import fails, trial_of
from gradspec._engine.proving import CheckFunction
from gradspec._engine.variants.variant import FORWARD_ONLY

# Each costs a whole check, and a Function that is wrong is nearly always wrong in its first calls.
_MOST_CALLS_TRIED = 8


def _calls_of(trial: Trial, function: Any) -> list[tuple[FunctionInput, str]]:
    """Returns the arguments of each call of an autograd Function, with the user's line that made it."""
    calls: list[tuple[FunctionInput, str]] = []
    with recording_calls(function, lambda args: calls.append((copy_call(FunctionInput(*args)), users_line()))):
        trial.probing.step(FORWARD_ONLY)
    return calls


def line_of_backward(function: Any, calling_line: str) -> str:
    """Returns the line of an autograd Function's backward, or else the line that calls the Function.

    A factory makes many Functions with one backward, and only their callers tell them apart.
    """
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    is_telling = code is not None and is_users_file(code.co_filename) and "<locals>" not in function.__qualname__
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_telling else calling_line


def name_function_at_fault(check: CheckFunction, trial: Trial, failure: CheckFailed) -> None:
    """Adds to a failure the first autograd Function that fails the check alone, on the arguments that it got."""
    nodes = custom_nodes(trial.probing.step(FORWARD_ONLY).raw_outputs())
    names = {function_of(node): node_name(node) for node in reversed(nodes)}
    for function, name in names.items():
        for call, line in _calls_of(trial, function)[:_MOST_CALLS_TRIED]:
            if fails(trial_of(trial, FunctionModule(function.apply), call), check):
                failure.locate(culprit=name, source=failure.place.source or line_of_backward(function, line))
                return
