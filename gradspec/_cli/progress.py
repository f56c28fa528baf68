"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.text import Text

from gradspec._report import wording
from gradspec._report.results import Result

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 15


def _with_bar(results: Iterable[Result], total: int) -> Iterator[Result]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", "red")
    console = Console(file=sys.stderr)
    failing = 0
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("", total=total)
        for result in results:
            if not result.ok and not failing:
                console.print(Text(wording.headline(result), "red"))
            failing += not result.ok
            bar.update(task, advance=1, description=f"{failing} failing" if failing else "")
            yield result


def _with_lines(results: Iterable[Result], total: int) -> Iterator[Result]:
    failing = 0
    last = time.monotonic()
    for count, result in enumerate(results, start=1):
        failing += not result.ok
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{count} of {total} cases, {failing} failing", file=sys.stderr, flush=True)
        yield result


def with_progress(results: Iterable[Result], total: int) -> Iterator[Result]:
    return _with_bar(results, total) if sys.stderr.isatty() else _with_lines(results, total)


def counted(items: Iterable[Item], total: int, noun: str) -> Iterator[Item]:
    """For other work than cases."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, noun, total, console=Console(file=sys.stderr), transient=True)
        return
    last = time.monotonic()
    for count, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{count} of {total} {noun}", file=sys.stderr, flush=True)
