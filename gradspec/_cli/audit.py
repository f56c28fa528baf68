"""`gradspec audit`: runs what rules and flags keep from running, and lists those that are not needed."""

from __future__ import annotations

import argparse
from collections import Counter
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
from gradspec._report.wording import first_line
from gradspec._run.cases import PlannedCase
from gradspec._run.drafting import is_loose_draft
from gradspec._run.rule_matching import barring_allow_list, candidate_rules
from gradspec._spec.rules import Decoration, Rule, Skip, WiderTolerance


def _selected_cases(job: Job, cases: list[PlannedCase]) -> Iterator[tuple[str, Rule, list[PlannedCase]]]:
    """Yield each rule for the devices and checks of these cases, with a title and the cases that it selects."""
    # The rules of each entry, of each device and of the run, by the words that go in front of their titles.
    rules_by_owner: dict[str, Sequence[Rule]] = {}
    selected: dict[tuple[str, int], list[PlannedCase]] = {}
    for case in cases:
        address = case.address
        owners = {
            f"entry {address.entry}: ": case.test.entry.rules,
            f"device {address.device}: ": device_named(address.device).rules,
            "": job.options.rules,
        }
        rules_by_owner |= owners
        for owner, rules in owners.items():
            for rule in candidate_rules(address, rules):
                if rule.selects(address):
                    selected.setdefault((owner, id(rule)), []).append(case)
    devices = [device_named(name) for name in {case.test.device for case in cases}]
    checks = {name for case in cases for name in (case.test.check.name, case.test.check.group)}
    for owner, rules in rules_by_owner.items():
        for rule in rules:
            has_check = not rule.checks or any(name.removeprefix("test_") in checks for name in rule.checks)
            has_device = any(rule.covers_device(device.name, not device.lazy) for device in devices)
            is_own = not rule.borrowed and not isinstance(rule, Decoration)
            if has_check and has_device and is_own and rule.fits_release():
                yield f"{owner}{rule}", rule, selected.get((owner, id(rule)), [])


def _opt_outs(job: Job, cases: list[PlannedCase]) -> dict[str, list[PlannedCase]]:
    """Return the cases that each skip, tolerance, flag and allow-list keeps from running in full, by its title."""
    affected = {}
    for title, rule, selected in _selected_cases(job, cases):
        if isinstance(rule, (Skip, WiderTolerance)):
            affected[title] = [case for case in selected if rule.applies(case.address)]
    for case in cases:
        test = case.test
        if test.check.claim and test.entry.claim(test.check.claim) is False:
            affected.setdefault(f"entry {test.entry.name}: {test.check.claim}=False", []).append(case)
        if barring_allow_list(case.address, job.options.rules):
            title = f"{test.entry.name}, {test.check.name} on {test.device}: off the allow-list"
            affected.setdefault(title, []).append(case)
    return {title: own for title, own in affected.items() if own}


def _needless(opt_outs: dict[str, list[PlannedCase]], results: Sequence[Result]) -> Iterator[str]:
    """Yield a line for each opt-out whose cases all pass without it."""
    statuses = {result.id: result.status for result in results}
    for title, cases in opt_outs.items():
        ran = [statuses[case.id] for case in cases if statuses[case.id] is not Status.SKIPPED]
        if set(ran) == {Status.PASSED}:
            affected_checks = {case.test.check.name for case in cases}
            checks = [name for name in known_checks() if name in affected_checks]
            yield f"not needed: {title}; all {len(ran)} cases pass ({', '.join(checks)})"


def _loose_drafts(rules: Sequence[Rule]) -> list[str]:
    """Return a line for each file with rules that an earlier release drafted."""
    counts = Counter(rule.source.rpartition(", rule ")[0] for rule in rules if is_loose_draft(rule))
    return [
        f"draft again: {count} rules in {file} skip a case or match only the start of its message, as earlier releases "
        "drafted them, and can hide a new bug; run without the file and with --json, then use `gradspec draft`"
        for file, count in counts.items()
    ]


def _hidden_failures(
    opt_outs: dict[str, list[PlannedCase]], results: Sequence[Result], rules: Sequence[Rule]
) -> Iterator[str]:
    """Yield a line for each drafted skip that stood for an error, and now hides a failure instead."""
    failures = {result.id: result for result in results if result.status is Status.FAILED}
    for rule in filter(is_loose_draft, rules):
        hidden = [failures[case.id] for case in opt_outs.get(str(rule), ()) if case.id in failures]
        if hidden:
            yield f"hides a failure: {rule} was drafted for an error, but {hidden[0].id} fails: {first_line(hidden[0])}"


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
    file_rules = session.job.options.rules
    needless = list(_needless(opt_outs, report.results))
    hiding = list(_hidden_failures(opt_outs, report.results, file_rules))
    unmatched = []
    # In a narrowed run, a rule may well match only cases that were left out.
    if not (arguments.keyword or arguments.ids or arguments.shard or session.settings.dtypes):
        for title, _, matched in _selected_cases(session.job, selected):
            if not matched:
                unmatched.append(f"matches nothing: {title}")
    for line in [*needless, *unmatched, *hiding, *_loose_drafts(file_rules)]:
        print(one_line(line))
    tried = f"{len(opt_outs)} opt-outs tried in {len(cases)} cases"
    print(f"{tried}: {len(needless)} not needed; {len(unmatched)} rules match nothing")
    return 1 if needless or unmatched or hiding else 0
