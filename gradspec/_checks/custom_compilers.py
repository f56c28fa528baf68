"""`register_compiler`: a check for a compiler that gradspec does not know."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from gradspec._backends import dynamo
from gradspec._checks.registry import register_check
from gradspec._checks.shared.side_by_side import USUAL_STEPS, Captured, side_by_side
from gradspec._checks.shared.torch_compile import compiles_like_eager
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.errors import UsageError, unknown
from gradspec._harness.trial import Trial


def _captures_like_eager(trial: Trial, name: str, capture: Callable[..., Any]) -> None:
    def adapted(module: nn.Module, call: FunctionInput) -> Captured:
        call = copy_call(call)
        return Captured(run=capture(module, call.args, call.kwargs), owner=module)

    side_by_side(trial, name, adapted).steps(*USUAL_STEPS)


def register_compiler(
    name: str, *, backend: dynamo.Backend | None = None, capture: Callable[..., Any] | None = None, group: str = "jit"
) -> None:
    """Adds a check that holds a compiler to eager's outputs, gradients and buffers."""
    if capture is not None:
        if backend is not None or not callable(capture):
            raise UsageError(f"compiler {name!r}: give backend=, or a function as capture=, and not both")
        function = functools.partial(_captures_like_eager, name=name, capture=capture)
    else:
        backend = name if backend is None else backend
        if not callable(backend) and backend not in dynamo.backend_names():
            raise UsageError(unknown("torch.compile back end", backend, dynamo.backend_names()))
        function = functools.partial(compiles_like_eager, backend=backend)
    register_check(
        name,
        group=group,
        devices="eager",
        dtypes="one_of_each_kind",
        weights="moved",
        claim="supports_compile",
        locate=True,
        slow=True,
    )(function)
