"""How a case ended, as data. With the case's address, that makes a result."""

from __future__ import annotations

import traceback

import attrs

from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    NoResult,
    NotApplicable,
    NoVerdict,
    Unsupported,
    UsageError,
    describe,
)
from gradspec._core.faults import ErrorMap, Kind, Place
from gradspec._core.waivers import Waiver
from gradspec._engine.evidence import Evidence
from gradspec._report import wording
from gradspec._report.results import Result, Status
from gradspec._run.cases import PlannedCase
from gradspec._run.plan import Options
from gradspec._spec.rules import Rule
from gradspec._workers.post_mortem import Crashed


def _traceback_of(error: BaseException | None) -> str:
    return "" if error is None else "".join(traceback.format_exception(error))


@attrs.frozen
class Outcome:
    """`Result` describes the fields."""

    status: Status
    message: str
    kind: Kind | None = None
    tensor: str = ""
    place: Place | None = None
    suggestion: str = ""
    traceback: str = ""
    allowance_used: float | None = None
    error_map: ErrorMap | None = None
    waivers: tuple[Waiver, ...] = ()

    @classmethod
    def of_pass(cls, evidence: Evidence) -> Outcome:
        notes = "\n".join(evidence.notes)
        return cls(Status.PASSED, notes, allowance_used=evidence.allowance_used, waivers=tuple(evidence.waivers))

    @classmethod
    def of_warnings(cls, evidence: Evidence) -> Outcome:
        """The outcome of a case that warned and did not fail. The first warning gives its kind and place."""
        return attrs.evolve(
            cls.of_failure(evidence.warnings[0]),
            status=Status.WARNING,
            message="\n".join(map(str, evidence.warnings)),
            waivers=tuple(evidence.waivers),
        )

    @classmethod
    def of_failure(cls, failure: CheckFailed, expected_by: Rule | None = None) -> Outcome:
        outcome = cls(
            Status.FAILED,
            str(failure),
            failure.kind,
            failure.tensor,
            None if failure.place == Place() else failure.place,
            allowance_used=failure.allowance_used,
            error_map=failure.error_map,
        )
        if expected_by is not None:
            return attrs.evolve(outcome, status=Status.XFAILED, message=f"{expected_by.reason}\n{failure}")
        return attrs.evolve(outcome, suggestion=failure.suggestion, traceback=_traceback_of(failure.__cause__))

    @classmethod
    def of_no_verdict(cls, reason: NoVerdict) -> Outcome:
        statuses = {Inconclusive: Status.INCONCLUSIVE, Unsupported: Status.UNSUPPORTED, NotApplicable: Status.SKIPPED}
        status = next(status for kind, status in statuses.items() if isinstance(reason, kind))
        return cls(status, str(reason), reason.kind)

    @classmethod
    def of_error(cls, error: BaseException) -> Outcome:
        if isinstance(error, Crashed):
            return cls(Status.ERROR, str(error), error.kind)
        if isinstance(error, NoResult):
            return cls(Status.ERROR, str(error), error.kind, traceback=_traceback_of(error.__cause__))
        if isinstance(error, UsageError):
            return cls(Status.ERROR, str(error), Kind.BAD_ENTRY, traceback=_traceback_of(error.__cause__))
        message = f"the case ended with {describe(error)}"
        return cls(Status.ERROR, message, Kind.EXCEPTION, traceback=_traceback_of(error))


def result_of(case: PlannedCase, options: Options, outcome: Outcome, seconds: float = 0.0) -> Result:
    test = case.test
    again = ""
    required = options.requires(test.check)
    is_quiet = outcome.status in (Status.PASSED, Status.SKIPPED) or (
        outcome.status is Status.UNSUPPORTED and not required
    )
    if options.command and not is_quiet:
        again = wording.command([*options.command, "--case", case.id, "--seed", str(options.seed)])
    return Result(
        id=case.id,
        check=test.check.name,
        group=test.check.group,
        entry=test.entry.name,
        sample=case.sample,
        device=test.device,
        dtype=test.dtype,
        training=test.training,
        again=again,
        required=required,
        seconds=round(seconds, 4),
        **attrs.asdict(outcome, recurse=False),
    )
