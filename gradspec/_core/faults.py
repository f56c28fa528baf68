"""Records that say what went wrong in a case, and where. Reports are rendered from them."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import attrs


def _frozen(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


class Kind(str, enum.Enum):
    """Why a case did not pass. A member equals its string."""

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
    """Where a bug is. A field that is not known is empty."""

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
    #: The file and line to open: those of `source`, or else those of the wrong class. The runner fills them in.
    file: str = ""
    line: int | None = None
    #: The qualified name of the wrong module's class, which tells classes of the same name apart.
    module_class: str = ""

    def lines(self) -> list[str]:
        """Return the lines that describe this place at the end of a failure's message."""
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


@attrs.frozen(kw_only=True)
class Facts:
    """What identifies a failure, whatever the seed, the line numbers and the wording of gradspec's message.

    Drafted rules match on these fields, and findings are grouped by them.
    """

    #: The labels of all wrong tensors, sorted.
    tensors: tuple[str, ...] = attrs.field(default=(), converter=_frozen)
    #: The type and the text of the exception behind the failure, with `#` in place of numbers and paths.
    exception: str = ""
    #: The user's statement that raised or crashed, as in "model.py, in forward: return x.view(-1)".
    raised_at: str = ""
    #: The root cause, if the check has named one.
    cause: str = ""


@attrs.frozen
class ErrorMap:
    """A picture of a tensor's errors. The last axis runs across. Each row is digits: 0 is right, 9 the worst."""

    label: str
    shape: tuple[int, ...] = attrs.field(converter=_frozen)
    rows: tuple[str, ...] = attrs.field(converter=_frozen)
    #: What the picture shows, if that is not where `label` is off.
    caption: str = ""
