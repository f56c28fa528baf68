"""`scan`: finds a package's classes, and drafts an entry for each. All of the package's code runs in a sandbox."""

from __future__ import annotations

import contextlib
import doctest
import importlib
import inspect
import sys
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.coverage import is_public_class_of, submodule_names
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.recorder import Recorder
from gradspec._authoring.portable import PortableWriter, evaluated
from gradspec._authoring.rehearsal import rehearsed
from gradspec._authoring.sandbox import Sandbox
from gradspec._authoring.scan.search import Search
from gradspec._backends.interception import listening
from gradspec._core.errors import UsageError
from gradspec._core.rng import seed_globals
from gradspec._workers.post_mortem import Crashed

_SMALLEST_EXAMPLE = 16
_LARGEST_EXAMPLE = 100_000


def _first_draft(kind: type[nn.Module]) -> Draft:
    """What is left to finish if the class ends its worker."""
    try:
        search = Search(kind)
        return Draft(kind.__module__, kind.__name__, PortableWriter().named(kind), [search.sample(search.start())])
    except (TypeError, ValueError) as reason:
        return Draft(kind.__module__, kind.__name__, problem=str(reason))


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


def _examples(kind: type[nn.Module]) -> list[Sample]:
    """The calls that its docstring makes, less those of only a few numbers."""
    top = kind.__module__.partition(".")[0]
    names: dict[str, Any] = {"torch": torch, "nn": nn, top: sys.modules[top], **vars(sys.modules[kind.__module__])}
    seed_globals(0)
    recorder = Recorder()
    with contextlib.suppress(ValueError):  # It may be indented unevenly.
        for statement in doctest.DocTestParser().get_examples(inspect.cleandoc(kind.__doc__ or "")):
            with listening(recorder), contextlib.suppress(Exception, SystemExit):
                exec(statement.source, names)
    own = [draft for draft in recorder.drafts() if (draft.home, draft.name) == (kind.__module__, kind.__name__)]
    return [sample for draft in own for sample in draft.samples if _SMALLEST_EXAMPLE <= sample.size <= _LARGEST_EXAMPLE]


def guessed(draft: Draft) -> Draft:
    """An example comes first, since its author knew the valid ranges."""
    kind = evaluated(draft.subject)
    if (examples := _examples(kind)) and not (documented := rehearsed(attrs.evolve(draft, samples=examples))).problem:
        return documented
    search = Search(kind)
    guess, problem = search.best()
    found = attrs.evolve(draft, samples=[search.sample(guess)], problem=problem)
    return found if problem else rehearsed(found)
