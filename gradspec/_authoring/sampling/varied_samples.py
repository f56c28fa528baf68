"""Varies a sample, and writes the samples that are worth keeping as source."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from gradspec._authoring.branches import Reach, reach_of
from gradspec._authoring.entry_file import Sample
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.sampling.attempts import MOST_WEIGHTS, MOST_WEIGHTS_AT_ALL, Attempt, Runner
from gradspec._authoring.sampling.interface import Guess, Interface
from gradspec._authoring.sampling.option_values import Sizes
from gradspec._authoring.sampling.selection import select
from gradspec._authoring.sampling.variation import Tried, Variation
from gradspec._authoring.source import Inexpressible

_CPU_SECONDS = 20
# A varied sample may be a few times as large as its base, such as with one more stage.
_MOST_GROWTH = 4


@attrs.frozen
class VariedSamples:
    """What varying a sample adds to a draft. `Draft` describes the last four fields."""

    working: Sequence[Sample] = ()
    #: Each shows a crash that is very likely a bug.
    crashing: Sequence[Sample] = ()
    notes: Sequence[str] = ()
    remarks: Sequence[str] = ()
    reach: Reach = attrs.Factory(Reach)
    inner_classes: dict[tuple[str, str], Sample] = attrs.Factory(dict)


def sample_of(interface: Interface, guess: Guess, **options: Any) -> Sample:
    """Write a guess as portable source. It raises `Inexpressible` if a value has no source."""
    writer = PortableWriter()
    init = writer.function_input(interface.init_call(guess, writer))
    inputs = None if guess.inputs is None else PortableWriter().function_input(interface.forward_call(guess))
    return Sample(init, inputs, options)


def _written(interface: Interface, chosen: Iterable[Tried], **options: Any) -> dict[Attempt, Sample]:
    samples = {}
    for tried in chosen:
        with contextlib.suppress(Inexpressible):
            samples[tried.attempt] = sample_of(interface, tried.attempt.guess, desc=tried.change.name, **options)
    return samples


def variation_of(interface: Interface, base: Guess, sizes: Sizes, dtype: torch.dtype) -> Variation | None:
    """Try the changes of a sample. Return None if the sample itself does not work."""
    runner = Runner(interface, _CPU_SECONDS, dtype, MOST_WEIGHTS_AT_ALL)
    runner.attempt(base)  # So that imports and caches of the first call do not count as the sample's own branches.
    measured = runner.measured(base)
    if measured.crash is not None:
        return None
    runner.most_weights = max(MOST_WEIGHTS, _MOST_GROWTH * measured.weights)
    return Variation(runner, measured, sizes).run()


def _notes(variation: Variation) -> list[str]:
    """Return one line for each error that was left out, with the changes that cause it."""
    names_by_error: dict[str, list[str]] = {}
    for tried in variation.undecided:
        assert tried.attempt.crash is not None
        names_by_error.setdefault(tried.attempt.crash.summary, []).append(tried.change.name)
    return [f"{'; '.join(names)}: {error}" for error, names in names_by_error.items()]


def varied_samples(interface: Interface, guesses: Sequence[Guess], sizes: Sizes, dtype: torch.dtype) -> VariedSamples:
    """Vary the first of a draft's samples. The others only count towards the branches that are reached."""
    variation = variation_of(interface, guesses[0], sizes, dtype)
    if variation is None:
        return VariedSamples()
    given = [variation.runner.measured(guess) for guess in guesses]
    working: dict[Attempt, Sample] = {}
    if guesses[0].inputs is not None:
        selection = select(variation, frozenset().union(*(attempt.features for attempt in given)))
        working = _written(interface, selection.full) | _written(interface, selection.quick, quick=True)
    crashing = _written(interface, variation.findings.values(), quick=True)
    arcs = [arc for attempt in (*given, *working, *crashing) for arc in attempt.arcs]
    samples = dict(working)
    with contextlib.suppress(Inexpressible):
        samples[given[0]] = sample_of(interface, guesses[0])
    inner_classes = {
        (kind.__module__, kind.__name__): sample
        for attempt, sample in samples.items()
        for kind in attempt.layer_classes
        if not kind.__module__.startswith("torch.")
    }
    reach = reach_of([interface.kind], arcs)
    remarks = ["not all options were tried, since the module is slow"] if variation.is_cut_short else []
    notes = _notes(variation)
    return VariedSamples(list(working.values()), list(crashing.values()), notes, remarks, reach, inner_classes)
