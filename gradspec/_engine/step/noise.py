"""Imitates rounding inside a step, by adding noise to the result of each operator."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradspec._backends.modes import OperatorMode
from gradspec._core import trees
from gradspec._core.dtypes import epsilon, is_inexact
from gradspec._core.tensors import is_plain, overlaps, peak
from gradspec._engine.variants.values import uniform_noise

#: These only pick or arrange values, and round nothing. With noise on them, `x - x.min()` would turn negative.
_SELECTING_OPERATORS = frozenset(
    {
        *("min", "max", "amin", "amax", "aminmax", "minimum", "maximum", "clamp", "clamp_min", "clamp_max", "relu"),
        *("abs", "neg", "sort", "topk", "where", "masked_fill", "gather", "index", "index_select", "embedding"),
        *("clone", "cat", "stack", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd"),
    }
)
#: These give whole numbers exactly, whatever their arguments.
_EXACT_OPERATORS = ("floor", "ceil", "round", "trunc", "sign", "sgn", "ones_like", "full_like", "new_", "fill")


def _holds_small_integers(tensor: Tensor) -> bool:
    """Whether the values are whole numbers in the range where the dtype holds them all."""
    if not is_inexact(tensor.dtype):
        return True
    if tensor.is_complex() or not is_plain(tensor) or not peak(tensor) * epsilon(tensor.dtype) < 1:
        return False
    return torch.equal(tensor, tensor.round())


def _is_exact(name: str, arguments: list[Tensor], result: Tensor) -> bool:
    """Whether the result holds counts, positions or a mask, which are not rounded and may be used as indices.

    A result that was rounded to whole numbers, as a saturated sigmoid is, does not count.
    """
    if not _holds_small_integers(result):
        return False
    return name.startswith(_EXACT_OPERATORS) or all(map(_holds_small_integers, arguments))


class NoisyResults(OperatorMode):
    """Moves each floating result of forward and backward by up to `size` of its magnitude.

    With `dtype`, only results of that width are moved. What then changes in the step's results is what depends on the
    rounding in that dtype.
    """

    def __init__(self, size: float, dtype: torch.dtype | None, source: np.random.Generator) -> None:
        super().__init__()
        self._size = size
        self._dtype = dtype
        self._source = source
        #: By address, the memory that `torch.empty` made. A kernel outside torch may write its result there.
        self._allocated: dict[int, Tensor] = {}

    def _is_chosen(self, tensor: Tensor) -> bool:
        """Whether the tensor has the dtype to disturb, and can be written to."""
        if not is_inexact(tensor.dtype) or not is_plain(tensor) or tensor.is_meta or overlaps(tensor):
            return False
        has_dtype = self._dtype is None or epsilon(tensor.dtype) == epsilon(self._dtype)
        return has_dtype and type(tensor) is Tensor and tensor.numel() > 0 and not tensor._is_zerotensor()

    def _disturb(self, tensor: Tensor) -> None:
        """Adds noise in place. Zeros and signs stay as they are."""
        # Half of it is common to all elements. The rounding of a mean shifts them all alike, and does not average out.
        half = self._size / 2
        noise = uniform_noise(tensor, half, self._source) + half * self._source.uniform(-1, 1)
        moved = (tensor + tensor.abs() * noise).to(tensor.dtype)
        tensor.copy_(torch.where(moved.isfinite(), moved, tensor))

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        arguments = trees.tensor_values((args, kwargs))
        addresses = set()
        for argument in filter(self._is_chosen, arguments):
            addresses.add(address := argument.untyped_storage().data_ptr())
            if address in self._allocated:
                self._disturb(self._allocated.pop(address))
        result = func(*args, **kwargs)
        if name.removesuffix("_") in _SELECTING_OPERATORS:
            return result
        for tensor in filter(self._is_chosen, trees.tensor_values(result)):
            address = tensor.untyped_storage().data_ptr()
            is_written = address not in addresses or func._schema.is_mutable  # Some alias without saying so.
            if "empty" in name:
                self._allocated[address] = tensor
            elif is_written and not _is_exact(name, arguments, tensor):
                self._disturb(tensor)
        return result
