"""`scan`: finds a package's classes, and drafts an entry for each. All of the package's code runs in a sandbox."""

from __future__ import annotations

import contextlib
import doctest
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.coverage import is_public_class_of, submodule_names
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.recorder import Recorder
from gradspec._authoring.portable import PortableWriter, evaluated, portable_call
from gradspec._authoring.rehearsal import rehearsed
from gradspec._authoring.sandbox import Sandbox
from gradspec._authoring.scan.search import Guess, Search
from gradspec._authoring.source import Inexpressible
from gradspec._backends.interception import listening
from gradspec._core.errors import UsageError
from gradspec._core.rng import seed_globals
from gradspec._workers.post_mortem import Crashed

_SMALLEST_EXAMPLE = 16
_LARGEST_EXAMPLE = 100_000


def _sample(search: Search, guess: Guess) -> Sample:
    init, inputs = map(portable_call, search.calls(guess))
    return Sample(init, inputs)


def _first_draft(kind: type[nn.Module]) -> Draft:
    """What is left to finish if the class ends its worker."""
    draft = Draft(kind.__name__, kind.__module__, "", [])
    try:
        search = Search(kind)
        return attrs.evolve(draft, subject=PortableWriter().named(kind), samples=[_sample(search, search.start())])
    except (Inexpressible, TypeError, ValueError) as reason:
        return attrs.evolve(draft, problem=str(reason))


def _contents(names: tuple[str, str]) -> tuple[list[Draft], list[str]]:
    """A draft for each class in a module of the package, and the modules below it."""
    package, name = names
    module = importlib.import_module(name)
    kinds = [value for value in list(vars(module).values()) if is_public_class_of(package, value)]
    return list(map(_first_draft, kinds)), submodule_names(module)


def classes_in(package: str, sandbox: Sandbox) -> tuple[list[Draft], list[str]]:
    """And a line for each module that could not be imported."""
    drafts: dict[tuple[str, str], Draft] = {}
    unreadable = []
    waiting = [package]
    while waiting:
        answers = sandbox.answers(_contents, [(package, name) for name in waiting])
        waiting = []
        for (_, name), answer in sorted(answers):
            if isinstance(answer, Crashed):
                unreadable.append(f"{name} could not be imported: {' '.join(str(answer).splitlines())}")
            else:
                drafts = {(draft.home, draft.name): draft for draft in answer[0]} | drafts
                waiting += answer[1]
    if not drafts:
        raise UsageError(unreadable[0] if unreadable else f"{package} defines no nn.Module class with a forward")
    return list(drafts.values()), unreadable


def _examples(kind: type[nn.Module]) -> Iterator[Sample]:
    """The calls that its docstring makes."""
    top = kind.__module__.partition(".")[0]
    names: dict[str, Any] = {"torch": torch, "nn": nn, top: sys.modules[top], **vars(sys.modules[kind.__module__])}
    statements = []
    with contextlib.suppress(ValueError):  # It is indented unevenly.
        statements = doctest.DocTestParser().get_examples(inspect.cleandoc(kind.__doc__ or ""))
    if not statements:
        return
    seed_globals(0)
    with listening(recorder := Recorder(is_example=True)):
        for statement in statements:
            with contextlib.suppress(Exception, SystemExit):
                exec(statement.source, names)
    for draft in recorder.drafts():
        if (draft.home, draft.name) == (kind.__module__, kind.__name__):
            yield from (sample for sample in draft.samples if sample.size <= _LARGEST_EXAMPLE)


def _attempts(draft: Draft) -> Iterator[Draft]:
    """An example comes first, since its author knew the valid ranges; unless it is of a few numbers only."""
    kind = evaluated(draft.subject)
    examples = list(_examples(kind))
    if rich := [sample for sample in examples if sample.size >= _SMALLEST_EXAMPLE]:
        yield rehearsed(attrs.evolve(draft, samples=rich))
    search = Search(kind)
    seed_globals(0)
    guess, problem = search.best()
    found = attrs.evolve(draft, samples=[_sample(search, guess)], problem=problem)
    yield found if problem else rehearsed(found)
    if examples and not rich:
        yield rehearsed(attrs.evolve(draft, samples=examples))


def guessed(draft: Draft) -> Draft:
    for attempt in _attempts(draft):
        if not attempt.problem:
            break
    return attempt
