"""`gradspec audit`: runs what rules and flags keep from running, and lists those that are not needed."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from gradspec._backends.registry import device_named
from gradspec._checks.registry import known_checks
from gradspec._cli.job import Job
from gradspec._cli.main import INTERRUPTED
from gradspec._cli.running import execute
from gradspec._cli.selection import Selection, select
from gradspec._cli.session import open_session
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import one_line
from gradspec._report.results import Result, Status
from gradspec._run.cases import PlannedCase
from gradspec._run.rule_matching import barring_allow_list
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Decoration, Rule, Skip, WiderTolerance


def _rules_in_reach(job: Job, cases: list[PlannedCase]) -> Iterator[tuple[str, Rule, list[PlannedCase]]]:
    """Each rule for the devices and checks of these cases, with a title and the cases that it selects."""
    devices = [device_named(name) for name in dict.fromkeys(case.test.device for case in cases)]
    checks = {name for case in cases for name in (case.test.check.name, case.test.check.group)}
    by_entry: dict[ModuleInfo, list[PlannedCase]] = {}
    for case in cases:
        by_entry.setdefault(case.test.entry, []).append(case)
    owners = [(f"entry {entry.name}: ", entry.rules, own) for entry, own in by_entry.items()]
    owners += [(f"device {device.name}: ", tuple(device.rules), cases) for device in devices]
    for owner, rules, candidates in [*owners, ("", job.options.rules, cases)]:
        for rule in rules:
            has_check = not rule.checks or any(name.removeprefix("test_") in checks for name in rule.checks)
            has_device = any(rule.covers_device(device.name, not device.lazy) for device in devices)
            is_own = not rule.borrowed and not isinstance(rule, Decoration)
            if has_check and has_device and is_own and rule.fits_release():
                yield f"{owner}{rule}", rule, [case for case in candidates if rule.selects(case.address)]


def _opt_outs(job: Job, cases: list[PlannedCase]) -> dict[str, list[PlannedCase]]:
    """By title, the cases that each keeps from running or from being strict."""
    affected = {
        title: [case for case in selected if rule.applies(case.address)]
        for title, rule, selected in _rules_in_reach(job, cases)
        if isinstance(rule, (Skip, WiderTolerance))
    }
    for case in cases:
        test = case.test
        if test.check.claim and test.entry.claim(test.check.claim) is False:
            affected.setdefault(f"entry {test.entry.name}: {test.check.claim}=False", []).append(case)
        if barring_allow_list(case.address, job.options.rules):
            title = f"{test.entry.name}, {test.check.name} on {test.device}: off the allow-list"
            affected.setdefault(title, []).append(case)
    return {title: own for title, own in affected.items() if own}


def _needless(opt_outs: dict[str, list[PlannedCase]], results: Sequence[Result]) -> Iterator[str]:
    statuses = {result.id: result.status for result in results}
    for title, cases in opt_outs.items():
        found = [statuses[case.id] for case in cases if statuses[case.id] is not Status.SKIPPED]
        if set(found) == {Status.PASSED}:
            checks = [name for name in known_checks() if any(case.test.check.name == name for case in cases)]
            yield f"not needed: {title}; all {len(found)} cases pass ({', '.join(checks)})"


def audit(arguments: argparse.Namespace) -> int:
    arguments.audit = True
    with open_session(arguments) as session:
        selected = select(arguments, session).cases
        opt_outs = _opt_outs(session.job, selected)
        cases = list(dict.fromkeys(case for own in opt_outs.values() for case in own))
        report, was_interrupted = execute(Selection(cases), session)
    if was_interrupted:
        return INTERRUPTED
    if not report.complete:
        raise UsageError("a worker was lost, and no other could be started")
    needless = list(_needless(opt_outs, report.results))
    is_whole = not (arguments.keyword or arguments.ids or arguments.shard or session.settings.dtypes)
    idle = [title for title, _, matched in _rules_in_reach(session.job, selected) if is_whole and not matched]
    for line in [*needless, *(f"matches nothing: {title}" for title in idle)]:
        print(one_line(line))
    tried = f"{len(opt_outs)} opt-outs tried in {len(cases)} cases"
    print(f"{tried}: {len(needless)} not needed; {len(idle)} rules match nothing")
    return 1 if needless or idle else 0
