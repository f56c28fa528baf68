"""Independent copies of modules, also of those that `copy.deepcopy` refuses or copies wrongly."""

from __future__ import annotations

import copy
import types
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, map_call
from gradspec._core.tensors import copy_tensor
from gradspec._core.trees import ATOMS
from gradspec._modules.attributes import gradient_hooks, held, hook_tables

Module = TypeVar("Module", bound=nn.Module)


def _is_copyable(value: Any) -> bool:
    try:
        value.__reduce_ex__(4)
    except Exception:
        return hasattr(value, "__deepcopy__")
    return True


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """A closure over the original module or its tensors, made to close over the copy."""
    cells = function.__closure__ if isinstance(function, types.FunctionType) else None
    moved = [isinstance(_content(cell), (nn.Module, Tensor)) and id(_content(cell)) in copies for cell in cells or ()]
    if not cells or not any(moved):
        return function
    closure = tuple(
        types.CellType(copies[id(cell.cell_contents)]) if move else cell
        for cell, move in zip(cells, moved, strict=True)
    )
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = function.__qualname__
    vars(twin).update(vars(function))
    return twin


def clone_module(module: Module) -> Module:
    copies: dict[int, Any] = {}
    for value in (*module.buffers(), *(value for _, value in held(module))):
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                copies[id(value)] = value.detach().clone()
        elif not isinstance(value, nn.Module) and not _is_copyable(value):
            copies[id(value)] = value  # Locks and files are shared.
    twin = copy.deepcopy(module, copies)
    for parameter in twin.parameters():
        if parameter.grad_fn is not None:  # A scripted module copies its parameters with autograd on.
            parameter.detach_().requires_grad_()
    for owner in twin.modules():
        tables: list[dict[Any, Any]] = [vars(owner), *hook_tables(owner)]
        for table in tables:
            table.update({key: _rebound(value, copies) for key, value in table.items() if callable(value)})
    # Deep copies of parameters lose their hooks, which may change gradients.
    for original in module.parameters():
        for hook in gradient_hooks(original):
            copies.get(id(original), original.detach().requires_grad_()).register_hook(hook)
    return twin


def copy_constructor_call(call: FunctionInput) -> FunctionInput:
    """Unlike a forward call, this may hold parameters, and layers that share weights."""
    if all(isinstance(value, ATOMS) for value in (*call.args, *call.kwargs.values())):
        return call
    try:
        args, kwargs = copy.deepcopy((call.args, call.kwargs))
    except Exception:
        return map_call(copy_tensor, call)
    return FunctionInput(*args, **kwargs)


@attrs.frozen(eq=False)
class CopyOf:
    """Stands in for a constructor where there is only an instance."""

    module: nn.Module
    dtype: torch.dtype
    #: What one check has found out about the weights, which all copies share.
    known: dict[Any, Any] = attrs.Factory(dict)

    def __call__(self) -> nn.Module:
        return clone_module(self.module)
