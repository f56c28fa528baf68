"""Runs a command, and turns misuse into one line and exit status 2."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from gradspec._cli.arguments import parse
from gradspec._core.call_stack import with_room_to_call
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import printable

INTERRUPTED = 130


def _action(name: str) -> Callable[[argparse.Namespace], int]:
    """Importing torch makes a million objects and no garbage, so collecting meanwhile only costs time."""
    module, _, function = name.partition(".")
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)
    finally:
        if was_collecting:
            gc.enable()


def print_misuse(error: UsageError) -> None:
    print(f"gradspec: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)


def main(words: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(words)
        arguments.is_fresh_process = "torch" not in sys.modules
        name = "watching.watch" if getattr(arguments, "watch", False) else arguments.action
        status = with_room_to_call(lambda: _action(name)(arguments))
        sys.stdout.flush()
        return status
    except UsageError as error:
        print_misuse(error)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
