"""Bases for the modes that watch a step, which leave a module's own compilation as it is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# Checks call one function with many sizes, strides and dtypes. Past its limit, dynamo runs the Python for good.
_MOST_COMPILATIONS = 10_000


class OperatorMode(TorchDispatchMode):
    """Sees each operator. Compiled code stays compiled under it, and `torch.cond` and its kin pass as they are."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would wrap the handler in a function that imports dynamo, which takes a second. See below."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        return self.dispatch(func, types, args, kwargs or {})

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def hidden_from_modes() -> contextlib.AbstractContextManager[Any]:
    """A context for a mode's own work, which the other operator modes must not take for the module's."""
    return _disable_current_modes()


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep dynamo from compiling the function or what it calls, without importing dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


_hide_from_dynamo(OperatorMode.__torch_dispatch__)


@contextmanager
def uncompiled() -> Iterator[None]:
    """A context in which compiled functions run as Python.

    Without it, dynamo would stop compiling a function for good once it meets a function mode or a transform.
    """
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        yield


class FunctionMode(TorchFunctionMode):
    """Sees each call of torch's API, also inside compiled functions, which run as Python under it."""

    def __enter__(self) -> Any:
        self._uncompiled = uncompiled()
        self._uncompiled.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._uncompiled.__exit__(None, None, None)


def is_in_compiled_function() -> bool:
    """Whether the running code was called through `torch.compile`."""
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("gradspec._engine."):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            return True
        frame = frame.f_back
    return False


def _forget_compilations() -> None:
    """Clear dynamo's caches, if it has compiled anything."""
    if getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COMPILE_COUNTER", None):
        torch.compiler.reset()


@contextmanager
def sparing_compilations(loads_compiler: bool = False) -> Iterator[None]:
    """A context for one case, which reuses no earlier compilation and does not reach dynamo's recompile limit."""
    with contextlib.ExitStack() as stack:
        if loads_compiler or "torch._dynamo" in sys.modules:
            from torch._dynamo import config as dynamo
            from torch._functorch import config as functorch

            stack.enter_context(
                dynamo.patch(recompile_limit=_MOST_COMPILATIONS, accumulated_recompile_limit=_MOST_COMPILATIONS)
            )
            stack.enter_context(functorch.patch(donated_buffer=False))  # Those would forbid a second backward.
        _forget_compilations()
        stack.callback(_forget_compilations)
        yield
