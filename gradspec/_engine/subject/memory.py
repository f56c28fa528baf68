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
#: The most copies of the weights that any check holds at a time, as benchmarks/size.py measures it.
COPIES_OF_WEIGHTS = 8
#: Frozen weights have no gradients. What is left is two modules to compare, each with its saved state.
COPIES_OF_FROZEN_WEIGHTS = 4
#: A single call needs the module and its saved state.
COPIES_FOR_ONE_CALL = 2
_COPIES_OF_ACTIVATIONS = 2


def element_count(case: Case, module: nn.Module) -> int:
    """Returns the number of elements in the module's weights and the sample's inputs."""
    inputs = [] if case.sample.forward_input is None else call_tensors(case.call)
    tensors = (*module.parameters(), *module.buffers(), *inputs)
    return sum(tensor.numel() for tensor in tensors if not nn.parameter.is_lazy(tensor) and is_plain(tensor))


def require_memory(case: Case, dtype: torch.dtype, weight_elements: int, activations: int = 0) -> None:
    """Raises NoResult unless that many elements fit on the device. `weight_elements` counts all copies."""
    needed = dtype.itemsize * (weight_elements + _COPIES_OF_ACTIVATIONS * activations)
    free = case.device.free_memory()
    if needed > free:
        raise NoResult(
            f"in {dtype_name(dtype)} it needs about {needed / 1e9:.2g} GB, and {case.device.name} has "
            f"{free / 1e9:.2g} GB free; give it a smaller batch or fewer layers, or check one of its blocks",
            Kind.OUT_OF_MEMORY,
        )
