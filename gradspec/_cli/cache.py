"""What one command leaves for the next, in the working folder. Nothing depends on it being there."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._core.files import write_atomically
from gradspec._report.results import Result

_FOLDER = Path(".gradspec_cache")
_FAILURES = "last-failed.json"


def path_for(name: str) -> Path:
    """Return the path of a file in the cache, and create the folder so that git ignores it."""
    try:
        _FOLDER.mkdir(exist_ok=True)
        (_FOLDER / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UsageError(f"cannot write {_FOLDER}: {error.strerror}") from None
    return _FOLDER / name


def read(name: str) -> Any:
    """Return the content of a JSON file in the cache, or None if it is missing or damaged."""
    try:
        return json.loads((_FOLDER / name).read_text())
    except (OSError, ValueError):
        return None


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else attrs.asdict(value, recurse=False)


def write(name: str, content: object) -> None:
    """Write a JSON file to the cache. A folder that cannot be written is no reason to fail a run."""
    with contextlib.suppress(UsageError):
        write_atomically(path_for(name), json.dumps(content, default=_as_json))


def last_failed() -> set[str]:
    """Return the ids of the cases that failed when they last ran."""
    ids = read(_FAILURES)
    return set(map(str, ids)) if isinstance(ids, list) else set()


def remember_failures(results: Sequence[Result]) -> None:
    """Update the list for `--last-failed`. Cases that did not run keep their place in it."""
    before = last_failed()
    now = (before - {result.id for result in results}) | {result.id for result in results if not result.ok}
    if now != before:
        write(_FAILURES, sorted(now))
