"""Turns `no_grad` into `detach()`. Forward mode and the tracer ignore the first, and follow the second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.autograd import is_in_function_forward
from gradspec._backends.modes import FunctionMode
from gradspec._core import trees
from gradspec._core.dtypes import is_inexact
from gradspec._core.user_code import users_line

#: These look at a tensor without computing anything from its values.
READ_NO_VALUES = {"__get__", "__set__", "size", "dim", "numel", "stride", "__len__", "data_ptr", "requires_grad_"}
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")


def writes_to_first_argument(name: str) -> bool:
    """Whether the torch function of this name works in place."""
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


class FollowNoGrad(FunctionMode):
    """A base for modes that name the `no_grad` block in which an operation runs."""

    _opening_line = ""

    def notice(self, name: str, args: Any) -> None:
        """Call it for each torch function, before that runs."""
        if name == "_set_grad_enabled" and torch.is_grad_enabled() and args and not args[0]:
            self._opening_line = users_line()

    def line_of_no_grad(self) -> str:
        """Returns the user's line that turned gradients off. For a decorated forward, it is the running line."""
        return self._opening_line or users_line()


class DetachUnderNoGrad(FollowNoGrad):
    """Detaches the arguments of each operation that runs under `no_grad`, if `has_derivative` holds for them."""

    def __init__(self, has_derivative: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._has_derivative = has_derivative
        #: The line of the block in which the first tensor was detached, or None if none was.
        self.source: str | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.notice(name, args)
        if torch.is_grad_enabled() or is_in_function_forward() or name in READ_NO_VALUES:
            return func(*args, **(kwargs or {}))
        detached, keywords = trees.map_tensors(self._detached, (args, kwargs or {}))
        result = func(*detached, **keywords)
        return args[0] if args and result is detached[0] and writes_to_first_argument(name) else result

    def _detached(self, tensor: Tensor) -> Tensor:
        if not is_inexact(tensor.dtype) or not self._has_derivative(tensor):
            return tensor
        if self.source is None:
            self.source = self.line_of_no_grad()
        return tensor.detach()
