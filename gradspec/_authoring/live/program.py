"""Records a whole program, including the processes that it forks or spawns, such as the workers of a DataLoader."""

from __future__ import annotations

import contextlib
import multiprocessing.spawn
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.entry_file import Draft
from gradspec._authoring.live.constructions import fingerprint
from gradspec._authoring.live.recorder import Recorder
from gradspec._authoring.source import Inexpressible
from gradspec._backends.interception import listening
from gradspec._core.files import write_atomically


class ProgramRecorder(Recorder):
    """In a child process, it writes each draft to a shared folder at once, since the child may be killed."""

    def __init__(self, folder: str, main_process: int) -> None:
        super().__init__(hides_data=True)
        self._folder = Path(folder)
        self._main_process = main_process

    def _on_new_draft(self, draft: Draft, subject: Any) -> None:
        if os.getpid() == self._main_process:
            return
        with contextlib.suppress(Exception):  # The recording may be over. Nothing may reach the program.
            # A spawned child gets its modules unpickled, and only the main process knows how they were built.
            is_copy = isinstance(subject, nn.Module) and not self.was_seen_built(subject)
            content = pickle.dumps((draft, fingerprint(subject) if is_copy else ""))
            write_atomically(self._folder / f"{time.monotonic_ns()}-{os.getpid()}.draft", content)

    def _with_arguments_of_original(self, draft: Draft, digest: str) -> Draft:
        try:
            init = self.source_of_original(digest)
        except Inexpressible as reason:
            return attrs.evolve(draft, samples=(), problem=str(reason))
        if init is None:
            return draft
        return attrs.evolve(draft, samples=[attrs.evolve(sample, init=init) for sample in draft.samples])

    def drafts(self) -> list[Draft]:
        """Return the drafts of this process, and then those of its children."""
        drafts = super().drafts()
        # The workers of each epoch send the same drafts again.
        for content in dict.fromkeys(path.read_bytes() for path in sorted(self._folder.glob("*.draft"))):
            drafts.append(self._with_arguments_of_original(*pickle.loads(content)))
        return drafts


@attrs.frozen
class _StartInChild:
    """Unpickling it starts a recorder, which lasts as long as the process."""

    folder: str
    main_process: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_child, (self.folder, self.main_process)


_RECORDINGS_OF_THIS_CHILD = contextlib.ExitStack()


def _start_in_child(folder: str, main_process: int) -> None:
    _RECORDINGS_OF_THIS_CHILD.enter_context(_recording(folder, main_process))


@contextlib.contextmanager
def _recording(folder: str, main_process: int) -> Iterator[ProgramRecorder]:
    """Record this process. A forked child inherits the recorder, and a spawned one is told to start its own."""
    original = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"gradspec_recorder": _StartInChild(folder, main_process)}

    multiprocessing.spawn.get_preparation_data = preparation_data
    try:
        with listening(recorder := ProgramRecorder(folder, main_process)):
            yield recorder
    finally:
        multiprocessing.spawn.get_preparation_data = original


@contextlib.contextmanager
def recording_program() -> Iterator[ProgramRecorder]:
    """Record what this process and its children call. Take the recorder's drafts before the block ends."""
    main_process = os.getpid()
    folder = tempfile.mkdtemp(prefix="gradspec-")
    try:
        with _recording(folder, main_process) as recorder:
            yield recorder
    finally:
        if os.getpid() == main_process:  # A forked child may also leave the block.
            shutil.rmtree(folder, ignore_errors=True)
