"""`onnx` and `aot_inductor`. Both are registered as any other compiler would be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from gradspec._backends import deployment
from gradspec._backends.flat_module import Flat
from gradspec._checks.jit.custom_compilers import register_compiler
from gradspec._core.calls import FunctionInput, call_tensors


def onnx(module: nn.Module, args: Any, kwargs: Any, dynamic_axes: list[list[int]]) -> Callable[..., Any]:
    """ONNX Runtime gives eager's outputs in eval mode.

    It uses the dynamo exporter, and needs the extra `onnx`. Declared axes are exported as dynamic, and tried at other
    sizes. What the exporter declines is `unsupported`, and so is an operator that the runtime lacks in that dtype.
    Any other graph that does not load or run fails.

    Catches: the exporter, which ignores `divisor_override`.

    Message:

        output differs: worst at [0, 0, 0, 1], onnx 0.907, eager 1.209 (allowed 1.9e-05; 4 of 4 elements)
        operator: aten.avg_pool2d.default(float32[1, 1, 4, 4], [2, 2], [2, 2], [0, 0], False, True, 3)

    Fix: Avoid the operator that the message names, or report it with `gradspec repro`. `supports_export=False` opts
    out.
    """
    call = FunctionInput(*args, **kwargs)
    flat = Flat(module, call)
    return flat.in_place_of(deployment.onnx_session(flat, call_tensors(call), dynamic_axes))


def aot_inductor(module: nn.Module, args: Any, kwargs: Any, dynamic_axes: list[list[int]]) -> Callable[..., Any]:
    """A package of AOTInductor gives eager's outputs in eval mode.

    Declared axes are exported as dynamic, and tried at other sizes. It needs a C++ compiler. What export declines is
    `unsupported`; a package that does not build, load or run fails.

    Catches: a clamp that is left out while `torch.compiler.is_compiling()`, or wrong generated code.

    Message:

        output differs: worst at [2, 0], aot_inductor -1.405, eager 0 (allowed 1.2e-05; 6 of 20 elements)

    Fix: If the message names an operator, report it with `gradspec repro`. `supports_export=False` opts out.
    """
    call = FunctionInput(*args, **kwargs)
    flat = Flat(module, call)
    return flat.in_place_of(deployment.aot_inductor_package(flat, call_tensors(call), dynamic_axes))


for _capture in (onnx, aot_inductor):
    register_compiler(
        _capture.__name__, capture=_capture, group="deploy", gradients=False, declines=deployment.NotExported
    )
