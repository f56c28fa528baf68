"""Runs a command, and turns misuse into one line and exit status 2."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from gradspec._cli.arguments import parse
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import printable
from gradspec._workers.fork_server import ForkServer

INTERRUPTED = 130


def print_misuse(error: UsageError) -> None:
    print(f"gradspec: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)


def main(words: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(words)
        is_fresh = "torch" not in sys.modules
        name = "watching.watch" if getattr(arguments, "watch", False) else arguments.action
        module, _, function = name.partition(".")
        action = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        if is_fresh:
            ForkServer.start()
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        status = action(arguments)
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
