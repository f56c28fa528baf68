"""The result of one case."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs
import torch

from gradspec._core.faults import ErrorMap, Facts, Kind, Place
from gradspec._core.waivers import Waiver
from gradspec._spec.validation import as_tuple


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
#: The statuses of a case that ran and verified nothing.
UNVERIFIED = (Status.INCONCLUSIVE, Status.UNSUPPORTED)


@attrs.frozen(kw_only=True)
class OtherWarning:
    """A warning of a case after its first. Its fields mean the same as those of `Result`."""

    message: str
    kind: Kind | None = attrs.field(default=None, converter=attrs.converters.optional(Kind))
    tensor: str = ""
    place: Place | None = None
    suggestion: str = ""
    facts: Facts = attrs.Factory(Facts)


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
        place: The `file` and `line` to open, for every failure, error and warning. It also has the wrong `element`,
            `submodule`, `culprit` and `operator`, and the exact `source` line, as far as they are known.
        suggestion: The option of an entry that would declare this behaviour.
        traceback: That of the exception behind a failure.
        allowance_used: The worst error as a share of what was allowed. Above 1, the case fails.
        waivers: What the check excused or left out. Each has a `rule`, a `reason` and the `tensors` that it covers.
        required: Whether the check was named in `require`, so that it must verify the whole module.
        strict: Whether the run was strict, so that a warning fails it.
        facts: What identifies the failure on any seed: all wrong `tensors`, the `exception`, the statement that it
            was `raised_at`, and the root `cause` if the check names one.
        other_warnings: For a case with several warnings, those after the first. The fields above describe the first.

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
    waivers: tuple[Waiver, ...] = attrs.field(default=(), converter=as_tuple, repr=False)
    required: bool = attrs.field(default=False, repr=False)
    strict: bool = attrs.field(default=False, repr=False)
    facts: Facts = attrs.field(factory=Facts, repr=False)
    other_warnings: tuple[OtherWarning, ...] = attrs.field(default=(), converter=as_tuple, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the result leaves the run green.

        A failure or an error never does. A warning does not in a strict run. A required check must also verify the
        whole module, with no warning.
        """
        if self.status in RED:
            return False
        if self.status is Status.WARNING:
            return not (self.strict or self.required)
        return not misses_requirement(self)


def is_partial_pass(result: Result) -> bool:
    """Return whether the case passed, but left a part of the module unchecked."""
    return result.status is Status.PASSED and any(waiver.leaves_unchecked for waiver in result.waivers)


def misses_requirement(result: Result) -> bool:
    """Return whether the check is required, and verified nothing or only a part of the module in this case."""
    return result.required and (result.status in UNVERIFIED or is_partial_pass(result))


def split_warnings(result: Result) -> list[Result]:
    """Return a copy of the result for each of its warnings, since each can have a cause of its own."""
    if not result.other_warnings:
        return [result]
    later_text = "".join(f"\n{warning.message}" for warning in result.other_warnings)
    first = attrs.evolve(result, message=result.message.replace(later_text, ""), other_warnings=())
    copies = [first]
    for warning in result.other_warnings:
        copies.append(attrs.evolve(first, error_map=None, traceback="", **attrs.asdict(warning, recurse=False)))
    return copies


def tally(results: Iterable[Result]) -> dict[Status, int]:
    """Count the results by status, the most alarming status first."""
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status if counts[status]}


def held_to(required: Iterable[str], results: Sequence[Result]) -> list[Result]:
    """Apply `require` to the results of a whole run.

    A required check or group whose cases were all skipped has verified nothing, so those cases become inconclusive.
    """
    never_ran = set(required)
    for result in results:
        if result.status is not Status.SKIPPED:
            never_ran -= {result.check, result.group}
    judged = []
    for result in results:
        if result.check in never_ran or result.group in never_ran:
            message = f"every case is skipped: {result.message}"
            result = attrs.evolve(result, status=Status.INCONCLUSIVE, message=message, required=True)
        judged.append(result)
    return judged
