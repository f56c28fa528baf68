"""Turns the calls that were recorded of one class into its entries. This runs in the sandbox."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from gradspec._authoring.credentials import REDACTED
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.recorder import RecordedSample
from gradspec._authoring.live.settings import changed_by_program, settings_of
from gradspec._authoring.portable import PortableWriter, evaluated
from gradspec._authoring.pruning import pruned
from gradspec._authoring.rehearsal import rehearsed
from gradspec._authoring.repeatable_run import new_module, outputs_of
from gradspec._authoring.source import HELPERS, Inexpressible, Source, string_literal
from gradspec._authoring.vocabulary import words_of
from gradspec._core.errors import listed
from gradspec._core.function_module import FunctionMaker

# Each set of attributes needs an entry of its own.
_MOST_ENTRIES_OF_A_CLASS = 3
_MOST_NAMED = 5
# An entry keeps about three samples, and some of those tried may not work.
_MOST_PRUNED = 8


class Finished(NamedTuple):
    drafts: list[Draft]
    #: A line for each way in which an entry differs from what the program ran.
    remarks: list[str]


class _Changes(NamedTuple):
    """What the program changed after it had built a module."""

    #: The path and the source of each attribute that an entry can set too.
    reproduced: tuple[tuple[str, str], ...] = ()
    others: tuple[str, ...] = ()


def _flat(source: Source) -> str:
    return source if isinstance(source, str) else source.flat()


def _has_private_text(source: str, words: frozenset[str]) -> bool:
    texts = re.findall(r"""["'](.*?)["']""", source)
    return any(text not in words or text == REDACTED for text in texts)


def _changes_of(maker: Any, sample: Sample) -> _Changes:
    """Compare the module that the program called with a new one that is built from the same arguments."""
    if not isinstance(sample, RecordedSample):
        return _Changes()
    recorded = sample.settings
    try:
        module = new_module(maker, evaluated(sample.init), sample.dtype)
    except Exception:  # The dry run reports that.
        return _Changes()
    as_built = settings_of(module)
    if as_built == recorded:
        return _Changes()
    words = words_of(module)
    owners = dict(module.named_modules())
    for inputs in filter(None, (sample.inputs, *sample.fallbacks)):
        with contextlib.suppress(Exception):
            for training in (False, True):
                outputs_of(module.train(training), evaluated(inputs), sample.dtype)
            break
    after_forward = settings_of(module)

    replaced = changed_by_program(recorded.structure, as_built.structure, after_forward.structure)
    others = [path for path in replaced if not path.startswith(tuple(f"{other}." for other in replaced))]
    reproduced = []
    for path in changed_by_program(recorded.values, as_built.values, after_forward.values):
        owner, _, name = path.rpartition(".")
        is_in_replaced = owner not in owners or path.startswith(tuple(f"{other}." for other in replaced))
        is_read = name in words or name == "forward" or _is_of_torch_layer(owners.get(owner), path in as_built.values)
        if is_in_replaced or not is_read:
            continue
        source = recorded.values.get(path)
        if source is None or name == "forward" or _has_private_text(_flat(source), words):
            others.append(path)
        else:
            reproduced.append((path, _flat(source)))
    return _Changes(tuple(reproduced), tuple(others))


def _is_of_torch_layer(owner: object, was_set_by_constructor: bool) -> bool:
    """Return whether an attribute is one of torch's own, such as the `p` of a Dropout."""
    return was_set_by_constructor and any(
        base.__module__.startswith("torch.nn.") and base.__name__ != "Module" for base in type(owner).__mro__
    )


def _with_attributes(subject: str, attributes: Sequence[tuple[str, str]]) -> str:
    if not attributes:
        return subject
    items = ", ".join(f"{string_literal(path)}: {source}" for path, source in attributes)
    return f"{PortableWriter().imported(HELPERS, 'with_attributes')}({subject}, {{{items}}})"


def _smallest_pruned(maker: Any, samples: Sequence[Sample]) -> list[Sample]:
    """Return the smallest few distinct samples, without what their module does not need."""
    kept: dict[tuple[str, str], Sample] = {}
    for sample in sorted(samples, key=lambda sample: sample.size)[:_MOST_PRUNED]:
        smaller = pruned(maker, sample)
        kept.setdefault((smaller.init.flat(), _flat(smaller.inputs or "")), smaller)
    return list(kept.values())


def _entry(draft: Draft) -> Draft:
    subject = evaluated(draft.subject)
    try:
        samples = _smallest_pruned(FunctionMaker(subject) if draft.is_function else subject, draft.samples)
    except Inexpressible as reason:
        return attrs.evolve(draft, samples=(), problem=str(reason))
    return rehearsed(attrs.evolve(draft, samples=samples))


def finished(draft: Draft) -> Finished:
    """Return an entry for each set of attributes that the program gave the class, with a few working samples."""
    maker = evaluated(draft.subject)
    samples_by_attributes: dict[tuple[tuple[str, str], ...], list[Sample]] = {}
    not_reproduced: dict[str, None] = {}
    for sample in draft.samples:
        changes = _Changes() if draft.is_function else _changes_of(maker, sample)
        not_reproduced |= dict.fromkeys(changes.others)
        if changes.reproduced in samples_by_attributes or len(samples_by_attributes) < _MOST_ENTRIES_OF_A_CLASS:
            samples_by_attributes.setdefault(changes.reproduced, []).append(sample)
    drafts = []
    for attributes, samples in samples_by_attributes.items():
        subject = _with_attributes(draft.subject, attributes)
        entry = _entry(attrs.evolve(draft, subject=subject, samples=samples))
        if attributes and len(samples_by_attributes) > 1:
            first_path, _ = attributes[0]
            name = f"{draft.name}_with_{first_path.rpartition('.')[2].strip('_')}"
            entry = attrs.evolve(entry, name=name, options=entry.options | {"name": name})
        drafts.append(entry)
    remarks = []
    if not_reproduced:
        names = listed(list(not_reproduced)[:_MOST_NAMED])
        remarks.append(f"{draft.name}: after building it, the program changed {names}. The entry does not do that.")
    return Finished(drafts, remarks)
