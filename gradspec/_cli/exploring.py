"""`gradspec explore`: searches near the samples of entries for one that fails."""

from __future__ import annotations

import argparse
import textwrap
from collections import Counter
from typing import Any

import attrs

from gradspec._authoring import exploration
from gradspec._authoring.exploration import Choice, case_at, ranged_samples
from gradspec._authoring.neighbours import neighbours_of, written_samples
from gradspec._authoring.source import Group, Inexpressible, Writer, labelled, text
from gradspec._cli import keywords
from gradspec._cli.job import Job, TestKey, key_of
from gradspec._cli.session import Session, open_session
from gradspec._core.errors import UsageError
from gradspec._core.plain_text import one_line, printable
from gradspec._report.results import RED, Result, Status
from gradspec._report.stored_results import to_json
from gradspec._report.text import failure
from gradspec._run.cases import PlannedCase, cases_named
from gradspec._run.plan import plan
from gradspec._run.runner import run_case
from gradspec._spec.entry import with_samples
from gradspec._spec.samples import ModuleInput, gets_check
from gradspec._workers.post_mortem import Crashed


@attrs.frozen
class _Outcome:
    """The end of one search: the statuses seen, and each failure with the source of its sample."""

    tried: Counter[Status]
    failures: list[tuple[Result, str]]


def _ready_to_paste(sample: ModuleInput) -> str:
    """Return the source of a sample."""
    writer = Writer()
    calls = [call for call in (sample.constructor_input, sample.forward_input) if call is not None]
    try:
        parts = [*map(writer.function_input, calls), labelled("desc=", writer.value(sample.desc))]
    except Inexpressible:
        return printable(f"ModuleInput({', '.join(map(repr, calls))})")
    shared = [text(labelled(f"{name} = ", value)) for name, value, _ in writer.variables.values()]
    return "\n".join([*shared, text(Group("ModuleInput(", parts))])


def _run(job: Job, case: PlannedCase) -> dict[str, Any]:
    return to_json(run_case(case, attrs.evolve(job.options, command=()), job.is_in_worker))


def _run_at(job: Job, key: TestKey, sample: str, choice: Choice) -> dict[str, Any] | None:
    """Run a case with one choice of values from its ranges. Return None if the module rejects them."""
    case = case_at(PlannedCase(job.test(key), sample), choice)
    return None if case is None else _run(job, case)


def _search_ranges(session: Session, case: PlannedCase, examples: int) -> _Outcome:
    def run_at(choice: Choice) -> Result | None:
        answer = session.call(_run_at, key_of(case.test), case.sample, choice, like=case)
        return answer and attrs.evolve(session.result_from(case, answer), again="")

    found = exploration.explore(case, run_at, examples, session.job.options.seed)
    if found.smallest is None:
        return _Outcome(found.tried, [])
    sample, result = found.smallest
    return _Outcome(found.tried, [(result, _ready_to_paste(sample))])


def _samples_near(job: Job, case: PlannedCase) -> dict[str, ModuleInput]:
    """Return the case's own sample, and then its neighbours."""
    entry, name = case.test.entry, case.address.sample or ""
    samples = {name: attrs.evolve(written_samples(entry)[name], desc=name)} | neighbours_of(entry, name)
    return {name: sample for name, sample in samples.items() if gets_check(sample, case.test.check.name)}


def _sources_near(job: Job, key: TestKey, sample: str) -> dict[str, str]:
    samples = _samples_near(job, PlannedCase(job.test(key), sample))
    return {name: _ready_to_paste(near) for name, near in samples.items()}


def _run_near(job: Job, key: TestKey, sample: str, name: str) -> dict[str, Any] | None:
    """Run the case on one neighbour of its sample. Return None if this worker's search did not get as far as that."""
    case = PlannedCase(job.test(key), sample)
    if (near := _samples_near(job, case).get(name)) is None:
        return None
    test = attrs.evolve(case.test, entry=with_samples(case.test.entry, [near]))
    variant = case.address.variant
    return _run(job, PlannedCase(test, f"{name}:{variant}" if variant else name))


def _search_neighbours(session: Session, case: PlannedCase, examples: int) -> _Outcome:
    """Run the case on its own sample and, unless that fails already, on the samples that differ least from it."""
    key = key_of(case.test)
    sources = session.call(_sources_near, key, case.sample, like=case)
    if isinstance(sources, Crashed):
        result = attrs.evolve(session.result_from(case, sources), again="")
        return _Outcome(Counter([result.status]), [(result, "")])
    tried: Counter[Status] = Counter()
    failures: dict[object, tuple[Result, str]] = {}
    for name in list(sources)[:examples]:
        if (answer := session.call(_run_near, key, case.sample, name, like=case)) is None:
            continue
        result = attrs.evolve(session.result_from(PlannedCase(case.test, name), answer), again="")
        tried[result.status] += 1
        if result.status in RED:
            failures.setdefault(
                (result.kind, result.tensor, result.place and result.place.source), (result, sources[name])
            )
            if name == case.address.sample:
                break
    return _Outcome(tried, list(failures.values()))


def _cases(arguments: argparse.Namespace, job: Job) -> list[PlannedCase]:
    """Return a case for each sample with ranges. An entry that has none is searched from its first sample."""
    matches = keywords.matcher(arguments.keyword or "test")
    cases = []
    for test in plan(job.entries, job.options):
        if matches(test.name) and test.check.samples == "inputs":
            cases += cases_named(test, list(ranged_samples(test.entry)) or list(written_samples(test.entry))[:1])
    if not cases:
        raise UsageError("nothing is selected")
    return cases


def _print_failure(result: Result, source: str) -> None:
    print("", *(line.plain for line in failure([result])), sep="\n")
    if source:
        print("  the smallest sample that fails:", textwrap.indent(source, "    "), sep="\n")
    print(flush=True)


def explore(arguments: argparse.Namespace) -> int:
    if arguments.examples < 1:
        raise UsageError(f"--examples must be 1 or more, not {arguments.examples}")
    failed = 0
    with open_session(arguments) as session:
        cases = _cases(arguments, session.job)
        for case in cases:
            search = _search_ranges if ranged_samples(case.test.entry) else _search_neighbours
            outcome = search(session, case, arguments.examples)
            counts = ", ".join(f"{count} {status}" for status, count in outcome.tried.most_common())
            print(one_line(f"{case.id}: {counts or 'no sample'}"), flush=True)
            failed += bool(outcome.failures)
            for result, source in outcome.failures:
                _print_failure(result, source)
    print(f"{failed} of {len(cases)} searches found a failure")
    return 1 if failed else 0
