"""The result of one case."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs
import torch

from gradspec._core.faults import ErrorMap, Kind, Place
from gradspec._core.waivers import Waiver


class Status(str, enum.Enum):
    """The verdict of a case. It equals its string, and the members go from the most to the least alarming.

    Examples:
        >>> Status.PASSED == "passed"
        True
    """

    ERROR = "error"
    FAILED = "failed"
    WARNING = "warning"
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
    """The verdict of one check on one sample, device, dtype and mode.

    Attributes:
        id: `test_<check>_<entry>[_train_mode or _eval_mode]_<device>_<dtype>[<sample>]`.
        check: The check's name.
        entry: The entry's name.
        sample: The sample's name.
        device: The device's name.
        dtype: The case's dtype.
        training: The mode.
        status: The verdict.
        message: The cause of a failure, the reason for another status, or notes on a pass.
        group: The check's group.
        again: A command that runs the case alone, if one is known.
        seconds: How long it took.
        error_map: A coarse picture of where the tensor is wrong.
        kind: Why it did not pass, such as "wrong_gradient", "exception", "crash" or "refusal".
        tensor: The label of the wrong tensor.
        place: Its `element`, `submodule`, `culprit`, `operator` and `source` line, as far as they are known.
        suggestion: The option of an entry that would declare this behaviour.
        traceback: That of the exception behind a failure.
        allowance_used: The worst error as a share of what was allowed. Above 1, the case fails.
        waivers: What the check excused or left out. Each has a `rule`, a `reason` and the `tensors` that it covers.
        required: Whether the run demanded a proof of this check.

    Examples:
        >>> (result,) = run(FunctionInfo(torch.detach, inputs=randn(3)), checks="grad", devices="cpu").results
        >>> result.status, str(result.kind)
        ('failed', 'missing_gradient')
    """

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
    waivers: tuple[Waiver, ...] = attrs.field(default=(), converter=tuple, repr=False)
    required: bool = attrs.field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        """False if it failed, is an error, or proves nothing although its check is required to."""
        return self.status not in RED and not (self.required and self.status in UNPROVED)


def tally(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


def held_to(required: Iterable[str], results: Sequence[Result]) -> list[Result]:
    """The results of a whole run. Where every case of a required check or group is skipped, they are inconclusive."""
    idle = set(required) - {name for each in results if each.status != "skipped" for name in (each.check, each.group)}
    return [
        attrs.evolve(each, status=Status.INCONCLUSIVE, message=f"every case is skipped: {each.message}", required=True)
        if each.check in idle or each.group in idle
        else each
        for each in results
    ]
