"""What `assertEqual` takes for equal: element by element, with torch's default tolerances."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gradspec._core import trees
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import as_comparable
from gradspec._core.tolerances import Tolerance, relative_bound
from gradspec._engine import Fixed, difference
from gradspec._engine.observation import observed

_SIDES = ("first", "second")
_DEFAULTS = {
    torch.float16: Tolerance(1e-5, 1e-3),
    torch.bfloat16: Tolerance(1e-5, 1.6e-2),
    torch.float32: Tolerance(1e-5, 1.3e-6),
    torch.float64: Tolerance(1e-7, 1e-7),
}
_ASPECTS: dict[str, Callable[[Tensor], object]] = {
    "device": lambda tensor: tensor.device,
    "layout": lambda tensor: tensor.layout,
    "stride": lambda tensor: tensor.stride() if tensor.layout is torch.strided else None,
    "is_coalesced": lambda tensor: tensor.is_coalesced() if tensor.is_sparse else None,
}


def _is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Number) or any(_is_array(leaf.value) for leaf in trees.leaves(value))


def _in_form_of(other: Any, value: Any) -> Any:
    """A list beside a tensor is a tensor, and a tensor of one element beside a number is a number."""
    if _is_array(other) and _is_sequence(value):
        dtype = as_comparable(other).dtype
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            converted = torch.as_tensor(value, dtype=dtype)
            return converted if is_inexact(dtype) or converted.tolist() == list(value) else torch.as_tensor(value)
    if _is_array(value) and isinstance(other, numbers.Number) and math.prod(value.shape) == 1:
        return value.reshape(())
    return value


@attrs.frozen(kw_only=True)
class Equality:
    #: In place of the dtype's default.
    asked: Tolerance | None
    at_least: Tolerance
    equal_nan: bool
    exact_dtype: bool
    #: Names of `_ASPECTS` in which tensors must agree.
    exact: Collection[str]

    def _allowance(self, expected: Tensor) -> Tolerance:
        default = Tolerance()
        if is_inexact(expected.dtype):
            rounding = Tolerance(rtol=relative_bound(expected.dtype))
            default = rounding.widened(_DEFAULTS.get(expected.dtype.to_real()))
        return (self.asked or default).widened(self.at_least)

    def _of_numbers(self, label: str, first: Any, second: Any) -> Iterator[str]:
        for aspect in self.exact if isinstance(first, Tensor) and isinstance(second, Tensor) else ():
            if (one := _ASPECTS[aspect](first)) != (other := _ASPECTS[aspect](second)):
                yield f"{label} differs in {aspect}: first {one}, second {other}"
                return
        actual, expected = observed(label, first), observed(label, second)
        if failure := difference(actual, expected, Fixed(self._allowance), _SIDES, self.exact_dtype):
            yield str(failure)
        values = [as_comparable(leaf.value) for leaf in trees.leaves(second)]
        if not self.equal_nan and any(isinstance(value, Tensor) and value.isnan().any() for value in values):
            yield f"{label} holds NaN, and equal_nan is False"

    def differences(self, first: Any, second: Any, label: str = "value") -> Iterator[str]:
        first = _in_form_of(second, first)
        second = _in_form_of(first, second)
        if _is_sequence(first) and _is_sequence(second):
            if len(first) != len(second):
                yield f"{label} differs in length: first {len(first)}, second {len(second)}"
            for index, (one, other) in enumerate(zip(first, second, strict=False)):
                yield from self.differences(one, other, f"{label}[{index}]")
        elif isinstance(first, Mapping) and isinstance(second, Mapping):
            if first.keys() != second.keys():
                yield f"{label} differs in structure: first has {list(first)}; second has {list(second)}"
            for key in filter(second.__contains__, first):
                yield from self.differences(first[key], second[key], f"{label}[{key!r}]")
        elif _is_numeric(first) or _is_numeric(second):
            yield from self._of_numbers(label, first, second)
        elif first != second:
            yield f"{label} differs: first {first!r}, second {second!r}"
