"""Lets a listener see each module being built, and each call of a module, an autograd Function or a custom operator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._library.custom_ops import OPDEFS

from gradspec._backends.operators import is_custom_operator
from gradspec._core.signatures import signature_of


class Listener(Protocol):
    def built(self, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def copied(self, module: nn.Module) -> None: ...
    def calling(self, subject: Any, args: Any, kwargs: Any) -> Callable[[], None] | None:
        """Note a call that is about to start. A function that it returns is called if the call does not raise."""


def is_transformed() -> bool:
    """Whether a trace, a transform, a dispatch mode or a CUDA graph would notice if a tensor's values were read."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return bool(is_capturing or is_traced or torch._C._len_torch_dispatch_stack())


def operator_name(subject: Any) -> str | None:
    """Return a name such as `mylib.fused` for an operator that is not torch's own, and None for anything else."""
    if not isinstance(subject, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return None
    name = str(subject).removesuffix(".default")
    return name if is_custom_operator(SimpleNamespace(namespace=name.partition(".")[0])) else None


@functools.cache
def operator_home(name: str) -> str:
    """Return the Python module that defines the operator, or else the first that calls it, which has imported it."""
    if definition := OPDEFS.get(name.replace(".", "::", 1)):
        return definition._init_fn.__module__
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "gradspec.")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _uncompiled(function: Any) -> Any:
    """Make torch.compile skip the function's own frame, and start below it as if the function were not there."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def _announcing(listeners: list[Listener], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `__call__` or an `apply`, so that the latest listener is told of each call outside compiled code."""

    @functools.wraps(original)
    @_uncompiled
    def call(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or eval_frame.get_eval_frame_callback() is not None or not listeners:
            return original(subject, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            on_return = listeners[-1].calling(subject, args, kwargs)
        result = original(subject, *args, **kwargs)
        if on_return is not None:
            on_return()
        return result

    return call


class _SignatureOfInit:
    """Before Python 3.11.5, `inspect.signature` prefers an inherited `__new__` to a nearer inherited `__init__`."""

    def __get__(self, instance: object, kind: Any) -> inspect.Signature | None:
        return signature_of(MethodType(kind.__init__, kind)) if instance is None else None


@functools.cache
def _listeners() -> list[Listener]:
    """Install the wrappers, and return the list of listeners. With no listener the wrappers only pass calls on.

    They stay installed, since CPython cannot remove a `__new__` from a class again.
    """
    listeners: list[Listener] = []
    apply = vars(torch.autograd.Function)["apply"]

    # Wrapping each `__init__` instead would confuse code that reads its callers' frames, as Lightning does.
    @_uncompiled
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return object.__new__(cls)
        inherited: Any = super(nn.Module, cls).__new__
        module = object.__new__(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)
        if listeners and eval_frame.get_eval_frame_callback() is None:
            with torch._C.DisableTorchFunction():
                listeners[-1].built(module, args, kwargs)
        return module

    def reduce(module: Any, protocol: int) -> Any:
        if listeners:
            listeners[-1].copied(module)
        return super(nn.Module, module).__reduce_ex__(protocol)

    @functools.wraps(apply.__get__(None, torch.autograd.Function), assigned=("__name__", "__doc__"))
    @_uncompiled
    def applied(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return apply.__get__(None, cls)(*args, **kwargs)

    wrappers: list[tuple[type, str, object]] = [
        (nn.Module, "__new__", staticmethod(new)),
        (nn.Module, "__reduce_ex__", reduce),
        (torch.autograd.Function, "apply", classmethod(_announcing(listeners, applied))),
    ]
    if sys.version_info < (3, 11, 5):
        wrappers.append((nn.Module, "__signature__", _SignatureOfInit()))
    for owner in (nn.Module, torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        wrappers.append((owner, "__call__", _announcing(listeners, owner.__call__)))
    for kind, name, wrapper in wrappers:
        setattr(kind, name, wrapper)
    return listeners


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """A context in which this listener, and no earlier one, is told of modules and calls."""
    _listeners().append(listener)
    try:
        yield
    finally:
        _listeners().remove(listener)
