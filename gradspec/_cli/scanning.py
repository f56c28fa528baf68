"""`gradspec scan`, and the writing of entries that `check` shares with it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from shlex import quote

import attrs

from gradspec._authoring.branches import Reach
from gradspec._authoring.entry_file import Draft, entry_file
from gradspec._authoring.sandbox import Sandbox
from gradspec._authoring.scan.discovery import class_named, classes_in
from gradspec._authoring.scan.scanning import SECONDS_FOR_A_SEARCH, Accelerator, Scanned, scanned_drafts
from gradspec._backends.registry import CPU, available_devices, known_devices, require_device, split_index
from gradspec._cli.main import INTERRUPTED
from gradspec._cli.progress import counted
from gradspec._cli.session import settings_from
from gradspec._cli.targets import root_and_packages
from gradspec._core.errors import UsageError
from gradspec._core.files import emit, require_new
from gradspec._core.plain_text import one_line
from gradspec._run.settings import Settings
from gradspec._run.toml_files import lower_words
from gradspec._workers.post_mortem import Crashed


@attrs.frozen
class Target:
    """A package, a module, or one class in a module."""

    module: str
    class_name: str = ""
    #: The folders to import it from, if it was given as a path.
    folders: tuple[str, ...] = ()


def _is_module_name(text: str) -> bool:
    return all(map(str.isidentifier, text.split(".")))


def parse_target(word: str) -> Target:
    """Read `mylib.layers`, `src/mylib`, `model.py`, or one of them followed by `:Class`."""
    home, colon, class_name = word.rpartition(":")
    if not colon or not class_name.isidentifier():
        home, class_name = word, ""
    path = Path(home)
    # A folder of this name may also be the checkout that holds the package.
    is_package_folder = path.is_dir() and (not _is_module_name(home) or (path / "__init__.py").is_file())
    if not is_package_folder and not path.is_file():
        if home.endswith(".py") or not _is_module_name(home):
            raise UsageError(f"{home}: no such file or folder, and no name to import such as mylib.layers")
        return Target(home, class_name)
    path = path.resolve()
    if path.is_file() and path.suffix != ".py":
        raise UsageError(f"{home} is not a Python file")
    source = path / "__init__.py" if is_package_folder else path
    root, packages = root_and_packages(source) if source.is_file() else (path.parent, [path.name])
    module = ".".join(packages if source.stem == "__init__" else [*packages, source.stem])
    if not _is_module_name(module):
        raise UsageError(f"{home} cannot be imported, since {module!r} is no valid name for a Python module")
    return Target(module, class_name, (str(root),))


class _Steps:
    """Runs the steps of a scan in sandboxes. After an interrupt, it keeps what is done and starts nothing more."""

    def __init__(self) -> None:
        self.was_interrupted = False

    def run(
        self, sandbox: Sandbox, step: Callable[[Scanned], Scanned], items: Sequence[Scanned], title: str, seconds: float
    ) -> list[Scanned]:
        done = []
        if not items or self.was_interrupted:
            return []
        try:
            for item, answer in counted(sandbox.answers(step, items, seconds), title, len(items)):
                done.append(_after_crash(item, answer) if isinstance(answer, Crashed) else answer)
        except KeyboardInterrupt:
            self.was_interrupted = True
        return done


def _after_crash(scanned: Scanned, crash: Crashed) -> Scanned:
    """Keep a first sample that works, even if varying it ends the worker."""
    draft = scanned.draft
    if draft.problem:
        return Scanned(attrs.evolve(draft, problem=str(crash)), is_searchable=False)
    remark = f"its options were not varied, since that ended with: {crash}"
    return Scanned(attrs.evolve(draft, options={"lenient": True}, remarks=[remark]), is_searchable=False)


@attrs.frozen
class Scan:
    """The entries of a target."""

    drafts: list[Draft]
    #: A line for each module that was skipped or could not be imported.
    omissions: list[str]
    source: str
    was_interrupted: bool


def _accelerator_among(names: list[str] | None) -> str | None:
    """Return the first eager accelerator among the named devices or, if none is named, among those present."""
    kinds = [split_index(name)[0] for name in lower_words("devices", names)] if names else []
    # A device that a plugin registers is not known before the run, so it cannot be searched on.
    named = [require_device(kind) for kind in kinds if kind in known_devices()]
    devices = named if names else available_devices()
    return next((device.name for device in devices if device is not CPU and not device.lazy), None)


def scan_target(word: str, output: str | None, settings: Settings) -> Scan:
    """Write entries for the classes of a target. `output` is where the file will lie."""
    target = parse_target(word)
    paths = [*target.folders, *settings.pythonpath, *sys.path, os.getcwd()]
    device = _accelerator_among(settings.devices)
    steps = _Steps()
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(Sandbox(paths, SECONDS_FOR_A_SEARCH, target.module))
        on_cpu = functools.partial(steps.run, sandbox)
        accelerator = None
        if device is not None:
            # The classes are listed there too, since a library of kernels may not import without its device.
            sandbox = stack.enter_context(Sandbox(paths, SECONDS_FOR_A_SEARCH, target.module, device))
            accelerator = Accelerator(device, functools.partial(steps.run, sandbox))
        if target.class_name:
            contents = class_named(target.module, target.class_name, sandbox)
        else:
            contents = classes_in(target.module, sandbox)
        drafts = scanned_drafts(contents, on_cpu, accelerator)
    folders = [folder for folder in target.folders if Path(folder) != Path.cwd()]
    origin = "guessed by `gradspec scan`"
    source = entry_file(drafts, origin, contents.omissions, folders, output or "entries.py")
    return Scan(drafts, contents.omissions, source, steps.was_interrupted)


def summary_lines(drafts: Sequence[Draft]) -> list[str]:
    """Return lines that name what got no entry, and say how much of the code the samples reach."""
    written = [draft for draft in drafts if not draft.problem]
    lines = [draft.omission for draft in drafts if draft.problem]
    lines += [f"{draft.name}: {remark}" for draft in written for remark in draft.remarks]
    samples = sum(len(draft.samples) for draft in written)
    noun = "sample" if samples == 1 else "samples"
    lines.append(f"{len(written)} of {len(drafts)} classes have an entry, with {samples} {noun} in all")
    reach = sum((draft.reach for draft in written), Reach())
    if reach.total:
        lines[-1] += (
            f"; they run {reach.reached} of {reach.total} branches in __init__ and forward ({reach.percent:.0f}%)"
        )
    if notes := sum(len(draft.notes) for draft in written):
        lines.append(f"crashes that may be the fault of a guessed value: {notes}; the file of entries lists them")
    return lines


def tell(lines: Iterable[str]) -> None:
    """Print lines on standard error, since standard output may carry the file."""
    print(*map(one_line, lines), sep="\n", file=sys.stderr)


def scan(arguments: argparse.Namespace) -> int:
    require_new(arguments.output)
    found = scan_target(arguments.package, arguments.output, settings_from(arguments))
    emit(found.source, arguments.output)
    lines = [*found.omissions, *summary_lines(found.drafts)]
    if not all(draft.problem for draft in found.drafts):
        lines.append(f"next: gradspec run {quote(arguments.output or 'FILE')} --check values,gradients,contract")
    tell(lines)
    return INTERRUPTED if found.was_interrupted else 0
