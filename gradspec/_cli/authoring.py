"""`gradspec coverage`, `explore` and `repro`."""

from __future__ import annotations

import argparse
import functools
import sys
import textwrap
from typing import Any

import attrs

from gradspec._authoring import coverage as measure
from gradspec._authoring import exploration
from gradspec._authoring.exploration import Choice, case_at, ranged_samples
from gradspec._authoring.protection import protected_files
from gradspec._authoring.repro.scripts import NEEDS_GRADSPEC, Script, candidate_scripts, first_that_shows_fault
from gradspec._authoring.source import Group, Inexpressible, Writer, labelled, text
from gradspec._cli import keywords
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.selection import select
from gradspec._cli.session import open_session, settings_from
from gradspec._cli.targets import Targets
from gradspec._core.errors import UsageError
from gradspec._core.files import emit, require_new
from gradspec._core.plain_text import one_line, printable
from gradspec._report.results import Result
from gradspec._report.stored_results import to_json
from gradspec._report.text import failure
from gradspec._run.cases import PlannedCase, cases_named
from gradspec._run.plan import plan
from gradspec._run.runner import run_case
from gradspec._spec.samples import ModuleInput
from gradspec._workers.post_mortem import Crashed


def coverage(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    targets = Targets(settings.pythonpath)
    with protected_files():
        found = measure.coverage(targets.load(arguments.package), targets.entries(settings.targets))
    unvaried = {
        kind: [name for name, varied in options.items() if not varied] for kind, options in found.options.items()
    }
    sections = {
        "not searched": found.unreadable,
        "no entry": [f"{kind.__module__}.{kind.__name__}" for kind in found.missing],
        "options that no sample varies": [
            f"{kind.__name__}: {', '.join(names)}" for kind, names in unvaried.items() if names
        ],
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title}:", *(f"  {one_line(line)}" for line in lines), "", sep="\n")
    total = len(found.options) + len(found.missing)
    print(
        f"{len(found.options)} of {total} classes have an entry ({found.classes_share:.1f}%); "
        f"{found.options_share:.1f}% of their options are varied"
    )
    return int(found.classes_share < arguments.fail_under or found.options_share < arguments.fail_under_options)


def _ready_to_paste(sample: ModuleInput) -> str:
    writer = Writer()
    calls = [call for call in (sample.constructor_input, sample.forward_input) if call is not None]
    try:
        source = Group(
            "ModuleInput(", [*map(writer.function_input, calls), labelled("desc=", writer.value(sample.desc))]
        )
    except Inexpressible:
        return printable(f"ModuleInput({', '.join(map(repr, calls))})")
    shared = [text(labelled(f"{name} = ", value)) for name, value, _ in writer.variables.values()]
    return "\n".join([*shared, text(source)])


def _run_at(job: Job, key: TestKey, sample: str, choice: Choice) -> dict[str, Any] | None:
    case = case_at(PlannedCase(job.test(key), sample), choice)
    if case is None:
        return None
    return to_json(run_case(case, attrs.evolve(job.options, command=()), job.is_in_worker))


def _ranged_cases(arguments: argparse.Namespace, job: Job) -> list[PlannedCase]:
    entries = [entry for entry in job.entries if ranged_samples(entry)]
    if not entries:
        raise UsageError(
            "no entry declares a range; put gradspec.between(1, 8) or gradspec.one_of(...) in place of a size or option"
        )
    matches = keywords.matcher(arguments.keyword or "test")
    tests = [test for test in plan(entries, job.options) if matches(test.name) and test.check.samples == "inputs"]
    if not tests:
        raise UsageError("nothing is selected")
    return [case for test in tests for case in cases_named(test, list(ranged_samples(test.entry)))]


def explore(arguments: argparse.Namespace) -> int:
    if arguments.examples < 1:
        raise UsageError(f"--examples must be 1 or more, not {arguments.examples}")
    failures = 0
    with open_session(arguments) as session:

        def run_at(case: PlannedCase, choice: Choice) -> Result | None:
            answer = session.call(_run_at, key_of(case.test), case.sample, choice, like=case)
            return answer and attrs.evolve(session.result_from(case, answer), again="")

        cases = _ranged_cases(arguments, session.job)
        for case in cases:
            finding = exploration.explore(
                case, functools.partial(run_at, case), arguments.examples, session.job.options.seed
            )
            counts = ", ".join(f"{count} {status}" for status, count in finding.tried.most_common())
            print(one_line(f"{case.id}: {counts}"), flush=True)
            if finding.smallest is not None:
                failures += 1
                sample, result = finding.smallest
                print("", *(line.plain for line in failure([result])), "  the smallest sample that fails:", sep="\n")
                print(textwrap.indent(_ready_to_paste(sample), "    "), "", sep="\n", flush=True)
    print(f"{failures} of {len(cases)} searches found a failure")
    return 1 if failures else 0


def _scripts(job: Job, key: TestKey, sample: str, crashes: bool) -> list[Script]:
    return candidate_scripts(PlannedCase(job.test(key), sample), job.options, crashes)


def repro(arguments: argparse.Namespace) -> int:
    require_new(arguments.output)
    if len(arguments.ids) > 1:
        raise UsageError("a script shows one case; give --case once")
    with open_session(arguments) as session:
        (case,) = select(arguments, session).cases
        scripts = session.call(_scripts, key_of(case.test), case.sample, False, like=case)
        if isinstance(scripts, Crashed):
            scripts = session.call(_scripts, key_of(case.test), case.sample, True, like=case)
    if isinstance(scripts, Crashed):
        raise UsageError(f"{case.id} ends its process before a script can be written: {scripts}")
    script = first_that_shows_fault(scripts)
    emit(script.source, arguments.output)
    if script.needs_gradspec:
        print(NEEDS_GRADSPEC, file=sys.stderr)
    return 0
