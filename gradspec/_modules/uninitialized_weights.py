"""Gives values to weights that a constructor leaves as `torch.empty` made them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradspec._backends.allocations import FillNewMemory, nan_in_new_memory
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import listed
from gradspec._core.rng import generator
from gradspec._core.tensors import dense, is_plain, peak
from gradspec._modules.attributes import parameters_and_buffers

#: Lines for a result's message, each with the names of the tensors whose values were replaced, if any were.
Remarks = dict[str, tuple[str, ...]]

# No initialisation or training gives a weight of this size, and reused memory often does.
_HUGE = 1e12
# This size is suspect only beside subnormal numbers, which is what the upper half of a pointer reads as.
_LARGE = 1e3


def _has_nan(tensor: Tensor) -> bool:
    """Whether an ordinary floating tensor holds a NaN."""
    if nn.parameter.is_lazy(tensor) or not is_inexact(tensor.dtype) or not is_plain(tensor) or tensor.is_meta:
        return False
    values = dense(tensor)
    return not torch.equal(values, values)


def _names_with_nan(module: nn.Module) -> list[str]:
    """Returns the names of the parameters and buffers that hold a NaN."""
    if not any(map(_has_nan, parameters_and_buffers(module))):
        return []
    return [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if _has_nan(tensor)]


def _fill(source: torch.Generator, tensor: Tensor) -> None:
    """Fills a floating tensor with random values at the scale of a usual initialisation."""
    if is_inexact(tensor.dtype):
        fan_in = tensor.shape[-1] if tensor.dim() else 1
        tensor.copy_(torch.randn(tensor.shape, generator=source, device="cpu") / math.sqrt(fan_in))


def constructed_with_values(construct: Callable[[], nn.Module], seed: int) -> tuple[nn.Module, list[str], Remarks]:
    """Returns the module with the same weights on every run, the names of those that had to be filled, and remarks.

    The first construction finds unwritten memory by filling it with NaN. If there is any, a second one fills it with
    random values instead, so that whatever the constructor derives from it is finite too.
    """
    with nan_in_new_memory():
        module = construct()
    with_nan = _names_with_nan(module)
    if not with_nan:
        return module, [], {}
    with FillNewMemory(functools.partial(_fill, generator(seed, "uninitialized"))):
        module = construct()
    still_nan = _names_with_nan(module)
    filled = [name for name in with_nan if name not in still_nan]
    remarks: Remarks = {}
    if still_nan:
        remarks[f"NaN as constructed: {listed(still_nan)}"] = ()
    if filled:
        remarks[f"left uninitialised by the constructor, and filled with random values: {listed(filled)}"] = (*filled,)
    return module, filled, remarks


def _looks_uninitialized(values: Tensor) -> bool:
    """Whether the values are NaN, or of sizes that only reused memory has."""
    if peak(values) < _LARGE:
        return False
    limits = torch.finfo(values.dtype)
    sizes = values[~(values <= limits.min)].abs()  # A mask may hold the lowest number, or -inf.
    if not sizes.numel():
        return False
    has_subnormals = bool(((sizes > 0) & (sizes < limits.tiny)).any())
    limit = _LARGE if has_subnormals else _HUGE
    return not sizes.max().item() < limit  # A NaN is not below the limit either.


def fill_garbage(module: nn.Module, seed: int) -> Remarks:
    """Fills the parameters of an existing module that look uninitialised with random values, and returns remarks."""
    source = generator(seed, "uninitialized")
    filled = []
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or not parameter.is_floating_point() or not is_plain(parameter):
            continue
        if not parameter.is_meta and _looks_uninitialized(parameter.detach()):
            _fill(source, parameter.detach())
            filled.append(name)
    if not filled:
        return {}
    return {f"NaN or huge, as uninitialised memory is, and filled with random values: {listed(filled)}": (*filled,)}
