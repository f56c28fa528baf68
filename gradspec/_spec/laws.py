"""Relations between two ways of calling one module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from gradspec._core.errors import UsageError
from gradspec._spec import validation as v

_axis = v.must_be("an axis", v.is_int)
_function = v.must_be("a function", callable)
_argument = v.must_be("an argument's name or position", lambda value: isinstance(value, str) or v.is_int(value))


@attrs.frozen
class Causal:
    """No position of the output depends on a later position of the input."""

    dim: int = attrs.field(validator=_axis)
    input: str | int = attrs.field(default=0, validator=_argument)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Padding:
    """Neither the values at padded positions nor their number changes the real outputs, or the gradients from those."""

    mask: str | int = attrs.field(validator=_argument)
    dim: int = attrs.field(validator=_axis)
    real: bool = attrs.field(default=True, validator=v.boolean)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Incremental:
    """Any split of the sequence into steps gives forward's output."""

    step: Callable[..., Any] = attrs.field(validator=_function)
    dim: int = attrs.field(validator=_axis)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Law:
    """Two ways to use the module that must agree."""

    name: str = attrs.field(validator=v.must_be("a text", lambda value: isinstance(value, str) and bool(value.strip())))
    left: Callable[..., Any] = attrs.field(validator=_function)
    right: Callable[..., Any] = attrs.field(validator=_function)


AnyLaw = Causal | Padding | Incremental | Law
OneLaw = TypeVar("OneLaw", Causal, Padding, Incremental, Law)


def as_laws(given: AnyLaw | Iterable[AnyLaw]) -> tuple[AnyLaw, ...]:
    laws = v.as_tuple(given)
    for law in laws:
        if not isinstance(law, AnyLaw):
            raise UsageError(f"laws must be Causal, Padding, Incremental or Law records, not {law!r:.80}")
    for name, count in Counter(law.name for law in laws_of(Law, laws)).items():
        if count > 1:
            raise UsageError(f"{count} laws are named {name!r}")
    return laws


def laws_of(kind: type[OneLaw], laws: Iterable[AnyLaw]) -> list[OneLaw]:
    return [law for law in laws if isinstance(law, kind)]
