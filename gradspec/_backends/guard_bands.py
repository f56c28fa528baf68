"""Puts tensors between bands of memory that nothing may write to or depend on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode, OperatorMode, hidden_from_modes
from gradspec._backends.operators import call_kernel, is_custom_operator
from gradspec._core.tensors import computable, is_plain, overlaps, span_of
from gradspec._core.user_code import users_line

# In elements. It is more than a block of a kernel, and keeps every alignment.
_BAND = 4096
# An extension takes its pointers out of sight, but it is usually given a new tensor to fill.
_RAW_ACCESS = {"data_ptr", "untyped_storage", "as_strided", "numpy", "__dlpack__", "empty", "empty_like", "new_empty"}


def at_offset(memory: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Return a tensor inside that memory. It is not a view, so backward makes no gradient of the whole memory."""
    return memory.new_empty(0).set_(memory.untyped_storage(), offset, shape, strides)


class Band(NamedTuple):
    """The memory of one tensor, with a band on either side."""

    memory: Tensor
    #: What a message calls the tensor.
    owner: str


class GuardBands(OperatorMode):
    """Gives bands to each tensor that an operator makes, also inside custom operators that are written in Python."""

    def __init__(self, fill: float) -> None:
        super().__init__()
        self._fill = fill
        self._bands: list[Band] = []

    def _filler(self, dtype: torch.dtype) -> float:
        """Return the value of the bands. Integers get 0 or 1, since a larger index could crash the process."""
        if dtype.is_floating_point or dtype.is_complex:
            return min(self._fill, torch.finfo(dtype).max)
        return bool(self._fill)

    def guarded(self, tensor: Tensor, owner: str, starts_its_storage: bool = False) -> Tensor:
        """Return a differentiable copy of the tensor, with the same strides, between two bands."""
        if not is_plain(tensor) or not tensor.numel() or overlaps(tensor) or tensor.is_meta:
            return tensor
        with hidden_from_modes():
            memory = torch.full(
                (span_of(tensor) + 2 * _BAND,), self._filler(tensor.dtype), dtype=tensor.dtype, device=tensor.device
            )
            self._bands.append(Band(memory, owner))
            if starts_its_storage:
                storage = memory.untyped_storage()[_BAND * memory.element_size() :]
                return memory.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()).copy_(tensor)
            return at_offset(memory, _BAND, tensor.shape, tensor.stride()).copy_(tensor)

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(func) and not types:
            with self:
                return call_kernel(func, args, kwargs)
        result = func(*args, **kwargs)
        if type(result) is not Tensor:
            return result
        is_view = func._schema.returns[0].alias_info is not None or func.__name__.startswith("_unsafe_view")
        if is_view:
            return result
        line = users_line()
        # torch's own derivatives take it for granted that a new tensor has no offset.
        return self.guarded(result, f"a tensor made at {line or func}", starts_its_storage=not line)

    def overwritten(self) -> Iterator[tuple[str, int]]:
        """Yield the owner of each band that was written to, and the distance of the nearest written element.

        The distance is positive past the tensor's end, and negative before its start.
        """
        for memory, owner in self._bands:
            before, after = computable(memory[:_BAND]).flip(0), computable(memory[-_BAND:])
            filler = computable(memory.new_full((), self._filler(memory.dtype)))
            for sign, band in ((1, after), (-1, before)):
                if (is_written := (band != filler) & ~(band.isnan() & filler.isnan())).any():
                    yield owner, sign * (int(is_written.nonzero()[0]) + 1)


class FindPointers(FunctionMode):
    """Notices code that leaves torch's own operators: it takes an address, or calls an operator of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.has_found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = getattr(func, "default", func) if isinstance(func, torch._ops.OpOverloadPacket) else func
        is_custom = isinstance(operator, torch._ops.OpOverload) and is_custom_operator(operator)
        self.has_found |= is_custom or (getattr(func, "__name__", "") in _RAW_ACCESS and bool(users_line()))
        return func(*args, **(kwargs or {}))
