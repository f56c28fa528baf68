"""What kind of fault a case met, and where. Reports make their text from these records."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import attrs


def _frozen(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


class Kind(str, enum.Enum):
    """Why a case did not pass. Equal to its string."""

    WRONG_VALUE = "wrong_value"
    WRONG_GRADIENT = "wrong_gradient"
    MISSING_GRADIENT = "missing_gradient"
    WRONG_STRUCTURE = "wrong_structure"
    NOT_FINITE = "not_finite"
    EXCEPTION = "exception"
    BROKEN_CONTRACT = "broken_contract"
    BROKEN_CLAIM = "broken_claim"
    RECOMPILATION = "recompilation"
    UNEXPECTED_PASS = "unexpected_pass"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    INTERNAL = "internal"
    BAD_ENTRY = "bad_entry"
    REFUSAL = "refusal"
    UNDECIDED = "undecided"
    NOTHING_COMPARED = "nothing_compared"
    NOT_APPLICABLE = "not_applicable"
    RULE = "rule"

    def __str__(self) -> str:
        return self.value


@attrs.frozen(kw_only=True)
class Place:
    """Where a fault lies, as far as that is known."""

    #: The index of the worst element of the wrong tensor.
    element: tuple[int, ...] | None = attrs.field(default=None, converter=attrs.converters.optional(_frozen))
    #: The path of the first submodule that is wrong.
    submodule: str = ""
    #: The class of that submodule, or the autograd Function in it that is wrong.
    culprit: str = ""
    #: The first operator that is wrong, with its arguments.
    operator: str = ""
    #: The user's line, as `file:number`.
    source: str = ""

    def lines(self) -> list[str]:
        lines = []
        if self.submodule:
            lines.append(f"first wrong in submodule {self.submodule!r} ({self.culprit})")
        elif self.culprit:
            lines.append(f"first wrong in {self.culprit}")
        if self.operator:
            lines.append(f"operator: {self.operator}")
        if self.source:
            lines.append(f"at {self.source}")
        return lines


@attrs.frozen
class ErrorMap:
    """A picture of a tensor's errors. The last axis runs across. Each row is digits: 0 is right, 9 the worst."""

    label: str
    shape: tuple[int, ...] = attrs.field(converter=_frozen)
    rows: tuple[str, ...] = attrs.field(converter=_frozen)
    #: What the picture shows, if that is not where `label` is off.
    caption: str = ""
