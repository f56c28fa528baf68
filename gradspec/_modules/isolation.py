"""Stops the copy of a user's instance before it touches the instance itself.

Copying rebuilds closures, hooks and wrappers. It cannot rebuild a class whose code refers to one instance, for example
through a global variable.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from gradspec._backends.modes import FunctionMode
from gradspec._core import trees
from gradspec._core.errors import UsageError
from gradspec._core.user_code import users_line
from gradspec._modules.attributes import registered_tensors
from gradspec._modules.saved_state import SavedState


class ProtectOriginal(FunctionMode):
    """Raises a UsageError instead of running an operation on a parameter or a buffer of `original`."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in registered_tensors(original).items()}
        self._state = SavedState(original, trainable=False)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in trees.tensor_values((args, kwargs)):
            if id(tensor) in self._names:
                self._state.restore_attributes()  # The original's forward may have run up to here.
                raise UsageError(self._message(self._names[id(tensor)], users_line()))
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _message(name: str, line: str) -> str:
        """Says which tensor was reached, and what the user can do."""
        place = f" at {line}" if line else ""
        return (
            f"a copy of the module still uses {name!r} of the original{place}, so checking it would change your model; "
            "make forward reach the model through `self`, or pass its class and constructor arguments to ModuleInfo"
        )
