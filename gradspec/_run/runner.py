"""Runs one case: applies its rules, makes its trial, and returns its result."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

from gradspec._backends.devices import Device
from gradspec._backends.registry import SPOILED, device_named, is_spoiled, known_devices
from gradspec._core.errors import NotApplicable, NoVerdict, Unavailable, UsageError
from gradspec._core.faults import Kind
from gradspec._core.rng import freeze_python_generators
from gradspec._report.heartbeat import heartbeat
from gradspec._report.results import RED, Result, Status
from gradspec._run.cases import PlannedCase
from gradspec._run.judging import judge
from gradspec._run.outcomes import Outcome, result_of
from gradspec._run.plan import Options
from gradspec._run.rule_matching import expects_crash, rules_for
from gradspec._run.trials import running_case, trial_for
from gradspec._spec.rules import Decoration, Rule, Skip, rules_of
from gradspec._workers.calls import call_in_worker
from gradspec._workers.pool import Retiring


def _rules_and_claim(case: PlannedCase, options: Options) -> tuple[list[Rule], bool | None]:
    """Returns the rules that apply to the case, and the entry's `supports_*` option for its check.

    An audit runs the case as if nothing skipped it or expected it to fail.
    """
    test = case.test
    rules = rules_for(case.address, test.entry.rules, options.rules)
    claim = test.entry.claim(test.check.claim) if test.check.claim else None
    if options.audit:
        return list(rules_of(Decoration, rules)), claim or None
    return rules, claim


def outcome_without_running(case: PlannedCase, options: Options) -> Outcome | None:
    """Returns the outcome of a case that a rule or the entry's options skip, or None if the case must run."""
    check = case.test.check
    rules, claim = _rules_and_claim(case, options)
    if skips := rules_of(Skip, rules):
        return Outcome(Status.SKIPPED, skips[0].reason, Kind.RULE)
    if claim is False:
        return Outcome(Status.SKIPPED, f"{check.claim}=False", Kind.RULE)
    if lacking := check.missing_fact(case.test.entry):
        return Outcome.of_no_verdict(NotApplicable(lacking))
    return None


def environment_of(case: PlannedCase) -> Mapping[str, str] | None:
    """Returns the environment variables that the case's process must start with, or None if any process will do."""
    return device_named(case.test.device).environment_for(case.test.check.name)


def _worker_environment(case: PlannedCase, options: Options) -> Mapping[str, str] | None:
    """Returns the variables for a worker if the case must not run in the user's own process, and else None."""
    variables = environment_of(case)
    if variables is None and any(map(expects_crash, rules_for(case.address, case.test.entry.rules, options.rules))):
        return {}  # The crash or hang that a rule expects must not take the user's process along.
    return variables


def _judged(case: PlannedCase, options: Options) -> Outcome:
    """Runs the case in this process. A kernel that failed on the device unnoticed makes it fail."""
    rules, claim = _rules_and_claim(case, options)
    trial = trial_for(case, options, rules)
    device = trial.device
    outcome = None
    try:
        with running_case(trial):
            outcome = judge(case.test.check, trial, rules, claim)
            is_spoiled(device)  # It probes the device, and records the answer in SPOILED.
    except Exception:
        # Once a device is in a sticky error state, even putting its state back raises.
        if outcome is None or device.name not in SPOILED:
            raise
    # An internal error is then only our own next call on the device.
    is_explained = outcome.status in (*RED, Status.XFAILED) and outcome.kind is not Kind.INTERNAL
    if device.name not in SPOILED or is_explained:
        return outcome
    return Outcome(Status.FAILED, f"a kernel failed on {device.name}: {SPOILED[device.name]}", Kind.EXCEPTION)


def _outcome_with_devices(case: PlannedCase, options: Options, device_classes: list[type[Device]]) -> Any:
    """Runs the case in a worker, which first learns the devices that the user's process has registered."""
    known = known_devices()
    for device_class in device_classes:
        if type(known.get(device_class.name)) is not device_class:
            known[device_class.name] = device_class()
    outcome = _outcome(case, options, is_in_place=True)
    return Retiring(outcome) if SPOILED else outcome  # No later case could use the device in this worker.


def _outcome_from_worker(case: PlannedCase, options: Options, variables: Mapping[str, str]) -> Outcome:
    """Sends the case to a worker that starts with these environment variables."""
    if device_named(case.test.device).is_locked():
        raise Unavailable("it needs a process of its own, and this one holds the device; use `gradspec run`")
    device_classes = [type(device) for device in known_devices().values()]
    try:
        return call_in_worker(_outcome_with_devices, case, options, device_classes, variables=variables)
    except UsageError as error:
        raise Unavailable(f"the check needs a process of its own, and the entry does not get there: {error}") from None


def _outcome(case: PlannedCase, options: Options, is_in_place: bool) -> Outcome:
    """Skips the case, or runs it here or in a worker. Any exception but an interrupt becomes an outcome."""
    try:
        if skipped := outcome_without_running(case, options):
            return skipped
        variables = None if is_in_place else _worker_environment(case, options)
        if variables is not None:
            return _outcome_from_worker(case, options, variables)
        return _judged(case, options)
    except NoVerdict as reason:
        return Outcome.of_no_verdict(reason)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Outcome.of_error(error)


def run_case(case: PlannedCase, options: Options, is_in_place: bool = False) -> Result:
    """Returns the case's result, and raises only if interrupted.

    `is_in_place` says that this process is a worker with the case's environment.
    """
    start = time.perf_counter()
    outcome = _outcome(case, options, is_in_place)
    return result_of(case, options, outcome, time.perf_counter() - start)


def run_cases(cases: Iterable[PlannedCase], options: Options, is_in_place: bool = False) -> list[Result]:
    """Runs the cases from this process, and then puts its random state back. `is_in_place` is as for `run_case`."""
    results = []
    running: list[str] = []
    with freeze_python_generators(), heartbeat(running.copy):
        for number, case in enumerate(cases, start=1):
            running[:] = [f"case {number}, {case.id},"]
            results.append(run_case(case, options, is_in_place))
    return results
