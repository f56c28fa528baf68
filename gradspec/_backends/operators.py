"""Operators as the dispatcher sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradspec._backends.modes import OperatorMode
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, copy_call, invoke, map_call
from gradspec._core.dtypes import dtype_name
from gradspec._core.tensors import is_plain
from gradspec._core.user_code import users_line

_TORCHS_NAMESPACES = {"aten", "prim", "prims", "profiler", "quantized", "mkldnn", "c10d", "_c10d_functional", "xla"}


def is_custom_operator(func: Any) -> bool:
    """Whether the operator comes from a library other than torch and torch_xla."""
    return func.namespace not in _TORCHS_NAMESPACES


def call_kernel(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the device's kernel directly, past dispatch modes, so that a mode sees what the kernel calls in turn."""
    given = trees.tensors((args, kwargs))
    key = torch._C._dispatch_key_for_device(given[0].device.type if given else "cpu")
    return func.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)


class OperatorCall(NamedTuple):
    """One call of a custom operator. `call` holds copies of the arguments from before it, with their strides."""

    operator: Any
    call: FunctionInput
    line: str
    is_grad_enabled: bool

    @property
    def name(self) -> str:
        return self.operator.name()


class RecordCustomOperators(OperatorMode):
    """Keeps the calls of operators outside aten that differ in their shapes, strides or options."""

    def __init__(self) -> None:
        super().__init__()
        self._forms: dict[Any, list[object]] = {}
        self.calls: list[OperatorCall] = []

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(func):
            forms = self._forms.setdefault(func, [])
            form = repr(
                trees.map_tensors(lambda tensor: (tensor.shape, tensor.dtype, _strides(tensor)), (args, kwargs))
            )
            if form not in forms:
                forms.append(form)
                call = copy_call(FunctionInput(*args, **kwargs))
                self.calls.append(OperatorCall(func, call, users_line(), torch.is_grad_enabled()))
        return func(*args, **kwargs)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides that matter. That of an axis of size 1 is arbitrary, so it is given as 0."""
    if not is_plain(tensor) or not tensor.numel():
        return ()
    return tuple(stride if size > 1 else 0 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _metadata(result: Any) -> list[dict[str, object]]:
    """Return the shape, dtype and strides of each tensor in the result."""
    return [
        {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "strides": _strides(tensor)}
        for tensor in trees.tensors(result)
    ]


def fake_mismatch(operator: Any, call: FunctionInput, real: Any) -> str | None:
    """Describe how the fake kernel's result differs from the real one, or return None if it does not.

    `opcheck` does not compare strides on torch 2.9.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode

    try:
        with FakeTensorMode() as mode, torch.no_grad():
            faked = _metadata(invoke(operator, map_call(mode.from_tensor, call)))
    except Exception:  # It has none, or one whose sizes depend on values. `opcheck` judges those.
        return None
    for fake, true in zip(faked, _metadata(real), strict=False):
        for aspect in fake:
            if fake[aspect] != true[aspect]:
                return f"its fake gives {aspect} {fake[aspect]}, and its kernel {true[aspect]}"
    return None


def lacks_fake(error: BaseException) -> bool:
    """Whether the error says that the operator has no fake kernel."""
    return type(error).__name__ == "UnsupportedOperatorException" or "no fake impl registered" in str(error)


def needs_contiguous_inputs(operator: Any) -> bool:
    """Whether the operator is tagged so that compilers give it contiguous inputs only."""
    return getattr(torch.Tag, "needs_contiguous_strides", None) in operator.tags


def described_call(name: str, call: FunctionInput) -> str:
    """Return the call as text, such as `aten.add.Tensor(float32[4, 8], 1)`."""

    def described(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{dtype_name(value.dtype)}{list(value.shape)}"
        return f"[{', '.join(map(described, value))}]" if isinstance(value, (list, tuple)) else repr(value)

    arguments = [*map(described, call.args), *(f"{key}={described(value)}" for key, value in call.kwargs.items())]
    return f"{name}({', '.join(arguments)})"
