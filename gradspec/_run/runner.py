"""Runs one case: applies its rules, makes its trial, and gives its result."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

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
from gradspec._run.rule_matching import rules_for
from gradspec._run.trials import running_case, trial_for
from gradspec._spec.rules import Decoration, Rule, Skip, rules_of
from gradspec._workers.calls import call_in_worker


def _rules_and_claim(case: PlannedCase, options: Options) -> tuple[list[Rule], bool | None]:
    test = case.test
    rules = rules_for(case.address, test.entry.rules, options.rules)
    claim = test.entry.claim(test.check.claim) if test.check.claim else None
    if options.audit:
        return list(rules_of(Decoration, rules)), claim or None
    return rules, claim


def outcome_without_running(case: PlannedCase, options: Options) -> Outcome | None:
    """The outcome of a case that a rule or the entry's options skip."""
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
    """The variables, if the case needs a process that starts with them."""
    return device_named(case.test.device).environment_for(case.test.check.name)


def _judged(case: PlannedCase, options: Options) -> Outcome:
    rules, claim = _rules_and_claim(case, options)
    trial = trial_for(case, options, rules)
    outcome = None
    try:
        with running_case(trial):
            outcome = judge(case.test.check, trial, rules, claim)
            is_spoiled(trial.device)
    except Exception:
        # Once a device is spoiled, even putting its state back raises.
        if outcome is None or trial.device.name not in SPOILED:
            raise
    if trial.device.name not in SPOILED or outcome.status in (*RED, Status.XFAILED):
        return outcome
    return Outcome(
        Status.FAILED, f"a kernel failed on {trial.device.name}: {SPOILED[trial.device.name]}", Kind.EXCEPTION
    )


def _outcome_with_devices(case: PlannedCase, options: Options, kinds: list[type[Device]]) -> Outcome:
    known = known_devices()
    known |= {kind.name: kind() for kind in kinds if type(known.get(kind.name)) is not kind}
    return _outcome(case, options, is_in_place=True)


def _outcome_from_worker(case: PlannedCase, options: Options, variables: Mapping[str, str]) -> Outcome:
    if device_named(case.test.device).is_locked():
        raise Unavailable("it needs a process of its own, and this one holds the device; use `gradspec run`")
    kinds = [type(device) for device in known_devices().values()]
    try:
        return call_in_worker(_outcome_with_devices, case, options, kinds, variables=variables)
    except UsageError as error:
        raise Unavailable(f"the check needs a process of its own, and the entry does not get there: {error}") from None


def _outcome(case: PlannedCase, options: Options, is_in_place: bool) -> Outcome:
    try:
        if skipped := outcome_without_running(case, options):
            return skipped
        if not is_in_place and (variables := environment_of(case)) is not None:
            return _outcome_from_worker(case, options, variables)
        return _judged(case, options)
    except NoVerdict as reason:
        return Outcome.of_no_verdict(reason)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Outcome.of_error(error)


def run_case(case: PlannedCase, options: Options, is_in_place: bool = False) -> Result:
    """Never raises, unless interrupted. `is_in_place` says that this process has the case's environment."""
    start = time.perf_counter()
    outcome = _outcome(case, options, is_in_place)
    return result_of(case, options, outcome, time.perf_counter() - start)


def run_cases(cases: Iterable[PlannedCase], options: Options) -> list[Result]:
    """In the user's process, whose random state is as before afterwards."""
    results = []
    running: list[str] = []
    with freeze_python_generators(), heartbeat(running.copy):
        for number, case in enumerate(cases, start=1):
            running[:] = [f"case {number}, {case.id},"]
            results.append(run_case(case, options))
    return results
