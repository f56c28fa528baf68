"""Keeps the code that gradspec imports and builds on its own initiative from changing the user's files.

There are three layers:

- A write to a relative path goes to a private copy (`ShadowTree`), so a module that writes a log still works.
- An audit hook rejects any other write outside the scratch and cache folders, with a message that says why.
- In a worker on Linux, the kernel enforces the same rule for native code and subprocesses (`landlock`). Where it
  does not, the user's code may not start a subprocess.

This guards against accidents. It is no defence against code that is written to get around it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradspec._authoring import landlock
from gradspec._authoring.shadow import ShadowTree
from gradspec._core.user_code import is_users_file


class _PathArgument(NamedTuple):
    """Where an audit event has a path that is about to change."""

    position: int
    #: The position of the folder descriptor that the path is relative to, if the event has one.
    folder_position: int | None = None


_WRITING_EVENTS = {
    "open": [_PathArgument(0)],
    "os.chflags": [_PathArgument(0)],
    "os.chmod": [_PathArgument(0, 2)],
    "os.chown": [_PathArgument(0, 3)],
    # A hard link to a file is a second name under which it could be overwritten.
    "os.link": [_PathArgument(0, 2), _PathArgument(1, 3)],
    "os.mkdir": [_PathArgument(0, 2)],
    "os.remove": [_PathArgument(0, 1)],
    "os.removexattr": [_PathArgument(0)],
    "os.rename": [_PathArgument(0, 2), _PathArgument(1, 3)],
    "os.rmdir": [_PathArgument(0, 1)],
    "os.setxattr": [_PathArgument(0)],
    "os.symlink": [_PathArgument(1, 2)],
    "os.truncate": [_PathArgument(0)],
    "os.utime": [_PathArgument(0, 3)],
    "shutil.rmtree": [_PathArgument(0)],
    "sqlite3.connect": [_PathArgument(0)],
}
# These act on a symbolic link itself. The others act on the file that it points to.
_EVENTS_ON_LINKS = {"os.remove", "os.rename", "os.symlink"}
_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"}
_PROCESS_MODULES = ("subprocess", "os", "asyncio", "pty", __name__.partition(".")[0])
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
# Devices, shared memory and the names of threads are written to, and hold no file of the user's.
_SYSTEM_FOLDERS = ("/dev", "/proc")


class FileProtected(PermissionError):
    """Code tried to change a file, or to start a program, while the user's files were protected."""


def _shared_folders() -> list[Path]:
    """Return the cache and system folders that stay writable. One that holds the project does not."""
    named = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    usual = [os.path.expanduser(folder) for folder in ("~/.cache", "~/.triton", "~/.nv")]
    folders = [Path(folder).resolve() for folder in (*named, *usual, *_SYSTEM_FOLDERS)]
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]


def _is_started_by_user_code() -> bool:
    """Return whether the user's code starts the subprocess, and not torch or Python in search of a library."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PROCESS_MODULES:
        if frame.f_globals["__name__"].startswith("gradspec._workers"):
            return False
        frame = frame.f_back
    return frame is not None and is_users_file(frame.f_code.co_filename)


def _in_folder_of_descriptor(path: Path, descriptor: int) -> Path | None:
    """Return the path that is meant relative to an open folder, or None if the system does not tell."""
    link = Path(f"/proc/self/fd/{descriptor}")
    return link.resolve() / path if link.exists() else None


class _Guard:
    """Decides about each audit event of this process."""

    def __init__(self, scratch: str, writable: Sequence[str]) -> None:
        self._scratch = Path(scratch).resolve()
        self.folders = [self._scratch, *_shared_folders(), *(Path(folder).resolve() for folder in writable)]
        self.temporary_folder = tempfile.mkdtemp(dir=self._scratch)
        self.shadow = ShadowTree(Path(tempfile.mkdtemp(dir=self._scratch)))
        self.is_backed_by_kernel = False
        # The guard's own copying raises audit events too.
        self._thread = threading.local()

    def inspect(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise FileProtected if the event could change a file of the user's."""
        if event in _PROCESS_EVENTS:
            if not self.is_backed_by_kernel and _is_started_by_user_code():
                raise FileProtected("gradspec does not let this code start a program, which could change your files")
            return
        is_reading = event == "open" and not args[2] & _WRITE_FLAGS
        if is_reading or getattr(self._thread, "is_busy", False):
            return
        self._thread.is_busy = True
        try:
            for argument in _WRITING_EVENTS[event]:
                self._inspect_path(event, args, argument)
        finally:
            self._thread.is_busy = False

    def _inspect_path(self, event: str, args: tuple[Any, ...], argument: _PathArgument) -> None:
        given = args[argument.position]
        if isinstance(given, int) or given in ("", ":memory:"):
            return  # A file that is open already, or no file at all.
        path: Path | None = Path(os.fsdecode(given))
        descriptor = None if argument.folder_position is None else args[argument.folder_position]
        if descriptor is not None and descriptor >= 0:
            path = _in_folder_of_descriptor(Path(os.fsdecode(given)), descriptor)
        if path is None or "__pycache__" in (path.name, path.parent.name):
            return
        if not path.is_absolute() and not self._is_writable(path.resolve()):
            # The hook runs before the system call, which therefore finds the path in the new working folder.
            self.shadow.enter()
        absolute = Path.cwd() / path
        if event in _EVENTS_ON_LINKS:
            self.shadow.detach(Path(os.path.normpath(absolute.parent)))
            target = absolute.parent.resolve() / absolute.name
        else:
            is_overwritten = event == "open" and bool(args[2] & os.O_TRUNC)
            self.shadow.detach(Path(os.path.normpath(absolute)), keeps_content=not is_overwritten)
            target = absolute.resolve()
        is_harmless = event == "os.mkdir" and target.exists()
        if not is_harmless and not self._is_writable(target):
            raise FileProtected(f"gradspec does not let this code change {target}")

    def _is_writable(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.folders)


@functools.cache
def _active_guards() -> list[_Guard]:
    """Install the audit hook, which Python cannot remove again, and return the stack of guards that it asks."""
    guards: list[_Guard] = []

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if guards and (event in _WRITING_EVENTS or event in _PROCESS_EVENTS):
            guards[-1].inspect(event, args)

    sys.addaudithook(hook)
    return guards


def _audited(save: Any) -> Any:
    """Return a `torch.save` that raises an audit event. The original opens its file in C++, which raises none."""

    @functools.wraps(save)
    def audited_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, os.PathLike)):
            sys.audit("open", os.fspath(f), "w", os.O_WRONLY | os.O_TRUNC)
        return save(obj, f, *args, **kwargs)

    return audited_save


def _activate(guard: _Guard, undo: contextlib.ExitStack) -> None:
    """Put the guard in charge, and register on `undo` the steps that end this."""
    undo.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
    tempfile.tempdir = guard.temporary_folder
    undo.callback(setattr, torch, "save", torch.save)
    torch.save = _audited(torch.save)
    _active_guards().append(guard)
    undo.callback(_active_guards().remove, guard)


def _forget_variables_naming(scratch: str) -> None:
    """Remove the environment variables that point into the scratch folder, as Inductor's for its cache may."""
    for name, value in list(os.environ.items()):
        if value.startswith(os.path.realpath(scratch)):
            del os.environ[name]


def protect_files_for_good(scratch: str, writable: Sequence[str] = (), leaves_folder: bool = False) -> None:
    """Protect the user's files for the rest of this process's life. This is for workers.

    Args:
        scratch: A folder for temporary files. The process that started the worker removes it.
        writable: Other folders that the process may change.
        leaves_folder: Whether to move to the private copy of the working folder at once, and not at the first write.
            Then paths that the code derives from `os.getcwd()` are writable too.
    """
    guard = _Guard(scratch, writable)
    os.environ["TMPDIR"] = guard.temporary_folder
    # An empty entry stands for the working folder, which may change.
    sys.path[:] = [os.path.abspath(folder) for folder in sys.path]
    if leaves_folder:
        guard.shadow.enter()
    guard.is_backed_by_kernel = landlock.restrict_writes(map(str, guard.folders))
    _activate(guard, contextlib.ExitStack())


@contextlib.contextmanager
def protected_files(writable: Sequence[str] = ()) -> Iterator[str]:
    """Protect the user's files inside the block, and yield the scratch folder.

    The kernel's protection cannot be undone, so it is not used here. Prefer a worker for code that is not known.
    """
    with contextlib.ExitStack() as undo:
        scratch = undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        undo.callback(os.chdir, os.getcwd())
        undo.callback(_forget_variables_naming, scratch)
        _activate(_Guard(scratch, writable), undo)
        yield scratch
