"""The result of one case."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from gradspec._core.dtypes import as_dtypes, dtype_name
from gradspec._core.error_map import ErrorMap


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


_TEXTS = ("id", "check", "entry", "sample", "device", "dtype", "status", "message", "group", "again")


def to_json(result: Result) -> dict[str, Any]:
    return attrs.asdict(result) | {"dtype": dtype_name(result.dtype), "status": result.status.value}


def from_json(fields: dict[str, Any]) -> Result:
    """Fields that a later release may add are ignored."""
    known = {name: fields[name] for name in attrs.fields_dict(Result) if name in fields}
    for name in _TEXTS:
        if not isinstance(known.get(name, ""), str):
            raise TypeError(f"{name} must be text")
    known["dtype"], known["seconds"] = as_dtypes(fields["dtype"])[0], float(known.get("seconds", 0))
    if picture := known.get("error_map"):
        known["error_map"] = ErrorMap(picture["label"], tuple(picture["shape"]), tuple(picture["rows"]))
    return Result(**known)


def tally(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


def worst(results: Iterable[Result]) -> Status:
    return next(iter(tally(results)))
