"""`onnx` and `aot_inductor`. Both are registered as any other compiler would be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from gradspec._backends import deployment
from gradspec._backends.flat_module import Flat
from gradspec._checks.custom_compilers import register_compiler
from gradspec._core.calls import FunctionInput, call_tensors


def onnx(module: nn.Module, args: Any, kwargs: Any, dynamic_axes: list[list[int]]) -> Callable[..., Any]:
    call = FunctionInput(*args, **kwargs)
    flat = Flat(module, call)
    return flat.in_place_of(deployment.onnx_session(flat, call_tensors(call), dynamic_axes))


def aot_inductor(module: nn.Module, args: Any, kwargs: Any, dynamic_axes: list[list[int]]) -> Callable[..., Any]:
    call = FunctionInput(*args, **kwargs)
    flat = Flat(module, call)
    return flat.in_place_of(deployment.aot_inductor_package(flat, call_tensors(call), dynamic_axes))


for _capture in (onnx, aot_inductor):
    register_compiler(
        _capture.__name__, capture=_capture, group="deploy", gradients=False, declines=deployment.NotExported
    )
