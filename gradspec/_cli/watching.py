"""`gradspec run --watch`: each run is a new fork of a process that has imported torch and none of the user's code."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import watchfiles

from gradspec._cli.main import print_misuse
from gradspec._cli.running import run_session
from gradspec._cli.session import open_session, preload_compilers, settings_from
from gradspec._core.errors import UsageError, listed
from gradspec._core.plain_text import one_line
from gradspec._core.user_code import is_own_file, users_modules
from gradspec._workers.fork_server import ForkServer
from gradspec._workers.serving import die_with_parent

_SOURCES = watchfiles.PythonFilter(extra_extensions=[".toml"])
_MILLISECONDS_BETWEEN_LOOKS = 100


def _run_once(arguments: argparse.Namespace, imported_from: Connection) -> None:
    """Do one run in a new process. Send the folders that it imports from, so that they are watched too."""
    die_with_parent()
    ForkServer.start()
    known = users_modules()
    try:
        try:
            session = open_session(arguments)
        finally:
            folders = {os.path.dirname(file) for name, file in users_modules().items() if name not in known}
            imported_from.send({Path(folder).resolve() for folder in (*folders, *filter(is_own_file, sys.path))})
        with session:
            run_session(arguments, session)
    except UsageError as error:
        print_misuse(error)
    except KeyboardInterrupt:
        return
    print("watching for changes; Ctrl-C ends it", flush=True)


def _changes(folders: list[Path], imported_from: Connection) -> Iterator[set[str]]:
    """Yield the files of each save under these folders, and under those that a run turns out to import from."""
    while True:
        for changes in watchfiles.watch(
            *filter(Path.exists, folders),
            watch_filter=_SOURCES,
            rust_timeout=_MILLISECONDS_BETWEEN_LOOKS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            found = imported_from.recv() if imported_from.poll() else ()
            if changes:
                yield {file for _, file in changes}
            if added := [folder for folder in found if not any(map(folder.is_relative_to, folders))]:
                folders += added
                break


def watch(arguments: argparse.Namespace) -> NoReturn:
    """Run the command again after each save, until Ctrl-C. A save also ends a run that is still going."""
    arguments.changed = not arguments.gateways
    settings = settings_from(arguments)
    named = [Path(name).resolve() for name in (".", *settings.targets, *settings.plugins, *settings.rules)]
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = processes.Pipe(duplex=False)
    saves = _changes([path if path.is_dir() else path.parent for path in named], ours)
    preload_compilers()
    while True:
        # A run is killed without warning, so this process exports the revision, and removes it in the end.
        settings.find_baseline()
        running = processes.Process(target=_run_once, args=(arguments, theirs))
        running.start()
        try:
            changed = next(saves)
        finally:
            running.kill()
            running.join()
        for file in changed:  # Python trusts bytecode if the source has its size, and was saved in the same second.
            Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)
        print(one_line(f"== {listed(map(os.path.relpath, changed), 3)} changed"), flush=True)
