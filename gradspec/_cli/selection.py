"""From the command line to a list of cases."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from gradspec._checks.registry import known_checks
from gradspec._cli import cache, keywords
from gradspec._cli.job import Job, key_of
from gradspec._cli.session import Session
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError, unknown
from gradspec._report.merging import digest_of
from gradspec._run.cases import ALL_SAMPLES, PlannedCase
from gradspec._run.modes import EvalSamples, Probe, probe_in_workers, with_eval_mode
from gradspec._run.plan import Test, plan, require_planned
from gradspec._spec.entry import ModuleInfo
from gradspec._workers.post_mortem import Crashed


@attrs.frozen
class Selection:
    """The cases that a command runs, and what its report says about that choice."""

    cases: list[PlannedCase]
    #: For a shard, what its report says of the whole run, so that `merge` can judge that.
    whole: dict[str, Any] = attrs.Factory(dict)
    notes: list[str] = attrs.Factory(list)


def _tests_named_in(ids: Sequence[str], job: Job) -> list[Test]:
    """Return the tests of the cases that `--case` names. They may be of any check and dtype, selected or not."""
    offered: set[torch.dtype] = set()
    for entry in job.entries:
        offered.update(entry.dtypes, *entry.device_dtypes.values())
    names = {case_id.partition("[")[0] for case_id in ids}
    # Where the entry does not declare its modes, a case in eval mode is derived later from the test of train mode.
    names |= {name.replace("_eval_mode_", "_") for name in names}
    indexed_devices = [name for name in job.options.devices or () if ":" in name]
    found = []
    for dtype in sorted(map(dtype_name, offered)):
        if any(name.endswith(f"_{dtype}") for name in names):
            everything = attrs.evolve(
                job.options, checks=list(known_checks()), dtypes=[dtype], devices=indexed_devices or None, require=()
            )
            found += [test for test in plan(job.entries, everything) if test.name in names]
    return found


def _cases_of_tests(tests: Sequence[Test], session: Session) -> list[PlannedCase]:
    """Return a case for each sample of each test.

    A worker makes the samples, so that a sample function that crashes costs only its own entry.
    """
    by_entry: dict[ModuleInfo, list[Test]] = {}
    for test in tests:
        by_entry.setdefault(test.entry, []).append(test)
    cases = []
    for entry, own_tests in by_entry.items():
        names = session.ask(entry, Job.sample_names, list(map(key_of, own_tests)))
        if isinstance(names, Crashed):
            session.lose(entry, names)
            names = [[ALL_SAMPLES]] * len(own_tests)
        for test, samples in zip(own_tests, names, strict=True):
            cases += [PlannedCase(test, sample) for sample in samples]
    return cases


def _may_match(case: PlannedCase, matches: Callable[[str], bool]) -> bool:
    """Return whether `-k` matches the case in either mode.

    This is asked before the modes are probed, because probing runs the module, and a deselected module must not run.
    """
    return matches(case.id) or matches(PlannedCase(attrs.evolve(case.test, training=False), case.sample).id)


def _tests_to_probe(cases: list[PlannedCase], session: Session) -> list[Test]:
    """Return one test for each entry and device whose modes must be probed."""
    tests: dict[tuple[ModuleInfo, str], Test] = {}

    def note(test: Test) -> EvalSamples:
        if not session.is_lost(test.entry):
            tests.setdefault((test.entry, test.device), test)
        return {}

    with_eval_mode(cases, session.job.options, note)
    return list(tests.values())


def _in_both_modes(cases: list[PlannedCase], session: Session, will_run: bool) -> list[PlannedCase]:
    """Add the cases in eval mode. A sample that crashes or hangs the probe gets them too, and they report it."""
    tests = _tests_to_probe(cases, session)
    first_answers: dict[Test, Any] = {}
    if will_run:
        whole_probes = {test: (key_of(test), None) for test in tests}
        first_answers = session.ask_in_parallel(Job.samples_with_two_modes, whole_probes, cases)

    def ask(test: Test, probe: Probe | None) -> EvalSamples | Crashed:
        if probe is None and test in first_answers:
            return first_answers[test]
        return session.ask(test.entry, Job.samples_with_two_modes, key_of(test), probe, may_crash=True)

    answers = {(test.entry, test.device): probe_in_workers(functools.partial(ask, test)) for test in tests}
    return with_eval_mode(cases, session.job.options, lambda test: answers.get((test.entry, test.device), {}))


def _with_ids(cases: list[PlannedCase], ids: Sequence[str]) -> list[PlannedCase]:
    """Return the cases with these ids, in the order given. Raise UsageError for an unknown id."""
    known = {case.id: case for case in cases} | {case.test.name: case for case in cases if case.sample == ALL_SAMPLES}
    chosen = []
    for wanted in ids:
        if (case := known.get(wanted) or known.get(wanted.partition("[")[0])) is None:
            advice = f"unknown case {wanted!r}; see `gradspec list --cases`"
            raise UsageError(unknown("case", wanted, known) if known else advice)
        chosen.append(case)
    return list(dict.fromkeys(chosen))


def _shard(cases: list[PlannedCase], text: str, required: Sequence[str]) -> Selection:
    """Return the part of the cases that `--shard I/N` names."""
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard must be I/N with I from 1 to N, not {text!r}")
    number, count = map(int, parts.groups())
    if number > len(cases):
        raise UsageError(f"shard {number}/{count} is empty: there are only {len(cases)} cases")
    ids = sorted(case.id for case in cases)  # The entries may come in another order in each process.
    own = set(ids[number - 1 :: count])
    whole = {"shards": [f"{number}/{count}"], "selection": digest_of(ids), "required": list(required)}
    return Selection([case for case in cases if case.id in own], whole)


def _last_failed(selection: Selection) -> Selection:
    """Keep the cases that failed last time, or all if none of them did."""
    ids = cache.last_failed()
    if failed := [case for case in selection.cases if case.id in ids]:
        return attrs.evolve(selection, cases=failed, notes=[f"only the {len(failed)} cases that failed last time ran"])
    return attrs.evolve(selection, notes=["none of these cases failed last time, so all ran"])


def select(arguments: argparse.Namespace, session: Session, will_run: bool = False) -> Selection:
    """Return the cases that the command line selects. With `will_run`, import the compilers early if any are needed."""
    job = session.job
    ids = getattr(arguments, "ids", None)
    keyword = getattr(arguments, "keyword", None)
    matches = keywords.matcher(keyword) if keyword else None
    tests = _tests_named_in(ids, job) if ids else plan(job.entries, job.options)
    due = [test for test in tests if not session.is_unchanged(test.entry) and (matches is None or matches(test.name))]
    if will_run and any(test.check.slow for test in due):
        session.import_compilers()
    if will_run and len({test.entry for test in due}) > 1:
        session.start_two_workers()
    cases = [case for case in _cases_of_tests(tests, session) if matches is None or _may_match(case, matches)]
    cases = _in_both_modes(cases, session, will_run)
    if ids:
        cases = _with_ids(cases, ids)
    if matches is not None and not (cases := [case for case in cases if matches(case.id)]):
        raise UsageError(f"nothing is selected: no case matches -k {keyword!r}")
    if not cases:
        raise UsageError("nothing is selected: all samples have quick=True, which leaves out the chosen checks")
    if getattr(arguments, "require", None):  # What only the settings require may be left out by hand.
        require_planned(job.options.require, [case.test for case in cases])
    shard = getattr(arguments, "shard", None)
    selection = _shard(cases, shard, job.options.require) if shard else Selection(cases)
    return _last_failed(selection) if getattr(arguments, "last_failed", False) else selection
