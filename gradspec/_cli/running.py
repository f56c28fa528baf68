"""`gradspec run` and `list`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from gradspec._checks.stored.revisions import revision_in
from gradspec._checks.stored.snapshot_files import read_manifest
from gradspec._cli import cache
from gradspec._cli.main import INTERRUPTED
from gradspec._cli.progress import with_progress
from gradspec._cli.reports import files_for, publish
from gradspec._cli.selection import Selection, select
from gradspec._cli.session import Session, is_slow, open_session
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.report import Report
from gradspec._report.results import Result, held_to
from gradspec._run.baseline_notes import baseline_notes
from gradspec._run.cases import PlannedCase


def _quick_then_slow(cases: list[PlannedCase], session: Session, is_watching: bool) -> Iterator[Result]:
    """Yield the results of the eager cases first, so that a failure shows soon.

    In watch mode, the slow cases do not start if an eager one has failed.
    """
    quick = []
    for result in session.results([case for case in cases if not is_slow(case)]):
        quick.append(result)
        yield result
    if is_watching and 0 < len(quick) < len(cases):
        if not all(result.ok for result in quick):
            return
        print(f"{wording.summary(quick)} in the eager checks; now the compilers and devices", flush=True)
    yield from session.results(list(filter(is_slow, cases)))


def execute(
    selection: Selection, session: Session, exit_first: bool = False, is_watching: bool = False
) -> tuple[Report, bool]:
    """Run the cases. Return the report, and whether the run was interrupted.

    The report is marked as incomplete if any case did not run.
    """
    cases = selection.cases
    environment = session.environment(list(dict.fromkeys(case.test.device for case in cases))) | selection.whole
    by_id: dict[str, Result] = {}
    was_interrupted = False
    try:
        for result in with_progress(_quick_then_slow(cases, session, is_watching), len(cases), session.running):
            by_id[result.id] = result
            if exit_first and not result.ok:
                break
    except KeyboardInterrupt:
        was_interrupted = True
    results = [by_id[case.id] for case in cases if case.id in by_id]
    is_complete = len(results) == len(cases)
    notes = [*session.job.options.notes(), *selection.notes, *baseline_notes(results)]
    if session.reused_count:
        notes.append(f"{session.reused_count} of the results are from the last run, since no edit affects them")
    if not is_complete:
        ending = "interrupted" if was_interrupted else "stopped"
        notes.append(f"{ending} after {len(results)} of {len(cases)} cases")
    elif not selection.whole:
        results = held_to(session.job.options.require, results)
    return Report(results, environment, is_complete, notes), was_interrupted


def run_session(arguments: argparse.Namespace, session: Session) -> int:
    """Select and run the cases, show and store the report, and return the exit status."""
    files = files_for(arguments)
    if arguments.timeout is not None and session.settings.workers == 0:
        raise UsageError("--timeout works by ending a worker process, so it cannot go with -n 0")
    baseline = session.job.options.against
    if baseline is not None and revision_in(baseline) is None:
        read_manifest(baseline)  # A damaged folder is bad usage, and not an error of each case.
    selection = select(arguments, session, will_run=True)
    report, was_interrupted = execute(selection, session, arguments.exit_first, getattr(arguments, "watch", False))
    cache.remember_failures(report.results)
    if arguments.durations is not None:
        print(*wording.durations(report.results, arguments.durations), "", sep="\n")
    session.save_for_next_run()
    publish(report, files, arguments)
    if was_interrupted:
        return INTERRUPTED
    return 0 if report.ok else 1


def run(arguments: argparse.Namespace) -> int:
    with open_session(arguments) as session:
        return run_session(arguments, session)


def show_list(arguments: argparse.Namespace) -> int:
    """Print the entries or their cases. That builds the modules, which must not change the user's files."""
    with open_session(arguments, protects_files=True) as session:
        cases = select(arguments, session).cases
    if arguments.cases:
        print("\n".join(one_line(case.id) for case in cases))
        return 0
    samples: dict[str, list[str]] = {}
    for case in cases:
        samples.setdefault(case.test.entry.name, []).append(case.sample)
    margin = max(map(len, samples))
    for entry, names in samples.items():
        print(f"{entry:{margin}}  {len(names):4} cases  {one_line(', '.join(dict.fromkeys(names)))}")
    print(f"{len(samples)} entries, {len(cases)} cases")
    return 0
