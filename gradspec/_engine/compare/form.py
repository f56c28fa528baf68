"""Differences between two observations other than in the elements of tensors: structure, type, shape and dtype."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradspec._core import trees
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_comparable
from gradspec._engine.observation import OUTPUT, Key, Observation

#: What a message calls the actual and the expected side.
Sides = tuple[str, str]


class _Difference(NamedTuple):
    """How two values differ, and what each has."""

    #: Such as " in shape". It is empty if the values themselves differ.
    aspect: str
    actual: object
    expected: object


def _has_own_equality(value: object) -> bool:
    """Whether `==` compares more than the identity of two such objects."""
    return isinstance(value, trees.ATOMS) or any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _difference(actual: Any, expected: Any, exact_dtype: bool) -> _Difference | None:
    """Returns how two values differ, leaving out the elements of tensors."""
    got = as_comparable(actual)
    wanted = as_comparable(expected)
    if isinstance(got, Tensor) != isinstance(wanted, Tensor):
        return _Difference(" in type", type(actual).__name__, type(expected).__name__)
    if not isinstance(got, Tensor):
        is_opaque = type(got) is type(wanted) and not _has_own_equality(got)
        if is_opaque or np.all(got == wanted):
            return None
        return _Difference("", repr(actual), repr(expected))
    if got.shape != wanted.shape:
        return _Difference(" in shape", tuple(got.shape), tuple(wanted.shape))
    if exact_dtype and got.dtype != wanted.dtype:
        is_python_number = isinstance(actual, numbers.Number) or isinstance(expected, numbers.Number)
        if not is_python_number:
            return _Difference(" in dtype", dtype_name(got.dtype), dtype_name(wanted.dtype))
    return None


def _require_same_outputs(actual: Observation, expected: Observation, sides: Sides) -> None:
    """Fails unless the two results are containers of the same structure."""
    got = actual.of_kind(OUTPUT)
    wanted = expected.of_kind(OUTPUT)
    if wanted and got.keys() != wanted.keys():
        got_labels = ", ".join(part.label for part in got.values()) or "nothing"
        wanted_labels = ", ".join(part.label for part in wanted.values())
        text = f"{expected.name} differs in structure: {sides[0]} has {got_labels}; {sides[1]} has {wanted_labels}"
        raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=expected.name)


def _failure_of_part(
    key: Key, actual: Observation, expected: Observation, sides: Sides, exact_dtype: bool
) -> CheckFailed | None:
    """Returns the failure if `actual` lacks this part, or has it in another form."""
    label, value = expected.parts[key]
    if key not in actual.parts:
        text = f"{label} is missing: only {sides[1]} has it, and {sides[0]} does not"
        return CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=label)
    found = _difference(actual.parts[key].value, value, exact_dtype)
    if found is None:
        return None
    text = f"{label} differs{found.aspect}: {sides[0]} {found.actual}, {sides[1]} {found.expected}"
    return CheckFailed(text, kind=Kind.WRONG_STRUCTURE if found.aspect else Kind.WRONG_VALUE, tensor=label)


def require_same_form(actual: Observation, expected: Observation, sides: Sides, exact_dtype: bool = True) -> None:
    """Fails unless `actual` has each part of `expected`, of the same type, shape and dtype."""
    _require_same_outputs(actual, expected, sides)
    found = (_failure_of_part(key, actual, expected, sides, exact_dtype) for key in expected.parts)
    failures = [failure for failure in found if failure is not None]
    if failures:
        failures[0].tensors = tuple(failure.tensor for failure in failures)
        raise failures[0]
