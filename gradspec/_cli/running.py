"""`gradspec run`, `list` and `merge`: progress, output and the exit status."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gradspec._cli.controller import default_workers, run_in_workers
from gradspec._cli.selection import Selection, select
from gradspec._core.errors import UsageError
from gradspec._core.files import require_writable, write_atomically
from gradspec._report import page, text, wording
from gradspec._report.junit import junit
from gradspec._report.report import Report, environment, merged
from gradspec._report.results import RED, Result
from gradspec._run.runner import run_case

INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 15


def add_execution(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        dest="workers",
        type=_workers,
        metavar="WORKERS",
        help="processes (default: as many as pay; 0 runs in this one)",
    )
    add(
        "--tx",
        dest="gateways",
        action="append",
        default=[],
        metavar="SPEC",
        help="a pytest-xdist gateway, such as ssh=host",
    )
    add("--timeout", type=float, metavar="SECONDS", help="for each case (default: 600)")
    add(
        "--no-cpu-fallback",
        dest="cpu_fallback",
        action="store_false",
        default=None,
        help="fail where a device uses the CPU",
    )


def _workers(word: str) -> int | None:
    if word != "auto" and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 'auto' or a whole number, 0 or more, not {word!r}")
    return None if word == "auto" else int(word)


def add_outputs(parser: argparse.ArgumentParser) -> None:
    for name, form in (("json", "JSON"), ("junit", "JUnit XML"), ("html", "one HTML page")):
        parser.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {form}")


def _require_outputs(arguments: argparse.Namespace) -> None:
    paths = [path for path in (arguments.json, arguments.junit, arguments.html) if path is not None]
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise UsageError("--json, --junit and --html each need a file of their own")
    for path in paths:
        if path.endswith((".py", ".toml")):
            raise UsageError(f"will not write a report over {path}; is a file name missing before it?")
        require_writable(path)


def _publish(report: Report, arguments: argparse.Namespace) -> None:
    parts = report.results, report.complete, report.notes
    try:
        if arguments.json:
            report.save(arguments.json)
        if arguments.junit:
            write_atomically(arguments.junit, junit(report))
        if arguments.html:
            write_atomically(arguments.html, page.page(report.results, report.environment, *parts[1:]))
    finally:
        shown = text.render(*parts)
        Console().print(shown, soft_wrap=True) if sys.stdout.isatty() else print(shown.plain)


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    """A bar on a terminal, and a plain line now and then elsewhere. Both go to standard error."""
    stream, counts, last = sys.stderr, Counter[bool](), time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", "red")
    bar = Progress(*columns, console=Console(file=stream), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=total)

    def advance(result: Result) -> None:
        nonlocal last
        counts[result.status in RED] += 1
        if stream.isatty():
            bar.update(task, advance=1, description=f"{counts[True]} failing" if counts[True] else "")
        elif time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{counts.total()} of {total} cases, {counts[True]} failing", file=stream, flush=True)

    with bar if stream.isatty() else contextlib.nullcontext():
        yield advance


def execute(selection: Selection, gateways: list[str]) -> Report:
    """The report is incomplete if the run is interrupted or terminated."""
    results: dict[str, Result] = {}
    workers = default_workers(selection) if selection.settings.workers is None else selection.settings.workers
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _progress(len(selection.cases)) as advance:

        def deliver(result: Result) -> None:
            results[result.id] = result
            advance(result)

        if workers or gateways:
            run_in_workers(selection, workers, gateways, deliver)
        else:
            for case in selection.cases:
                deliver(run_case(case, selection.options))
    signal.signal(signal.SIGTERM, before)
    described = environment(selection.options.seed, list(dict.fromkeys(case.test.device for case in selection.cases)))
    described |= {"shards": [selection.shard]} if selection.shard else {}
    notes, complete = selection.options.notes(), len(results) == len(selection.cases)
    notes += [] if complete else [f"interrupted after {len(results)} of {len(selection.cases)} cases"]
    return Report([results[case.id] for case in selection.cases if case.id in results], described, complete, notes)


def run(arguments: argparse.Namespace) -> int:
    _require_outputs(arguments)
    selection = select(arguments)
    if selection.settings.workers == 0 and arguments.timeout is not None:
        raise UsageError("--timeout needs a worker to end; it cannot go with -n 0")
    report = execute(selection, arguments.gateways)
    _publish(report, arguments)
    return INTERRUPTED if not report.complete else 0 if report.ok else 1


def merge(arguments: argparse.Namespace) -> int:
    _require_outputs(arguments)
    report = merged({path: Report.load(path) for path in arguments.reports})
    _publish(report, arguments)
    return 0 if report.ok else 1


def show_list(arguments: argparse.Namespace) -> int:
    cases = select(arguments).cases
    if arguments.cases:
        print("\n".join(wording.one_line(case.id) for case in cases))
        return 0
    samples: dict[str, dict[str, None]] = {}
    for case in cases:
        samples.setdefault(case.test.entry.name, {})[case.sample] = None
    counts, margin = Counter(case.test.entry.name for case in cases), max(map(len, samples))
    for entry, names in samples.items():
        print(f"{entry:{margin}}  {counts[entry]:4} cases  {wording.one_line(', '.join(names))}")
    print(f"{len(samples)} entries, {len(cases)} cases")
    return 0
