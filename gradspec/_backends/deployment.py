"""ONNX Runtime and AOTInductor. Each gives a function of the tensors that a flat module takes."""

from __future__ import annotations

import ctypes
import importlib.util
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends import dynamo
from gradspec._core.errors import Unavailable, causes, summarize
from gradspec._core.tensors import contiguous

Axes = Sequence[Sequence[int]]
# Optimising the code that only calls the kernels takes a third of the build. The kernels are built as usual.
_QUICK_BUILD = {"aot_inductor.compile_wrapper_opt_level": "O0"}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The runtime lacks the kernel, or the operator set does not define the operator for such a dtype.
_NO_KERNEL = re.compile(
    r"Could not find an implementation|Type 'tensor\((bfloat16|float8\w+|complex\d+)\)' of input .* is invalid"
)


class NotExported(Exception):
    """The exporter does not support the module, or the runtime lacks a kernel. Any other exception is a bug."""


def _exported(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Any:
    """Export the module, with these axes of each input dynamic."""
    shapes = (tuple(dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) or None for dynamic in axes),)
    examples = tuple(tensor.detach() for tensor in tensors)
    try:
        with dynamo.quiet():
            return torch.export.export(module, examples, dynamic_shapes=shapes if any(axes) else None, strict=False)
    except Exception as error:
        raise NotExported(summarize(error)) from error


def _as_onnx(program: Any) -> bytes:
    """Convert an exported program to a serialized ONNX model."""
    program._guards_code = []  # ONNX keeps no guards, and torch 2.9 writes broken ones for `*args`.
    try:
        with dynamo.quiet():
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise NotExported(summarize(list(causes(error))[-1])) from error
    assert converted is not None
    return converted.model_proto.SerializeToString()


def _session(model: bytes) -> Any:
    """Load the model into ONNX Runtime on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # The exception says it all.
    options.intra_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if _NO_KERNEL.search(str(error)):
            raise NotExported(summarize(error)) from error
        raise


def _to_runtime(tensor: Tensor) -> Any:
    """Convert a tensor to an OrtValue.

    It goes as raw bits, since NumPy lacks bfloat16 and float8. A complex number becomes a pair of reals, as in the
    exported model.
    """
    from onnx_ir.tensor_adapters import from_torch_dtype
    from onnxruntime import OrtValue

    real = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    if real.is_complex():
        real = torch.view_as_real(real)
    bits = real.view(_INTEGERS_BY_SIZE[real.element_size()]).numpy()
    return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, from_torch_dtype(real.dtype))


def _from_runtime(value: Any, is_complex: bool) -> Tensor:
    """Copy an OrtValue into a new CPU tensor."""
    from onnx_ir import DataType
    from onnx_ir.tensor_adapters import to_torch_dtype

    tensor = torch.empty(value.shape(), dtype=to_torch_dtype(DataType(value.element_type())), device="cpu")
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return torch.view_as_complex(tensor) if is_complex and tensor.shape[-1:] == (2,) else tensor


def onnx_session(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Callable[..., Any]:
    """Export the module to ONNX, and return a function that runs it in ONNX Runtime."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise Unavailable("ONNX Runtime is not installed; install the extra: pip install '.[onnx]' in a checkout")
    program = _exported(module, tensors, axes)
    results = program.graph.output_node().args[0]
    complex_places = {position for position, node in enumerate(results) if node.meta["val"].is_complex()}
    session = _session(_as_onnx(program))
    names = [formal.name for formal in session.get_inputs()]

    def run(*given: Tensor) -> list[Tensor]:
        feed = dict(zip(names, map(_to_runtime, given), strict=True))
        values = session.run_with_ort_values(None, feed)
        return [_from_runtime(value, position in complex_places) for position, value in enumerate(values)]

    return run


def aot_inductor_package(module: nn.Module, tensors: Sequence[Tensor], axes: Axes) -> Callable[..., Any]:
    """Compile the module with AOTInductor, and return a function that runs the loaded package."""
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    program = _exported(module, [contiguous(tensor) for tensor in tensors], axes)
    with tempfile.TemporaryDirectory() as folder, dynamo.fresh_compiler("inductor"), torch.no_grad():
        try:
            path = str(Path(folder, "model.pt2"))
            package = aoti_compile_and_package(program, package_path=path, inductor_configs=dict(_QUICK_BUILD))
        except Exception:
            dynamo.require_working_inductor(tensors[0].device if tensors else torch.device("cpu"))
            raise
        loaded = aoti_load_package(package)
    return lambda *given: loaded(*(contiguous(tensor.detach()) for tensor in given))
