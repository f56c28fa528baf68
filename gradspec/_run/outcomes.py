"""The outcome of a case, which says how it ended, and the result that is made from an outcome and its case."""

from __future__ import annotations

import traceback
from collections.abc import Sequence

import attrs

from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    NoResult,
    NotApplicable,
    NoVerdict,
    Unavailable,
    UsageError,
    describe,
    facts_of,
)
from gradspec._core.faults import ErrorMap, Facts, Kind, Place
from gradspec._core.waivers import Waiver
from gradspec._engine.evidence import Evidence
from gradspec._report import wording
from gradspec._report.results import OtherWarning, Result, Status
from gradspec._run import places
from gradspec._run.cases import PlannedCase
from gradspec._run.plan import Options
from gradspec._run.rule_matching import rules_for
from gradspec._spec.rules import ExpectedFailure, Rule, rules_of
from gradspec._workers.post_mortem import Crashed

# While they are ok, results with these statuses need neither a place nor a command to run them again.
_QUIET = (Status.PASSED, Status.SKIPPED, Status.UNSUPPORTED)


def _traceback_of(error: BaseException | None) -> str:
    return "" if error is None else "".join(traceback.format_exception(error))


@attrs.frozen
class Outcome:
    """How a case ended. The fields mean the same as those of `Result`."""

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
    facts: Facts = attrs.Factory(Facts)
    other_warnings: tuple[OtherWarning, ...] = ()

    @classmethod
    def of_pass(cls, evidence: Evidence) -> Outcome:
        return cls(Status.PASSED, "\n".join(evidence.notes), allowance_used=evidence.allowance_used)

    @classmethod
    def of_failure(cls, failure: CheckFailed) -> Outcome:
        return cls(
            Status.FAILED,
            str(failure),
            failure.kind,
            tensor=failure.tensor,
            place=failure.place,
            suggestion=failure.suggestion,
            traceback=_traceback_of(failure.__cause__),
            allowance_used=failure.allowance_used,
            error_map=failure.error_map,
            facts=facts_of(failure),
        )

    @classmethod
    def of_warnings(cls, warnings: Sequence[CheckFailed]) -> Outcome:
        """Return the outcome of a case that warned and did not fail. The first warning gives its kind and place."""
        others = tuple(
            OtherWarning(
                message=str(warning),
                kind=warning.kind,
                tensor=warning.tensor,
                place=warning.place,
                suggestion=warning.suggestion,
                facts=facts_of(warning),
            )
            for warning in warnings[1:]
        )
        message = "\n".join(map(str, warnings))
        return attrs.evolve(cls.of_failure(warnings[0]), status=Status.WARNING, message=message, other_warnings=others)

    @classmethod
    def of_no_verdict(cls, reason: NoVerdict) -> Outcome:
        if isinstance(reason, Inconclusive):
            return cls(Status.INCONCLUSIVE, str(reason), reason.kind)
        if isinstance(reason, NotApplicable):
            return cls(Status.SKIPPED, str(reason), reason.kind)
        return cls(Status.UNSUPPORTED, str(reason), reason.kind)

    @classmethod
    def of_error(cls, error: BaseException) -> Outcome:
        """Return the outcome of a case that could not finish, such as after a crash or with a broken entry."""
        if isinstance(error, Crashed):
            return cls(Status.ERROR, str(error), error.kind)
        if isinstance(error, (NoResult, UsageError)):
            kind = error.kind if isinstance(error, NoResult) else Kind.BAD_ENTRY
            return cls(Status.ERROR, str(error), kind, traceback=_traceback_of(error.__cause__), facts=facts_of(error))
        message = f"the case ended with {describe(error)}"
        return cls(Status.ERROR, message, Kind.EXCEPTION, traceback=_traceback_of(error), facts=facts_of(error))

    def with_lines(self, *lines: str) -> Outcome:
        """Return the outcome with more lines at the end of its message."""
        return attrs.evolve(self, message="\n".join([self.message, *lines]))

    def as_expected_by(self, rule: Rule) -> Outcome:
        """Return the `xfailed` outcome for a failure, warning or error that the rule expects."""
        message = f"{rule.reason}\n{self.message}"
        return attrs.evolve(self, status=Status.XFAILED, message=message, suggestion="", traceback="")


def unmet_expectation(rule: Rule, mismatch: str) -> str:
    """Return the line for a failure that differs from the one that a rule expects."""
    return f"it was expected to fail in another way: {rule} ({mismatch})"


def _with_error_located(outcome: Outcome) -> Outcome:
    """Take an error's place from its message."""
    if outcome.kind in (Kind.TIMEOUT, Kind.OUT_OF_MEMORY):
        # Where time or memory runs out differs from run to run, so the line does not identify the error.
        outcome = attrs.evolve(outcome, facts=Facts())
    line = places.users_line_in(outcome.message)
    if line is None:
        return outcome
    if outcome.kind is Kind.CRASH:
        outcome = attrs.evolve(outcome, facts=Facts(raised_at=line.statement()))
    return attrs.evolve(outcome, place=Place(source=f"{line.file}:{line.line}"))


def _with_expected_errors(outcome: Outcome, case: PlannedCase, options: Options) -> Outcome:
    """Apply the rules that expect an error. Unlike other rules, they cannot be applied inside the crashed worker."""
    if options.audit:
        return outcome
    unmet = []
    for rule in rules_of(ExpectedFailure, rules_for(case.address, case.test.entry.rules, options.rules)):
        if rule.status == Status.ERROR:
            mismatch = rule.mismatch(outcome.status, outcome.kind, outcome.facts, outcome.message)
            if not mismatch:
                return outcome.as_expected_by(rule)
            unmet.append(unmet_expectation(rule, mismatch))
    return outcome.with_lines(*unmet)


def result_of(case: PlannedCase, options: Options, outcome: Outcome, seconds: float = 0.0) -> Result:
    """Combine a case and its outcome into a result, with a place and a command to run it again where those help."""
    test = case.test
    if test.check.name == "device_placement" and outcome.status is Status.ERROR and outcome.kind is not Kind.TIMEOUT:
        # It runs in another process, on a stand-in for a GPU. If the module itself crashes, `forward` reports that.
        outcome = Outcome.of_no_verdict(Unavailable(f"the simulated device could not run it: {outcome.message}"))
    if outcome.status is Status.ERROR:
        outcome = _with_expected_errors(_with_error_located(outcome), case, options)
    result = Result(
        id=case.id,
        check=test.check.name,
        group=test.check.group,
        entry=test.entry.name,
        sample=case.sample,
        device=test.device,
        dtype=test.dtype,
        training=test.training,
        required=options.requires(test.check),
        strict=options.strict,
        seconds=round(seconds, 4),
        **attrs.asdict(outcome, recurse=False),
    )
    if result.ok and result.status in _QUIET:
        return result
    again = ""
    if options.command:
        again = wording.command([*options.command, "--case", case.id, "--seed", str(options.seed)])
    other_warnings = [
        attrs.evolve(warning, place=places.completed(warning.place, test.entry)) for warning in result.other_warnings
    ]
    place = places.completed(result.place, test.entry)
    return attrs.evolve(result, again=again, place=place, other_warnings=other_warnings)
