"""Finds the buffers that forward branches on. To move such a flag would switch off the branch under test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode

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
        self.found: set[str] = set()
        #: By id, each tensor that is made of one candidate alone. It is kept, so that the id stays its own.
        self._origins = {id(tensor): (name, tensor) for name, tensor in candidates.items()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [id(each) for each in args if isinstance(each, Tensor)]
        if not given or not all(each in self._origins for each in given):
            return result
        name, _ = self._origins[given[0]]
        results = result if isinstance(result, tuple) else (result,)
        if getattr(func, "__name__", "") in _DECISIONS or getattr(result, "dtype", None) is torch.bool:
            self.found.add(name)
        self._origins |= {id(each): (name, each) for each in results if isinstance(each, Tensor)}
        return result
