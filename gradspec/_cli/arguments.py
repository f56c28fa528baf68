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
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _percent(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(word.removesuffix("%"))) <= 100:
            return value
    raise argparse.ArgumentTypeError(f"must be a percentage from 0 to 100, not {word!r}")


def _workers(word: str) -> int | None:
    if word != "auto" and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 'auto' or a whole number, 0 or more, not {word!r}")
    return None if word == "auto" else int(word)


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {word!r}")
    return int(word)


def _targets(parser: Parser) -> None:
    meaning = "files, folders or modules with entries (default: modules_db)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=meaning)
    _plugins(parser)
    _seed_and_rules(parser)


def _plugins(parser: Parser) -> None:
    meaning = "a file that registers checks or devices"
    parser.add_argument("--plugin", dest="plugins", action="append", metavar="FILE", help=meaning)


def _seed_and_rules(parser: Parser) -> None:
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="the seed of the run (default: 0)")
    add("--rules", action="append", metavar="FILE", help="an expectations file; may be repeated")


def _checks(parser: Parser) -> None:
    meaning = "checks or groups (default: all but thorough, distributed and deploy)"
    parser.add_argument("--check", dest="checks", action="append", metavar="A,B", help=meaning)


def _tests(parser: Parser) -> None:
    add = parser.add_argument
    add("--device", dest="devices", action="append", metavar="A,B", help="devices (default: all that are present)")
    add("--dtype", dest="dtypes", action="append", metavar="A,B", help="dtypes (default: those of each entry)")
    add("-k", dest="keyword", metavar="EXPR", help="cases whose id matches, as in 'Linear and not xla'")


def _cases(parser: Parser) -> None:
    add = parser.add_argument
    add("--case", dest="ids", action="append", metavar="ID", help="exactly this case; may be repeated")
    add("--shard", metavar="I/N", help="the Ith of N parts, from 1")


def _execution(parser: Parser) -> None:
    add = parser.add_argument
    add("-n", dest="workers", type=_workers, metavar="N", help="worker processes (default: by the work; 0 for none)")
    add("--tx", dest="gateways", action="append", metavar="SPEC", help="an execnet gateway, such as ssh=host")
    add("--timeout", type=float, metavar="SECONDS", help="for each case (default: 600)")
    add(
        "--no-cpu-fallback",
        dest="cpu_fallback",
        action="store_const",
        const=False,
        help="fail if a device uses the CPU",
    )


def _reports(parser: Parser) -> None:
    for name, form in (("json", "JSON"), ("junit", "JUnit XML"), ("html", "one HTML page")):
        parser.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {form}; - is standard output")
    parser.add_argument("--tb", action="store_true", help="show tracebacks, and warnings in full")


def _new_file(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="a new file (default: standard output)")


def _snapshot(parser: Parser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--replace", action="store_true", help="replace the snapshots that are in it")


def _repro(parser: Parser) -> None:
    parser.add_argument("--case", dest="ids", action="append", required=True, metavar="ID", help="a case that fails")
    _against(parser)


def _against(parser: Parser) -> None:
    meaning = "also compare with a git revision, such as origin/main, or with a folder of snapshots"
    parser.add_argument("--against", metavar="REV", help=meaning)


def _verdicts(parser: Parser) -> None:
    add = parser.add_argument
    add("--require", action="append", metavar="A,B", help="checks or groups that must prove something")
    add("--strict", action="store_const", const=True, help="treat warnings as failures")
    _against(parser)
    add("-x", "--exitfirst", dest="exit_first", action="store_true", help="stop at the first failure")
    add("--durations", type=_count, nargs="?", const=10, metavar="N", help="list the N slowest checks and cases")


def _check(parser: Parser) -> None:
    add = parser.add_argument
    meaning = "a package, a module, a file or module:Class; with --input, a class, a factory or a function"
    add("subject", metavar="TARGET", help=meaning)
    add("--init", action="append", metavar="ARGS", help="constructor arguments, as in 64,heads=4")
    meaning = "one argument of forward: a shape such as 2,8,64, or 'ids=randint(2, 9, high=50)'; may be repeated"
    add("--input", dest="inputs", action="append", metavar="ARG", help=meaning)
    add("--twin", metavar="MODULE_OR_FILE:NAME", help="a plain version to compare with")
    add("-o", "--output", metavar="FILE", help="a new file to keep the entries in")


def _explain(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="CHECK", help="a check, or a group to list (default: list all)")


def _run(parser: Parser) -> None:
    parser.add_argument("--last-failed", "--lf", action="store_true", help="only the cases that failed last time")
    meaning = "run only the cases that an edit since the last --changed run can affect, and reuse the other results"
    parser.add_argument("--changed", action="store_true", help=meaning)
    parser.add_argument("--watch", action="store_true", help="run with --changed again whenever a file is saved")
    parser.add_argument("--no-rules", dest="audit", action="store_const", const=True, help="ignore rules and opt-outs")


def _list(parser: Parser) -> None:
    parser.add_argument("--cases", action="store_true", help="print the id of each case")


def _merge(parser: Parser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT")


def _diff(parser: Parser) -> None:
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")


def _draft(parser: Parser) -> None:
    parser.add_argument("report", metavar="REPORT")


def _record(parser: Parser) -> None:
    meaning = "NAME (default: example) is (model, args[, kwargs]), or returns it"
    parser.add_argument("target", nargs="?", metavar="FILE_OR_MODULE[:NAME]", help=meaning)
    parser.epilog = "To record a program as it runs: gradspec record -o FILE -- SCRIPT [ARG ...]"


def _scan(parser: Parser) -> None:
    parser.add_argument("package", metavar="TARGET", help="a package, a module, a file or module:Class")


def _coverage(parser: Parser) -> None:
    add = parser.add_argument
    add("package", metavar="PACKAGE")
    add("targets", nargs="*", metavar="TARGET", help="where the entries are")
    add("--fail-under", type=_percent, default=0, metavar="PERCENT", help="of classes with an entry")
    add("--fail-under-options", type=_percent, default=0, metavar="PERCENT", help="of options varied")


def _explore(parser: Parser) -> None:
    parser.add_argument("--examples", type=int, default=50, metavar="N", help="samples for each search (default: 50)")


class _Command(NamedTuple):
    purpose: str
    #: `module.function` in this package. It takes the arguments and returns the exit status.
    action: str
    options: tuple[Callable[[Parser], None], ...]


_SELECTION = (_targets, _checks, _tests, _cases)
_COMMANDS = {
    "run": _Command("run checks on entries", "running.run", (*_SELECTION, _execution, _reports, _verdicts, _run)),
    "check": _Command(
        "find bugs in a package or a module, with nothing written",
        "checking.check",
        (_check, _plugins, _seed_and_rules, _checks, _tests, _execution, _reports, _verdicts),
    ),
    "explain": _Command(
        "say what a check proves, and what to do when it fails", "explaining.explain", (_explain, _plugins)
    ),
    "list": _Command("list the entries and their samples", "running.show_list", (*_SELECTION, _list)),
    "merge": _Command("join the reports of shards, or show one report again", "reports.merge", (_merge, _reports)),
    "diff": _Command("show what broke or was fixed between two reports", "reports.compare", (_diff,)),
    "draft": _Command(
        "draft an expectations file from a report's failures", "reports.draft_rules", (_draft, _new_file)
    ),
    "audit": _Command("find rules and opt-outs that are not needed", "audit.audit", (*_SELECTION, _execution)),
    "record": _Command(
        "write entries for a model, or for what a script uses", "recording.record", (_record, _new_file)
    ),
    "scan": _Command("write entries for a package's modules, by guessing", "scanning.scan", (_scan, _new_file)),
    "coverage": _Command(
        "list a package's classes and options that no entry covers", "authoring.coverage", (_coverage,)
    ),
    "explore": _Command(
        "vary the samples of entries, and print the smallest one that fails",
        "exploring.explore",
        (_targets, _checks, _tests, _execution, _explore),
    ),
    "repro": _Command("write a script that shows a case's fault", "authoring.repro", (_targets, _repro, _new_file)),
    "snapshot": _Command(
        "store outputs and gradients, to compare with later", "snapshots.snapshot", (_targets, _tests, _snapshot)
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
    words = list(sys.argv[1:] if words is None else words)
    end = words.index("--") if words[:1] == ["record"] and "--" in words else len(words)
    arguments, rest = _parser().parse_known_args(words[:end])
    arguments.script = words[end + 1 :]
    # argparse takes no target after an option.
    if rest and (not hasattr(arguments, "targets") or any(word.startswith("-") for word in rest)):
        raise UsageError(f"unrecognized arguments: {' '.join(rest)}; see `gradspec --help`")
    if rest:
        arguments.targets += rest
    return arguments
