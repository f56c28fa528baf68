"""Entries for modules that already exist, and the calls that their submodules receive."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, as_call, convert_layers, copy_call, invoke, map_call, named_tensors
from gradspec._core.masks import default_variables
from gradspec._core.rng import freeze_rng_state
from gradspec._core.signatures import signature_of
from gradspec._core.tensors import detached_copy
from gradspec._core.user_code import users_line
from gradspec._modules.casting import cast_call, own_dtype
from gradspec._modules.cloning import CopyOf, clone_module
from gradspec._modules.isolation import ProtectOriginal
from gradspec._spec.entry import ModuleInfo, name_of
from gradspec._spec.samples import ModuleInput


@attrs.frozen(eq=False)
class _GivenCall:
    """The sample function of an instance. It returns the user's call, cast if another dtype is asked for."""

    call: FunctionInput
    dtype: torch.dtype

    def __call__(self, _entry: ModuleInfo, dtype: torch.dtype, **_: Any) -> list[ModuleInput]:
        call = self.call if dtype == self.dtype else cast_call(self.call, dtype)
        return [ModuleInput(FunctionInput(), call)]


def differentiable(call: FunctionInput, forward: Callable[..., Any] = nn.Module.forward) -> FunctionInput:
    """Returns a copy on the CPU in which, if no tensor requires grad, all floating ones but the masks do.

    `forward` gives the positional arguments their names, which help to tell a mask.
    """
    variables = default_variables(named_tensors(forward, call))

    def adopt(tensor: Tensor) -> Tensor:
        return detached_copy(tensor).cpu().requires_grad_(id(tensor) in variables)

    return convert_layers(map_call(adopt, call), torch.device("cpu"), None)


def _runs(module: nn.Module, call: FunctionInput) -> bool:
    """Whether a copy of the module accepts the call."""
    try:
        clone = clone_module(module)
        arguments = map_call(torch.clone, call)
        with freeze_rng_state(), ProtectOriginal(module):
            invoke(clone, arguments)
    except Exception:
        return False
    return True


def call_for(module: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> FunctionInput:
    """Makes a call of a user's arguments.

    A lone dict is one positional input if forward accepts it as that, and else holds the keywords.
    """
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
    """Returns an entry whose modules are copies of this one, with the call as its one sample."""
    dtype = own_dtype(module, call)
    inputs = _GivenCall(differentiable(call, module.forward), dtype)
    options = {"name": name_of(type(module)), "dtypes": dtype, **options}
    return ModuleInfo(CopyOf(module, dtype), module_inputs_func=inputs, **options)


class ReceivedCall(NamedTuple):
    """A call that a submodule received."""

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
        for path, module in modules.items():
            with contextlib.suppress(RuntimeError):  # Scripted modules take no hooks.
                hook = functools.partial(record, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        yield calls
