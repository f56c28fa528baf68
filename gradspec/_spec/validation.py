"""Converters and validators that the records share."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import attrs

from gradspec._core.errors import UsageError

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]


def as_tuple(given: Any) -> tuple[Any, ...]:
    """One thing or several, so that a forgotten comma does no harm."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def must_be(wanted: str, holds: Callable[[Any], bool]) -> Validator:
    def validate(_record: Any, field: attrs.Attribute[Any], value: Any) -> None:
        if not holds(value):
            raise UsageError(f"{field.alias} must be {wanted}, not {value!r:.80}")

    return validate


def among(choices: Collection[Any]) -> Validator:
    return must_be(f"one of {', '.join(map(repr, choices))}", lambda value: value in list(choices))


def each_a(kind: type, wanted: str) -> Validator:
    return must_be(wanted, lambda items: all(isinstance(item, kind) for item in items))


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_exception_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def is_pattern(value: object) -> bool:
    try:
        re.compile(value)  # type: ignore[call-overload]
    except (re.error, TypeError):
        return False
    return True


pattern = must_be("a regular expression", is_pattern)
exception_types = must_be("exception classes", lambda kinds: all(map(is_exception_type, kinds)))
boolean = must_be("True or False", lambda value: isinstance(value, bool))
optional_boolean = must_be("True, False or None", lambda value: value is None or isinstance(value, bool))
optional_selector = must_be(
    "a name or a position", lambda value: value is None or isinstance(value, str) or is_int(value)
)
optional_callable = must_be("a function", lambda value: value is None or callable(value))
non_negative = must_be("a number, 0 or more", lambda value: isinstance(value, (int, float)) and value >= 0)
explanation = must_be("a text that says why", lambda value: isinstance(value, str) and bool(value.strip()))
names = each_a(str, "a name or several")
