"""Removes from a recorded sample the config fields and the texts that its module does not need.

A program's config also holds paths, names and passwords, and not all of them can be recognized by name or look. So the
sample is tried without them, and only what the module turns out to need is written.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor

from gradspec._authoring.anonymous import FILLER
from gradspec._authoring.credentials import REDACTED
from gradspec._authoring.entry_file import Sample
from gradspec._authoring.portable import evaluated
from gradspec._authoring.repeatable_run import new_module, outputs_of
from gradspec._authoring.source import Group, Inexpressible, Source
from gradspec._authoring.vocabulary import words_of
from gradspec._core.tensors import dense, same_values

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
# The label of a part is its keyword, or its key in a dictionary.
_LABEL = re.compile(rf"(?P<keyword>\w+)=|(?P<key>{_STRING}): |[\w.-]+: |")
_WORD = re.compile(r"[\w.+-]{1,24}")
# Each needed item costs about twice the logarithm of the number of items, so this finds five or more among a hundred.
_MOST_RUNS = 60

#: The positions of the parts that lead from the outermost group to one part.
_Path = tuple[int, ...]


class _Part(NamedTuple):
    path: _Path
    source: Source
    parent: Group


class _Edit(NamedTuple):
    """A part to replace, or to remove if `replacement` is None."""

    path: _Path
    replacement: Source | None
    #: Whether the module must then give the very same values. Other data gives other values, and that is fine.
    keeps_values: bool


@attrs.frozen
class _Behaviour:
    """What a sample does. An exception is part of that, since a kernel may not run on the CPU."""

    structure: list[Any]
    values: list[Tensor]
    words: frozenset[str]

    def has_values_of(self, other: _Behaviour) -> bool:
        return len(self.values) == len(other.values) and all(map(same_values, self.values, other.values))


def _behaviour(maker: Any, calls: Group, dtype: torch.dtype) -> _Behaviour:
    """Build the module, and run it forward and backward in both modes. `calls` holds the two `FunctionInput`s."""
    structure: list[Any] = []
    values: list[Tensor] = []
    words: frozenset[str] = frozenset()
    try:
        init, inputs = evaluated(calls)
        module = new_module(maker, init, dtype)
        words = words_of(module)
        structure += map(type, module.modules())
        structure += [tensor.shape for tensor in module.parameters() if not torch.nn.parameter.is_lazy(tensor)]
        for training in (False, True):
            outputs, leaves = outputs_of(module.train(training), inputs, dtype)
            structure += [output.shape for output in outputs]
            values += [dense(output.detach()) for output in outputs]
        with contextlib.suppress(Exception):  # Whether it has a backward is for the checks to say.
            total = sum(output.abs().square().sum() for output in outputs if output.requires_grad)
            gradients = torch.autograd.grad(total, leaves, allow_unused=True)  # type: ignore[arg-type]
            values += [dense(gradient) for gradient in gradients if gradient is not None]
    except Exception as error:
        structure.append(type(error))
    return _Behaviour(structure, values, words)


def _parts(group: Group, path: _Path = ()) -> Iterator[_Part]:
    for position, source in enumerate(group.parts):
        yield _Part((*path, position), source, group)
        if isinstance(source, Group):
            yield from _parts(source, (*path, position))


def _split(source: Source) -> tuple[re.Match[str], str]:
    """Return the label of a part, and the text after it."""
    opening = source if isinstance(source, str) else source.opening
    label = _LABEL.match(opening)
    assert label is not None  # The pattern also matches nothing.
    return label, opening[label.end() :]


def _edited(group: Group, replacements: dict[_Path, Source | None], path: _Path = ()) -> Group:
    parts: list[Source] = []
    for position, original in enumerate(group.parts):
        part = replacements.get((*path, position), original)
        if isinstance(part, Group):
            parts.append(_edited(part, replacements, (*path, position)))
        elif part is not None:
            parts.append(part)
    return attrs.evolve(group, parts=parts)


def _removals_of_fields(calls: Group, words: frozenset[str]) -> Iterator[_Edit]:
    """A field that the code names stays. It may choose between two paths that give the same values."""
    for path, source, parent in _parts(calls):
        label, _ = _split(source)
        name = ast.literal_eval(label["key"]) if label["key"] else label["keyword"]
        if parent.is_settings and name and name not in words:
            yield _Edit(path, None, keeps_values=True)


def _is_private(text: str, words: frozenset[str]) -> bool:
    """Return whether a text comes from the program. One that is in the module's own code is no secret."""
    return text not in words and text != REDACTED and not (FILLER * len(text)).startswith(text)


def _replacements_of_texts(calls: Group, words: frozenset[str]) -> Iterator[_Edit]:
    for path, source, parent in _parts(calls):
        label, value = _split(source)
        if isinstance(source, str) and re.fullmatch(_STRING, value) and _is_private(ast.literal_eval(value), words):
            is_in_list = parent.closing == "]"
            may_be_option = bool(_WORD.fullmatch(ast.literal_eval(value))) and not is_in_list
            # The items of a list may have to differ, as the names of classes do.
            filler = f"{FILLER}{path[-1]}" if is_in_list else FILLER.strip()
            yield _Edit(path, f'{label[0]}"{filler}"', keeps_values=may_be_option)


def _replacements_of_keys(calls: Group, words: frozenset[str]) -> Iterator[_Edit]:
    """The keys of a dictionary may be data too, as those of a vocabulary are."""
    for path, source, _ in _parts(calls):
        label, rest = _split(source)
        if label["key"] and _is_private(ast.literal_eval(label["key"]), words):
            renamed = f'"key_{path[-1]}": {rest}'
            replacement = renamed if isinstance(source, str) else attrs.evolve(source, opening=renamed)
            yield _Edit(path, replacement, keeps_values=True)


_FINDERS = (_removals_of_fields, _replacements_of_texts, _replacements_of_keys)


def _harmless(edits: list[_Edit], is_harmless: Callable[[list[_Edit]], bool]) -> tuple[list[_Edit], bool]:
    """Return the edits that the module does not notice, found by bisection, and whether all were tried."""
    accepted: list[_Edit] = []
    waiting = [edits] if edits else []
    for _ in range(_MOST_RUNS):
        if not waiting:
            break
        batch = waiting.pop()
        if is_harmless(accepted + batch):
            accepted += batch
        elif len(batch) > 1:
            waiting += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return accepted, not waiting


def _with_harmless_edits(
    calls: Group, edits: list[_Edit], behaviour_of: Callable[[Group], _Behaviour]
) -> tuple[Group, bool]:
    """Apply the edits that leave the behaviour as it is. Also return whether all were tried."""
    if not edits:
        return calls, True
    expected = behaviour_of(calls)
    compares_values = edits[0].keeps_values and behaviour_of(calls).has_values_of(expected)

    def applied(chosen: list[_Edit]) -> Group:
        return _edited(calls, {edit.path: edit.replacement for edit in chosen})

    def is_harmless(chosen: list[_Edit]) -> bool:
        found = behaviour_of(applied(chosen))
        return found.structure == expected.structure and (not compares_values or found.has_values_of(expected))

    accepted, tried_all = _harmless(edits, is_harmless)
    return applied(accepted), tried_all


def _has_candidates(group: Group) -> bool:
    return any(list(finder(group, frozenset())) for finder in _FINDERS)


def _pruned_calls(maker: Any, init: Group, inputs: Group, dtype: torch.dtype, prunes_init: bool) -> tuple[Group, Group]:
    def behaviour_of(edited: Group) -> _Behaviour:
        return _behaviour(maker, edited, dtype)

    calls = Group("(", [init, inputs])
    words = behaviour_of(calls).words
    for finder, keeps_values in itertools.product(_FINDERS, (True, False)):
        edits = [edit for edit in finder(calls, words) if edit.keeps_values == keeps_values]
        edits = [edit for edit in edits if prunes_init or edit.path[0] == 1]
        calls, tried_all = _with_harmless_edits(calls, edits, behaviour_of)
        if not tried_all and finder is not _removals_of_fields:
            raise Inexpressible("it needs many texts of the program's, which may be private")
    return cast(tuple[Group, Group], tuple(calls.parts))


def pruned(maker: Any, sample: Sample) -> Sample:
    """Return the sample without what its module does not need. Raise Inexpressible if it needs many texts."""
    forms = [form for form in (sample.inputs, *sample.fallbacks) if form is not None]
    if not forms or not any(map(_has_candidates, [sample.init, *forms])):
        return sample
    # Only a call that gets to the end of `forward` shows all that the module needs.
    for position, form in enumerate(forms):
        if _behaviour(maker, Group("(", [sample.init, form]), sample.dtype).values:
            forms = forms[position:]
            break
    init, inputs = _pruned_calls(maker, sample.init, forms[0], sample.dtype, prunes_init=True)
    fallbacks = []
    for form in forms[1:]:
        if _has_candidates(form):
            _, form = _pruned_calls(maker, init, form, sample.dtype, prunes_init=False)
        fallbacks.append(form)
    return attrs.evolve(sample, init=init, inputs=inputs, fallbacks=fallbacks)
