"""`gradspec run` and `list`."""

from __future__ import annotations

import argparse
import contextlib
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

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
from gradspec._report.results import Result


@contextmanager
def _until_interrupted() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def execute(selection: Selection, session: Session, stops_at_failure: bool = False) -> Report:
    """The report is incomplete if the run is interrupted, terminated or stopped."""
    cases = selection.cases
    results: dict[str, Result] = {}
    ending = "interrupted"
    with _until_interrupted():
        for result in with_progress(session.results(cases), len(cases)):
            results[result.id] = result
            if stops_at_failure and not result.ok:
                ending = "stopped at the first failure,"
                break
    described = session.environment(list(dict.fromkeys(case.test.device for case in cases)))
    if selection.shard:
        described["shards"] = [selection.shard]
    is_complete = len(results) == len(cases)
    notes = [*session.job.options.notes(), *selection.notes]
    if not is_complete:
        notes.append(f"{ending} after {len(results)} of {len(cases)} cases")
    return Report([results[case.id] for case in cases if case.id in results], described, is_complete, notes)


def _execute_eager_first(selection: Selection, session: Session, arguments: argparse.Namespace) -> Report:
    """Shows the report of the eager cases as soon as there is one. A failure among them ends the run."""
    eager = [case for case in selection.cases if not is_slow(case)]
    if len(eager) in (0, len(selection.cases)):
        return execute(selection, session, arguments.exit_first)
    first = execute(attrs.evolve(selection, cases=eager), session, arguments.exit_first)
    if not first.ok:
        return attrs.evolve(
            first, complete=False, notes=[*first.notes, "the compilers and devices wait for a green run"]
        )
    print(f"{wording.summary(first.results)} in the eager checks; now the compilers and devices", flush=True)
    rest = attrs.evolve(selection, cases=list(filter(is_slow, selection.cases)))
    second = execute(rest, session, arguments.exit_first)
    return attrs.evolve(second, results=first.results + second.results)


def run_session(arguments: argparse.Namespace, session: Session, shows_eager_first: bool = False) -> int:
    files = files_for(arguments)
    if arguments.timeout is not None and session.settings.workers == 0:
        raise UsageError("--timeout needs a worker to end; it cannot go with -n 0")
    if session.settings.against is not None:
        read_manifest(session.settings.against)  # A folder that is no snapshot is bad usage.
    selection = select(arguments, session, prepares=True)
    if shows_eager_first:
        report = _execute_eager_first(selection, session, arguments)
    else:
        report = execute(selection, session, arguments.exit_first)
    cache.remember_failures(report.results)
    if arguments.durations is not None:
        print(*wording.durations(report.results, arguments.durations), "", sep="\n")
    publish(report, files, arguments)
    has_stopped_at_failure = arguments.exit_first and not all(result.ok for result in report.results)
    if not report.complete and not has_stopped_at_failure:
        return INTERRUPTED
    return 0 if report.ok else 1


def run(arguments: argparse.Namespace) -> int:
    with open_session(arguments) as session:
        return run_session(arguments, session)


def show_list(arguments: argparse.Namespace) -> int:
    with open_session(arguments) as session:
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
