"""Finds casts to a narrower float inside a module, and lifts them to float64."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradspec._core.dtypes import epsilon, widest
from gradspec._core.errors import is_users_file

_NARROW = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.complex64})
_CAST_METHODS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble"}
_CASTS = {"to", "type", "type_as", *_CAST_METHODS}
# These read a dtype or its bits, and would give another answer for float64.
_LEFT_ALONE = {"view", "__get__", "__set__", "numpy", "__array__", "data_ptr", "element_size", "untyped_storage"}
_CALLERS = ("gradspec._harness.programs", "gradspec._harness.observation")
_STEERING = {"requires_grad", "grad_fn", "is_leaf", "register_hook", "grad", "backward"}


def _users_line() -> str:
    """Where the module's own code made the current call; "torch" if it is a module of torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in _CALLERS:
        if is_users_file(frame.f_code.co_filename):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch"


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _widen(value: Any) -> Any:
    if _is_narrow(value):
        return value.to(widest(value.dtype))
    if isinstance(value, torch.dtype) and value in _NARROW:
        return widest(value)
    return type(value)(map(_widen, value)) if type(value) in (list, tuple) else value


class FindNarrowing(TorchFunctionMode):
    """Records where results narrower than `dtype` appear, and the coarsest of their dtypes.

    It also notices code that looks at autograd's state or installs hooks.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.coarsest = dtype
        self.places: dict[str, None] = {}
        self.steers_autograd = False
        self._narrower = {each for each in _NARROW if epsilon(each) > epsilon(dtype)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            name = getattr(getattr(func, "__self__", func), "__name__", None) or getattr(func, "__name__", "")
            if name in _STEERING and _users_line() != "torch":
                self.steers_autograd = True
        elif result.dtype in self._narrower:
            self.coarsest = max(self.coarsest, result.dtype, key=epsilon)
            if not any(map(_is_narrow, args)):
                self.places[_users_line()] = None
        return result


class Widen(TorchFunctionMode):
    """Keeps everything in float64. Rounding to float32 would drown finite differences."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LEFT_ALONE:
            return func(*args, **kwargs)
        if name in _CASTS:
            wanted = func(*args, **kwargs)
            if not _is_narrow(wanted):
                return wanted
            # A real cast makes a copy, which the module may go on to write to.
            return args[0].to(wanted.device, widest(wanted.dtype), copy=True)
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if writes else ()
        kwargs = {key: value if key == "out" else _widen(value) for key, value in kwargs.items()}
        result = func(*kept, *_widen(args[len(kept) :]), **kwargs)
        return result if writes or "out" in kwargs or not _is_narrow(result) else _widen(result)
