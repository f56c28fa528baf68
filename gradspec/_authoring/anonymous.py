"""Writes a program's real calls without the data in them.

A file of entries gets committed, so it must not hold token ids, pixels, targets or texts. Each becomes a spec or an
invented value of the same shape and range. Only values that describe a layout stay: padding and causal masks,
positions, lengths and offsets.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradspec._authoring.credentials import is_credential
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.source import Group, Inexpressible, Source, string_literal
from gradspec._authoring.stand_ins import looks_like_mask, spec_like
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._spec.tensor_specs import TensorSpec

#: What is written in place of a text, repeated up to the text's length.
FILLER = "some text "
_LONGEST_FILLER = 60
_DATA_NAME = re.compile(
    r"target|label|token(s|_ids)$|input_ids|prompt|pixel|(^|_)(y|gt|true|truth|data|text|values)(_|$)", re.IGNORECASE
)
_TEXT_NAME = re.compile(r"(^|_)(text|label|target|prompt|caption|word|name|path|id)s?$", re.IGNORECASE)
_LAYOUT_NAME = re.compile(
    r"len(gth)?s?$|seqlen|offset|position|ptr$|shape|size|split|grid|stride|(^|_)(dims?|axes|axis|pos)(_|$)",
    re.IGNORECASE,
)
# A text that could be the value of an option, such as "bicubic". Any other text that `forward` gets is data.
_OPTION = re.compile(r"[\w.+-]{0,24}")
# Lists of sizes are short: an output size in `forward`, or a width for each layer in a constructor.
_LONGEST_LIST_OF_SIZES = {"forward": 3, "constructor": 48}
# An architecture may also be given as a table, with a few settings for each block.
_LONGEST_ROW_OF_SETTINGS = 10
_LONGEST_SHAPE = 6
_MOST_INVENTED_NUMBERS = 4096
_MOST_ORDERED_VALUES = 64


def _is_layout_mask(mask: Tensor) -> bool:
    """Return whether a boolean tensor has the pattern of padding, of a causal mask, or of a band or blocks."""
    if mask.dim() == 0 or mask.shape[-1] < 2:
        return False
    changes_per_row = (mask[..., 1:] != mask[..., :-1]).sum(-1)
    if (changes_per_row <= 1).all():
        return True
    is_square = mask.dim() > 1 and mask.shape[-1] == mask.shape[-2]
    if not is_square or (changes_per_row > 2).any():
        return False
    diagonal = mask.diagonal(dim1=-2, dim2=-1)
    return bool((diagonal == diagonal.flatten()[0]).all())


def _counts_upwards(values: Tensor) -> bool:
    """Return whether each row holds positions or offsets: it starts at 0 and never falls, or it is a permutation."""
    if values.dim() == 0 or values.shape[-1] < 2:
        return False
    steps = values.diff()
    # Offsets come in a vector. Rows that rise in greater steps are more likely token ids.
    if (values[..., 0] == 0).all() and (steps >= 0).all() and (values.dim() == 1 or (steps <= 1).all()):
        return True
    return bool((values.sort().values == torch.arange(values.shape[-1])).all())


def _describes_layout(tensor: Tensor, name: str) -> bool:
    """Return whether the tensor says how the inputs are laid out, and nothing about their content."""
    values = tensor.detach().cpu()
    if values.numel() == 0 or looks_like_mask(tensor):
        return True
    if _LAYOUT_NAME.search(name) and not is_inexact(values.dtype):
        return True
    if tensor.requires_grad or values.is_complex() or _DATA_NAME.search(name):
        return False
    if ((values == 0) | (values == 1)).all():
        is_constant = bool((values == values.flatten()[0]).all())
        # In a vector, a run of ones and a run of zeros may well be the labels of a small batch.
        return is_constant or (_is_layout_mask(values.bool()) and (values.dim() > 1 or "mask" in name.lower()))
    return not values.is_floating_point() and values.numel() > 2 and _counts_upwards(values.long())


def _spec_for_data(tensor: Tensor) -> TensorSpec:
    values = tensor.detach()
    shape = tuple(values.shape)
    if values.dtype == torch.bool:
        return TensorSpec("mask", shape, share=round(values.float().mean().item(), 1))
    if values.is_complex() or tensor.requires_grad:
        return spec_like(tensor)
    if values.is_floating_point() and not (values.isfinite().all() and values.frac().eq(0).all()):
        return spec_like(tensor)
    low, high = int(values.min()), int(values.max())
    if low == high:  # A range of one number would be the number itself.
        low, high = min(low, 0), max(high, 0)
    dtype = torch.float32 if values.is_floating_point() else values.dtype
    return TensorSpec("integer", shape, low, high + 1, dtype=dtype)


def _range_of(spec: TensorSpec) -> tuple[float, float]:
    """Return the least and the greatest value that a spec typically draws."""
    if spec.kind == "integer":
        return spec.low, spec.high - 1
    if spec.kind == "uniform":
        return spec.low, spec.high
    return (0, 1) if spec.kind == "mask" else (-2.0, 2.0)


def _in_same_order(tensor: Tensor) -> Tensor:
    """Return evenly spaced values in the tensor's range, of which the same ones are greater than others."""
    levels, ranks = tensor.detach().cpu().unique(return_inverse=True)
    low, high = _range_of(spec_like(tensor))
    return torch.linspace(low, high, len(levels), dtype=tensor.dtype)[ranks]


def _numbers_in(values: Any) -> list[Any] | None:
    """Return the numbers in nested lists or tuples, or None if they hold anything else."""
    if isinstance(values, (int, float, np.integer, np.floating)) and not isinstance(values, bool):
        return [values]
    if type(values) not in (list, tuple):
        return None
    numbers = []
    for value in values:
        if (inner := _numbers_in(value)) is None:
            return None
        numbers += inner
    return numbers


def _look_like_data(numbers: Sequence[Any]) -> bool:
    """Return whether several numbers are unlike those that a person chooses: long floats, or large and odd sizes."""
    long_floats = [number for number in numbers if isinstance(number, float) and round(number, 5) != number]
    odd_sizes = {number for number in numbers if isinstance(number, int) and number > 100 and number % 4}
    return len(long_floats) > 2 or len(odd_sizes) > 1


def _invented_numbers(numbers: Sequence[Any]) -> Iterator[Any]:
    """Yield as many numbers, which go evenly from the least to the greatest."""
    is_whole = all(isinstance(number, (int, np.integer)) for number in numbers)
    finite = [number for number in numbers if math.isfinite(number)] or [0]
    low, high = min(finite), max(finite)
    if not is_whole and low != high:
        low, high = _range_of(spec_like(torch.tensor([low, high], dtype=torch.float64)))
    for number in np.linspace(low, high, len(numbers)):
        yield round(number) if is_whole else float(f"{number:.3g}")


def _refilled(values: Any, numbers: Iterator[Any]) -> Any:
    """Return the nested lists or tuples with other numbers in them."""
    if isinstance(values, (list, tuple)):
        return type(values)(_refilled(value, numbers) for value in values)
    return next(numbers)


class AnonymousWriter(PortableWriter):
    """Writes portable source that holds no data.

    Args:
        keeps_order: Whether a few floats become invented values in the same order, and not a spec. The corners of a
            box need that.
    """

    def __init__(self, keeps_order: bool = False) -> None:
        super().__init__()
        self._keeps_order = keeps_order
        self._called = "constructor"
        self._allows_specs = True

    @contextmanager
    def without_specs(self) -> Iterator[None]:
        """Write tensors as expressions. A spec inside any object but a plain container would never be drawn."""
        before, self._allows_specs = self._allows_specs, False
        try:
            yield
        finally:
            self._allows_specs = before

    @property
    def _name(self) -> str:
        return next((name for name in reversed(self.path) if name), "")

    def forward_input(self, forward: Any, call: FunctionInput) -> tuple[Group, dict[str, str]]:
        self._called = "forward"
        try:
            return super().forward_input(forward, call)
        finally:
            self._called = "constructor"

    def _evenly_spaced(self, library: str, spec: TensorSpec, conversion: str) -> str:
        """Write an expression for evenly spaced values in the shape and range of a spec."""
        function = f"{self.imported(library)}{library}.linspace"
        line = self._plain_call(function, (*_range_of(spec), math.prod(spec.shape)), {})
        return f"{line.flat()}.reshape({spec.shape}){conversion}"

    def _tensor(self, tensor: Tensor) -> Source:
        if not is_plain(tensor):
            raise Inexpressible(f"a tensor with layout {tensor.layout}")
        if _describes_layout(tensor, self._name):
            return super()._tensor(tensor)
        is_given = tensor.is_floating_point() and not tensor.requires_grad and bool(tensor.isfinite().all())
        if self._keeps_order and is_given and 1 < tensor.numel() <= _MOST_ORDERED_VALUES:
            return self._literal_tensor(_in_same_order(tensor))
        spec = _spec_for_data(tensor)
        if self._allows_specs:
            return self._spec(spec)
        rounding = "" if is_inexact(tensor.dtype) and spec.kind != "integer" else ".round()"
        conversion = "" if tensor.dtype == torch.float32 else f".to({tensor.dtype})"
        return self._evenly_spaced("torch", spec, rounding + conversion)

    def _array(self, array: np.ndarray[Any, Any]) -> Source:
        if array.dtype.kind not in "biuf" or not array.size:
            raise Inexpressible(f"an array of {array.dtype} with shape {array.shape} has no source")
        as_tensor = torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
        if _describes_layout(as_tensor, self._name) and array.size <= _MOST_INVENTED_NUMBERS:
            values = self._plain(array.tolist())
            return Group(f"{self.imported('numpy')}numpy.array(", [values, f'dtype="{array.dtype}"'])
        spec = _spec_for_data(as_tensor)
        rounding = ".round()" if spec.kind == "integer" else ""
        return self._evenly_spaced("numpy", spec, f'{rounding}.astype("{array.dtype}")')

    def _string(self, value: str | bytes) -> Source:
        if isinstance(value, bytes):
            return string_literal(bytes(min(len(value), _LONGEST_FILLER)))
        is_option = bool(_OPTION.fullmatch(value)) and not _TEXT_NAME.search(self._name)
        is_equation = "->" in value and len(value) < _LONGEST_FILLER
        # The texts of a constructor are sorted out later, by trying whether the module needs them.
        if self._called == "constructor" or is_option or is_equation or is_credential(value, self.path):
            return super()._string(value)
        return string_literal("".join(itertools.islice(itertools.cycle(FILLER), min(len(value), _LONGEST_FILLER))))

    def _key(self, key: Any) -> str:
        if isinstance(key, str) and _OPTION.fullmatch(key) and not is_credential(key):
            return string_literal(key)  # It names a field, whatever the dictionary holds.
        return super()._key(key)

    def _is_list_of_data(self, values: Sequence[Any], numbers: Sequence[Any]) -> bool:
        if len(numbers) < 2 or _LAYOUT_NAME.search(self._name):
            return False
        if _DATA_NAME.search(self._name) or _look_like_data(numbers):
            return True
        is_table = all(isinstance(row, (list, tuple)) and len(row) <= _LONGEST_ROW_OF_SETTINGS for row in values)
        if self._called == "constructor" and is_table:
            return len(values) > _LONGEST_LIST_OF_SIZES["constructor"]
        is_shape = isinstance(values, tuple) and len(numbers) <= _LONGEST_SHAPE
        return len(numbers) > _LONGEST_LIST_OF_SIZES[self._called] and not is_shape

    def _sequence(self, values: Sequence[Any]) -> Source:
        numbers = _numbers_in(values)
        if numbers is None or not self._is_list_of_data(values, numbers):
            return super()._sequence(values)
        if len(numbers) > _MOST_INVENTED_NUMBERS:
            raise Inexpressible(f"a list of {len(numbers):,} numbers is too long to write out")
        return self._plain(_refilled(values, _invented_numbers(numbers)))

    def _object(self, value: Any) -> Source:
        if isinstance(value, np.ndarray):
            return self._array(value)
        is_container = isinstance(value, (tuple, dict)) or hasattr(value, "__dataclass_fields__")
        if is_container and not isinstance(value, nn.Module):
            return super()._object(value)
        with self.without_specs():
            return super()._object(value)
