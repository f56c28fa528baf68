"""Writes a report in each form that was asked for, and over nothing but an earlier report."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gradspec._core.errors import UsageError
from gradspec._core.files import require_writable, write_atomically
from gradspec._report.junit import junit
from gradspec._report.report import JSON_ENDING, Report, as_html, as_json

_FORMS: dict[str, Callable[[Report], str]] = {"json": as_json, "junit": junit, "html": as_html}
_MARKS = {"junit": rb'<testsuite [^>]*name="gradspec"', "html": rb"<title>gradspec report</title>"}


def _holds_something_else(path: Path, form: str) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    if form in _MARKS:
        with path.open("rb") as file:
            return not re.search(_MARKS[form], file.read(1000))
    try:
        Report.load(path)
    except UsageError:
        return True
    return False


class ReportFiles:
    """The paths are tried and made absolute at once, since a run may take long and may change the working folder."""

    def __init__(self, **paths: str | None) -> None:
        given = {form: path for form, path in paths.items() if path is not None}
        if len({Path(path).resolve() for path in given.values()}) < len(given):
            raise UsageError("--json, --junit and --html each need a file of their own")
        for form, path in given.items():
            require_writable(path)
            if path.endswith((".py", ".toml")) or _holds_something_else(Path(path), form):
                raise UsageError(f"will not write a report over {path}, which is no {form} report of gradspec's")
        self._paths = {form: Path(path).absolute() for form, path in given.items()}
        self._separator = ""

    def write(self, report: Report) -> None:
        """One that cannot be written does not keep the others from it."""
        errors = []
        for form, path in self._paths.items():
            try:
                write_atomically(path, _FORMS[form](report))
            except UsageError as error:
                errors.append(str(error))
        if errors:
            raise UsageError("; ".join(errors))

    def begin(self, environment: dict[str, Any]) -> None:
        """For a process that a case may crash: what it leaves then says that the run did not end."""
        empty = Report([], environment, complete=False, notes=["the process ended before the run did"])
        for form, path in self._paths.items():
            if path.is_file() or not path.exists():
                write_atomically(path, _FORMS[form](empty))

    def append(self, stored_results: Iterable[dict[str, Any]]) -> None:
        """To the JSON that `begin` wrote, which is whole again after each result."""
        if (path := self._paths.get("json")) is not None and path.is_file():
            with path.open("r+b", buffering=0) as file:
                for result in stored_results:
                    file.seek(-len(JSON_ENDING), os.SEEK_END)
                    file.write(f"{self._separator}{json.dumps(result)}{JSON_ENDING}".encode())
                    self._separator = ",\n"
