"""`gradspec merge`, `diff` and `draft`, and how a report is shown and stored."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rich.console import Console

from gradspec._core.errors import UsageError, listed
from gradspec._core.faults import Kind
from gradspec._core.files import emit
from gradspec._core.plain_text import one_line
from gradspec._report import diff, github
from gradspec._report.files import ReportFiles
from gradspec._report.merging import merged
from gradspec._report.report import Report, rendered
from gradspec._run.drafting import can_be_accepted, draft


def files_for(arguments: argparse.Namespace) -> ReportFiles:
    return ReportFiles(json=arguments.json, junit=arguments.junit, html=arguments.html)


def publish(report: Report, files: ReportFiles, arguments: argparse.Namespace) -> None:
    """Write the report to its files, print it, and on GitHub Actions add annotations and a job summary."""
    try:
        files.write(report)
    finally:
        text = rendered(report, arguments.tb)
        if github.is_active():
            print(github.inert(text.plain))
        else:
            Console().print(text, soft_wrap=True)
        for annotation in github.publish(report):
            print(annotation)


def _require_replaceable(path: str, inputs: list[str], by: Report) -> None:
    """Raise a UsageError if writing the merged report would lose a shard, as `merge --json a.json b.json` would."""
    if any(map(Path(path).samefile, inputs)):
        raise UsageError(f"{path} is one of the reports to merge; choose another name for the result")
    if lost := {result.id for result in Report.load(path).results} - {result.id for result in by.results}:
        raise UsageError(f"{path} holds {len(lost)} results that would be lost; is a file name missing before it?")


def merge(arguments: argparse.Namespace) -> int:
    files = files_for(arguments)
    report = merged({path: Report.load(path) for path in arguments.reports})
    if arguments.json and Path(arguments.json).is_file() and Path(arguments.json).stat().st_size:
        _require_replaceable(arguments.json, arguments.reports, report)
    publish(report, files, arguments)
    return 0 if report.ok else 1


def compare(arguments: argparse.Namespace) -> int:
    old = Report.load(arguments.old)
    new = Report.load(arguments.new)
    changes = diff.changes(old, new)
    print(github.inert(diff.describe_changes(old, new, changes)))
    return 1 if changes[diff.BROKE] or diff.is_partial(old, new) else 0


def draft_rules(arguments: argparse.Namespace) -> int:
    report = Report.load(arguments.report)
    emit(draft(report), arguments.output)
    if timeouts := sum(result.kind is Kind.TIMEOUT and not result.ok for result in report.results):
        print(f"{timeouts} cases are expected to time out, so every run will wait for them", file=sys.stderr)
    if any(can_be_accepted(result) and not (result.place and result.place.file) for result in report.results):
        advice = "the report is from an earlier release, so these rules match on messages; draft from a new run instead"
        print(advice, file=sys.stderr)
    if left := [result.id for result in report.results if not result.ok and not can_be_accepted(result)]:
        print(one_line(f"no rule can accept {listed(left, 3)}"), file=sys.stderr)
    if not report.complete:
        print("the report is incomplete, so a whole run may find more", file=sys.stderr)
    return 0
