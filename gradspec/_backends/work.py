"""Counts the work of a step, so that a check can choose what is cheap without reading the clock."""

from __future__ import annotations

from typing import Any

from gradspec._backends.modes import OperatorMode
from gradspec._core import trees
from gradspec._core.tensors import is_plain

# Calling an operator takes about as long as writing this many elements.
_COST_OF_A_CALL = 2000


def _elements_in(value: Any) -> int:
    return sum(tensor.numel() for tensor in trees.tensor_values(value) if is_plain(tensor))


class CountWork(OperatorMode):
    """Counts elements: `total` those read and written, plus a cost for each call, and `made` those of new tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.made = 0

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        read, made = (0, 0) if func.is_view else map(_elements_in, (args, result))
        self.total += _COST_OF_A_CALL + read + made
        self.made += 0 if func._schema.is_mutable else made
        return result
