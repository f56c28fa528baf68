"""From the command line to a list of cases."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

import attrs

from gradspec._checks.registry import known_checks
from gradspec._cli import keywords
from gradspec._cli.targets import entries_of
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError, unknown
from gradspec._run.plan import Options, Test, plan
from gradspec._run.runner import ALL_SAMPLES, Case, cases_of
from gradspec._run.samples import require_sound_entry
from gradspec._run.settings import Settings, load_settings, require_known_project_names
from gradspec._spec.entry import ModuleInfo


def add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="FILE_OR_MODULE", help="where the entries are (default: the torch.nn database)")
    add("--check", dest="checks", action="append", metavar="A,B", help="checks or groups (default: all but thorough)")
    add("--device", dest="devices", action="append", metavar="A,B", help="devices (default: all that are present)")
    add("--dtype", dest="dtypes", action="append", metavar="A,B", help="dtypes (default: those of each entry)")
    add("-k", dest="keyword", metavar="EXPR", help="cases whose id matches, as in 'Linear and not xla'")
    add("--seed", type=int, metavar="N", help="the seed of the run (default: 0)")
    add("--rules", action="append", metavar="FILE", help="an expectations file; may be repeated")


def add_cases(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--case", dest="ids", action="append", metavar="ID", help="exactly this case; may be repeated")
    add("--shard", metavar="I/N", help="the Ith of N parts, from 1")


@attrs.frozen
class Selection:
    settings: Settings
    options: Options
    entries: list[ModuleInfo]
    cases: list[Case]
    shard: str | None


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in attrs.fields_dict(Settings)}
    return attrs.evolve(load_settings(), **{name: value for name, value in given.items() if value not in (None, [])})


def _tests_named_in(ids: Sequence[str], settings: Settings, entries: list[ModuleInfo]) -> list[Test]:
    """Whatever the default selection is: any check, and any dtype."""
    offered = {
        dtype for entry in entries for listed in (entry.dtypes, *entry.device_dtypes.values()) for dtype in listed
    }
    names, found = {each.partition("[")[0] for each in ids}, []
    for dtype in sorted(map(dtype_name, offered)):
        if any(name.endswith(f"_{dtype}") for name in names):
            everything = attrs.evolve(settings, checks=list(known_checks()), dtypes=[dtype], devices=None)
            found += [test for test in plan(entries, everything.options()) if test.name in names]
    return found


def _shard(cases: list[Case], text: str) -> tuple[list[Case], str]:
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard must be I/N with I from 1 to N, not {text!r}")
    at, count = int(parts[1]), int(parts[2])
    if at > len(cases):
        raise UsageError(f"shard {at}/{count} is empty: there are only {len(cases)} cases")
    return cases[at - 1 :: count], f"{at}/{count}"


def select(arguments: argparse.Namespace) -> Selection:
    settings = settings_from(arguments)
    matches = keywords.matcher(arguments.keyword) if arguments.keyword else None
    entries = entries_of(settings.targets)
    require_known_project_names()
    options = settings.options()
    tests = _tests_named_in(arguments.ids, settings, entries) if arguments.ids else plan(entries, options)
    for entry in dict.fromkeys(test.entry for test in tests):
        require_sound_entry(entry, options.seed)
    cases = [case for test in tests for case in cases_of(test, options.seed)]
    if arguments.ids:
        known = {case.id: case for case in cases} | {
            case.test.name: case for case in cases if case.sample == ALL_SAMPLES
        }
        for wanted in arguments.ids:
            if wanted not in known and wanted.partition("[")[0] not in known:
                raise UsageError(
                    unknown("case", wanted, known) if known else f"unknown case {wanted!r}; see `gradspec list --cases`"
                )
        cases = list(dict.fromkeys(known.get(wanted) or known[wanted.partition("[")[0]] for wanted in arguments.ids))
    if matches is not None and not (cases := [case for case in cases if matches(case.id)]):
        raise UsageError(f"nothing is selected: no case matches -k {arguments.keyword!r}")
    cases, shard = _shard(cases, arguments.shard) if arguments.shard else (cases, None)
    return Selection(settings, options, entries, cases, shard)
