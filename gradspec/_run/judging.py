"""Calls a check on a trial, and turns the way in which it ends into an outcome."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Sequence
from typing import Any

from gradspec._backends.registry import CPU
from gradspec._checks.registry import Check
from gradspec._core.errors import CheckFailed, NoVerdict, Unsupported, failure_from, summarize
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.locate import PartSearch
from gradspec._engine.proving import CheckFunction, at_latest_weights, prove
from gradspec._report.results import Status
from gradspec._run.outcomes import Outcome
from gradspec._run.rule_matching import expecting, unexpected_pass
from gradspec._spec.rules import Decoration, ExpectedFailure, Rule, rules_of

# How many submodules the search for a fault may try.
_MOST_PARTS = 300
_MOST_PARTS_IF_SLOW = 30


def _decorated(function: CheckFunction, rules: Sequence[Rule], trial: Trial) -> None:
    def test(_self: unittest.TestCase, **_: Any) -> None:
        function(trial)

    decorations = rules_of(Decoration, rules)
    if not decorations:
        return function(trial)
    for decoration in decorations:
        test = decoration.decorator(test)
    stand_in = unittest.TestCase()
    vars(stand_in)["device_type"] = trial.device.name
    return test(stand_in, device=str(trial.case.place), dtype=trial.dtype)


def locate_fault(check: Check, trial: Trial, failure: CheckFailed) -> None:
    """The verdict stands whatever happens here."""
    with contextlib.suppress(Exception):
        if callable(check.locate) and not check.locate(trial):
            return
        search = PartSearch(check.function, _MOST_PARTS_IF_SLOW if check.slow or trial.device.lazy else _MOST_PARTS)
        part = trial
        if check.locate:
            path, part = search.first_failing_part(trial)
            failure.details += search.unfinished
            failure.locate(submodule=path, culprit=part.entry.name if path else "")
        if check.diagnose is not None:
            check.diagnose(part, failure)
        if failure.place.operator and not failure.place.source:
            failure.locate(source=search.calling_line)


def _as_failure(error: AssertionError) -> CheckFailed:
    if not isinstance(error, CheckFailed):
        return failure_from(error, kind=Kind.WRONG_VALUE)
    # The frames hold copies of the module, which the search for the culprit should not have to live with.
    return error.with_traceback(None)


def _failed(check: Check, trial: Trial, failure: CheckFailed, rules: Sequence[Rule]) -> Outcome:
    failure.details += trial.subject.weights.described()
    if not expecting(rules, failure):
        locate_fault(check, trial, failure)
    if rule := expecting(rules, failure):
        return Outcome.of_failure(failure, rule)
    failure.details += [f"it was expected to fail in another way: {rule}" for rule in rules_of(ExpectedFailure, rules)]
    return Outcome.of_failure(failure)


def judge(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None) -> Outcome:
    try:
        _decorated(functools.partial(prove, check=check.function, choice=check.weights), rules, trial)
    except AssertionError as error:
        if trial.device is not CPU and isinstance(error.__cause__, NotImplementedError):
            return Outcome.of_no_verdict(Unsupported(f"{trial.device.name} declined: {summarize(error.__cause__)}"))
        failure = _as_failure(error)
    except Unsupported as refusal:
        if not claim or not refusal.refutes_claim:
            return Outcome.of_no_verdict(refusal)
        failure = CheckFailed(f"{check.claim}=True, but {refusal}", kind=Kind.BROKEN_CLAIM)
        failure.__cause__ = refusal.__cause__
    except NoVerdict as reason:
        return Outcome.of_no_verdict(reason)
    except unittest.SkipTest as reason:
        return Outcome(Status.SKIPPED, str(reason) or "skipped by a decorator", Kind.RULE)
    else:
        surprise = unexpected_pass(rules)
        return Outcome(Status.FAILED, surprise, Kind.UNEXPECTED_PASS) if surprise else Outcome.of_pass(trial.evidence)
    return _failed(check, at_latest_weights(trial), failure, rules)
