"""`gradspec snapshot`."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradspec._checks.registry import STORED_GROUP
from gradspec._checks.stored.capture import take_snapshot
from gradspec._checks.stored.snapshot_files import MANIFEST, encoded, read_manifest, snapshot_name, write_manifest
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.selection import select
from gradspec._cli.session import Session, open_session
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.files import require_writable, write_atomically
from gradspec._core.plain_text import printable
from gradspec._run.cases import PlannedCase
from gradspec._run.runner import outcome_without_running
from gradspec._run.trials import running_case, trial_for
from gradspec._workers.post_mortem import Crashed


def _store(job: Job, key: TestKey, sample: str, folder: str) -> tuple[str, dict[str, Any] | str]:
    """Take one snapshot and write its file. Return its name, and its record or the reason why there is none."""
    case = PlannedCase(job.test(key), sample)
    name = snapshot_name(case.test.entry.name, sample, case.test.dtype, case.test.training)
    try:
        trial = trial_for(case, job.options)
        with running_case(trial):
            record, content = encoded(name, take_snapshot(trial, job.options.seed))
    except (CheckFailed, NoVerdict, UsageError) as error:
        return name, str(error)
    write_atomically(Path(folder, record["file"]), content)
    return name, record


def _earlier_records(folder: Path, may_replace: bool) -> dict[str, Any]:
    """Return the records that the folder already holds, each with the environment in which it was taken.

    Raise UsageError if writing to the folder would lose anything that the user has not agreed to replace.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"cannot write snapshots to {folder}: it is a file")
    if not folder.exists() or not any(folder.iterdir()):
        return {}
    if not (folder / MANIFEST).exists():
        raise UsageError(f"{folder} holds other files than snapshots; choose another folder")
    if not may_replace:
        raise UsageError(f"{folder} holds snapshots, which would be lost; pass --replace, or choose another folder")
    manifest = read_manifest(folder)
    return {name: {"environment": manifest["environment"]} | record for name, record in manifest["snapshots"].items()}


def _take_snapshots(session: Session, cases: list[PlannedCase], folder: str) -> tuple[dict[str, Any], list[str]]:
    """Write a file for each case. Return the records by name, and a line for each case that has no snapshot."""
    records = {}
    problems = []
    for case in cases:
        answer = session.call(_store, key_of(case.test), case.sample, folder)
        name, record = (case.id, str(answer)) if isinstance(answer, Crashed) else answer
        if isinstance(record, str):
            problems.append(f"no snapshot of {name}: {record}")
        else:
            records[name] = record
    return records, problems


def snapshot(arguments: argparse.Namespace) -> int:
    """Store snapshots. They are written beside the folder first, so that the old ones survive a run that fails."""
    folder = Path(arguments.output).resolve()
    earlier = _earlier_records(folder, arguments.replace)
    require_writable(folder.with_name(f"{folder.name}.json"))
    arguments.checks = [STORED_GROUP]
    arguments.devices = arguments.devices or ["cpu"]
    with open_session(arguments) as session, tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        selected = select(arguments, session).cases
        cases = [case for case in selected if not outcome_without_running(case, session.job.options)]
        devices = list(dict.fromkeys(case.test.device for case in cases))
        if len(devices) != 1:
            raise UsageError("snapshots are taken on one device; choose it with --device")
        records, problems = _take_snapshots(session, cases, scratch)
        if records and not (problems and earlier):
            write_manifest(Path(scratch), session.environment(devices), earlier | records)
            folder.mkdir(exist_ok=True)
            for file in [*(record["file"] for record in records.values()), MANIFEST]:
                shutil.move(Path(scratch, file), folder / file)
            summary = f"{len(records)} snapshots in {arguments.output}"
            if kept := earlier.keys() - records.keys():
                summary += f", beside {len(kept)} earlier ones"
            print(summary)
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    return 1 if problems else 0
