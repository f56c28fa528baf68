"""Writes a report in each form that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from gradspec._core.errors import UsageError
from gradspec._core.files import require_writable, write_atomically
from gradspec._report.junit import junit
from gradspec._report.report import Report, as_html, as_json

_FORMS: dict[str, Callable[[Report], str]] = {"json": as_json, "junit": junit, "html": as_html}


class ReportFiles:
    """The paths are tried and made absolute at once, since a run may take long and may change the working folder."""

    def __init__(self, **paths: str | None) -> None:
        given = {form: path for form, path in paths.items() if path is not None}
        if len({Path(path).resolve() for path in given.values()}) < len(given):
            raise UsageError("--json, --junit and --html each need a file of their own")
        for path in given.values():
            if path.endswith((".py", ".toml")):
                raise UsageError(f"will not write a report over {path}; is a file name missing before it?")
            require_writable(path)
        self._paths = {form: Path(path).absolute() for form, path in given.items()}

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
