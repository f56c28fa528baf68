"""`gradspec run` and `list`."""

from __future__ import annotations

import argparse
import contextlib
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from gradspec._cli.main import INTERRUPTED
from gradspec._cli.progress import with_progress
from gradspec._cli.reports import files_for, publish
from gradspec._cli.selection import Selection, select
from gradspec._cli.session import Session, open_session, settings_from
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import one_line
from gradspec._harness.snapshot_files import read_manifest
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


def execute(selection: Selection, session: Session) -> Report:
    """The report is incomplete if the run is interrupted or terminated."""
    cases = selection.cases
    options = session.job.options
    results: dict[str, Result] = {}
    with _until_interrupted():
        for result in with_progress(session.results(cases), len(cases)):
            results[result.id] = result
    described = session.environment(list(dict.fromkeys(case.test.device for case in cases)))
    if selection.shard:
        described["shards"] = [selection.shard]
    is_complete = len(results) == len(cases)
    notes = options.notes()
    if not is_complete:
        notes.append(f"interrupted after {len(results)} of {len(cases)} cases")
    return Report([results[case.id] for case in cases if case.id in results], described, is_complete, notes)


def run(arguments: argparse.Namespace) -> int:
    files = files_for(arguments)
    if arguments.timeout is not None and settings_from(arguments).workers == 0:
        raise UsageError("--timeout needs a worker to end; it cannot go with -n 0")
    with open_session(arguments) as session:
        if session.settings.against is not None:
            read_manifest(session.settings.against)  # A folder that is no snapshot is bad usage.
        report = execute(select(arguments, session), session)
    publish(report, files, arguments)
    if not report.complete:
        return INTERRUPTED
    return 0 if report.ok else 1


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
