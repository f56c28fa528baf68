"""Measures with coverage.py which branches of a module's code a sample runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType

import attrs
import coverage

from gradspec._core.user_code import is_users_file

#: A file, the line that execution left, and the line that it went to. Negative lines enter or leave a function.
Arc = tuple[str, int, int]
_MEASURED_METHODS = ("__init__", "forward")


def _new_coverage(patterns: list[str]) -> coverage.Coverage:
    """Create a measurement that stays in memory and ignores the project's own coverage settings."""
    measurement = coverage.Coverage(data_file=None, config_file=False, branch=True, include=patterns)
    # The core that is based on sys.monitoring reports each branch only once in a process.
    measurement.set_option("run:core", "ctrace")
    measurement.set_option("run:disable_warnings", ["no-data-collected", "no-ctracer", "trace-changed"])
    return measurement


def package_location(kind: object) -> str:
    """Return the folder of the top-level package that defines a class, or the file if it is in no package."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    location = os.path.realpath(getattr(module, "__file__", None) or os.devnull)
    depth = getattr(module, "__name__", "").count(".") + hasattr(module, "__path__")
    for _ in range(depth):
        location = os.path.dirname(location)
    return location


@functools.cache
def _coverage_of(location: str) -> coverage.Coverage:
    return _new_coverage([os.path.join(location, "*") if os.path.isdir(location) else location])


@contextlib.contextmanager
def recording_arcs(kind: object) -> Iterator[set[Arc]]:
    """Record the arcs that run in the package of a class. The set is filled when the block ends, also by an error."""
    measurement = _coverage_of(package_location(kind))
    arcs: set[Arc] = set()
    measurement.start()
    try:
        yield arcs
    finally:
        measurement.stop()
        data = measurement.get_data()
        for file in data.measured_files():
            arcs.update((file, start, end) for start, end in data.arcs(file) or ())
        data.erase()


@attrs.frozen
class Reach:
    """How much of the `__init__` and `forward` of some classes has run."""

    reached: int = 0
    total: int = 0
    #: For each file, the numbers of the lines in those methods that never ran.
    missing_lines: dict[str, list[int]] = attrs.Factory(dict)

    def __add__(self, other: Reach) -> Reach:
        files = sorted(self.missing_lines.keys() | other.missing_lines.keys())
        missing = {
            file: sorted({*self.missing_lines.get(file, ()), *other.missing_lines.get(file, ())}) for file in files
        }
        return Reach(self.reached + other.reached, self.total + other.total, missing)

    @property
    def percent(self) -> float:
        return 100 * self.reached / self.total if self.total else 100.0


def _own_methods(kind: type) -> Iterator[CodeType]:
    """Yield the code of the measured methods that the class defines itself."""
    for name in _MEASURED_METHODS:
        code = getattr(inspect.unwrap(vars(kind).get(name, object)), "__code__", None)
        if code is not None and is_users_file(code.co_filename) and os.path.isfile(code.co_filename):
            yield code


def reach_of(kinds: Iterable[type], arcs: Iterable[Arc]) -> Reach:
    """Count the branches in `__init__` and `forward` of the classes, and those of them that the arcs took."""
    lines_by_file: dict[str, set[int]] = {}
    for kind in kinds:
        for code in _own_methods(kind):
            lines = {line for _, _, line in code.co_lines() if line is not None and line != code.co_firstlineno}
            lines_by_file.setdefault(os.path.realpath(code.co_filename), set()).update(lines)
    taken: dict[str, set[tuple[int, int]]] = {file: set() for file in lines_by_file}
    for file, start, end in arcs:
        if file in taken:
            taken[file].add((start, end))
    measurement = _new_coverage(list(taken))
    measurement.get_data().add_arcs(taken)
    reach = Reach()
    for file, lines in lines_by_file.items():
        counts = [count for line, count in measurement.branch_stats(file).items() if line in lines]
        missing = [line for line in measurement.analysis2(file)[3] if line in lines]
        total = sum(exits for exits, _ in counts)
        reached = sum(exits_taken for _, exits_taken in counts)
        reach += Reach(reached, total, {file: missing} if missing else {})
    return reach
