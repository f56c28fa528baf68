"""Packs the changes that work into the fewest samples that reach the most code."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import attrs

from gradspec._authoring.sampling.changes import Aspect, Validity
from gradspec._authoring.sampling.variation import Tried, Variation

# With more changes in one sample, its name no longer tells the reader which of them causes a failure.
_MOST_LABELS = 4
# The numbers of varied samples that get all checks and that get the quick ones, for a module with few weights.
_MOST_FULL = 6
_MOST_QUICK = 16
# With more weights, all checks on one sample take seconds, so the varied samples get only the quick ones.
_MOST_WEIGHTS_FOR_FULL = 200_000

Goals = Callable[[Tried], frozenset[Hashable]]


@attrs.frozen
class Selection:
    """The varied samples that are kept."""

    #: They reach new code, and get all checks.
    full: list[Tried]
    #: They set the remaining options, and get only the quick checks.
    quick: list[Tried]


def _packed(variation: Variation, candidates: list[Tried], goals_of: Goals, met: frozenset[Hashable]) -> list[Tried]:
    """Cover the goals greedily: start from the change that meets most, and add others while nothing is lost."""
    samples: list[Tried] = []
    while len(samples) < _MOST_FULL + _MOST_QUICK:
        open_changes = [tried for tried in candidates if goals_of(tried) - met]
        if not open_changes:
            break
        sample, *others = sorted(open_changes, key=lambda tried: -len(goals_of(tried) - met))
        for other in others:
            if goals_of(other) - met - goals_of(sample) and _may_combine(sample, other):
                change = sample.change + other.change
                both = Tried(change, variation.runner.measured(change.applied_to(variation.base.guess)))
                if both.attempt.works and (goals_of(sample) | goals_of(other)) - met <= goals_of(both):
                    sample = both
        samples.append(sample)
        met |= goals_of(sample)
    return samples


def _may_combine(first: Tried, second: Tried) -> bool:
    is_short = len(first.change.labels) + len(second.change.labels) <= _MOST_LABELS
    return is_short and not first.change.overlaps(second.change) and not (first.change.inputs and second.change.inputs)


def _is_worth_a_sample(tried: Tried) -> bool:
    """Return whether a change that reaches no new code may still show something, such as having no effect."""
    return tried.change.validity is Validity.STATED or tried.change.aspect is Aspect.MASK


def select(variation: Variation, reached: frozenset[Hashable]) -> Selection:
    """Choose the samples to keep from the changes that work. Other samples already have the features `reached`."""
    reaching = _packed(variation, variation.working, lambda tried: tried.attempt.features, reached)
    labels_used = frozenset(label for tried in reaching for label in tried.change.labels)
    singles = [tried for tried in variation.working if len(tried.change.labels) == 1 and _is_worth_a_sample(tried)]
    remaining = _packed(variation, singles, lambda tried: frozenset(tried.change.labels), labels_used)
    full = [tried for tried in reaching if tried.attempt.weights <= _MOST_WEIGHTS_FOR_FULL][:_MOST_FULL]
    # Two layouts of one rank have the same name, and only the first is kept.
    named: dict[str, Tried] = {}
    for tried in (*full, *reaching, *remaining):
        named.setdefault(tried.change.name, tried)
    quick = [tried for tried in named.values() if tried not in full]
    return Selection([tried for tried in full if tried in named.values()], quick[:_MOST_QUICK])
