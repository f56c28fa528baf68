"""Which module classes of a package have no entry, and which constructor options no sample varies."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import attrs

from gradspec._authoring.construction import PLACEMENT
from gradspec._authoring.packages import import_package, is_public_class_of
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import UsageError
from gradspec._core.rng import freeze_rng_state
from gradspec._engine.subject.construction import Constructor
from gradspec._modules.constructors import constructor_parameters
from gradspec._run.samples import samples_of
from gradspec._spec.entry import ModuleInfo


@attrs.frozen
class Coverage:
    """`options` maps each class that has an entry to its options, and whether some sample varies each."""

    missing: list[type]
    options: dict[type, dict[str, bool]]
    unreadable: list[str]

    @property
    def classes_share(self) -> float:
        return 100 * len(self.options) / (len(self.options) + len(self.missing))

    @property
    def options_share(self) -> float:
        varied = [each for options in self.options.values() for each in options.values()]
        return 100 * sum(varied) / len(varied) if varied else 100.0


def _is_default(value: Any, default: Any) -> bool:
    with contextlib.suppress(Exception):
        return value is default or bool(value == default)
    return False


def _options(kind: type) -> dict[str, Any]:
    parameters = constructor_parameters(kind).items()
    return {name: each.default for name, each in parameters if each.default is not each.empty and name not in PLACEMENT}


def _varied(kind: type, call: FunctionInput) -> set[str]:
    given = dict(zip(constructor_parameters(kind), call.args, strict=False)) | call.kwargs
    return {name for name, default in _options(kind).items() if name in given and not _is_default(given[name], default)}


def _varied_by_class(entries: Sequence[ModuleInfo]) -> dict[type, set[str]]:
    varied: dict[type, set[str]] = {}
    for entry in entries:
        try:
            for sample in samples_of(entry, entry.dtypes[0], True, 0).values():
                if isinstance(entry.module_cls, type):
                    varied.setdefault(entry.module_cls, set()).update(
                        _varied(entry.module_cls, sample.constructor_input)
                    )
                else:  # A factory hides its arguments, but its result shows the class.
                    with freeze_rng_state():
                        varied.setdefault(
                            type(Constructor(entry.module_cls, sample, entry.dtypes[0], True, 0).build()), set()
                        )
        except (UsageError, AssertionError) as error:
            raise UsageError(f"entry {entry.name}: {error}") from None
    return varied


def coverage(package: ModuleType, entries: Sequence[ModuleInfo]) -> Coverage:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        imported = import_package(package)
        values = [value for module in imported.modules for value in list(vars(module).values())]
        varied = _varied_by_class(entries)
    own = {value for value in values if is_public_class_of(package.__name__, value)}
    if not own:
        raise UsageError(f"{package.__name__} defines no nn.Module class with a forward")
    classes = sorted(own, key=lambda kind: (kind.__module__, kind.__name__))
    options = {kind: {name: name in varied[kind] for name in _options(kind)} for kind in classes if kind in varied}
    return Coverage([kind for kind in classes if kind not in varied], options, imported.omissions)
