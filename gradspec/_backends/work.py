"""Counts the work of a step, so that a check can choose what is cheap without reading the clock."""

from __future__ import annotations

from typing import Any

from gradspec._backends.modes import OperatorMode
from gradspec._core import trees
from gradspec._core.tensors import is_plain

# Calling an operator takes about as long as writing this many elements.
_COST_OF_A_CALL = 2000


class CountWork(OperatorMode):
    """`total` is in elements read and written."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        touched = [] if func.is_view else trees.tensor_values((args, result))
        self.total += _COST_OF_A_CALL + sum(each.numel() for each in touched if is_plain(each))
        return result
