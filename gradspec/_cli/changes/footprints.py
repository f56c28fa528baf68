"""Measures with coverage.py which of the user's lines a piece of work runs, and notes the files that it reads."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from gradspec._core.user_code import is_own_file

_LIBRARIES = ("gradspec", "torch")
_WRITING = os.O_WRONLY | os.O_RDWR


@attrs.define
class Footprint:
    """The code and the files that a piece of work has used."""

    #: By file, the lines of the user's own code that ran.
    lines: dict[str, list[int]] = attrs.Factory(dict)
    #: The files of the modules that the process has imported since its last footprint.
    modules: set[str] = attrs.Factory(set)
    #: Other files of the user's that it opened, such as a configuration or weights.
    read: set[str] = attrs.Factory(set)
    written: set[str] = attrs.Factory(set)


def imported_files() -> set[str]:
    """Return the file of every module that this process has imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {file for file in files if isinstance(file, str)}


class _Recorder:
    """One for each process, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        import coverage

        specs = [importlib.util.find_spec(name) for name in _LIBRARIES]
        folders = [os.path.dirname(spec.origin) for spec in specs if spec and spec.origin]
        folders += [sysconfig.get_path("stdlib"), "*/site-packages", "*/dist-packages"]
        self._coverage = coverage.Coverage(
            data_file=None, config_file=False, omit=[f"{folder}/*" for folder in folders]
        )
        # The core that is based on sys.monitoring reports each line only once in a process.
        self._coverage.set_option("run:core", "ctrace")
        self._coverage.set_option("run:disable_warnings", ["no-data-collected", "no-ctracer", "trace-changed"])
        self._current: Footprint | None = None
        self._reported_modules: set[str] = set()
        self._module_count = 0
        sys.addaudithook(self._note_opened_file)

    def _note_opened_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._current is not None and isinstance(arguments[0], (str, os.PathLike)):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not path.endswith((".py", ".pyc")):
                (self._current.written if arguments[2] & _WRITING else self._current.read).add(path)

    def _new_modules(self) -> set[str]:
        if len(sys.modules) == self._module_count:  # Listing thousands of modules would cost as much as a case.
            return set()
        self._module_count = len(sys.modules)
        new = imported_files() - self._reported_modules
        self._reported_modules |= new
        return new

    @contextlib.contextmanager
    def recording(self) -> Iterator[Footprint]:
        self._coverage.start()
        self._current = footprint = Footprint()
        try:
            yield footprint
        finally:
            self._current = None
            self._coverage.stop()
            data = self._coverage.get_data()
            for file in filter(is_own_file, data.measured_files()):
                if lines := data.lines(file):
                    footprint.lines[file] = lines
            data.erase()
            footprint.modules = self._new_modules()


@functools.cache
def _recorder() -> _Recorder:
    return _Recorder()


def recording() -> contextlib.AbstractContextManager[Footprint]:
    """Return a context that records a footprint. The footprint is complete once the block has ended."""
    return _recorder().recording()


def call_with_footprint(job: object, function: Callable[..., Any], *args: Any) -> tuple[Any, Footprint]:
    """Return `function(job, *args)`, and its footprint."""
    with recording() as footprint:
        answer = function(job, *args)
    return answer, footprint
