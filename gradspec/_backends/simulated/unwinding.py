"""Keeps an exception in a hook of backward from aborting the process.

While autograd's engine unwinds its C++ stack, it asks the device guard for its type. A guard written in Python is then
called with the hook's exception still pending, which Python forbids, and the failed call inside a destructor aborts.
So the guard takes the exception, and it is raised again when the engine returns.
"""

from __future__ import annotations

from typing import Any

import torch

_taken: list[BaseException] = []


class _Engine:
    """Autograd's engine, which also raises the exception that the guard took from it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:  # The engine has failed, and has no exception to show for it.
            if not _taken:
                raise
        error = _taken[-1]
        _taken.clear()
        raise error


def guard_that_survives_errors() -> Any:
    """Return the device guard, and put the engine that works with it in place."""
    device_type = torch._C._autograd.DeviceType.PrivateUse1

    class Guard(torch._C._acc.DeviceGuard):  # type: ignore[name-defined, misc, unused-ignore]
        def type_(self) -> Any:
            try:
                # A call of a built-in function turns a pending exception into the cause of a SystemError.
                sorted(*[()])
            except SystemError as error:
                _taken.append(error.__cause__ or error)
            return device_type

    torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine)  # type: ignore[assignment]
    return Guard()
