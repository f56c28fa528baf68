"""Parses the command line, and turns misuse into one line and exit status 2."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from gradspec._cli import audit, authoring, running
from gradspec._cli.selection import add_cases, add_selection
from gradspec._core.errors import UsageError
from gradspec._core.files import emit
from gradspec._report import diff, wording
from gradspec._report.report import Report, environment
from gradspec._run import expectations


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _diff(arguments: argparse.Namespace) -> int:
    old, new = Report.load(arguments.old), Report.load(arguments.new)
    changes = diff.changes(old, new)
    print(diff.describe(old, new, changes))
    return 1 if changes.broke else 0


def _draft(arguments: argparse.Namespace) -> int:
    report = Report.load(arguments.report)
    emit(expectations.draft(report.results, str(report.environment.get("torch") or "")), arguments.output)
    return 0


def _percent(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(word.removesuffix("%"))) <= 100:
            return value
    raise argparse.ArgumentTypeError(f"must be a percentage from 0 to 100, not {word!r}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradspec", description="Test the gradients, compilers and devices of torch.nn modules.")
    parser.add_argument("--version", action="version", version=f"gradspec {environment(0, [])['gradspec']}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, purpose: str, action: Callable[[argparse.Namespace], int], *parts: Callable[..., None]
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        added.set_defaults(action=action)
        for part in parts:
            part(added)
        return added

    runs = command(
        "run",
        "run checks on entries",
        running.run,
        add_selection,
        add_cases,
        running.add_execution,
        running.add_outputs,
    )
    runs.add_argument("--no-rules", dest="audit", action="store_true", default=None, help="ignore rules and opt-outs")
    listing = command("list", "list the entries and their samples", running.show_list, add_selection, add_cases)
    listing.add_argument("--cases", action="store_true", help="print the id of each case")
    merging = command(
        "merge", "join the reports of shards, or show one report again", running.merge, running.add_outputs
    )
    merging.add_argument("reports", nargs="+", metavar="REPORT")
    comparing = command("diff", "show what broke or was fixed between two reports", _diff)
    comparing.add_argument("old", metavar="OLD")
    comparing.add_argument("new", metavar="NEW")
    drafting = command("draft", "draft an expectations file from a report's failures", _draft)
    drafting.add_argument("report", metavar="REPORT")
    drafting.add_argument("-o", "--output", metavar="FILE", help="a new file (default: standard output)")
    command(
        "audit",
        "find rules and opt-outs that are not needed",
        audit.audit,
        add_selection,
        add_cases,
        running.add_execution,
    )
    recording = command("record", "write entries for the submodules of a model", authoring.record)
    recording.add_argument(
        "target",
        metavar="FILE_OR_MODULE[:NAME]",
        help="NAME (default: example) is (model, args[, kwargs]), or returns it",
    )
    recording.add_argument("-o", "--output", metavar="FILE", help="a new file (default: standard output)")
    covering = command("coverage", "list a package's classes and options that no entry covers", authoring.coverage)
    covering.add_argument("package", metavar="PACKAGE")
    covering.add_argument("targets", nargs="*", metavar="FILE_OR_MODULE", help="where the entries are")
    covering.add_argument("--fail-under", type=_percent, default=0, metavar="PERCENT", help="of classes with an entry")
    covering.add_argument("--fail-under-options", type=_percent, default=0, metavar="PERCENT", help="of options varied")
    exploring = command(
        "explore", "search entries' ranges for the smallest failing sample", authoring.explore, add_selection
    )
    exploring.add_argument(
        "--examples", type=int, default=50, metavar="N", help="samples for each search (default: 50)"
    )
    return parser


def main(words: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments, rest = _parser().parse_known_args(words)
        # argparse takes no target after an option.
        if rest and (not hasattr(arguments, "targets") or any(word.startswith("-") for word in rest)):
            raise UsageError(f"unrecognized arguments: {' '.join(rest)}; see `gradspec --help`")
        if rest:
            arguments.targets += rest
        status = arguments.action(arguments)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"gradspec: {wording.printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return running.INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
