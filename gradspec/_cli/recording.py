"""`gradspec record`, and the recording that pytest shares with them."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from shlex import quote
from types import ModuleType
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.entry_file import Draft, entry_file, holds_package
from gradspec._authoring.live.finishing import Finished, finished
from gradspec._authoring.live.program import recording_program
from gradspec._authoring.model_file import is_worth_varying, model_drafts, model_file, with_varied_samples
from gradspec._authoring.recording import recorded
from gradspec._authoring.sandbox import Sandbox
from gradspec._cli.main import INTERRUPTED, print_misuse
from gradspec._cli.progress import counted
from gradspec._cli.scanning import summary_lines, tell
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError, entry_code
from gradspec._core.files import emit, require_new
from gradspec._core.user_code import is_own_file
from gradspec._run.settings import load_settings
from gradspec._workers.post_mortem import Crashed

# This includes the import of the project, and the search for further samples.
_SECONDS_FOR_A_CLASS = 300


def _next_command(output: str | None) -> str:
    return f"next: gradspec run {quote(output or 'FILE')} --check values,gradients,contract"


def _entries_from(sandbox: Sandbox, drafts: Sequence[Draft]) -> Finished:
    """Finish each class's draft in the sandbox. An interrupt keeps what is done.

    A draft that was not finished loses its samples, since they still hold all of the program's settings.
    """
    by_class = {draft.key: Finished([attrs.evolve(draft, samples=())], []) for draft in drafts}
    waiting = [draft for draft in drafts if draft.samples]
    with contextlib.suppress(KeyboardInterrupt):
        for draft, answer in counted(sandbox.answers(finished, waiting), "entries", len(waiting)):
            if isinstance(answer, Crashed):
                answer = Finished([attrs.evolve(draft, samples=(), problem=str(answer))], [])
            by_class[draft.key] = answer
    answers = [by_class[key] for key in sorted(by_class)]
    return Finished(
        [draft for answer in answers for draft in answer.drafts],
        [remark for answer in answers for remark in answer.remarks],
    )


@attrs.define
class Recording:
    """Collects what the processes of one program have called. Create it before the program runs."""

    output: str
    _drafts: dict[tuple[str, str], Draft] = attrs.Factory(dict)
    _paths: dict[str, None] = attrs.Factory(dict)
    _folder: Path = attrs.Factory(Path.cwd)
    _usual_paths: set[str] = attrs.Factory(lambda: set(map(os.path.abspath, sys.path)))

    def add(self, drafts: Iterable[Draft], paths: Iterable[str]) -> None:
        """Add the drafts of one process, and the folders that it imported from."""
        self._paths |= dict.fromkeys(os.path.normpath(self._folder / path) for path in paths)
        for draft in drafts:
            known = self._drafts.setdefault(draft.key, draft)
            if known is not draft and draft.samples:
                self._drafts[draft.key] = attrs.evolve(draft, samples=[*known.samples, *draft.samples])

    def _is_own(self, draft: Draft) -> bool:
        """Return whether the class's package lies in the project, also if the copy that ran is an installed one."""
        folders = [*filter(is_own_file, self._paths), str(self._folder), str(self._folder / "src")]
        return draft.home == "__main__" or any(holds_package(folder, draft.home) for folder in folders)

    def write(self) -> list[str]:
        """Write entries for the project's own classes or, if it has none, for its libraries'. Return a summary."""
        drafts = list(self._drafts.values())
        if not drafts:
            raise UsageError("nothing was recorded: only torch's own modules were called, or only compiled code")
        own_drafts = list(filter(self._is_own, drafts))
        with Sandbox(list(self._paths), _SECONDS_FOR_A_CLASS) as sandbox:
            entries, remarks = _entries_from(sandbox, own_drafts or drafts)
        added_paths = [path for path in self._paths if path not in self._usual_paths]
        output = str(self._folder / self.output)
        emit(entry_file(entries, "recorded from a running program", remarks, added_paths, output), output)
        lines = [*remarks, *summary_lines(entries)]
        if not all(entry.problem for entry in entries):
            lines.append(_next_command(self.output))
        return lines


def _run_script(script: str) -> int:
    """Run the script as Python would, and return its exit status."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    try:
        exec(compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _record_script(arguments: argparse.Namespace) -> int:
    script = arguments.script[0]
    if not Path(script).is_file():
        raise UsageError(f"{script}: no such file; after -- comes a Python script, and then its arguments")
    if arguments.output is None:
        raise UsageError("give -o FILE, since the script prints to standard output")
    recording = Recording(arguments.output)
    main_process = os.getpid()
    sys.argv = list(arguments.script)
    sys.path.insert(0, str(Path(script).resolve().parent))
    with recording_program() as recorder:
        status = _run_script(script)
        if os.getpid() != main_process:  # A child that the script has forked also ends here.
            return status
        recording.add(recorder.drafts(), sys.path)
    try:
        tell(recording.write())
    except UsageError as error:
        print_misuse(error)
        return status or 2
    return status


def _load_example(word: str) -> Sequence[Any]:
    """Return the `(model, args)` or `(model, args, kwargs)` that `FILE` or `FILE:NAME` names."""
    target, colon, name = word.rpartition(":")
    if not (colon and name.isidentifier()):
        target, name = word, "example"
    form = "(model, args) or (model, args, kwargs)"
    module = Targets(load_settings().pythonpath).load(target)
    if not hasattr(module, name):
        raise UsageError(f"{target} has no {name!r}; it must be {form}, or a function that returns one")
    example = getattr(module, name)
    if callable(example) and not isinstance(example, nn.Module):
        with entry_code(f"{name}()"):
            example = example()
    if not (isinstance(example, (tuple, list)) and len(example) in (2, 3)):
        raise UsageError(f"{name} must be {form}, not a {type(example).__name__}")
    return example


def _varied(drafts: Sequence[Draft]) -> list[Draft]:
    """Add varied samples to the drafts of the project's own classes. One that crashes stays as it is."""
    by_class = {draft.key: draft for draft in drafts}
    waiting = list(filter(is_worth_varying, drafts))
    with Sandbox(sys.path, _SECONDS_FOR_A_CLASS) as sandbox, contextlib.suppress(KeyboardInterrupt):
        for draft, answer in counted(sandbox.answers(with_varied_samples, waiting), "entries", len(waiting)):
            if not isinstance(answer, Crashed):
                by_class[draft.key] = answer
    return list(by_class.values())


def _record_example(arguments: argparse.Namespace) -> int:
    model, args, *rest = _load_example(arguments.target)
    kwargs = rest[0] if rest else None
    found = recorded(model, args, kwargs, track=lambda calls: counted(calls, "calls"))
    drafts, omissions = model_drafts(counted(found.items(), "entries"))
    emit(model_file(_varied(drafts), omissions), arguments.output)
    tell([*omissions, _next_command(arguments.output)])
    return 0


def record(arguments: argparse.Namespace) -> int:
    """Run `gradspec record`."""
    if bool(arguments.target) == bool(arguments.script):
        raise UsageError("record takes either a file with an example, or -- and a script; see `gradspec record --help`")
    require_new(arguments.output)
    return _record_script(arguments) if arguments.script else _record_example(arguments)
