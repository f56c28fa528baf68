"""`--json -`: the report goes to standard output, and everything else to standard error."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradspec._core.errors import UsageError

_FORMS = ("json", "junit", "html")
_OUTPUT = 1
_ERROR = 2


@contextlib.contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """Redirect the file descriptor as well as `sys.stdout`, for native code and child processes."""
    sys.stdout.flush()
    original = os.dup(_OUTPUT)
    os.dup2(_ERROR, _OUTPUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _OUTPUT)
        os.close(original)


@contextlib.contextmanager
def report_on_standard_output(arguments: argparse.Namespace, owns_process: bool) -> Iterator[None]:
    """If a report's file is named `-`, let the command write it to a temporary file, and print that afterwards.

    With `owns_process`, standard output stays redirected until the process ends, since exit handlers and buffers of
    native code may still print.
    """
    forms = [form for form in _FORMS if getattr(arguments, form, None) == "-"]
    if not forms:
        yield
        return
    if len(forms) > 1:
        raise UsageError("only one report can go to standard output")
    if getattr(arguments, "watch", False):
        raise UsageError(f"--watch writes a report after every run, so --{forms[0]} needs a file")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report")
        setattr(arguments, forms[0], str(path))
        with _printing_to_standard_error():
            yield
        if path.exists():
            sys.stdout.write(path.read_text(encoding="utf-8"))
            sys.stdout.flush()
    if owns_process:
        os.dup2(_ERROR, _OUTPUT)
