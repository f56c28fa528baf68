"""Searches an entry's ranges for a sample that fails a check, and shrinks it."""

from __future__ import annotations

import random
import tempfile
from collections import Counter
from collections.abc import Iterator

import attrs

from gradspec._core.errors import UsageError
from gradspec._core.faults import Kind
from gradspec._report.results import RED, Result, Status
from gradspec._run.cases import Case
from gradspec._run.plan import Options, Test
from gradspec._run.runner import run_case
from gradspec._spec.entry import ModuleInfo, with_samples
from gradspec._spec.samples import ModuleInput, sample_names
from gradspec._spec.short_form import ShortForm, assigned, is_accepted, ranges_of


@attrs.frozen
class Finding:
    """`smallest` is the least failing sample with its result, or None. `tried` counts the statuses seen."""

    test: Test
    name: str
    tried: Counter[Status]
    smallest: tuple[ModuleInput, Result] | None


def ranged_samples(entry: ModuleInfo) -> dict[str, ModuleInput]:
    samples = entry.module_inputs_func.samples if isinstance(entry.module_inputs_func, ShortForm) else ()
    named = zip(sample_names([sample.desc for sample in samples]), samples, strict=True)
    return {name: sample for name, sample in named if ranges_of(sample)}


def _search(test: Test, name: str, sample: ModuleInput, options: Options, examples: int) -> Finding:
    # Imported here, since nothing else needs it and it is slow to load.
    import hypothesis
    from hypothesis import strategies

    ranges, seen = ranges_of(sample), dict[tuple[int, ...], tuple[ModuleInput, Result] | None]()

    def fails(choice: tuple[int, ...]) -> bool:
        if choice not in seen:
            assignment = {each: each.values[at] for each, at in zip(ranges, choice, strict=True)}
            concrete = attrs.evolve(assigned(sample, assignment), desc=name)
            case = Case(attrs.evolve(test, entry=with_samples(test.entry, [concrete])), name)
            seen[choice] = (
                (concrete, run_case(case, options))
                if is_accepted(test.entry.module_cls, concrete, test.dtype)
                else None
            )
        outcome = seen[choice]
        hypothesis.assume(outcome is not None)
        return outcome is not None and outcome[1].status in RED and outcome[1].kind is not Kind.UNEXPECTED_PASS

    choices = strategies.tuples(*(strategies.integers(0, len(each.values) - 1) for each in ranges))
    settings = hypothesis.settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    with tempfile.TemporaryDirectory() as folder:
        hypothesis.configuration.set_hypothesis_home_dir(folder)
        try:
            smallest = seen[hypothesis.find(choices, fails, settings=settings, random=random.Random(options.seed))]
        except (hypothesis.errors.NoSuchExample, hypothesis.errors.Unsatisfiable):
            smallest = None
        finally:
            hypothesis.configuration.set_hypothesis_home_dir(None)
    tried = Counter(outcome[1].status for outcome in seen.values() if outcome is not None)
    if not tried:
        raise UsageError(
            f"entry {test.entry.name}: the module accepts none of the {len(seen)} samples drawn from its ranges"
        )
    return Finding(test, name, tried, smallest)


def explore(tests: list[Test], options: Options, examples: int) -> Iterator[Finding]:
    for test in tests:
        for name, sample in ranged_samples(test.entry).items():
            yield _search(test, name, sample, options, examples)
