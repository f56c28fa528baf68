"""Finds casts to a narrower float inside a module, and upcasts them to float64."""

from __future__ import annotations

import contextvars
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode, is_in_compiled_function
from gradspec._core.dtypes import epsilon, is_float8, is_half, is_inexact, widest
from gradspec._core.user_code import users_line

_NARROW = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.complex64})
_CAST_METHODS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble"}
_CASTS = {"to", "type", "type_as", *_CAST_METHODS}
# These read a dtype or its bits, and would give another answer for float64.
_LEFT_ALONE = {"view", "__get__", "__set__", "numpy", "__array__", "data_ptr", "element_size", "untyped_storage"}
_IS_LIFTING = contextvars.ContextVar("is_lifting", default=False)
_WITH_AUTOCAST = ("cpu", "cuda", "xpu", "mps")
# Code that uses these looks at autograd or changes it.
_STEERING = {"requires_grad", "grad_fn", "is_leaf", "register_hook", "grad", "backward"}


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _widen(value: Any) -> Any:
    """Upcast a narrow tensor or dtype to 64 bits, also inside lists and tuples."""
    if _is_narrow(value):
        return value.to(widest(value.dtype))
    if isinstance(value, torch.dtype) and value in _NARROW:
        return widest(value)
    return type(value)(map(_widen, value)) if type(value) in (list, tuple) else value


def _lifting(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call whose result is about to be upcast, so that `FindNarrowing` does not count it."""
    token = _IS_LIFTING.set(True)
    try:
        return func(*args, **kwargs)
    finally:
        _IS_LIFTING.reset(token)


class FindNarrowing(FunctionMode):
    """Records where results narrower than `dtype` appear, and the coarsest of their dtypes.

    It also notices code that looks at autograd's state or installs hooks, that is compiled, or that is under autocast.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.coarsest = dtype
        self.places: dict[str, None] = {}
        self.steers_autograd = False
        self.is_compiled = False
        #: Autocast leaves float64 alone, so this may be narrower than `coarsest`.
        self.autocast_dtype = dtype
        self._narrower = {narrow for narrow in _NARROW if epsilon(narrow) > epsilon(dtype)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_compiled = self.is_compiled or ("torch._dynamo" in sys.modules and is_in_compiled_function())
        result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, Tensor)
            and (kind := result.device.type) in _WITH_AUTOCAST
            and torch.is_autocast_enabled(kind)
        ):
            self.autocast_dtype = max(self.autocast_dtype, torch.get_autocast_dtype(kind), key=epsilon)
        if not isinstance(result, Tensor):
            name = getattr(getattr(func, "__self__", func), "__name__", None) or getattr(func, "__name__", "")
            if name in _STEERING and users_line():
                self.steers_autograd = True
        elif result.dtype in self._narrower and not _IS_LIFTING.get():
            self.coarsest = max(self.coarsest, result.dtype, key=epsilon)
            if not any(map(_is_narrow, args)):
                self.places[os.path.basename(users_line()) or "torch"] = None
        return result


class Widen(FunctionMode):
    """Keeps everything in float64. Rounding to float32 would drown finite differences."""

    def __init__(self, keeps_half_casts: bool = False) -> None:
        super().__init__()
        self._keeps_half_casts = keeps_half_casts

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _LEFT_ALONE:
            return func(*args, **kwargs)
        if name in _CASTS:
            wanted = _lifting(func, *args, **kwargs)
            if not _is_narrow(wanted):
                return wanted
            # A real cast makes a copy, which the module may go on to write to.
            source = wanted if self._keeps_half_casts and is_half(wanted.dtype) else args[0]
            return source.to(wanted.device, widest(wanted.dtype), copy=True)
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if writes else ()
        kwargs = {key: value if key == "out" else _widen(value) for key, value in kwargs.items()}
        if writes or "out" in kwargs:
            return func(*kept, *_widen(args[len(kept) :]), **kwargs)
        result = _lifting(func, *_widen(args), **kwargs)
        return _widen(result) if _is_narrow(result) else result


class ChangeBeforeQuantising(FunctionMode):
    """Applies `change` to what is about to be rounded to the nearest integer, or to float8."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, torch.dtype)]
        quantises = func in (torch.round, Tensor.round) or (func is Tensor.to and any(map(is_float8, dtypes)))
        if quantises and args and is_inexact(args[0].dtype):
            args = (self._change(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
