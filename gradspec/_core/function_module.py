"""A plain function or an operator, for the checks that take a module."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable
from typing import Any

import attrs
from torch import nn

from gradspec._core.signatures import signature_of


def _signature_with_names(function: Callable[..., Any]) -> inspect.Signature:
    """An operator's argument names are in its schema."""
    overload = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    if (schema := getattr(overload, "_schema", None)) is not None:
        names = [each.name for each in schema.arguments if not each.kwarg_only and not keyword.iskeyword(each.name)]
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    try:
        return signature_of(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


class FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # A closure over a list is never copied, so the function keeps the very objects that it refers to.
        held = [function]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return held[0](*args, **kwargs)

        vars(forward)["__signature__"] = _signature_with_names(function)
        self.forward = forward


@attrs.frozen(eq=False)
class FunctionMaker:
    """Stands in for a constructor."""

    function: Callable[..., Any]

    def __call__(self) -> FunctionModule:
        return FunctionModule(self.function)
