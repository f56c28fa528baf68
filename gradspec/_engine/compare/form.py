"""Differences between two observations other than in the elements of tensors: structure, type, shape and dtype."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from torch import Tensor

from gradspec._core import trees
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_comparable
from gradspec._engine.observation import OUTPUT, Observation

Sides = tuple[str, str]


def _has_own_equality(value: object) -> bool:
    return isinstance(value, trees.ATOMS) or any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _difference(actual: Any, expected: Any, exact_dtype: bool) -> tuple[str, object, object] | None:
    """The aspect in which two leaves differ, and what each has."""
    got = as_comparable(actual)
    wanted = as_comparable(expected)
    if isinstance(got, Tensor) != isinstance(wanted, Tensor):
        return " in type", type(actual).__name__, type(expected).__name__
    if not isinstance(got, Tensor):
        is_opaque = type(got) is type(wanted) and not _has_own_equality(got)
        return None if is_opaque or np.all(got == wanted) else ("", repr(actual), repr(expected))
    if got.shape != wanted.shape:
        return " in shape", tuple(got.shape), tuple(wanted.shape)
    have_dtypes = not isinstance(actual, numbers.Number) and not isinstance(expected, numbers.Number)
    if exact_dtype and have_dtypes and got.dtype != wanted.dtype:
        return " in dtype", dtype_name(got.dtype), dtype_name(wanted.dtype)
    return None


def require_same_form(actual: Observation, expected: Observation, sides: Sides, exact_dtype: bool = True) -> None:
    """Fails unless `actual` has each part of `expected`, of the same type, shape and dtype."""
    outputs = [side.of_kind(OUTPUT) for side in (actual, expected)]
    if outputs[1] and outputs[0].keys() != outputs[1].keys():
        got, wanted = (", ".join(part.label for part in side.values()) or "nothing" for side in outputs)
        text = f"{expected.name} differs in structure: {sides[0]} has {got}; {sides[1]} has {wanted}"
        raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=expected.name)
    for key, (label, value) in expected.parts.items():
        if key not in actual.parts:
            text = f"{label} is missing: only {sides[1]} has it, and {sides[0]} does not"
            raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=label)
        if found := _difference(actual.parts[key].value, value, exact_dtype):
            aspect, first, second = found
            text = f"{label} differs{aspect}: {sides[0]} {first}, {sides[1]} {second}"
            raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE if aspect else Kind.WRONG_VALUE, tensor=label)
