"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

from __future__ import annotations

import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, track
from rich.text import Text

from gradspec._report import wording
from gradspec._report.heartbeat import heartbeat, to_standard_error
from gradspec._report.results import Result

Item = TypeVar("Item")
# Often enough to show a CI log that the run is alive.
_SECONDS_BETWEEN_LINES = 15


def with_progress(results: Iterable[Result], total: int, running: Callable[[], list[str]]) -> Iterator[Result]:
    """Yield the results, and show how many have come. `running` returns the ids of the cases in progress."""
    has_bar = sys.stderr.isatty()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", "red")
    console = Console(file=sys.stderr, quiet=not has_bar)
    failing = 0
    last_line = time.monotonic()
    bar = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False, disable=not has_bar
    )
    with bar, heartbeat(running, (lambda line: console.print(Text(line))) if has_bar else to_standard_error):
        task = bar.add_task("", total=total)
        for count, result in enumerate(results, start=1):
            if not result.ok and not failing:
                console.print(Text(wording.headline(result), "red"))
            failing += not result.ok
            bar.update(task, advance=1, description=f"{failing} failing" if failing else "")
            if not has_bar and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                to_standard_error(f"{count} of {total} cases, {failing} failing")
            yield result


def counted(items: Iterable[Item], noun: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, and show how many have come. It is for work other than running cases."""
    total = total or operator.length_hint(items)
    has_bar = sys.stderr.isatty()
    last_line = time.monotonic()
    shown = track(items, noun, total, console=Console(file=sys.stderr), transient=True) if has_bar else items
    for count, item in enumerate(shown, start=1):
        yield item
        if not has_bar and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            to_standard_error(f"{count} of {total} {noun}")
