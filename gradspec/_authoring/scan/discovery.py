"""Finds the classes that a target names. All of the target's code runs in a sandbox."""

from __future__ import annotations

import importlib

import attrs
from torch import nn

from gradspec._authoring.entry_file import Draft
from gradspec._authoring.packages import import_failure, is_callable_module, is_public_class_of, submodules_of
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.sampling.hints import Hints
from gradspec._authoring.sampling.input_values import FirstLayer, inputs_at, main_shapes
from gradspec._authoring.sampling.interface import Guess, Interface
from gradspec._authoring.sampling.option_values import Sizes, first_options
from gradspec._authoring.sampling.varied_samples import sample_of
from gradspec._authoring.sandbox import Sandbox
from gradspec._core.errors import UsageError, unknown
from gradspec._workers.post_mortem import Crashed

_MOST_OUTER_CLASSES = 4


@attrs.define
class Contents:
    """The classes of a target, each as a draft that has not been tried yet."""

    drafts: list[Draft] = attrs.Factory(list)
    #: Classes outside the target that use one inside it, and so may show how it is called.
    outer: list[Draft] = attrs.Factory(list)
    #: A line for each module that was skipped or could not be imported.
    omissions: list[str] = attrs.Factory(list)
    submodules: list[str] = attrs.Factory(list)


def first_draft(kind: type[nn.Module]) -> Draft:
    """Return a draft with a first guess, which is left for the user to finish if the class ends its worker."""
    try:
        interface = Interface(kind)
        guess = Guess(first_options(interface, Sizes()))
        shape = main_shapes(interface, guess, Sizes(), FirstLayer())[0]
        sample = sample_of(interface, guess.with_inputs(inputs_at(interface, guess, shape, Sizes())))
        return Draft(kind.__module__, kind.__name__, PortableWriter().named(kind), [sample])
    except (TypeError, ValueError) as reason:
        return Draft(kind.__module__, kind.__name__, problem=str(reason))


def _module_contents(names: tuple[str, str]) -> Contents:
    package, name = names
    module = importlib.import_module(name)
    kinds = [value for value in list(vars(module).values()) if is_public_class_of(package, value)]
    # A class that the module only imports is found in the module that defines it, unless that one is skipped.
    submodules = submodules_of(module)
    return Contents(list(map(first_draft, kinds)), omissions=submodules.skipped, submodules=submodules.names)


def classes_in(package: str, sandbox: Sandbox) -> Contents:
    """Return the public module classes of a package or a module, with those of all modules below it."""
    drafts: dict[tuple[str, str], Draft] = {}
    omissions = []
    waiting = [package]
    while waiting:
        answers = sandbox.answers(_module_contents, [(package, name) for name in waiting])
        waiting = []
        for (_, name), answer in sorted(answers, key=lambda pair: pair[0]):
            if isinstance(answer, Crashed):
                omissions.append(import_failure(name, answer))
            else:
                drafts = {draft.key: draft for draft in answer.drafts} | drafts
                omissions += answer.omissions
                waiting += answer.submodules
    if not drafts:
        raise UsageError(omissions[0] if omissions else f"{package} defines no nn.Module class with a forward")
    return Contents([drafts[key] for key in sorted(drafts)], omissions=omissions)


def _class_contents(names: tuple[str, str]) -> Contents | str:
    """Return the class with the classes of its file that use it, or else the reason why it is no target."""
    home, name = names
    module = importlib.import_module(home)
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if is_callable_module(value)]
        return f"{home}: {unknown('class', name, classes)}"
    kind = getattr(module, name)
    if not is_callable_module(kind):
        return f"{home}:{name} is no nn.Module class with a forward; to check a function or a factory, give --input"
    neighbours = vars(importlib.import_module(kind.__module__)).values()
    others = [value for value in list(neighbours) if is_public_class_of(kind.__module__, value) and value is not kind]
    outer = [other for other in others if Hints(other).mentions(kind.__name__)][:_MOST_OUTER_CLASSES]
    return Contents([first_draft(kind)], list(map(first_draft, outer)))


def class_named(home: str, name: str, sandbox: Sandbox) -> Contents:
    """Return one class of a module."""
    ((_, answer),) = sandbox.answers(_class_contents, [(home, name)])
    if isinstance(answer, Crashed):
        raise UsageError(import_failure(home, answer))
    if isinstance(answer, str):
        raise UsageError(answer)
    return answer
