"""Random tensors: made at once by `make_tensor`, or described now and made for each case."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gradspec._core.dtypes import at_precision, is_inexact, widest
from gradspec._core.errors import UsageError
from gradspec._core.tensors import with_gaps
from gradspec._spec.ranges import Varying
from gradspec._spec.validation import is_int

Shape = int | Varying | Sequence[int | Varying]
_RANGES = WeakTensorKeyDictionary()


def declared_range(tensor: Tensor) -> tuple[float, float] | None:
    """Return the bounds that the tensor was drawn within, or None if it was not made here."""
    return _RANGES.get(tensor)


def _as_shape(given: Sequence[Any]) -> tuple[int, ...]:
    """Return the shape that `f(2, 3)` or `f((2, 3))` was given."""
    is_one_sequence = len(given) == 1 and isinstance(given[0], (tuple, list))
    shape = tuple(given[0] if is_one_sequence else given)
    if not all(isinstance(size, Varying) or (is_int(size) and size >= 0) for size in shape):
        raise UsageError(f"a shape is made of whole numbers, 0 or more, not {shape!r}")
    return shape


def _require_range(low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise UsageError(f"low and high must be finite and in order, not {low} and {high}")


def make_tensor(
    *sizes: Shape,
    shape: Shape | None = None,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Draws a tensor of uniform values at once, for a sample function. Every device gets the same values.

    Args:
        *sizes: The shape.
        shape: The same, as a keyword.
        dtype: Any dtype.
        device: The device of the result.
        low: The least value; by default -9, or 0 for an unsigned dtype.
        high: The upper bound, which is excluded; by default 9.
        requires_grad: Whether the result requires grad.
        noncontiguous: Whether to leave gaps between its elements.
        exclude_zero: Whether to replace each zero.
        memory_format: Such as `torch.channels_last`.

    Examples:
        >>> make_tensor(2, 3, low=0, high=1, noncontiguous=True).is_contiguous()
        False
    """
    if sizes and shape is not None:
        raise UsageError("make_tensor takes its shape once: by position or as shape=")
    if requires_grad and not is_inexact(dtype):
        raise UsageError(f"a tensor of {dtype} cannot require grad")
    if noncontiguous and memory_format is not None:
        raise UsageError("make_tensor takes noncontiguous or memory_format, not both")
    size = _as_shape(sizes if shape is None else [shape])
    if low is None:
        low = -9 if dtype.is_signed else 0
    if high is None:
        high = 2 if dtype == torch.bool else 9
    _require_range(low, high)
    if is_inexact(dtype):
        values = torch.empty(size, dtype=widest(dtype)).uniform_(low, high).to(dtype)
    else:
        values = torch.randint(math.ceil(low), max(math.ceil(high), math.ceil(low) + 1), size).to(dtype)
    if exclude_zero:
        values[values == 0] = torch.finfo(dtype).tiny if is_inexact(dtype) else 1
    values = values.to(device)
    if noncontiguous:
        values = with_gaps(values)
    elif memory_format is not None:
        values = values.contiguous(memory_format=memory_format)
    values = values.detach().requires_grad_(requires_grad)
    if not exclude_zero:
        _RANGES[values] = low, high
    return values


@attrs.frozen(eq=False)
class TensorSpec:
    """A tensor that does not exist yet. One spec used twice in a sample is one tensor."""

    kind: Literal["normal", "uniform", "integer", "mask"]
    shape: tuple[int, ...]
    low: float = -math.inf
    high: Any = math.inf
    #: The share of a mask that is True.
    share: float = 0.5
    requires_grad: bool = False
    #: The dtype of whole numbers. A floating one stands for the dtype of the case.
    dtype: torch.dtype = torch.int64

    def make(self, device: str | torch.device, dtype: torch.dtype, requires_grad: bool) -> Tensor:
        """Draw the tensor for a case with this device and dtype."""
        if self.kind == "integer" and self.dtype != torch.int64:
            numbers = torch.randint(int(self.low), self.high, self.shape)
            return numbers.to(device, at_precision(self.dtype, dtype))
        if self.kind == "integer":
            return make_tensor(self.shape, dtype=torch.int64, device=device, low=self.low, high=self.high)
        if self.kind == "mask":
            return self._mask().to(device)
        wanted = requires_grad and self.requires_grad and is_inexact(dtype)
        if self.kind == "uniform":
            return make_tensor(
                self.shape, dtype=dtype, device=device, low=self.low, high=self.high, requires_grad=wanted
            )
        values = torch.randn(self.shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
        values = values.to(device, dtype).requires_grad_(wanted)
        _RANGES[values] = self.low, self.high
        return values

    def _mask(self) -> Tensor:
        # A row that is all True or all False makes attention and masked means NaN.
        width = self.shape[-1] if self.shape else 1
        if width < 2 or self.share in (0, 1):
            return torch.rand(self.shape) < self.share
        return torch.rand(self.shape).argsort(-1) < min(max(round(self.share * width), 1), width - 1)


def randn(*shape: Shape, requires_grad: bool = True) -> TensorSpec:
    """Stands for a tensor of standard normal values, which each case draws in its own dtype.

    One spec used twice in a sample is one tensor.

    Args:
        *shape: Sizes, or ranges of sizes.
        requires_grad: Whether its gradient is checked.

    Examples:
        >>> ModuleInfo(nn.MSELoss, inputs=(randn(4, 3), randn(4, 3, requires_grad=False)))
        ModuleInfo(nn_MSELoss)
    """
    return TensorSpec("normal", _as_shape(shape), requires_grad=requires_grad)


def rand(*shape: Shape, low: float = 0.0, high: float = 1.0, requires_grad: bool = True) -> TensorSpec:
    """Stands for a tensor of uniform values. Checks that try other values keep to its range.

    Args:
        *shape: Sizes, or ranges of sizes.
        low: The least value.
        high: The upper bound, which is excluded.
        requires_grad: Whether its gradient is checked.

    Examples:
        >>> FunctionInfo(torch.log, inputs=rand(5, low=0.5, high=2))
        FunctionInfo(log)
    """
    _require_range(low, high)
    return TensorSpec("uniform", _as_shape(shape), low, high, requires_grad=requires_grad)


def randint(*shape: Shape, high: int | Varying, low: int = 0, dtype: torch.dtype = torch.int64) -> TensorSpec:
    """Stands for a tensor of whole numbers, such as indices or labels.

    Args:
        *shape: Sizes, or ranges of sizes.
        high: The upper bound, which is excluded.
        low: The least number.
        dtype: Their dtype. With a floating one, as for the targets of a binary loss, each case uses its own.

    Examples:
        >>> ModuleInfo(nn.Embedding, init=(10, 4), inputs=randint(2, 5, high=10))
        ModuleInfo(nn_Embedding)
    """
    if not (is_int(low) and (isinstance(high, Varying) or (is_int(high) and low < high))):
        raise UsageError(f"low and high must be whole numbers with low < high, not {low} and {high}")
    if not isinstance(dtype, torch.dtype) or dtype == torch.bool or dtype.is_complex:
        raise UsageError(f"randint takes an integer or floating dtype, not {dtype!r}; for a boolean mask use randmask")
    return TensorSpec("integer", _as_shape(shape), low, high, dtype=dtype)


def randmask(*shape: Shape, p: float = 0.5) -> TensorSpec:
    """Stands for a boolean mask. Unless `p` is 0 or 1, each row holds both values.

    Args:
        *shape: Sizes, or ranges of sizes.
        p: The share of each row that is True.

    Examples:
        >>> FunctionInfo(torch.masked_fill, inputs=(randn(2, 6), randmask(2, 6, p=0.25), 0.0))
        FunctionInfo(masked_fill)
    """
    if not 0 <= p <= 1:
        raise UsageError(f"p must be between 0 and 1, not {p}")
    return TensorSpec("mask", _as_shape(shape), share=p)
