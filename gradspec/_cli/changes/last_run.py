"""The workers' answers from earlier runs, as far as they are still valid.

Dependencies are kept for each entry, and not for each case. The cases of an entry share work such as building the
samples, so a later case does not run all the code that it depends on.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from gradspec import __version__
from gradspec._checks.stored.revisions import revision_in
from gradspec._checks.stored.snapshot_files import read_manifest
from gradspec._cli import cache
from gradspec._cli.changes.dependencies import (
    Address,
    NameGraph,
    can_affect_any_entry,
    definitions_at,
    edited_definitions,
)
from gradspec._cli.changes.fingerprints import fingerprint
from gradspec._cli.changes.footprints import Footprint, imported_files
from gradspec._cli.changes.moved_lines import LineMoves
from gradspec._cli.changes.outlines import Outline, digest, outline_of
from gradspec._core.user_code import is_own_file
from gradspec._run.plan import Options
from gradspec._spec.entry import ModuleInfo

# Variables with these prefixes configure torch and its backends. Others count if the user's code names them.
_VARIABLE_PREFIXES = ("TORCH", "PYTORCH", "XLA", "PJRT", "CUDA", "CUBLAS", "NVIDIA", "TRITON", "ATEN", "MKL", "ONEDNN")


def _addresses(pairs: Iterable[Sequence[str]]) -> set[Address]:
    return {(file, name) for file, name in pairs}


@attrs.define
class _Record:
    """What is known of one entry."""

    digest: str | None
    dependencies: set[Address] = attrs.field(converter=_addresses)
    #: By a text that names the question, such as one case.
    answers: dict[str, Any] = attrs.Factory(dict)


@attrs.define(kw_only=True)
class _State:
    """The content of the cache file."""

    #: A hash of the options and of the installed packages.
    setting: str | None
    #: The values of environment variables. They are hashed, since one may be a secret.
    variables: str = ""
    #: The size and the time of the last change of each installed module and data file that was used.
    stamps: dict[str, list[int] | None] = attrs.Factory(dict)
    outlines: dict[str, Outline] = attrs.Factory(dict)
    #: The definitions that ran while the entries were imported. They may have computed anything.
    run_on_import: set[Address] = attrs.field(factory=set, converter=_addresses)
    records: dict[str, _Record] = attrs.Factory(dict)
    #: The text of each file whose line numbers occur in a result.
    texts: dict[str, str] = attrs.Factory(dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> _State:
        outlines = {file: Outline.from_json(outline) for file, outline in fields["outlines"].items()}
        records = {name: _Record(**record) for name, record in fields["records"].items()}
        return attrs.evolve(cls(**fields), outlines=outlines, records=records)


def _stamp(file: str) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _source(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError:
        return b""


def _own_sources(files: Iterable[str]) -> set[str]:
    """Return the user's own Python files among these. Some of torch's modules name a file that does not exist."""
    own = [file for file in files if file.endswith(".py") and is_own_file(file)]
    return {os.path.realpath(file) for file in own if os.path.isfile(file)}


def _installed_packages() -> list[str]:
    """Return the names of the packages' metadata folders, which hold their versions."""
    folders = [Path(folder) for folder in sys.path if os.path.isdir(folder)]
    return sorted({path.name for folder in folders for path in folder.glob("*.dist-info")})


def _setting(options: Options, timeout: float) -> str | None:
    """Hash what every result depends on. Options that only select cases are left out."""
    baseline: object = None
    if options.against is not None:
        revision = revision_in(options.against)
        baseline = (revision.commit, revision.accepted) if revision else read_manifest(options.against)
    indexed_devices = [name for name in options.devices or () if ":" in name]
    verdict_options = attrs.evolve(options, checks=None, dtypes=None, devices=indexed_devices, against=None)
    return fingerprint((__version__, sys.version, _installed_packages(), verdict_options, baseline, timeout)).digest


def _variables(outlines: Iterable[Outline]) -> str:
    named = {name for outline in outlines for name in outline.variables}
    values = [item for item in os.environ.items() if item[0] in named or item[0].startswith(_VARIABLE_PREFIXES)]
    return digest(ascii(sorted(values)))


def _is_in_project(file: str) -> bool:
    """Return whether a data file is the user's. Torch's caches and the system's files change by themselves."""
    folders = [os.getcwd(), *(os.path.abspath(folder) for folder in sys.path if is_own_file(folder))]
    is_inside = any(Path(file).is_relative_to(folder) for folder in folders)
    return is_inside and is_own_file(file) and "__pycache__" not in file and not os.path.isdir(file)


class LastRun:
    """Loads the answers that no edit has affected, takes new ones, and saves both.

    `loading` is the footprint of importing the entries, which began at `start_ns`.
    """

    def __init__(
        self, entries: Sequence[ModuleInfo], options: Options, timeout: float, loading: Footprint, start_ns: int
    ) -> None:
        self._cache_name = f"changed-{digest(ascii(options.command))}.json"
        self._start_ns = start_ns
        self._loading = loading
        self._footprints: defaultdict[str, list[Footprint]] = defaultdict(list)
        self._fingerprints = {entry.name: fingerprint(entry) for entry in entries}
        self._state = _State(setting=_setting(options, timeout))
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # Without it, everything runs.
            self._take_over(_State.from_json(cache.read(self._cache_name)))

    def _take_over(self, old: _State) -> None:
        """Keep what is still valid of the saved state."""
        state = self._state
        for file, outline in old.outlines.items():
            source = _source(file)
            state.outlines[file] = outline if digest(source) == outline.text else outline_of(source)
        edited = {
            (file, name)
            for file, outline in old.outlines.items()
            for name in edited_definitions(outline, state.outlines[file])
        }
        if self._affects_all_entries(old, edited):
            return
        records = {}
        for name, record in old.records.items():
            current = self._fingerprints.get(name)
            if current and current.digest and current.digest == record.digest and not record.dependencies & edited:
                records[name] = record
        for file, old_text in old.texts.items():
            if old.outlines[file] is not state.outlines[file]:
                moves = LineMoves(file, old_text, _source(file).decode(errors="replace"))
                for record in records.values():
                    record.answers = moves.applied_to(record.answers)
        state.records, state.stamps, state.run_on_import = records, old.stamps, old.run_on_import

    def _affects_all_entries(self, old: _State, edited: set[Address]) -> bool:
        state = self._state
        if state.setting is None or state.setting != old.setting or _variables(old.outlines.values()) != old.variables:
            return True
        if edited & old.run_on_import or not _own_sources(imported_files()) <= old.outlines.keys():
            return True
        if any(_stamp(file) != stamp for file, stamp in old.stamps.items()):
            return True
        tracked = {address for record in old.records.values() for address in record.dependencies}
        for file, outline in old.outlines.items():
            if outline is not state.outlines[file]:
                names = [name for tracked_file, name in tracked if tracked_file == file]
                if can_affect_any_entry(outline, state.outlines[file], names):
                    return True
        return False

    def knows(self, entry: str) -> bool:
        """Return whether any earlier answer about an entry is still valid."""
        return entry in self._state.records

    def answer(self, entry: str, question: str) -> Any:
        """Return the earlier answer to a question about an entry, or None if there is no valid one."""
        record = self._state.records.get(entry)
        return record.answers.get(question) if record else None

    def remember(self, entry: str, question: str, answer: Any, footprint: Footprint) -> None:
        """Add the footprint to the entry's. Keep the answer, which JSON must be able to hold, unless it is None."""
        self._footprints[entry].append(footprint)
        if entry not in self._state.records:
            self._state.records[entry] = _Record(*self._fingerprints[entry])
        if answer is not None:
            self._state.records[entry].answers[question] = answer

    def _add_files(self) -> None:
        """Note the present state of every file that this run has used."""
        state = self._state
        footprints = [self._loading, *(footprint for own in self._footprints.values() for footprint in own)]
        modules = imported_files().union(*(footprint.modules for footprint in footprints))
        modules.update(file for footprint in footprints for file in footprint.lines)
        for file in _own_sources(modules) - state.outlines.keys():
            state.outlines[file] = outline_of(_source(file))
        read = {file for footprint in footprints for file in footprint.read}
        read -= {file for footprint in footprints for file in footprint.written}
        installed = [file for file in modules if not (file.endswith(".py") and is_own_file(file))]
        state.stamps = {file: _stamp(file) for file in (*installed, *filter(_is_in_project, read))} | state.stamps
        state.variables = _variables(state.outlines.values())

    def _add_dependencies(self) -> None:
        state = self._state
        graph = NameGraph(state.outlines)
        for entry, footprints in self._footprints.items():
            lines: defaultdict[str, set[int]] = defaultdict(set)
            for footprint in footprints:
                for file, numbers in footprint.lines.items():
                    lines[file].update(numbers)
            record = state.records[entry]
            record.dependencies = graph.reachable_from(record.dependencies | definitions_at(lines, state.outlines))
        # A layer that is constructed on import matters only where it is called, and that is measured.
        ran = definitions_at(self._loading.lines, state.outlines)
        state.run_on_import |= {
            (file, name) for file, name in ran if not state.outlines[file].definitions[name].is_layer
        }

    def _was_edited_meanwhile(self) -> bool:
        """Return whether a file changed during the run. Nobody can tell then which version the answers are about."""
        now = time.time_ns()
        stamps = [*map(_stamp, self._state.outlines), *self._state.stamps.values()]
        return any(stamp is not None and self._start_ns < stamp[1] <= now for stamp in stamps)

    def save(self) -> None:
        state = self._state
        self._add_files()
        self._add_dependencies()
        if self._was_edited_meanwhile():
            return
        answers = json.dumps([record.answers for record in state.records.values()])
        mentioned = [file for file in state.outlines if json.dumps(os.path.basename(file))[1:-1] in answers]
        state.texts = {file: _source(file).decode(errors="replace") for file in mentioned}
        cache.write(self._cache_name, state)
