"""What one command leaves for the next, in the working folder. Nothing depends on it being there."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from gradspec._core.errors import UsageError
from gradspec._core.files import write_atomically
from gradspec._report.results import Result

_FOLDER = Path(".gradspec_cache")
_FAILURES = "last-failed.json"


def path_for(name: str) -> Path:
    try:
        _FOLDER.mkdir(exist_ok=True)
        (_FOLDER / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UsageError(f"cannot write {_FOLDER}: {error.strerror}") from None
    return _FOLDER / name


def last_failed() -> set[str]:
    """The ids of the cases that failed when they last ran."""
    try:
        return set(map(str, json.loads((_FOLDER / _FAILURES).read_text())))
    except (OSError, ValueError, TypeError):
        return set()


def remember_failures(results: Sequence[Result]) -> None:
    before = last_failed()
    now = (before - {each.id for each in results}) | {each.id for each in results if not each.ok}
    if now != before:
        with contextlib.suppress(UsageError):  # A folder that cannot be written is no reason to fail a run.
            write_atomically(path_for(_FAILURES), json.dumps(sorted(now), indent=0))
