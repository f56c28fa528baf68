"""Writes a report in each form that was asked for, and never overwrites a file that is not a report."""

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
from gradspec._report.report import Report, as_html, as_json, json_ending
from gradspec._report.results import Result, Status
from gradspec._report.stored_results import from_json

_FORMS: dict[str, Callable[[Report], str]] = {"json": as_json, "junit": junit, "html": as_html}
#: Text near the start of a file that shows that gradspec wrote it.
_MARKS = {"junit": rb'<testsuite [^>]*name="gradspec"', "html": rb"<title>gradspec report</title>"}
# Grouping again after each failure takes quadratic time. The findings of a finished run's report are always whole.
_MOST_RESULTS_GROUPED_WHILE_RUNNING = 200


def _holds_something_else(path: Path, form: str) -> bool:
    """Return whether the file has content that is not a report of gradspec's in this form."""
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
    """The files that a run writes its report to.

    The paths are checked and made absolute at once, since a run may take long and may change the working folder.
    """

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
        #: The appended results that belong to a finding or a warning, and the text that now ends the JSON file.
        self._notable: list[Result] = []
        self._ending = json_ending(Report([]))

    def write(self, report: Report) -> None:
        """Write every form. If one file cannot be written, the others still are."""
        errors = []
        for form, path in self._paths.items():
            try:
                write_atomically(path, _FORMS[form](report))
            except UsageError as error:
                errors.append(str(error))
        if errors:
            raise UsageError("; ".join(errors))

    def begin(self, environment: dict[str, Any]) -> None:
        """Write an empty, incomplete report, so that a process that a case crashes does not leave an old green one."""
        empty = Report([], environment, complete=False, notes=["the process ended before the run did"])
        for form, path in self._paths.items():
            if path.is_file() or not path.exists():
                write_atomically(path, _FORMS[form](empty))

    def append(self, stored_results: Iterable[dict[str, Any]]) -> None:
        """Add results to the JSON that `begin` wrote. The file is valid again after each call."""
        path = self._paths.get("json")
        if path is None or not path.is_file():
            return
        old_ending = self._ending
        known_count = len(self._notable)
        text = ""
        for stored in stored_results:
            text += self._separator + json.dumps(stored)
            self._separator = ",\n"
            result = from_json(stored)
            if not result.ok or result.status is Status.WARNING:
                self._notable.append(result)
        if known_count < len(self._notable) <= _MOST_RESULTS_GROUPED_WHILE_RUNNING:
            self._ending = json_ending(Report(self._notable))
        with path.open("r+b", buffering=0) as file:
            file.seek(-len(old_ending), os.SEEK_END)  # JSON text is ASCII, so characters are bytes.
            file.write((text + self._ending).encode())
            file.truncate()
