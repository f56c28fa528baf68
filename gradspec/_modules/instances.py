"""Entries for modules that already exist, and the calls that their submodules receive."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, as_call, call_tensors, copy_call, invoke, map_call
from gradspec._core.dtypes import is_inexact
from gradspec._core.rng import freeze_rng_state
from gradspec._core.signatures import signature_of
from gradspec._core.tensors import detached_copy
from gradspec._core.user_code import users_line
from gradspec._modules.casting import cast_call, own_dtype
from gradspec._modules.cloning import CopyOf, clone_module
from gradspec._spec.entry import ModuleInfo, name_of
from gradspec._spec.samples import ModuleInput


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
        return detached_copy(tensor).cpu().requires_grad_(wanted)

    return map_call(adopt, call)


def _runs(module: nn.Module, call: FunctionInput) -> bool:
    try:
        with freeze_rng_state():
            invoke(clone_module(module), map_call(torch.clone, call))
    except Exception:
        return False
    return True


def call_for(module: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> FunctionInput:
    """A lone dict is one positional input if forward takes it as that, and else holds the keywords."""
    call = as_call(args, kwargs)
    if not isinstance(args, Mapping) or kwargs:
        return call
    if not _runs(module, call) and all(isinstance(name, str) for name in args):
        with contextlib.suppress(TypeError, ValueError):
            signature_of(module.forward).bind(**args)
            return as_call((), args)
    advice = "pass ({...},) to say so, or (), {...} if it holds keywords"
    warnings.warn(f"the dict is taken for one positional input; {advice}", stacklevel=3)
    return call


def instance_entry(module: nn.Module, call: FunctionInput, **options: Any) -> ModuleInfo:
    dtype = own_dtype(module, call)
    inputs = _GivenCall(differentiable(call), dtype)
    options = {"name": name_of(type(module)), "dtypes": dtype, **options}
    return ModuleInfo(CopyOf(module, dtype), module_inputs_func=inputs, **options)


class ReceivedCall(NamedTuple):
    path: str
    call: FunctionInput
    #: The user's line that made it.
    line: str


@contextlib.contextmanager
def recording_calls_of(modules: Mapping[str, nn.Module]) -> Iterator[list[ReceivedCall]]:
    """Collects a copy of each call that the modules receive, in order."""
    calls: list[ReceivedCall] = []

    def record(path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(ReceivedCall(path, copy_call(FunctionInput(*args, **kwargs)), users_line(skipped_frames=1)))

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            with contextlib.suppress(RuntimeError):  # Scripted modules take no hooks.
                stack.enter_context(
                    module.register_forward_pre_hook(functools.partial(record, name), with_kwargs=True, prepend=True)
                )
        yield calls
