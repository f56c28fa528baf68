"""Runs a check on a trial, and turns the way in which it ends into an outcome."""

from __future__ import annotations

import contextlib
import functools
import traceback
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from gradspec._backends.registry import CPU
from gradspec._checks.laws.helpers.padded import free_padding
from gradspec._checks.registry import STORED_GROUP, Check
from gradspec._checks.shared.obstacles import (
    advise_on_missing_backward,
    float64_obstacle,
    half_obstacle,
    in_single_precision,
)
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import (
    CheckFailed,
    NoResult,
    NotApplicable,
    NothingCompared,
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
from gradspec._engine.locate import PartSearch, locate_plain_exception
from gradspec._engine.proving import CheckFunction, at_latest_weights, prove
from gradspec._report.results import Status
from gradspec._run import places
from gradspec._run.outcomes import Outcome, unmet_expectation
from gradspec._run.rule_matching import expecting, unexpected_pass
from gradspec._spec.rules import Decoration, ExpectedFailure, Rule, rules_of

# How many submodules the search for the wrong one may try. Each try of a slow check costs a compilation.
_MOST_SUBMODULES = 300
_MOST_SUBMODULES_IF_SLOW = 30
_OWN_FOLDER = str(Path(__file__).parents[1])


class _MissingKernel(Unsupported):
    """A device lacks an operation."""


def _call_with_decorators(function: CheckFunction, rules: Sequence[Rule], trial: Trial) -> None:
    """Call the function inside the test decorators among the rules, which expect to wrap a unittest method."""

    def test(_self: unittest.TestCase, **_: Any) -> None:
        function(trial)

    decorations = rules_of(Decoration, rules)
    if not decorations:
        return function(trial)
    for decoration in decorations:
        test = decoration.decorator(test)
    test_case = unittest.TestCase()
    vars(test_case)["device_type"] = trial.device.name
    return test(test_case, device=str(trial.case.place), dtype=trial.dtype)


def _can_check_submodules(check: Check, trial: Trial) -> bool:
    """Return whether what the check demands of this module also holds for each of its submodules."""
    return check.locate(trial) if callable(check.locate) else check.locate


def _raising_warnings(function: CheckFunction, kind: Kind) -> CheckFunction:
    """Wrap a check so that it raises exactly when it warns or fails with this kind, for the submodule search."""

    def check(trial: Trial) -> None:
        try:
            function(trial)
        except CheckFailed as failure:
            trial.warn(failure)
        except NoVerdict:
            pass  # It may have warned before it gave up.
        for warning in trial.evidence.warnings:
            if warning.kind is kind:
                raise warning

    return check


def locate_fault(check: Check, trial: Trial, failure: CheckFailed) -> None:
    """Add the wrong submodule and the check's diagnosis to a failure. An exception here never changes the verdict."""
    with contextlib.suppress(Exception):
        # On another device the exception may be the backend's, whose operator the diagnosis names.
        if trial.device is CPU and locate_plain_exception(trial, failure):
            return
        if callable(check.locate) and not check.locate(trial):
            return
        is_slow = check.slow or trial.device.lazy
        search = PartSearch(check.function, _MOST_SUBMODULES_IF_SLOW if is_slow else _MOST_SUBMODULES)
        part = failure.part or trial
        if check.locate:
            part = search.first_failing_part(part)
            failure.details += search.unfinished
            if part.case.path:
                failure.locate(submodule=part.case.path, culprit=part.entry.name)
        if check.diagnose is not None:
            check.diagnose(part, failure)
        if failure.place.operator and not failure.place.source:
            failure.locate(source=search.calling_line)


def _failure_outcome(check: Check, trial: Trial, failure: CheckFailed, rules: Sequence[Rule]) -> Outcome:
    """Locate a failure, and return `xfailed` if a rule expects it and `failed` otherwise."""
    warned = [f"it also warned: {warning.headline}" for warning in trial.evidence.warnings if warning is not failure]
    failure.details += trial.weights.described()
    advise_on_missing_backward(trial, failure)
    # The search is slow, so a known failure is spared it. But a rule may also match on what the search finds.
    rule = expecting(rules, failure)
    if rule is None:
        locate_fault(check, trial, failure)
        rule = expecting(rules, failure)
    failure.place = places.with_class(failure.place, trial)
    outcome = Outcome.of_failure(failure).with_lines(*warned)
    if rule is not None:
        return outcome.as_expected_by(rule)
    unmet = [unmet_expectation(rule, rule.mismatch_with(failure)) for rule in rules_of(ExpectedFailure, rules)]
    return outcome.with_lines(*unmet)


def _warning_outcome(check: Check, trial: Trial, rules: Sequence[Rule], has_finished: bool) -> Outcome:
    """Return the outcome of a case that warned and did not fail.

    A rule covers only the warning that it matches, so the case is `xfailed` if every warning is covered. If the check
    has finished and its rules match no warning, they are out of date, and the case fails as after an unexpected pass.
    """
    warnings = list(trial.evidence.warnings)
    first = warnings[0]
    # The search finds one submodule for the whole case, so it serves the first warning only.
    if not first.place.source and not first.place.submodule and not expecting(rules, first, Status.WARNING):
        locate_fault(attrs.evolve(check, function=_raising_warnings(check.function, first.kind)), trial, first)
    for warning in warnings:
        warning.place = places.with_class(warning.place, trial)
    covering_rules = [expecting(rules, warning, Status.WARNING) for warning in warnings]
    uncovered = [warning for warning, rule in zip(warnings, covering_rules, strict=True) if rule is None]
    if not uncovered and covering_rules[0] is not None:
        return Outcome.of_warnings(warnings).as_expected_by(covering_rules[0])
    expected_failures = rules_of(ExpectedFailure, rules)
    if has_finished and expected_failures and not any(covering_rules):
        rule = expected_failures[0]
        message = f"it was expected to fail in another way, and only warned; remove or narrow {rule}"
        lines = [rule.mismatch_with(first, Status.WARNING), *map(str, warnings)]
        return Outcome(Status.FAILED, message, Kind.UNEXPECTED_PASS, place=first.place).with_lines(*lines)
    return Outcome.of_warnings(uncovered)


def _internal_error(error: BaseException) -> NoResult:
    """Describe an exception that came from a built-in check and not from the module."""
    if is_out_of_memory(error):
        return NoResult(f"the check ran out of memory: {summarize(error)}", Kind.OUT_OF_MEMORY)
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(_OWN_FOLDER)]
    text = f"gradspec itself could not go on, which is no verdict on the module: {summarize(error)}"
    return NoResult(f"{text}\nat {ours[-1].filename}:{ours[-1].lineno}", Kind.INTERNAL)


def _check_whole_or_submodules(check: Check, trial: Trial) -> None:
    """Run the check on the whole module or, if that does not fit in memory, on one submodule at a time."""
    run_check = functools.partial(prove, check=check.function, choice=check.weights)
    try:
        return run_check(trial if check.group == STORED_GROUP else trial.varied(free_padding(trial)))
    except NoResult as stop:
        if stop.kind is not Kind.OUT_OF_MEMORY or not check.locate or not trial.is_large:
            raise
        # A copy, because the frames of the original's traceback hold the memory.
        out_of_memory = NoResult(str(stop), stop.kind)
    prove_by_parts(trial, run_check, out_of_memory, functools.partial(_can_check_submodules, check))


def _run_check(check: Check, trial: Trial) -> None:
    """Run the check. Any exception from a built-in check is turned into one of those that give a verdict."""
    try:
        _check_whole_or_submodules(check, trial)
    except CheckFailed as failure:
        if trial.device is CPU or not isinstance(failure.__cause__, NotImplementedError):
            raise
        raise _MissingKernel(f"{trial.device.name} declined: {summarize(failure.__cause__)}") from failure.__cause__
    except (NoVerdict, NoResult, UsageError, unittest.SkipTest):
        raise
    except Exception as error:
        if check.function.__module__.startswith("gradspec."):
            raise _internal_error(error) from error
        raise


def _contradicted_claim(check: Check, trial: Trial, claim: bool | None, unsupported: Unsupported) -> str:
    """Return the statement of the entry that says that this must be supported, or "" if there is none."""
    if claim and unsupported.refutes_claim:
        return f"{check.claim}=True"
    if isinstance(unsupported, _MissingKernel) and trial.device.name in trial.entry.device_dtypes:
        return f"the entry gives dtypes for {trial.device.name}"
    return ""


def _without_float64(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None, cause: str) -> Outcome:
    """Judge a float64 case of a module that runs only in float32.

    `forward` reports that, so other checks do not repeat it. One that has no float32 case of its own runs in float32.
    """
    if check.dtypes != "widest_of_each_kind":
        return Outcome.of_no_verdict(Unavailable(f"it does not run in float64, which `forward` reports: {cause}"))
    narrow = in_single_precision(trial)
    narrow.note(f"checked from float32, since it does not run in float64, which `forward` reports: {cause}")
    return judge(check, narrow, rules, claim)


def _ending_of(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None) -> Exception | None:
    """Run the check, and return the failure or other exception that ended it. Return None if it finished."""
    try:
        _call_with_decorators(functools.partial(_run_check, check), rules, trial)
    except CheckFailed as failure:
        # The frames hold copies of the module, whose memory the search for the wrong submodule needs.
        return failure.with_traceback(None)
    except AssertionError as error:
        return failure_from(error, kind=Kind.WRONG_VALUE)
    except Unsupported as unsupported:
        claimed = _contradicted_claim(check, trial, claim, unsupported)
        if not claimed:
            return unsupported.with_traceback(None)
        broken_claim = CheckFailed(f"{claimed}, but {unsupported}", kind=Kind.BROKEN_CLAIM)
        broken_claim.__cause__ = unsupported.__cause__
        return broken_claim
    except (NoVerdict, NoResult, unittest.SkipTest) as reason:
        return reason.with_traceback(None)
    return None


def _outcome_of(
    ending: Exception | None, check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None
) -> Outcome:
    if isinstance(ending, CheckFailed):
        may_be_the_dtype = check.name != "forward" and ending.kind is Kind.EXCEPTION and not expecting(rules, ending)
        if may_be_the_dtype and (obstacle := half_obstacle(trial)):
            reason = f"it does not run in {dtype_name(trial.dtype)}, which `forward` reports: {obstacle.summary}"
            return Outcome.of_no_verdict(Unavailable(reason))
        if may_be_the_dtype and (obstacle := float64_obstacle(trial)):
            return _without_float64(check, trial, rules, claim, obstacle.summary)
        return _failure_outcome(check, at_latest_weights(trial), ending, rules)
    if isinstance(ending, NoResult):
        return Outcome.of_error(ending)
    if isinstance(ending, unittest.SkipTest):
        return Outcome(Status.SKIPPED, str(ending) or "skipped by a decorator", Kind.RULE)
    if trial.evidence.warnings:
        outcome = _warning_outcome(check, at_latest_weights(trial), rules, has_finished=ending is None)
        # A check that only warns has compared nothing, which is no news.
        if ending is None or isinstance(ending, (NothingCompared, NotApplicable)):
            return outcome
        return outcome.with_lines(f"the rest of the check gave no verdict: {ending}")
    if isinstance(ending, NoVerdict):
        return Outcome.of_no_verdict(ending)
    if message := unexpected_pass(rules):
        return Outcome(Status.FAILED, message, Kind.UNEXPECTED_PASS)
    return Outcome.of_pass(trial.evidence)


def judge(check: Check, trial: Trial, rules: Sequence[Rule], claim: bool | None) -> Outcome:
    """Run a check and return its outcome.

    Args:
        check: The check.
        trial: The case to run it on.
        rules: The rules that apply to the case.
        claim: The value of the entry's `supports_*` option for this check.
    """
    ending = _ending_of(check, trial, rules, claim)
    # Read now, because locating a failure runs the check again and may record more.
    waivers = tuple(trial.evidence.waivers)
    outcome = _outcome_of(ending, check, trial, rules, claim)
    return attrs.evolve(outcome, waivers=tuple(dict.fromkeys(waivers + outcome.waivers)))
