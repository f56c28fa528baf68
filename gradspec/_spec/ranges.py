"""Ranges that stand in for sizes and options in a short-form entry, for `gradspec explore` to search."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._spec.validation import is_int

Assignment = Mapping["Range", Any]


class Varying:
    """A range, or a sum or product of ranges and numbers such as `heads * width`."""

    def ranges(self) -> Iterator[Range]:
        """Yield the ranges that this is made of."""
        raise NotImplementedError

    def value(self, assignment: Assignment) -> Any:
        """Return the value that this has once each range has one."""
        raise NotImplementedError

    def __add__(self, other: Varying | int) -> Varying:
        return _Combined(operator.add, self, other)

    def __mul__(self, other: Varying | int) -> Varying:
        return _Combined(operator.mul, self, other)

    __radd__ = __add__
    __rmul__ = __mul__


@attrs.frozen(eq=False)
class Range(Varying):
    """Values to choose from, the simplest first. Ranges with the same name take the same value."""

    values: Sequence[Any]
    name: str | None = None

    def ranges(self) -> Iterator[Range]:
        yield self

    def value(self, assignment: Assignment) -> Any:
        return assignment[self]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Range) and self.name is not None and self.name == other.name)

    def __hash__(self) -> int:
        return id(self) if self.name is None else hash(self.name)


@attrs.frozen(eq=False)
class _Combined(Varying):
    combine: Callable[[Any, Any], Any]
    first: Varying
    second: Varying | int

    def ranges(self) -> Iterator[Range]:
        yield from self.first.ranges()
        if isinstance(self.second, Varying):
            yield from self.second.ranges()

    def value(self, assignment: Assignment) -> Any:
        return self.combine(self.first.value(assignment), resolved(self.second, assignment))


def resolved(thing: Any, assignment: Assignment) -> Any:
    """Return the value of a range. Anything else is returned as it is."""
    return thing.value(assignment) if isinstance(thing, Varying) else thing


def between(low: int, high: int, name: str | None = None) -> Range:
    """A whole number that `gradspec explore` varies. Ranges can be added and multiplied.

    Args:
        low: The least value.
        high: The greatest, which an ordinary run uses.
        name: Ranges with one name take one value, as does one range used twice.

    Examples:
        >>> width = between(1, 8)
        >>> ModuleInfo(nn.Linear, init=(width, 2 * width), inputs=randn(3, width))
        ModuleInfo(nn_Linear)
    """
    if not (is_int(low) and is_int(high) and low <= high):
        raise UsageError(f"between takes whole numbers in order, not {low!r} and {high!r}; for others use one_of")
    return Range(range(low, high + 1), name)


def one_of(*values: Any, name: str | None = None) -> Range:
    """Any of some values, which `gradspec explore` varies.

    Args:
        *values: The simplest first. An ordinary run uses the last.
        name: Ranges with one name take one value.

    Examples:
        >>> ModuleInfo(nn.GELU, init=one_of("none", "tanh"), inputs=randn(3))
        ModuleInfo(nn_GELU)
    """
    if not values:
        raise UsageError("one_of needs at least one value")
    return Range(values, name)
