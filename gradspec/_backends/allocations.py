"""Gives memory that `torch.empty` and its kin leave unwritten a known content."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import OperatorMode
from gradspec._backends.operators import call_kernel, is_custom_operator
from gradspec._core.tensors import is_plain

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


@contextmanager
def nan_in_new_memory() -> Iterator[None]:
    """A context in which torch fills new memory with NaN, and new integer memory with the largest integer.

    It uses torch's deterministic mode, which costs nothing in Python. That mode may also choose other kernels, so this
    suits constructors only.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public function imports Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


class FillNewMemory(OperatorMode):
    """Calls `fill` on each new tensor, also inside custom operators that are written in Python."""

    def __init__(self, fill: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._fill = fill

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(func) and not types:
            with self:
                return call_kernel(func, args, kwargs)
        result = func(*args, **kwargs)
        if func.overloadpacket.__name__ in _ALLOCATORS and is_plain(result) and result.numel() and not result.is_meta:
            self._fill(result)
        return result
