"""ONNX Runtime and AOTInductor. Each gives a function of the tensors that a flat module takes."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends import dynamo
from gradspec._core.errors import Unavailable, causes, summarize
from gradspec._core.tensors import contiguous

Axes = Sequence[Sequence[int]]
# Optimising the code that only calls the kernels takes a third of the build. The kernels are built as usual.
_QUICK_BUILD = {"aot_inductor.compile_wrapper_opt_level": "O0"}


class NotExported(Exception):
    """The exporter has declined the module. Whatever goes wrong after that is a fault."""


def _exported(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Any:
    shapes = (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) or None for each in axes),)
    examples = tuple(each.detach() for each in tensors)
    try:
        with dynamo.quiet():
            return torch.export.export(module, examples, dynamic_shapes=shapes if any(axes) else None, strict=False)
    except Exception as error:
        raise NotExported(summarize(error)) from error


def _as_onnx(program: Any) -> bytes:
    program._guards_code = []  # ONNX keeps no guards, and torch 2.9 writes broken ones for `*args`.
    try:
        with dynamo.quiet():
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise NotExported(summarize(list(causes(error))[-1])) from error
    assert converted is not None
    return converted.model_proto.SerializeToString()


def onnx_session(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Callable[..., Any]:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise Unavailable("ONNX Runtime is not installed; install the extra: pip install '.[onnx]' in a checkout")
    if any(each.dtype == torch.bfloat16 or each.is_complex() for each in tensors):
        raise NotExported("ONNX Runtime takes no bfloat16 or complex input through NumPy")
    import onnxruntime

    model = _as_onnx(_exported(module, tensors, axes))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # The exception says it all.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*given: Tensor) -> list[Tensor]:
        feed = {name: each.detach().cpu().numpy().copy() for name, each in zip(names, given, strict=True)}
        return [torch.from_numpy(np.asarray(each)) for each in session.run(None, feed)]

    return run


def aot_inductor_package(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Callable[..., Any]:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    program = _exported(module, [contiguous(each) for each in tensors], axes)
    with tempfile.TemporaryDirectory() as folder, dynamo.fresh_compiler("inductor"), torch.no_grad():
        try:
            path = str(Path(folder, "model.pt2"))
            package = aoti_compile_and_package(program, package_path=path, inductor_configs=dict(_QUICK_BUILD))
        except Exception:
            dynamo.require_working_inductor(tensors[0].device if tensors else torch.device("cpu"))
            raise
        loaded = aoti_load_package(package)
    return lambda *given: loaded(*(contiguous(each.detach()) for each in given))
