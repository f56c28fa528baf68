"""`gradspec run --watch`: each run is a new fork of a process that has imported torch and none of the user's code."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Collection, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from gradspec._backends import dynamo
from gradspec._cli.main import print_misuse
from gradspec._cli.running import run_session
from gradspec._cli.session import open_session, settings_from
from gradspec._core.errors import UsageError, listed
from gradspec._core.plain_text import one_line
from gradspec._core.user_code import is_users_file

_SECONDS_BETWEEN_LOOKS = 0.1
_SUFFIXES = (".py", ".toml")
Stamps = dict[Path, tuple[int, int]]


def _users_folders(known_modules: Collection[str]) -> set[Path]:
    files = [
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in sys.modules.items()
        if name not in known_modules
    ]
    return {Path(file).parent for file in files if file and is_users_file(file) and "-packages" not in file}


def _run_once(arguments: argparse.Namespace, folders: Connection) -> None:
    """The eager verdicts are shown before the compilers start."""
    known_modules = set(sys.modules)
    try:
        with contextlib.ExitStack() as stack:
            try:
                session = stack.enter_context(open_session(arguments))
            finally:
                folders.send(_users_folders(known_modules))
            run_session(arguments, session, shows_eager_first=True)
    except UsageError as error:
        print_misuse(error)
    except KeyboardInterrupt:
        return
    print("watching for changes; Ctrl-C ends it", flush=True)


def _stamps(folders: Iterable[Path]) -> Stamps:
    stamps = {}
    for path in (path for folder in folders for suffix in _SUFFIXES for path in folder.glob(f"*{suffix}")):
        with contextlib.suppress(OSError):
            stamps[path] = path.stat().st_mtime_ns, path.stat().st_size
    return stamps


def _changed_files(folders: set[Path], more_folders: Connection, before: Stamps) -> list[Path]:
    """Waits for a change, also in the folders that the run turns out to import from."""
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if more_folders.poll():
            added = more_folders.recv() - folders
            folders |= added
            before |= _stamps(added)
        now = _stamps(folders)
        if now != before:
            return [path for path in now | before if now.get(path) != before.get(path)]


def _forget_bytecode(files: Iterable[Path]) -> None:
    """Python takes bytecode for current if the source has its size and was saved within the same second."""
    for file in files:
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(str(file)))


def watch(arguments: argparse.Namespace) -> NoReturn:
    settings = settings_from(arguments)
    named = [Path(each).resolve() for each in (*settings.targets, *settings.plugins, *settings.rules)]
    folders = {Path.cwd(), *(path if path.is_dir() else path.parent for path in named if path.exists())}
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    dynamo.preload()
    while True:
        stamps = _stamps(folders)
        ours, theirs = processes.Pipe(duplex=False)
        running = processes.Process(target=_run_once, args=(arguments, theirs))
        running.start()
        try:
            changed = _changed_files(folders, ours, stamps)
        finally:
            running.kill()
            running.join()
        _forget_bytecode(changed)
        print(one_line(f"== {listed(map(os.path.relpath, changed), 3)} changed"), flush=True)
