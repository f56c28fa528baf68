"""Modules and calls at another precision. Unlike with `.to(dtype)`, complex, real and float8 each stay that."""

from __future__ import annotations

import itertools

import torch
from torch import nn

from gradspec._core.calls import FunctionInput, call_tensors, convert_layers, map_call
from gradspec._core.dtypes import at_precision, is_float8, is_inexact
from gradspec._core.tensors import copy_tensor
from gradspec._modules.attributes import is_lazy, parameters_and_buffers, registered_tensors

CAST_METHODS = {torch.float64: "double", torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}


def _float8_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the module's quantised tensors by name. torch's casts would widen them."""
    if not any(is_float8(tensor.dtype) for tensor in parameters_and_buffers(module)):
        return {}
    return {name: tensor.data for name, tensor in registered_tensors(module).items() if is_float8(tensor.dtype)}


def cast_module(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Casts the module in place to the width of `dtype`, and returns it."""
    if not is_inexact(dtype):
        return module
    quantised = _float8_tensors(module)
    if dtype == torch.bfloat16 and is_lazy(module):
        module.to(dtype)  # Lazy parameters have no .bfloat16().
    else:
        if dtype.to_real() in CAST_METHODS:
            getattr(module, CAST_METHODS[dtype.to_real()])()
        else:
            module.to(dtype)
        for tensor in parameters_and_buffers(module):
            if tensor.dtype.is_complex:
                tensor.data = tensor.data.to(at_precision(tensor.dtype, dtype))
    if quantised:
        for name, tensor in registered_tensors(module).items():
            tensor.data = quantised.get(name, tensor.data)
    return module


def make_complex(module: nn.Module, dtype: torch.dtype) -> None:
    """Turns a real module's tensors into complex ones, in place. Parameters get an imaginary part that is not zero."""
    for tensor in parameters_and_buffers(module):
        if tensor.dtype.is_floating_point:
            imaginary = tensor.data.flatten().roll(1).view_as(tensor) if isinstance(tensor, nn.Parameter) else 0
            tensor.data = (tensor.data + 1j * imaginary).to(dtype)


def cast_call(call: FunctionInput, dtype: torch.dtype) -> FunctionInput:
    """Returns a copy of the call with its tensors and layers at the width of `dtype`."""
    cast = map_call(lambda tensor: copy_tensor(tensor, at_precision(tensor.dtype, dtype)), call)
    return convert_layers(cast, None, dtype)


def own_dtype(module: nn.Module, call: FunctionInput) -> torch.dtype:
    """Returns the dtype that an instance works in: that of its first floating input, or else of its weights."""
    found = (tensor.dtype for tensor in itertools.chain(call_tensors(call), module.parameters(), module.buffers()))
    return next(filter(is_inexact, found), torch.get_default_dtype())
