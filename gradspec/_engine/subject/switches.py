"""Finds the buffers that forward branches on. Perturbing such a flag would switch off the branch under test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode

#: The functions that turn a tensor into something that Python can branch on.
_DECISIONS = {
    "__bool__",
    "__int__",
    "__index__",
    "bool",
    "int",
    "long",
    "item",
    "tolist",
    "any",
    "all",
    "is_nonzero",
    "nonzero",
}


class FindSwitches(FunctionMode):
    """A switch is a tensor that, alone or through functions of itself, becomes a truth value or a Python number."""

    def __init__(self, candidates: dict[str, Tensor]) -> None:
        super().__init__()
        self.candidates = candidates
        #: The names of the candidates that are switches.
        self.found: set[str] = set()
        #: By id, each tensor made of candidates alone, with the first one's name. Holding it keeps the id.
        self._origins = {id(tensor): (name, tensor) for name, tensor in candidates.items()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        argument_ids = [id(argument) for argument in args if isinstance(argument, Tensor)]
        if not argument_ids or not all(key in self._origins for key in argument_ids):
            return result
        name, _ = self._origins[argument_ids[0]]
        results = result if isinstance(result, tuple) else (result,)
        if getattr(func, "__name__", "") in _DECISIONS or getattr(result, "dtype", None) is torch.bool:
            self.found.add(name)
        self._origins |= {id(tensor): (name, tensor) for tensor in results if isinstance(tensor, Tensor)}
        return result
