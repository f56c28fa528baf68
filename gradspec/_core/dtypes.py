"""Names, families and widths of dtypes."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from gradspec._core.errors import UsageError, unknown

Dtypes = tuple[torch.dtype, ...]
_BY_NAME = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_BY_NAME |= {f"{short}{bits}": _BY_NAME[f"float{bits}"] for short in ("fp", "f") for bits in (16, 32, 64)}
_BY_NAME["bf16"] = torch.bfloat16


def floating_types() -> Dtypes:
    """float32 and float64.

    Examples:
        >>> floating_types()
        (torch.float32, torch.float64)
    """
    return torch.float32, torch.float64


def floating_types_and(*extra: torch.dtype) -> Dtypes:
    """float32, float64 and more.

    Args:
        *extra: The further dtypes.

    Examples:
        >>> floating_types_and(torch.bfloat16)
        (torch.float32, torch.float64, torch.bfloat16)
    """
    return as_dtypes((*floating_types(), *extra))


def floating_types_and_half() -> Dtypes:
    """float32, float64 and float16.

    Examples:
        >>> floating_types_and_half()
        (torch.float32, torch.float64, torch.float16)
    """
    return floating_types_and(torch.float16)


def complex_types() -> Dtypes:
    """complex64 and complex128.

    Examples:
        >>> complex_types()
        (torch.complex64, torch.complex128)
    """
    return torch.complex64, torch.complex128


def floating_and_complex_types() -> Dtypes:
    """float32, float64, complex64 and complex128.

    Examples:
        >>> len(floating_and_complex_types())
        4
    """
    return floating_types_and(*complex_types())


def floating_and_complex_types_and(*extra: torch.dtype) -> Dtypes:
    """float32, float64, complex64, complex128 and more.

    Args:
        *extra: The further dtypes.

    Examples:
        >>> floating_and_complex_types_and(torch.float16)[-1]
        torch.float16
    """
    return floating_types_and(*complex_types(), *extra)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtypes(given: object) -> Dtypes:
    """Dtypes from one or several dtypes or names, each once. A set has no order, so it is sorted."""
    if isinstance(given, (set, frozenset)):
        given = sorted(given, key=str)
    found = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        dtype = _BY_NAME.get(item.strip().lower().removeprefix("torch.")) if isinstance(item, str) else item
        if not isinstance(dtype, torch.dtype):
            raise UsageError(unknown("dtype", item, [name for name in _BY_NAME if name[0] in "bcfhdi"]))
        found.append(dtype)
    return tuple(dict.fromkeys(found))


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@functools.cache
def is_inexact(dtype: torch.dtype) -> bool:
    """float8 does not count. Like an integer it holds quantised values, which are not cast, moved or differentiated."""
    return (dtype.is_floating_point or dtype.is_complex) and not is_float8(dtype)


@functools.cache
def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if is_inexact(dtype) else 0.0


def is_half(dtype: torch.dtype) -> bool:
    """Whether it is coarser than float32."""
    return epsilon(dtype) > epsilon(torch.float32)


def is_double(dtype: torch.dtype) -> bool:
    return epsilon(dtype) == epsilon(torch.float64)


def at_precision(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """`dtype` at the width of `precision`: real stays real, complex stays complex, integers stay."""
    if not (is_inexact(dtype) and is_inexact(precision)):
        return dtype
    if dtype.is_complex and precision.is_complex:
        return precision
    real = precision.to_real()
    if dtype.is_complex:
        return torch.complex128 if real == torch.float64 else torch.complex64
    return real


def widest(dtype: torch.dtype) -> torch.dtype:
    return at_precision(dtype, torch.float64)
