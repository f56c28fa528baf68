"""Independent copies of modules, also of those that `copy.deepcopy` rejects or copies wrongly."""

from __future__ import annotations

from typing import TypeVar

import attrs
import torch
from torch import nn

from gradspec._core.calls import FunctionInput, map_call
from gradspec._core.copying import independent_copy
from gradspec._core.errors import UsageError
from gradspec._core.tensors import copy_tensor
from gradspec._core.trees import ATOMS
from gradspec._modules.attributes import parameters_and_buffers

Module = TypeVar("Module", bound=nn.Module)


def clone_module(module: Module) -> Module:
    """Returns a copy that shares no state with the module, even if its forward is wrapped or it has hooks."""
    clone = independent_copy(module)
    for parameter in clone.parameters():
        if parameter.grad_fn is not None:  # A scripted module copies its parameters with autograd on.
            parameter.detach_().requires_grad_()
    return clone


def copy_constructor_call(call: FunctionInput) -> FunctionInput:
    """Returns a copy of a constructor's arguments. Layers among them that share weights still do so in the copy."""
    if all(isinstance(value, ATOMS) for value in (*call.args, *call.kwargs.values())):
        return call
    try:
        args, kwargs = independent_copy((call.args, call.kwargs))
    except Exception:  # Some argument's own copying fails. Copy the others one by one, and share that one.
        return map_call(copy_tensor, call)
    return FunctionInput(*args, **kwargs)


@attrs.frozen(eq=False)
class CopyOf:
    """Stands in for a constructor where there is only an instance. Each call returns a new copy of it."""

    module: nn.Module
    #: The dtype that the instance works in.
    dtype: torch.dtype

    def __call__(self) -> nn.Module:
        clone = clone_module(self.module)
        originals = set(map(id, parameters_and_buffers(self.module)))
        if any(id(tensor) in originals for tensor in parameters_and_buffers(clone)):
            raise UsageError(
                "a deep copy of the module shares weights with the original, so checking it would change your model; "
                "pass its class and constructor arguments to ModuleInfo instead"
            )
        return clone
