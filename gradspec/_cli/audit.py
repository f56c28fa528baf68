"""`gradspec audit`: runs what rules and flags keep from running, and lists those that are not needed."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import attrs

from gradspec._backends.registry import device_named
from gradspec._checks.registry import known_checks
from gradspec._cli.running import INTERRUPTED, execute
from gradspec._cli.selection import Selection, select
from gradspec._report import wording
from gradspec._report.results import Status
from gradspec._run.runner import Case, rules_for
from gradspec._spec.rules import Rule


def _rules(selection: Selection) -> Iterator[tuple[str, Rule, list[Case]]]:
    """Each rule that the selection could meet, with a title and the cases that it may apply to."""
    by_entry: dict[str, list[Case]] = {}
    for case in selection.cases:
        by_entry.setdefault(case.test.entry.name, []).append(case)
    devices = list(dict.fromkeys(case.test.device for case in selection.cases))
    checks = {name for case in selection.cases for name in (case.test.check.name, case.test.check.group)}
    owned = [
        (f"entry {e.name}: {rule}", rule, by_entry[e.name])
        for e in selection.entries
        if e.name in by_entry
        for rule in e.rules
    ]
    owned += [
        (f"device {name}: {rule}", rule, selection.cases) for name in devices for rule in device_named(name).rules
    ]
    owned += [(str(rule), rule, selection.cases) for rule in selection.options.rules]
    for title, rule, cases in owned:
        names = {name.removeprefix("test_") for name in rule.checks}
        is_in_reach = (not rule.device or set(rule.device) & set(devices)) and (not names or names & checks)
        if is_in_reach and rule.fits_release() and not rule.borrowed and rule.action != "decorate":
            yield title, rule, cases


def _opt_outs(selection: Selection, is_whole: bool) -> tuple[dict[str, list[Case]], list[str]]:
    held: dict[str, list[Case]] = {}
    idle = []
    for title, rule, cases in _rules(selection):
        matched = [case for case in cases if rule.selects(case.test.address(case.sample))]
        if not matched and is_whole:
            idle.append(title)
        elif rule.action in ("skip", "tolerance"):
            held[title] = [case for case in matched if rule.applies(case.test.address(case.sample))]
    for case in selection.cases:
        entry, claim = case.test.entry, case.test.check.claim
        if claim and getattr(entry, claim) is False:
            held.setdefault(f"entry {entry.name}: {claim}=False", []).append(case)
        for rule in rules_for(case.test.address(case.sample), (), selection.options.rules):
            if rule.reason.startswith("not on the allow-list"):
                held.setdefault(
                    f"{entry.name}, {case.test.check.name} on {case.test.device}: off the allow-list", []
                ).append(case)
    return {title: cases for title, cases in held.items() if cases}, idle


def audit(arguments: argparse.Namespace) -> int:
    arguments.audit = True
    selection = select(arguments)
    is_whole = not (arguments.keyword or arguments.ids or arguments.shard or selection.settings.dtypes)
    held, idle = _opt_outs(selection, is_whole)
    cases = list(dict.fromkeys(case for listed in held.values() for case in listed))
    statuses = {}
    if cases:
        report = execute(attrs.evolve(selection, cases=cases), arguments.gateways)
        if not report.complete:
            return INTERRUPTED
        statuses = {result.id: result.status for result in report.results}
    needless = 0
    for title, listed in held.items():
        found = [statuses[case.id] for case in listed if statuses[case.id] is not Status.SKIPPED]
        if found and set(found) == {Status.PASSED}:
            needless += 1
            checks = [name for name in known_checks() if any(case.test.check.name == name for case in listed)]
            print(wording.one_line(f"not needed: {title}; all {len(found)} cases pass ({', '.join(checks)})"))
    for title in idle:
        print(wording.one_line(f"matches nothing: {title}"))
    print(f"{len(held)} opt-outs tried in {len(cases)} cases: {needless} not needed; {len(idle)} rules match nothing")
    return 1 if needless or idle else 0
