"""The result of one case."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable

import attrs
import torch

from gradspec._core.faults import ErrorMap, Kind, Place


class Status(str, enum.Enum):
    """Equal to its string. From the most to the least alarming."""

    ERROR = "error"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    XFAILED = "xfailed"
    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


RED = (Status.ERROR, Status.FAILED)
UNPROVED = (Status.INCONCLUSIVE, Status.UNSUPPORTED)


@attrs.frozen(kw_only=True)
class Result:
    """One check on one sample, device, dtype and mode. `again` is a command that runs it alone, if one is known."""

    id: str
    check: str
    entry: str
    sample: str
    device: str
    dtype: torch.dtype
    training: bool
    status: Status = attrs.field(converter=Status)
    message: str = ""
    group: str = attrs.field(default="", repr=False)
    again: str = attrs.field(default="", repr=False, eq=False)
    seconds: float = attrs.field(default=0.0, repr=False, eq=False)
    error_map: ErrorMap | None = attrs.field(default=None, repr=False)
    kind: Kind | None = attrs.field(default=None, converter=attrs.converters.optional(Kind), repr=False)
    tensor: str = attrs.field(default="", repr=False)
    place: Place | None = attrs.field(default=None, repr=False)
    suggestion: str = attrs.field(default="", repr=False)
    traceback: str = attrs.field(default="", repr=False, eq=False)
    allowance_used: float | None = attrs.field(default=None, repr=False, eq=False)
    required: bool = attrs.field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        """False if it failed, is an error, or proves nothing although its check is required to."""
        return self.status not in RED and not (self.required and self.status in UNPROVED)


def tally(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


def worst(results: Iterable[Result]) -> Status:
    return next(iter(tally(results)))
