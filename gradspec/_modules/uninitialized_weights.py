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

# No initialisation or training gives the first, and reused memory often does. The second is suspect only beside
# subnormal numbers, which is what the upper half of a pointer reads as.
_HUGE = 1e12
_LARGE = 1e3


def _has_nan(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or not is_inexact(tensor.dtype) or not is_plain(tensor) or tensor.is_meta:
        return False
    values = dense(tensor)
    return not torch.equal(values, values)


def _with_nan(module: nn.Module) -> list[str]:
    if not any(map(_has_nan, parameters_and_buffers(module))):
        return []
    return [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if _has_nan(tensor)]


def _fill(source: torch.Generator, tensor: Tensor) -> None:
    if is_inexact(tensor.dtype):
        fan_in = tensor.shape[-1] if tensor.dim() else 1
        tensor.copy_(torch.randn(tensor.shape, generator=source, device="cpu") / math.sqrt(fan_in))


def constructed_with_values(construct: Callable[[], nn.Module], seed: int) -> tuple[nn.Module, list[str], list[str]]:
    """The module, the same on every run, the names of the weights that had to be filled, and remarks."""
    with nan_in_new_memory():
        module = construct()
    if not (with_nan := _with_nan(module)):
        return module, [], []
    with FillNewMemory(functools.partial(_fill, generator(seed, "uninitialized"))):
        module = construct()
    still_nan = _with_nan(module)
    remarks = [f"NaN as constructed: {listed(still_nan)}"] if still_nan else []
    if filled := [name for name in with_nan if name not in still_nan]:
        remarks.append(f"left uninitialised by the constructor, and filled with random values: {listed(filled)}")
    return module, filled, remarks


def _looks_uninitialized(values: Tensor) -> bool:
    if peak(values) < _LARGE:
        return False
    limits = torch.finfo(values.dtype)
    sizes = values[~(values <= limits.min)].abs()  # A mask may hold the lowest number, or -inf.
    if not sizes.numel():
        return False
    largest = sizes.max().item()
    has_subnormals = bool(((sizes > 0) & (sizes < limits.tiny)).any())
    return not largest < (_LARGE if has_subnormals else _HUGE)


def fill_garbage(module: nn.Module, seed: int) -> list[str]:
    """For an instance, whose memory is whatever it was. Returns remarks."""
    source = generator(seed, "uninitialized")
    filled = []
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or not parameter.is_floating_point() or not is_plain(parameter):
            continue
        if not parameter.is_meta and _looks_uninitialized(parameter.detach()):
            _fill(source, parameter.detach())
            filled.append(name)
    return (
        [f"NaN or huge, as uninitialised memory is, and filled with random values: {listed(filled)}"] if filled else []
    )
