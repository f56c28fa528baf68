"""How large a case is, and whether it fits in the memory of its device."""

from __future__ import annotations

import torch
from torch import nn

from gradspec._core.calls import call_tensors
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import NoResult
from gradspec._core.faults import Kind
from gradspec._core.tensors import is_plain
from gradspec._engine.case import Case

#: From so many elements in its weights and inputs, a case is large: its passes cost more than the Python around them.
LARGE = 1_000_000
# The most that any check holds at a time, as benchmarks/size.py measures it.
_COPIES_OF_WEIGHTS = 8
_COPIES_OF_ACTIVATIONS = 2


def element_count(case: Case, module: nn.Module) -> int:
    given = [] if case.sample.forward_input is None else call_tensors(case.call)
    tensors = (*module.parameters(), *module.buffers(), *given)
    return sum(each.numel() for each in tensors if not nn.parameter.is_lazy(each) and is_plain(each))


def require_memory(case: Case, dtype: torch.dtype, weights: int, activations: int = 0) -> None:
    needed = dtype.itemsize * (_COPIES_OF_WEIGHTS * weights + _COPIES_OF_ACTIVATIONS * activations)
    if needed > (free := case.device.free_memory()):
        raise NoResult(
            f"in {dtype_name(dtype)} it needs about {needed / 1e9:.2g} GB, and {case.device.name} has "
            f"{free / 1e9:.2g} GB free; give it a smaller batch or fewer layers, or check one of its blocks",
            Kind.OUT_OF_MEMORY,
        )
