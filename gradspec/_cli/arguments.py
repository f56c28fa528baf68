"""The commands and their options. Nothing here imports torch, so that help comes at once."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from gradspec import __version__
from gradspec._core.errors import UsageError

Parser = argparse.ArgumentParser


class _Parser(argparse.ArgumentParser):
    """Raises UsageError for bad arguments, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _percent(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(word.removesuffix("%"))) <= 100:
            return value
    raise argparse.ArgumentTypeError(f"must be a percentage from 0 to 100, not {word!r}")


def _workers(word: str) -> int | None:
    """Parse the value of `-n`. None stands for "auto"."""
    if word != "auto" and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 'auto' or a whole number, 0 or more, not {word!r}")
    return None if word == "auto" else int(word)


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {word!r}")
    return int(word)


def _add_targets(parser: Parser) -> None:
    meaning = "files, folders or modules with entries (default: modules_db)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=meaning)
    _add_plugins(parser)
    _add_seed_and_rules(parser)


def _add_plugins(parser: Parser) -> None:
    meaning = "a file that registers checks or devices"
    parser.add_argument("--plugin", dest="plugins", action="append", metavar="FILE", help=meaning)


def _add_seed_and_rules(parser: Parser) -> None:
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="the seed of the run (default: 0)")
    add(
        "--rules",
        action="append",
        metavar="FILE",
        help="a file of skips, expected failures and tolerances; may be repeated",
    )


def _add_checks(parser: Parser) -> None:
    meaning = "checks or groups to run; `gradspec explain` lists them"
    parser.add_argument("--check", dest="checks", action="append", metavar="A,B", help=meaning)


def _add_filters(parser: Parser) -> None:
    add = parser.add_argument
    add("--device", dest="devices", action="append", metavar="A,B", help="devices (default: all that are present)")
    add("--dtype", dest="dtypes", action="append", metavar="A,B", help="dtypes (default: those of each entry)")
    add("-k", dest="keyword", metavar="EXPR", help="run only the cases whose id matches, as in 'Linear and not xla'")


def _add_case_selection(parser: Parser) -> None:
    add = parser.add_argument
    add("--case", dest="ids", action="append", metavar="ID", help="run exactly this case; may be repeated")
    add("--shard", metavar="I/N", help="split the cases into N parts, and run part I (from 1)")


def _add_execution(parser: Parser) -> None:
    add = parser.add_argument
    meaning = "number of worker processes, or 0 to run in this process (default: chosen from the cases and cores)"
    add("-n", dest="workers", type=_workers, metavar="N", help=meaning)
    add(
        "--tx",
        dest="gateways",
        action="append",
        metavar="SPEC",
        help="run workers through an execnet gateway, such as ssh=host",
    )
    add("--timeout", type=float, metavar="SECONDS", help="time limit for each case (default: 600)")
    add(
        "--no-cpu-fallback",
        dest="cpu_fallback",
        action="store_const",
        const=False,
        help="fail if a device runs an operator on the CPU instead",
    )


def _add_reports(parser: Parser) -> None:
    for name, form in (("json", "JSON"), ("junit", "JUnit XML"), ("html", "one HTML page")):
        parser.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {form}; - is standard output")
    parser.add_argument("--tb", action="store_true", help="show tracebacks, and warnings in full")


def _add_output_file(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to create (default: standard output)")


def _options_of_snapshot(parser: Parser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--replace", action="store_true", help="replace the snapshots that are in it")


def _options_of_repro(parser: Parser) -> None:
    parser.add_argument(
        "--case", dest="ids", action="append", required=True, metavar="ID", help="the id of a failing case"
    )
    _add_against(parser)


def _add_against(parser: Parser) -> None:
    meaning = "also compare with a git revision, such as origin/main, or with a folder of snapshots"
    parser.add_argument("--against", metavar="REV", help=meaning)


def _add_verdicts(parser: Parser) -> None:
    add = parser.add_argument
    meaning = "checks or groups that must reach a verdict: an inconclusive case or a warning then fails the run"
    add("--require", action="append", metavar="A,B", help=meaning)
    add("--strict", action="store_const", const=True, help="treat warnings as failures")
    _add_against(parser)
    add("-x", "--exitfirst", dest="exit_first", action="store_true", help="stop at the first failure")
    add("--durations", type=_count, nargs="?", const=10, metavar="N", help="list the N slowest checks and cases")


def _options_of_check(parser: Parser) -> None:
    add = parser.add_argument
    meaning = "a package, a module, a file or module:Class; with --input, a class, a factory or a function"
    add("subject", metavar="TARGET", help=meaning)
    add("--init", action="append", metavar="ARGS", help="constructor arguments, as in 64,heads=4")
    meaning = "one argument of forward: a shape such as 2,8,64, or 'ids=randint(2, 9, high=50)'; may be repeated"
    add("--input", dest="inputs", action="append", metavar="ARG", help=meaning)
    add("--twin", metavar="MODULE_OR_FILE:NAME", help="a reference implementation to compare with")
    add("-o", "--output", metavar="FILE", help="save the entries in this new file")


def _options_of_explain(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="CHECK", help="a check, or a group to list (default: list all)")


def _options_of_run(parser: Parser) -> None:
    parser.add_argument("--last-failed", "--lf", action="store_true", help="run only the cases that failed last time")
    meaning = "run only the cases that an edit since the last --changed run can affect, and reuse the other results"
    parser.add_argument("--changed", action="store_true", help=meaning)
    parser.add_argument("--watch", action="store_true", help="run with --changed again whenever a file is saved")
    parser.add_argument(
        "--no-rules",
        dest="audit",
        action="store_const",
        const=True,
        help="ignore skips, expected failures, tolerances and supports_*=False",
    )


def _options_of_list(parser: Parser) -> None:
    parser.add_argument("--cases", action="store_true", help="print the id of each case")


def _options_of_merge(parser: Parser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT")


def _options_of_diff(parser: Parser) -> None:
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")


def _options_of_draft(parser: Parser) -> None:
    parser.add_argument("report", metavar="REPORT")


def _options_of_record(parser: Parser) -> None:
    meaning = "NAME (default: example) is a tuple (model, args[, kwargs]), or a function that returns one"
    parser.add_argument("target", nargs="?", metavar="FILE_OR_MODULE[:NAME]", help=meaning)
    parser.epilog = "To record a program as it runs: gradspec record -o FILE -- SCRIPT [ARG ...]"


def _options_of_scan(parser: Parser) -> None:
    parser.add_argument("package", metavar="TARGET", help="a package, a module, a file or module:Class")
    meaning = "where to try the classes that fail on the CPU (default: the first accelerator that is present)"
    parser.add_argument("--device", dest="devices", action="append", metavar="NAME", help=meaning)


def _options_of_coverage(parser: Parser) -> None:
    add = parser.add_argument
    add("package", metavar="PACKAGE")
    add("targets", nargs="*", metavar="TARGET", help="files, folders or modules with entries")
    add("--fail-under", type=_percent, default=0, metavar="PERCENT", help="fail if fewer classes have an entry")
    add("--fail-under-options", type=_percent, default=0, metavar="PERCENT", help="fail if fewer options are varied")


def _options_of_explore(parser: Parser) -> None:
    parser.add_argument(
        "--examples", type=int, default=50, metavar="N", help="number of samples to try in each search (default: 50)"
    )


class _Command(NamedTuple):
    purpose: str
    #: `module.function` in this package. It takes the arguments and returns the exit status.
    action: str
    options: tuple[Callable[[Parser], None], ...]


_SELECTION = (_add_targets, _add_checks, _add_filters, _add_case_selection)
_COMMANDS = {
    "run": _Command(
        "run checks on entries",
        "running.run",
        (*_SELECTION, _add_execution, _add_reports, _add_verdicts, _options_of_run),
    ),
    "check": _Command(
        "find bugs in a package or a class, without writing any entries",
        "checking.check",
        (
            _options_of_check,
            _add_plugins,
            _add_seed_and_rules,
            _add_checks,
            _add_filters,
            _add_execution,
            _add_reports,
            _add_verdicts,
        ),
    ),
    "explain": _Command(
        "explain what a check tests, and what to do when it fails",
        "explaining.explain",
        (_options_of_explain, _add_plugins),
    ),
    "list": _Command("list the entries and their samples", "running.show_list", (*_SELECTION, _options_of_list)),
    "merge": _Command(
        "join the reports of shards, or show one report again", "reports.merge", (_options_of_merge, _add_reports)
    ),
    "diff": _Command("show what broke or was fixed between two reports", "reports.compare", (_options_of_diff,)),
    "draft": _Command(
        "draft an expectations file from a report's failures",
        "reports.draft_rules",
        (_options_of_draft, _add_output_file),
    ),
    "audit": _Command(
        "find skips, expected failures and tolerances that are no longer needed",
        "audit.audit",
        (*_SELECTION, _add_execution),
    ),
    "record": _Command(
        "write entries for a model, or for what a script uses",
        "recording.record",
        (_options_of_record, _add_output_file),
    ),
    "scan": _Command(
        "search for working arguments, and write entries for a package's classes",
        "scanning.scan",
        (_options_of_scan, _add_output_file),
    ),
    "coverage": _Command(
        "list a package's classes and options that no entry covers", "authoring.coverage", (_options_of_coverage,)
    ),
    "explore": _Command(
        "vary the samples of entries, and print the smallest one that fails",
        "exploring.explore",
        (_add_targets, _add_checks, _add_filters, _add_execution, _options_of_explore),
    ),
    "repro": _Command(
        "write a script that reproduces a failing case",
        "authoring.repro",
        (_add_targets, _options_of_repro, _add_output_file),
    ),
    "snapshot": _Command(
        "store outputs and gradients, to compare with later",
        "snapshots.snapshot",
        (_add_targets, _add_filters, _options_of_snapshot),
    ),
}


def _parser() -> Parser:
    parser = _Parser(prog="gradspec", description="Test the gradients, compilers and devices of torch.nn modules.")
    parser.add_argument("--version", action="version", version=f"gradspec {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (purpose, action, options) in _COMMANDS.items():
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        subparser = subparsers.add_parser(name, help=purpose, description=sentence, allow_abbrev=False)
        subparser.set_defaults(action=action)
        for add_to in options:
            add_to(subparser)
    return parser


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. What follows `--` in `gradspec record` becomes `script`."""
    words = list(sys.argv[1:] if words is None else words)
    end = words.index("--") if words[:1] == ["record"] and "--" in words else len(words)
    arguments, rest = _parser().parse_known_args(words[:end])
    arguments.script = words[end + 1 :]
    # argparse does not accept a target that follows an option, so those arrive in `rest`.
    if rest and (not hasattr(arguments, "targets") or any(word.startswith("-") for word in rest)):
        raise UsageError(f"unrecognized arguments: {' '.join(rest)}; see `gradspec --help`")
    if rest:
        arguments.targets += rest
    return arguments
