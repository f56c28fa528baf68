"""Calls a check on a trial, and turns the way in which it ends into an outcome."""

from __future__ import annotations

import contextlib
import functools
import traceback
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradspec._backends.registry import CPU
from gradspec._checks.laws.helpers.padded import free_padding
from gradspec._checks.registry import STORED_GROUP, Check
from gradspec._checks.shared.obstacles import advise_on_missing_backward, float64_obstacle, in_single_precision
from gradspec._core.errors import (
    CheckFailed,
    NoResult,
    NoVerdict,
    Unavailable,
    Unsupported,
    UsageError,
    failure_from,
    is_out_of_memory,
    summarize,
)
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.by_parts import prove_by_parts
from gradspec._engine.locate import PartSearch
from gradspec._engine.proving import CheckFunction, at_latest_weights, prove
from gradspec._report.results import Status
from gradspec._run.outcomes import Outcome
from gradspec._run.rule_matching import expecting, unexpected_pass
from gradspec._spec.rules import Decoration, ExpectedFailure, Rule, rules_of

# How many submodules the search for a fault may try.
_MOST_PARTS = 300
_MOST_PARTS_IF_SLOW = 30
_OWN_FOLDER = str(Path(__file__).parents[1])


class _MissingKernel(Unsupported):
    """A device lacks an operation."""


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
        part = failure.part or trial
        if check.locate:
            part = search.first_failing_part(part)
            failure.details += search.unfinished
            failure.locate(submodule=part.case.path, culprit=part.entry.name if part.case.path else "")
        if check.diagnose is not None:
            check.diagnose(part, failure)
        if failure.place.operator and not failure.place.source:
            failure.locate(source=search.calling_line)


def _failed(check: Check, trial: Trial, failure: CheckFailed, rules: Sequence[Rule]) -> Outcome:
    failure.details += trial.subject.weights.described()
    advise_on_missing_backward(trial, failure)
    if not expecting(rules, failure):
        locate_fault(check, trial, failure)
    if rule := expecting(rules, failure):
        return Outcome.of_failure(failure, rule)
    failure.details += [f"it was expected to fail in another way: {rule}" for rule in rules_of(ExpectedFailure, rules)]
    return Outcome.of_failure(failure)


def _internal(error: BaseException) -> NoResult:
    if is_out_of_memory(error):
        return NoResult(f"the check ran out of memory: {summarize(error)}", Kind.OUT_OF_MEMORY)
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(_OWN_FOLDER)]
    text = f"gradspec itself could not go on, which is no verdict on the module: {summarize(error)}"
    return NoResult(f"{text}\nat {ours[-1].filename}:{ours[-1].lineno}", Kind.INTERNAL)


def _is_valid_for_parts(check: Check, trial: Trial) -> bool:
    return check.locate(trial) if callable(check.locate) else check.locate


def _prove_whole_or_parts(check: Check, trial: Trial) -> None:
    proof = functools.partial(prove, check=check.function, choice=check.weights)
    try:
        return proof(trial if check.group == STORED_GROUP else trial.varied(free_padding(trial)))
    except NoResult as stop:
        if stop.kind is not Kind.OUT_OF_MEMORY or not check.locate or not trial.subject.is_large:
            raise
        refusal = NoResult(str(stop), stop.kind)  # The other one's frames hold the memory.
    prove_by_parts(trial, proof, refusal, functools.partial(_is_valid_for_parts, check))


def _prove(check: Check, trial: Trial) -> None:
    """Raises nothing but a verdict, unless the check is the user's own."""
    try:
        _prove_whole_or_parts(check, trial)
    except CheckFailed as failure:
        if trial.device is CPU or not isinstance(failure.__cause__, NotImplementedError):
            raise
        raise _MissingKernel(f"{trial.device.name} declined: {summarize(failure.__cause__)}") from failure.__cause__
    except (NoVerdict, NoResult, UsageError, unittest.SkipTest):
        raise
    except Exception as error:
        if check.function.__module__.startswith("gradspec."):
            raise _internal(error) from error
        raise


def _claimed(check: Check, trial: Trial, claim: bool | None, refusal: Unsupported) -> str:
    """What in the entry the refusal contradicts."""
    if claim and refusal.refutes_claim:
        return f"{check.claim}=True"
    is_named = isinstance(refusal, _MissingKernel) and trial.device.name in trial.entry.device_dtypes
    return f"the entry gives dtypes for {trial.device.name}" if is_named else ""


def _without_float64(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None, cause: str) -> Outcome:
    """That is one finding, of `forward`. A check that has no case in float32 goes on in that."""
    if check.dtypes != "widest_of_each_kind":
        return Outcome.of_no_verdict(Unavailable(f"it does not run in float64, which `forward` reports: {cause}"))
    narrow = in_single_precision(trial)
    narrow.note(f"checked from float32, since it does not run in float64, which `forward` reports: {cause}")
    return judge(check, narrow, rules, claim)


def judge(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None) -> Outcome:
    try:
        _decorated(functools.partial(_prove, check), rules, trial)
    except CheckFailed as error:
        # The frames hold copies of the module, which the search for the culprit should not have to live with.
        failure = error.with_traceback(None)
    except AssertionError as error:
        failure = failure_from(error, kind=Kind.WRONG_VALUE)
    except Unsupported as refusal:
        if not (claimed := _claimed(check, trial, claim, refusal)):
            return Outcome.of_no_verdict(refusal)
        failure = CheckFailed(f"{claimed}, but {refusal}", kind=Kind.BROKEN_CLAIM)
        failure.__cause__ = refusal.__cause__
    except NoVerdict as reason:
        return Outcome.of_warnings(trial.evidence) if trial.evidence.warnings else Outcome.of_no_verdict(reason)
    except unittest.SkipTest as reason:
        return Outcome(Status.SKIPPED, str(reason) or "skipped by a decorator", Kind.RULE)
    else:
        if trial.evidence.warnings:
            return Outcome.of_warnings(trial.evidence)
        surprise = unexpected_pass(rules)
        return Outcome(Status.FAILED, surprise, Kind.UNEXPECTED_PASS) if surprise else Outcome.of_pass(trial.evidence)
    is_unexpected = check.name != "forward" and failure.kind is Kind.EXCEPTION and not expecting(rules, failure)
    if is_unexpected and (obstacle := float64_obstacle(trial)):
        return _without_float64(check, trial, rules, claim, obstacle.summary)
    return _failed(check, at_latest_weights(trial), failure, rules)
