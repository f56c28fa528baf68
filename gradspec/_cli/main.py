"""Runs a command, and turns misuse into one line and exit status 2."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from gradspec._cli.arguments import parse
from gradspec._cli.standard_output import report_on_standard_output
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import printable
from gradspec._workers.fork_server import ForkServer

INTERRUPTED = 130


def print_misuse(error: UsageError) -> None:
    """Print the error as one line."""
    print(f"gradspec: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)


def _action_of(arguments: argparse.Namespace) -> Callable[[argparse.Namespace], int]:
    """Import the function that carries out the command. The import is late, so that `--help` needs no torch."""
    name = "watching.watch" if getattr(arguments, "watch", False) else arguments.action
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


def _interrupt_once(_number: int, _frame: object) -> None:
    """Treat SIGTERM as Ctrl-C. `timeout` sends it twice, and the second must not cut the report short."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def _treat_sigterm_as_interrupt() -> None:
    """Make SIGTERM end the command with a report. In a child that the user's code forks, it keeps its meaning."""
    previous = signal.signal(signal.SIGTERM, _interrupt_once)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is _interrupt_once:
            signal.signal(signal.SIGTERM, previous)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)


def _carry_out(arguments: argparse.Namespace) -> int:
    # If torch is imported already, another program has called `main`, and the process is that program's.
    owns_process = "torch" not in sys.modules
    with report_on_standard_output(arguments, owns_process=owns_process):
        action = _action_of(arguments)
        if owns_process:
            ForkServer.start()
            # A script that `record` runs must find the signals as it would without gradspec.
            if not getattr(arguments, "script", None):
                _treat_sigterm_as_interrupt()
        return action(arguments)


def main(words: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _carry_out(parse(words))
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
