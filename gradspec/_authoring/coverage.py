"""Measures how much of a package the entries test: its classes, their options, and the branches of their code."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.branches import Arc, Reach, reach_of, recording_arcs
from gradspec._authoring.construction import PLACEMENT
from gradspec._authoring.packages import import_package, is_public_class_of
from gradspec._authoring.vocabulary import words_of, words_of_class
from gradspec._backends.process_state import restoring_process_state
from gradspec._core.calls import copy_call, invoke
from gradspec._core.errors import UsageError
from gradspec._core.rng import freeze_rng_state
from gradspec._core.signatures import signature_of
from gradspec._engine.subject.construction import Constructor
from gradspec._modules.constructors import constructor_parameters
from gradspec._run.samples import samples_of
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ModuleInput

#: For each option by name, whether some sample sets it to another value than its default.
Options = dict[str, bool]


@attrs.frozen
class PackageClasses:
    """The public nn.Module classes of a package."""

    classes: list[type]
    #: A line for each module that was skipped or could not be imported.
    omissions: list[str]


@attrs.define
class Exercised:
    """What the samples of some entries do. It is plain data, so that a worker can send it."""

    #: By the full name of each class that has an entry.
    options: dict[str, Options] = attrs.Factory(dict)
    arcs: set[Arc] = attrs.Factory(set)

    def add_options(self, class_name: str, options: Options) -> None:
        known = self.options.setdefault(class_name, {})
        for name, is_varied in options.items():
            known[name] = known.get(name, False) or is_varied

    def update(self, other: Exercised) -> None:
        for class_name, options in other.options.items():
            self.add_options(class_name, options)
        self.arcs |= other.arcs


@attrs.frozen
class Coverage:
    """The result for a package. Classes go by their full names."""

    without_entry: list[str]
    #: The options of each class that has an entry.
    options: dict[str, Options]
    #: The branches of those classes.
    reach: Reach
    omissions: list[str]

    @property
    def classes_percent(self) -> float:
        return 100 * len(self.options) / (len(self.options) + len(self.without_entry))

    @property
    def options_percent(self) -> float:
        are_varied = [is_varied for options in self.options.values() for is_varied in options.values()]
        return 100 * sum(are_varied) / len(are_varied) if are_varied else 100.0


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def classes_of(package: ModuleType) -> PackageClasses:
    """Import the whole package, and return its classes. Call it with the user's files protected."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        imported = import_package(package)
        values = [value for module in imported.modules for value in list(vars(module).values())]
        classes = {value for value in values if is_public_class_of(package.__name__, value)}
    if not classes:
        reason = f"{package.__name__} defines no nn.Module class with a forward"
        raise UsageError("; ".join([reason, *imported.omissions[:1]]))
    return PackageClasses(sorted(classes, key=_full_name), imported.omissions)


def _is_default(value: Any, default: Any) -> bool:
    with contextlib.suppress(Exception):  # A comparison of tensors has no single truth value.
        return value is default or bool(value == default)
    return False


def _defaults(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty and name not in PLACEMENT
    }


def _field_defaults(config: Any) -> dict[str, Any]:
    """Return the default of each field of a config that has one. An argument that is no config has no fields."""
    kind = type(config)
    is_config = dataclasses.is_dataclass(kind) or attrs.has(kind) or kind.__name__.lower().endswith(("config", "cfg"))
    if not is_config or isinstance(config, nn.Module):
        return {}
    with contextlib.suppress(Exception):  # A default may be computed from other fields, or come from a factory.
        default_config = kind()
        return {name: getattr(default_config, name, None) for name in _defaults(signature_of(kind).parameters)}
    with contextlib.suppress(TypeError, ValueError):
        return _defaults(signature_of(kind).parameters)
    return {}


def _options_of(kind: type, given: Mapping[str, Any], words: frozenset[str]) -> Options:
    """Return the options of a class, with those varied that one sample's arguments change.

    A config is often shared by all classes of a model, so only the fields that `words` names count for this one.
    """
    options = {}
    for name, default in _defaults(constructor_parameters(kind)).items():
        options[name] = name in given and not _is_default(given[name], default)
    for name, value in given.items():
        for field, default in _field_defaults(value).items():
            if field in words:
                options[f"{name}.{field}"] = not _is_default(getattr(value, field, default), default)
    return options


def _run(entry: ModuleInfo, sample: ModuleInput, calls_forward: bool) -> nn.Module | None:
    """Build the sample's module, and call it in both modes. Return None if it cannot be built.

    An exception ends the run quietly, because `gradspec run` is what reports it.
    """
    module = None
    with contextlib.suppress(Exception), freeze_rng_state(), restoring_process_state():
        module = Constructor(entry.module_cls, sample, entry.dtypes[0], True, 0).build()
        if calls_forward and sample.forward_input is not None:
            for training in (False,) if entry.modes == (False,) else (True, False):
                with contextlib.suppress(Exception):
                    invoke(module.train(training), copy_call(sample.forward_input))
    return module


def exercised_by(entry: ModuleInfo, traced_class: type | None) -> Exercised:
    """Return what an entry's samples do. They are run to record the arcs in the package of `traced_class`, if given."""
    try:
        samples = samples_of(entry, entry.dtypes[0], True, 0).values()
    except (UsageError, AssertionError) as error:
        raise UsageError(f"entry {entry.name}: {error}") from None
    exercised = Exercised()
    maker = inspect.unwrap(entry.module_cls)
    tracing = recording_arcs(traced_class) if traced_class else contextlib.nullcontext(exercised.arcs)
    with warnings.catch_warnings(), tracing as arcs:
        warnings.simplefilter("ignore")
        for sample in samples:
            needs_module = traced_class is not None or not isinstance(maker, type)
            module = _run(entry, sample, calls_forward=traced_class is not None) if needs_module else None
            if isinstance(maker, type):
                call = sample.constructor_input
                given = dict(zip(constructor_parameters(maker), call.args, strict=False)) | call.kwargs
                words = words_of_class(maker) if module is None else words_of(module)
                exercised.add_options(_full_name(maker), _options_of(maker, given, words))
            elif module is not None:  # A factory hides its arguments, but its result shows the class.
                exercised.add_options(_full_name(type(module)), _options_of(type(module), {}, frozenset()))
    exercised.arcs = arcs
    return exercised


def _with_bases_in_package(classes: Iterable[type]) -> list[type]:
    """Add the base classes from the same top-level package, whose methods the classes inherit or call."""
    found: dict[type, None] = {}
    for kind in classes:
        top = kind.__module__.partition(".")[0]
        found |= dict.fromkeys(base for base in kind.__mro__ if base.__module__.partition(".")[0] == top)
    return list(found)


def coverage_of(package: PackageClasses, exercised: Exercised) -> Coverage:
    """Set what the entries do against the classes that the package has."""
    with_entry = [kind for kind in package.classes if _full_name(kind) in exercised.options]
    return Coverage(
        without_entry=[_full_name(kind) for kind in package.classes if kind not in with_entry],
        options={_full_name(kind): exercised.options[_full_name(kind)] for kind in with_entry},
        reach=reach_of(_with_bases_in_package(with_entry), exercised.arcs),
        omissions=package.omissions,
    )


def line_ranges(lines: Sequence[int]) -> str:
    """Write sorted line numbers as `12-14, 20`."""
    ranges: list[list[int]] = []
    for line in lines:
        if ranges and line == ranges[-1][1] + 1:
            ranges[-1][1] = line
        else:
            ranges.append([line, line])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
