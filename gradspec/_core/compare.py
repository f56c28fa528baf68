"""Comparison of nested values: structure, shape and dtype first, then elements."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gradspec._core import trees
from gradspec._core.dtypes import dtype_name, epsilon, is_inexact, widest
from gradspec._core.tensors import dense, index_label, largest

Sides = tuple[str, str]


@attrs.frozen
class Tolerance:
    """Allows `atol + rtol * |expected|` for each element."""

    atol: float = 0.0
    rtol: float = 0.0

    def widened(self, other: Tolerance | None) -> Tolerance:
        return self if other is None else Tolerance(max(self.atol, other.atol), max(self.rtol, other.rtol))


Allowance = Callable[[str, Tensor], Tolerance]


def relative_bound(dtype: torch.dtype) -> float:
    """How far two correct programs may be apart in this dtype, as a share of the tensor's scale."""
    eps = epsilon(dtype)
    if eps > 1e-4:
        return 2 * eps
    return 64 * eps if eps > 1e-10 or eps == 0 else 1e-9


def scale_of(tensor: Tensor) -> float:
    """The largest magnitude, leaving out mask values such as -1e9, which would excuse any error."""
    top = largest(tensor)
    if top < 9e3 or tensor.is_complex():
        return top
    return largest(tensor[tensor > -top / 2]) or top


def default_tolerance(_label: str, expected: Tensor) -> Tolerance:
    bound = relative_bound(expected.dtype)
    return Tolerance(bound * scale_of(expected), bound)


def number(value: complex, beside: complex | None = None) -> str:
    """A number in four digits, or in as many as tell it from `beside`."""
    if isinstance(value, int):
        return str(value)
    digits = next((n for n in range(4, 17) if beside is None or f"{value:.{n}g}" != f"{beside:.{n}g}"), 4)
    return f"{value + 0:.{digits}g}"


def tensor_difference(label: str, actual: Tensor, expected: Tensor, tolerance: Tolerance, sides: Sides) -> str | None:
    """Describes the worst element outside the tolerance. Shapes must already agree."""
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return None
    common = torch.promote_types(actual.dtype, expected.dtype)
    wide = widest(common) if is_inexact(common) else torch.float64
    got, wanted = actual.to(wide), expected.to(wide)
    same = (actual == expected) | (got.isnan() & wanted.isnan())
    gap = (got - wanted).abs().nan_to_num(torch.inf, torch.inf)
    allowed = tolerance.atol + tolerance.rtol * wanted.abs().nan_to_num(0.0, 0.0)
    wrong = ~same & ((gap > allowed) | (allowed == 0))
    if not wrong.any():
        return None
    at = int(gap.masked_fill(~wrong, -1).argmax())
    first, second = actual.reshape(-1)[at].item(), expected.reshape(-1)[at].item()
    place = f"worst at {index_label(at, actual.shape)}, " if actual.dim() else ""
    return (
        f"{label} differs: {place}{sides[0]} {number(first, second)}, {sides[1]} {number(second, first)} "
        f"(allowed {allowed.reshape(-1)[at].item():.2g}; {int(wrong.sum())} of {wrong.numel()} elements)"
    )


def _comparable(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    if isinstance(value, (float, complex)):
        return torch.tensor(value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64)
    return dense(value.detach()).cpu() if isinstance(value, Tensor) else value


def leaf_difference(
    label: str, actual: Any, expected: Any, allowance: Allowance, sides: Sides, exact_dtype: bool
) -> str | None:
    def differs(what: str, first: object, second: object) -> str:
        return f"{label} differs{what}: {sides[0]} {first}, {sides[1]} {second}"

    got, wanted = _comparable(actual), _comparable(expected)
    if isinstance(actual, numbers.Number) or isinstance(expected, numbers.Number):
        exact_dtype = False  # A Python number has no dtype to hold against the other side.
        got, wanted = (torch.tensor(side) if isinstance(side, int) else side for side in (got, wanted))
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        if isinstance(got, Tensor) or isinstance(wanted, Tensor):
            return differs(" in type", type(actual).__name__, type(expected).__name__)
        compared_by_identity = type(got) is type(wanted) and not isinstance(got, trees.ATOMS)
        if compared_by_identity and "__eq__" not in {name for base in type(got).__mro__[:-1] for name in vars(base)}:
            return None
        return None if np.all(got == wanted) else differs("", repr(actual), repr(expected))
    if got.shape != wanted.shape:
        return differs(" in shape", tuple(got.shape), tuple(wanted.shape))
    if exact_dtype and got.dtype != wanted.dtype:
        return differs(" in dtype", dtype_name(got.dtype), dtype_name(wanted.dtype))
    if got.dtype == wanted.dtype and torch.equal(got, wanted):
        return None
    coarser = max(wanted.dtype, got.dtype, key=epsilon)
    judged_as = wanted.to(coarser) if got.is_complex() == wanted.is_complex() else wanted
    return tensor_difference(label, got, wanted, allowance(label, judged_as), sides)


def differences(
    actual: Any,
    expected: Any,
    root: str,
    allowance: Allowance = default_tolerance,
    sides: Sides = ("actual", "expected"),
    exact_dtype: bool = True,
) -> Iterator[str]:
    """One line for each part of `actual` that is not as in `expected`."""
    got = {leaf.path: leaf for leaf in trees.leaves(actual, root)}
    wanted = {leaf.path: leaf for leaf in trees.leaves(expected, root)}
    if got.keys() != wanted.keys():
        first, second = (", ".join(leaf.label for leaf in side.values()) or "nothing" for side in (got, wanted))
        yield f"{root} differs in structure: {sides[0]} has {first}; {sides[1]} has {second}"
        return
    for path, leaf in wanted.items():
        if found := leaf_difference(leaf.label, got[path].value, leaf.value, allowance, sides, exact_dtype):
            yield found
