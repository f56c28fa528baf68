"""Searches an entry's ranges for a sample that fails a check, and shrinks it."""

from __future__ import annotations

import random
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import cast

import attrs

from gradspec._core.errors import UsageError
from gradspec._core.faults import Kind
from gradspec._report.results import RED, Result, Status
from gradspec._run.cases import PlannedCase
from gradspec._spec.entry import ModuleInfo, with_samples
from gradspec._spec.samples import ModuleInput, sample_names
from gradspec._spec.short_form import ShortForm, assigned, is_accepted, ranges_of

#: For each range of a sample, the position of its value.
Choice = tuple[int, ...]


@attrs.frozen
class Finding:
    """`smallest` is the least failing sample with its result, or None. `tried` counts the statuses seen."""

    tried: Counter[Status]
    smallest: tuple[ModuleInput, Result] | None


def ranged_samples(entry: ModuleInfo) -> dict[str, ModuleInput]:
    """Return the entry's samples that hold a range, by name."""
    samples = entry.module_inputs_func.samples if isinstance(entry.module_inputs_func, ShortForm) else ()
    named = zip(sample_names([sample.desc for sample in samples]), samples, strict=True)
    return {name: sample for name, sample in named if ranges_of(sample)}


def _chosen_sample(case: PlannedCase, choice: Choice) -> ModuleInput:
    """Return the case's sample with the chosen value in place of each range."""
    sample = ranged_samples(case.test.entry)[case.address.sample or ""]
    chosen = zip(ranges_of(sample), choice, strict=True)
    assignment = {declared: declared.values[position] for declared, position in chosen}
    return attrs.evolve(assigned(sample, assignment), desc=case.address.sample or "")


def case_at(case: PlannedCase, choice: Choice) -> PlannedCase | None:
    """Return the case with these values in its ranges, or None if the module rejects them."""
    sample = _chosen_sample(case, choice)
    if not is_accepted(case.test.entry.module_cls, sample, case.test.dtype):
        return None
    return PlannedCase(attrs.evolve(case.test, entry=with_samples(case.test.entry, [sample])), case.sample)


def explore(case: PlannedCase, run_at: Callable[[Choice], Result | None], examples: int, seed: int) -> Finding:
    """Search the ranges with Hypothesis for a choice that fails, and shrink it. `run_at` runs the case on a choice."""
    # Imported here, since nothing else needs it and it is slow to load.
    import hypothesis
    from hypothesis import strategies

    seen: dict[Choice, Result | None] = {}

    def fails(choice: Choice) -> bool:
        if choice not in seen:
            seen[choice] = run_at(choice)
        result = seen[choice]
        hypothesis.assume(result is not None)
        return result is not None and result.status in RED and result.kind is not Kind.UNEXPECTED_PASS

    ranges = ranges_of(ranged_samples(case.test.entry)[case.address.sample or ""])
    choices = strategies.tuples(*(strategies.integers(0, len(declared.values) - 1) for declared in ranges))
    settings = hypothesis.settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    smallest = None
    with tempfile.TemporaryDirectory() as folder:
        hypothesis.configuration.set_hypothesis_home_dir(folder)
        try:
            choice = hypothesis.find(choices, fails, settings=settings, random=random.Random(seed))
            smallest = _chosen_sample(case, choice), cast(Result, seen[choice])
        except (hypothesis.errors.NoSuchExample, hypothesis.errors.Unsatisfiable):
            pass
        finally:
            hypothesis.configuration.set_hypothesis_home_dir(None)
    tried = Counter(result.status for result in seen.values() if result is not None)
    if not tried:
        name = case.test.entry.name
        raise UsageError(f"entry {name}: the module accepts none of the {len(seen)} samples drawn from its ranges")
    return Finding(tried, smallest)
