"""`gradspec snapshot`."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradspec._checks.registry import STORED_GROUP
from gradspec._checks.stored.snapshot import take_snapshot
from gradspec._checks.stored.snapshot_files import MANIFEST, encoded, snapshot_name, write_manifest
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.selection import select
from gradspec._cli.session import open_session
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.files import require_writable, write_atomically
from gradspec._core.plain_text import printable
from gradspec._run.cases import PlannedCase
from gradspec._run.runner import outcome_without_running
from gradspec._run.trials import running_case, trial_for
from gradspec._workers.post_mortem import Crashed


def _store(job: Job, key: TestKey, sample: str, folder: str) -> tuple[str, dict[str, Any] | str]:
    """The snapshot's name, and its record or why there is none."""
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


def _require_free(folder: Path, may_replace: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"cannot write snapshots to {folder}: it is a file")
    if not folder.exists() or not any(folder.iterdir()):
        return
    if (
        any(each.name != MANIFEST and each.suffix != ".safetensors" for each in folder.iterdir())
        or not (folder / MANIFEST).exists()
    ):
        raise UsageError(f"{folder} holds other files than snapshots; choose another folder")
    if not may_replace:
        raise UsageError(f"{folder} holds snapshots, which would be lost; pass --replace, or choose another folder")


def snapshot(arguments: argparse.Namespace) -> int:
    """Everything is written beside the folder first, so that an old one survives a run that fails."""
    folder = Path(arguments.output).absolute()
    _require_free(folder, arguments.replace)
    require_writable(folder.with_name(f"{folder.name}.json"))
    arguments.checks = [STORED_GROUP]
    arguments.devices = arguments.devices or ["cpu"]
    records = {}
    problems = []
    with open_session(arguments) as session, tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft_folder = Path(scratch, "new")
        draft_folder.mkdir()
        cases = [
            case for case in select(arguments, session).cases if not outcome_without_running(case, session.job.options)
        ]
        if len(devices := list(dict.fromkeys(case.test.device for case in cases))) != 1:
            raise UsageError("snapshots are taken on one device; choose it with --device")
        for case in cases:
            answer = session.call(_store, key_of(case.test), case.sample, str(draft_folder))
            name, record = (case.id, str(answer)) if isinstance(answer, Crashed) else answer
            if isinstance(record, str):
                problems.append(f"no snapshot of {name}: {record}")
            else:
                records[name] = record
        if records and not (problems and arguments.replace):
            write_manifest(draft_folder, session.environment(devices), records)
            if folder.exists():
                folder.rename(Path(scratch, "old"))
            draft_folder.rename(folder)
            print(f"{len(records)} snapshots in {arguments.output}")
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    return 1 if problems else 0
