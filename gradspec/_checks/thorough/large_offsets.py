"""`large_offsets`: index arithmetic that overflows 32 bits."""

from __future__ import annotations

import functools
import math
import tempfile
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.guard_bands import at_offset
from gradspec._backends.registry import CPU, device_named
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._core.calls import FunctionInput, call_tensors, invoke
from gradspec._core.errors import NotApplicable, Unavailable, within
from gradspec._core.tensors import is_plain, writable
from gradspec._engine import Trial
from gradspec._engine.observation import output_parts
from gradspec._engine.variants.variant import EVAL_MODE, NO_GRAD, Variant

_LIMIT = 2**31
_ALIGNMENT = 64
# With two rows the stride itself would need 64 bits, and would widen the product.
_FEWEST_ROWS = 3
# The input, the output and a few tensors between them.
_DENSE_COPIES = 6


def _require_memory(device_type: str, size: int) -> None:
    """An accelerator gives real memory to the gaps too: 17 GB for each float32 input and cotangent."""
    free = device_named(device_type).free_memory()
    if free < size:
        raise Unavailable(f"it needs another {size / 1e9:.0f} GB on {device_type}, where {free / 1e9:.0f} GB are free")


def _untouched_memory(count: int, like: Tensor) -> Tensor:
    """Allocate so many elements. On the CPU that is a sparse file, of which only the written pages exist."""
    if like.device.type != "cpu":
        _require_memory(like.device.type, count * like.element_size())
        return like.new_empty(count)
    with tempfile.NamedTemporaryFile() as file:
        return torch.from_file(file.name, shared=True, size=count, dtype=like.dtype)


def _far_apart(axis: int, tensor: Tensor) -> Tensor:
    """Return a copy of the tensor whose last row along the axis lies past 2**31 elements.

    It starts 2**31 elements into its memory, so an offset that wraps around reads wrong values and does not crash.
    """
    if tensor.dim() <= axis or tensor.shape[axis] < _FEWEST_ROWS or not tensor.numel():
        return writable(tensor)
    row = tensor.select(axis, 0)
    strides = list(torch.empty(row.shape, device="meta").stride())
    least = max(_LIMIT / (tensor.shape[axis] - 1), row.numel())
    strides.insert(axis, math.ceil(least / _ALIGNMENT) * _ALIGNMENT)
    memory = _untouched_memory(_LIMIT + strides[axis] * (tensor.shape[axis] - 1) + row.numel(), tensor)
    return at_offset(memory, _LIMIT, tensor.shape, strides).copy_(tensor)


def _require_last_rows_of_dense_input(trial: Trial) -> None:
    """Compare the last rows of a dense input of more than 2**31 elements with those rows alone.

    A kernel that calls `contiguous()` first has large offsets only in a tensor that really is so large.
    """
    axis, output_axes = batch_axis(trial)
    largest = max((call_tensors(trial.call)[position] for position in axis.places), key=Tensor.numel)
    copies = _LIMIT // largest.numel() + 2
    if trial.device.free_memory() < _DENSE_COPIES * copies * largest.nbytes:
        raise NotApplicable(f"{trial.device.name} lacks the memory")

    def last_rows(module: nn.Module, call: FunctionInput, copies: int) -> Any:
        def repeated(tensor: Tensor, dim: int) -> Tensor:
            return tensor.repeat([copies if position == dim else 1 for position in range(tensor.dim())])

        parts = output_parts(invoke(module, axis.on(call, repeated)))
        return [parts[key].value.narrow(dim, -axis.size, axis.size).clone() for key, dim in output_axes.items()]

    steady = trial.varied(EVAL_MODE, NO_GRAD)
    expected = steady.step(Variant(run=functools.partial(last_rows, copies=1)))
    with within("in the last rows of a dense input past 2**31 elements"):
        trial.compare(
            steady.step(Variant(run=functools.partial(last_rows, copies=copies))), expected, ("then", "alone")
        )


@register_check("large_offsets", group="thorough", devices="eager", dtypes="below_64_bits", weights="moved")
def check_large_offsets(trial: Trial) -> None:
    """Inputs and cotangents whose rows lie more than 2**31 elements apart give the same results.

    Each axis but the last takes its turn, if it has three rows or more. On the CPU that takes next to no memory, and it
    works under Triton's interpreter. It cannot see into a kernel that calls `contiguous()` first. For that, on an
    accelerator with the memory and with `batch_dim`, it also compares the last rows of a dense input of that size.

    Catches: a row's offset that is computed in 32 bits.

    Message:

        with rows far apart along axis 0: output differs: worst at [3, 1], then 0, otherwise -0.5686

    Fix: Cast the index to 64 bits before it is multiplied by a stride, as in `tl.program_id(0).to(tl.int64)`.
    """
    tensors = [tensor for tensor in call_tensors(trial.call) if is_plain(tensor)]
    axes = {axis for tensor in tensors for axis, size in enumerate(tensor.shape[:-1]) if size >= _FEWEST_ROWS}
    if not axes:
        raise NotApplicable("no input has three rows along an axis before its last")
    for axis in sorted(axes):
        layout = functools.partial(_far_apart, axis)
        label = f"with rows far apart along axis {axis}"
        trial.recording_draws().invariant_under(Variant(input_layout=layout, cotangent_layout=layout, label=label))
    try:
        if trial.device is CPU:
            raise NotApplicable("that is for accelerators")
        _require_last_rows_of_dense_input(trial)
    except NotApplicable as reason:
        trial.waive("no_dense_input", f"no dense input of that size was tried: {reason}")
