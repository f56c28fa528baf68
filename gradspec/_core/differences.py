"""How two nested values differ: in structure, shape and dtype first, and then in their elements."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gradspec._core import trees
from gradspec._core.dtypes import at_precision, dtype_name, epsilon, is_inexact, widest
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._core.tensors import dense, index_label, peak, unravel
from gradspec._core.tolerances import Tolerance, same_algorithm

Sides = tuple[str, str]
Allowance = Callable[[Tensor], Tolerance]
_FEWEST_DIGITS = 4
_MOST_DIGITS = 17


@attrs.frozen
class Difference:
    """`allowance_used` is the worst error as a multiple of what its element was allowed."""

    label: str
    text: str
    kind: Kind = Kind.WRONG_VALUE
    element: tuple[int, ...] | None = None
    allowance_used: float | None = None

    def as_failure(self, *details: str) -> CheckFailed:
        failure = CheckFailed(self.text, *details, kind=self.kind, tensor=self.label)
        failure.locate(element=self.element)
        failure.allowance_used = self.allowance_used
        return failure


def number(value: complex, beside: complex | None = None) -> str:
    """A number in four digits, or in as many as tell it from `beside`."""
    if isinstance(value, int):
        return str(value)
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS):
        if beside is None or f"{value:.{digits}g}" != f"{beside:.{digits}g}":
            return f"{value + 0:.{digits}g}"
    return f"{value + 0:.{_FEWEST_DIGITS}g}"


def signed_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """In 64 bits. Equal infinities and NaN beside NaN give zero; NaN beside a number gives infinity."""
    common = torch.promote_types(actual.dtype, expected.dtype)
    wide = widest(common) if is_inexact(common) else torch.float64
    errors = actual.to(wide) - expected.to(wide)
    if not is_inexact(common):  # Large integers that differ can be one float64.
        return errors.masked_fill_((errors == 0) & (actual != expected), 1.0)
    if math.isfinite(peak(errors)):
        return errors
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.masked_fill_(~errors.isfinite(), torch.inf).masked_fill_(same, 0.0)


def allowed_errors(expected: Tensor, tolerance: Tolerance) -> Tensor:
    sizes = expected.to(widest(expected.dtype) if is_inexact(expected.dtype) else torch.float64).abs()
    return sizes.nan_to_num_(0.0, 0.0).mul_(tolerance.rtol).add_(tolerance.atol)


def allowance_used(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> float:
    """The worst error as a multiple of what its element is allowed. Above 1, the two differ."""
    if not expected.numel() or (actual.dtype == expected.dtype and torch.equal(actual, expected)):
        return 0.0
    shares = signed_errors(actual, expected).abs() / allowed_errors(expected, tolerance)
    return shares.nan_to_num_(0.0, torch.inf).max().item()


def tensor_difference(
    label: str, actual: Tensor, expected: Tensor, tolerance: Tolerance, sides: Sides
) -> Difference | None:
    """Describes the worst element outside the tolerance. Shapes must already agree."""
    used = allowance_used(actual, expected, tolerance)
    if used <= 1:
        return None
    errors = signed_errors(actual, expected).abs()
    allowed = allowed_errors(expected, tolerance)
    wrong = errors > allowed
    at = int(errors.masked_fill(~wrong, -1).argmax())
    got = actual.reshape(-1)[at].item()
    wanted = expected.reshape(-1)[at].item()
    place = f"worst at {index_label(at, actual.shape)}, " if actual.dim() else ""
    text = (
        f"{label} differs: {place}{sides[0]} {number(got, wanted)}, {sides[1]} {number(wanted, got)} "
        f"(allowed {allowed.reshape(-1)[at].item():.2g}; {int(wrong.sum())} of {wrong.numel()} elements)"
    )
    return Difference(label, text, element=unravel(at, actual.shape), allowance_used=used)


def as_comparable(value: Any) -> Any:
    """Numbers and arrays as dense tensors on the CPU; anything else as it is."""
    if isinstance(value, Tensor):
        return dense(value.detach() if value.requires_grad else value).cpu()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    if isinstance(value, (float, complex)):
        return torch.tensor(value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64)
    if type(value) in (int, bool) and abs(value) < 2**63:
        return torch.tensor(value)
    return value


def _has_own_equality(value: object) -> bool:
    return isinstance(value, trees.ATOMS) or any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def form_difference(label: str, actual: Any, expected: Any, sides: Sides, exact_dtype: bool) -> Difference | None:
    """Any difference between two leaves, other than in the elements of tensors."""

    def differs(aspect: str, first: object, second: object) -> Difference:
        kind = Kind.WRONG_STRUCTURE if aspect else Kind.WRONG_VALUE
        return Difference(label, f"{label} differs{aspect}: {sides[0]} {first}, {sides[1]} {second}", kind)

    got = as_comparable(actual)
    wanted = as_comparable(expected)
    if isinstance(got, Tensor) != isinstance(wanted, Tensor):
        return differs(" in type", type(actual).__name__, type(expected).__name__)
    if not isinstance(got, Tensor):
        is_opaque = type(got) is type(wanted) and not _has_own_equality(got)
        return None if is_opaque or np.all(got == wanted) else differs("", repr(actual), repr(expected))
    if got.shape != wanted.shape:
        return differs(" in shape", tuple(got.shape), tuple(wanted.shape))
    have_dtypes = not isinstance(actual, numbers.Number) and not isinstance(expected, numbers.Number)
    if exact_dtype and have_dtypes and got.dtype != wanted.dtype:
        return differs(" in dtype", dtype_name(got.dtype), dtype_name(wanted.dtype))
    return None


def structure_difference(root: str, got: Iterable[str], wanted: Iterable[str], sides: Sides) -> Difference:
    first = ", ".join(got) or "nothing"
    second = ", ".join(wanted) or "nothing"
    text = f"{root} differs in structure: {sides[0]} has {first}; {sides[1]} has {second}"
    return Difference(root, text, Kind.WRONG_STRUCTURE)


def _leaf_difference(
    label: str, actual: Any, expected: Any, allowance: Allowance, sides: Sides, exact_dtype: bool
) -> Difference | None:
    if found := form_difference(label, actual, expected, sides, exact_dtype):
        return found
    got = as_comparable(actual)
    wanted = as_comparable(expected)
    if not isinstance(wanted, Tensor):
        return None
    coarser = max(wanted.dtype, got.dtype, key=epsilon)
    return tensor_difference(label, got, wanted, allowance(wanted.to(at_precision(wanted.dtype, coarser))), sides)


def differences(
    actual: Any,
    expected: Any,
    root: str,
    allowance: Allowance = same_algorithm,
    sides: Sides = ("actual", "expected"),
    exact_dtype: bool = True,
) -> Iterator[Difference]:
    """Each part of `actual` that is not as in `expected`."""
    got = {leaf.path: leaf for leaf in trees.leaves(actual, root)}
    wanted = {leaf.path: leaf for leaf in trees.leaves(expected, root)}
    if got.keys() != wanted.keys():
        labels = [[leaf.label for leaf in side.values()] for side in (got, wanted)]
        yield structure_difference(root, labels[0], labels[1], sides)
        return
    for path, leaf in wanted.items():
        if found := _leaf_difference(leaf.label, got[path].value, leaf.value, allowance, sides, exact_dtype):
            yield found
