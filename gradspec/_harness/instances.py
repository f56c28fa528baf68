"""Entries for modules that already exist, and the calls that their submodules receive."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, call_tensors, copy_call, map_call
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import copy_tensor
from gradspec._harness.casting import cast_call, own_dtype
from gradspec._harness.cloning import CopyOf
from gradspec._spec.entry import ModuleInfo, name_of
from gradspec._spec.samples import ModuleInput


class FunctionModule(nn.Module):
    """A plain function, for the checks that take a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        # A closure is never copied, so the function keeps the very objects that it refers to.
        @functools.wraps(function if inspect.isfunction(function) else lambda *args: None, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return functions[0](*args, **kwargs)

        functions = [function]
        self.forward = forward


@attrs.frozen(eq=False)
class _GivenCall:
    call: FunctionInput
    dtype: torch.dtype

    def __call__(self, _entry: ModuleInfo, dtype: torch.dtype, **_: Any) -> list[ModuleInput]:
        return [ModuleInput(FunctionInput(), self.call if dtype == self.dtype else cast_call(self.call, dtype))]


def differentiable(call: FunctionInput) -> FunctionInput:
    """A copy on the CPU in which, if no tensor requires grad, all floating ones do."""
    chosen = any(tensor.requires_grad for tensor in call_tensors(call))

    def adopt(tensor: Tensor) -> Tensor:
        wanted = tensor.requires_grad or (not chosen and is_inexact(tensor.dtype))
        return copy_tensor(tensor).detach().cpu().requires_grad_(wanted)

    return map_call(adopt, call)


def instance_entry(module: nn.Module, call: FunctionInput, **options: Any) -> ModuleInfo:
    dtype = own_dtype(module, call)
    inputs = _GivenCall(differentiable(call), dtype)
    options = {"name": name_of(type(module)), "dtypes": dtype, **options}
    return ModuleInfo(CopyOf(module, dtype), module_inputs_func=inputs, **options)


@contextlib.contextmanager
def recording_calls_of(modules: Mapping[str, nn.Module]) -> Iterator[list[tuple[str, FunctionInput]]]:
    """Collects a copy of each call that the modules receive, in order."""
    calls: list[tuple[str, FunctionInput]] = []

    def hook_for(name: str) -> Any:
        return lambda _, args, kwargs: calls.append((name, copy_call(FunctionInput(*args, **kwargs))))

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            with contextlib.suppress(RuntimeError):  # Scripted modules take no hooks.
                stack.enter_context(module.register_forward_pre_hook(hook_for(name), with_kwargs=True, prepend=True))
        yield calls
