"""Copies, layouts and views of single tensors."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradspec._core.dtypes import is_float8, is_inexact, widest

# Devices


def has_other_default_device() -> bool:
    """Whether the user has made another device than the CPU the default."""
    # On torch 2.9, `torch.get_default_device` raises once the default has been set back to None.
    return torch.empty(()).device.type != "cpu"


def on_cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which new tensors are made on the CPU, where our generators and samples are."""
    return torch.device("cpu") if has_other_default_device() else contextlib.nullcontext()


# Layouts and copies


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is an ordinary strided array, and not sparse, nested or quantised."""
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def overlaps(tensor: Tensor) -> bool:
    """Whether two elements may share memory, as in an expanded or unfolded tensor."""
    if not is_plain(tensor) or tensor.is_contiguous():
        return False
    reach = 1  # How much memory the axes with smaller strides span.
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def in_layout_of(model: Tensor, values: Tensor) -> Tensor:
    """Returns a differentiable copy of `values` with the strides of `model`, unless those overlap."""
    if not is_plain(model) or values.device.type != model.device.type:
        return values.clone()
    if model.is_contiguous() or overlaps(model):
        return values.clone(memory_format=torch.contiguous_format)
    return values.new_empty_strided(model.shape, model.stride()).copy_(values)


def span_of(tensor: Tensor) -> int:
    """Returns how many elements of memory lie from the tensor's first element to its last."""
    return 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def detached_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a copy with the same strides and no graph. `clone` would close gaps and undo an `expand`."""
    source = tensor.detach()
    dtype = dtype or tensor.dtype
    if is_plain(source) and not source.is_contiguous():
        memory = source.as_strided((span_of(source),), (1,)).to(dtype, copy=True)
        return memory.as_strided(source.shape, source.stride()).detach()
    return source.clone() if dtype is source.dtype else source.to(dtype)


def copy_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a leaf with the same values, strides and `requires_grad`."""
    return detached_copy(tensor, dtype).requires_grad_(tensor.requires_grad)


def writable(leaf: Tensor) -> Tensor:
    """Returns a differentiable copy that an in-place module may write to, which autograd forbids for a leaf."""
    return leaf if overlaps(leaf) else in_layout_of(leaf, leaf)


def with_gaps(tensor: Tensor) -> Tensor:
    """Returns the same values in every second slot of memory. The slots between hold NaN, or zero for integers."""
    filler = float("nan") if is_inexact(tensor.dtype) else 0
    return tensor.new_full((*tensor.shape, 2), filler)[..., 1].copy_(tensor)


def transposed(tensor: Tensor) -> Tensor:
    """Returns the same values with the order of the axes reversed in memory."""
    reverse = tuple(reversed(range(tensor.dim())))
    return tensor.permute(reverse).clone(memory_format=torch.contiguous_format).permute(reverse)


def contiguous(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy, even of a tensor that is contiguous already."""
    return tensor.clone(memory_format=torch.contiguous_format)


# Forms that can be computed with


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor in a form that ordinary operations accept. A nested one is flattened."""
    if is_plain(tensor):
        return tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def computable(tensor: Tensor) -> Tensor:
    """Returns a float8 tensor in float32, which holds each of its values. torch has next to no operation for float8."""
    return tensor.float() if is_float8(tensor.dtype) else tensor


def as_comparable(value: Any) -> Any:
    """Returns a tensor, an array or a number as a dense tensor with no graph, and anything else as it is."""
    if isinstance(value, Tensor):
        return dense(value.detach() if value.requires_grad else value)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    if isinstance(value, complex):
        return torch.tensor(value, dtype=torch.complex128)
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if type(value) in (int, bool) and abs(value) < 2**63:
        return torch.tensor(value)
    return value


def as_real_vector(tensor: Tensor) -> Tensor:
    """Returns the elements in float64, a complex one as two. Autograd's complex gradients are gradients of these."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    vector = tensor if tensor.dim() == 1 else tensor.reshape(-1)
    return vector if vector.dtype is torch.float64 else vector.double()


def from_real_vector(vector: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_real_vector`: returns the values in the shape and dtype of `like`."""
    if like.is_complex():
        vector = torch.complex(vector[0::2], vector[1::2])
    shaped = vector if like.dim() == 1 else vector.view_as(like)
    return shaped if shaped.dtype is like.dtype else shaped.to(like.dtype)


# Values


def _magnitudes(tensor: Tensor) -> Tensor:
    """Returns a new tensor with the absolute values in float64."""
    wide = widest(tensor.dtype) if is_inexact(tensor.dtype) else torch.float64
    return tensor.detach().to(wide).abs()


def peak(tensor: Tensor) -> float:
    """Returns the largest magnitude, which is not finite if any element is not. Real floats take one pass, no copy."""
    if tensor.numel() == 0:
        return 0.0
    is_real_float = tensor.is_floating_point() and tensor.element_size() > 1
    lowest, highest = (tensor.detach() if is_real_float else _magnitudes(tensor)).aminmax()
    return max(abs(lowest.item()), abs(highest.item()))


def largest(tensor: Tensor) -> float:
    """Returns the largest finite magnitude."""
    top = peak(tensor)
    if math.isfinite(top):
        return top
    return _magnitudes(tensor).nan_to_num_(0.0, 0.0).max().item()


def has_finite_element(tensor: Tensor) -> bool:
    """Whether some element is neither NaN nor infinite."""
    return tensor.numel() > 0 and (math.isfinite(peak(tensor)) or bool(tensor.isfinite().any()))


def has_information(tensor: Tensor) -> bool:
    """Whether some element is finite and not zero. Nothing else can show that two results agree."""
    if not is_inexact(tensor.dtype):
        return bool(computable(tensor).any())
    return largest(tensor) > 0


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether the two have the same shape, dtype and values. NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first = computable(dense(first))
    second = computable(dense(second)).to(first.device)
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


# Indices


def unravel(flat_index: int, shape: torch.Size) -> tuple[int, ...]:
    """Returns the index along each axis of the element at this position in row-major order."""
    indices = []
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        indices.append(index)
    return tuple(reversed(indices))


def index_label(flat_index: int, shape: torch.Size) -> str:
    """Returns an index for a message, such as `[1, 2]`. For a scalar it is empty."""
    return str(list(unravel(flat_index, shape))) if shape else ""
