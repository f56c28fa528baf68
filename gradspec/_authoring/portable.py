"""Source that carries its own imports and variables, so that it can wait, or go to another process."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import itertools
import re
import sys
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradspec._authoring.construction import is_simple, stated
from gradspec._authoring.source import Group, Inexpressible, Source, Writer, labelled, text
from gradspec._core.calls import FunctionInput
from gradspec._core.signatures import signature_of
from gradspec._core.trees import own_attributes

# No literal holds this character, since `repr` escapes it.
_IMPORT = re.compile("\0([\\w.]+):(\\w*)\0")
_MAIN_GUARD = re.compile(rb"""^if\s+__name__\s*==\s*["']__main__""", re.MULTILINE)


class PortableWriter(Writer):
    def imported(self, home: str, name: str = "") -> str:
        if home == "__main__":  # A script goes by the name of its file.
            path = Path(sys.modules[home].__file__ or "")
            if not _MAIN_GUARD.search(path.read_bytes()):
                raise Inexpressible(f'importing {path.name} would run it, since it has no `if __name__ == "__main__":`')
            home = path.stem
        super().imported(home, name)  # It refuses what cannot be imported.
        return f"\0{home}:{name}\0"

    def variable(self, stem: str, key: object, source: Source, value: Any = None) -> Source:
        """Equal configurations become one variable. Equal specs of one call must stay two tensors."""
        group = Group("", [source], "", variable=(stem, 0 if stem == "config" else len(self.variables)))
        return self.variables.setdefault(key, (group, source, value))[0]

    def _home_of(self, thing: Any) -> str:
        """The outermost package that offers it."""
        homes = itertools.accumulate(thing.__module__.split("."), "{}.{}".format)
        offers = (home for home in homes if getattr(sys.modules.get(home), "__dict__", {}).get(thing.__name__) is thing)
        return next(offers)

    def _object(self, value: Any) -> Source:
        if isinstance(value, (np.generic, PurePath)):
            return self.value(value.item() if isinstance(value, np.generic) else str(value))
        try:
            return super()._object(value)
        except Inexpressible:
            if isinstance(value, dict):
                return self.call(self.named(type(value)), [dict(value)])
            if (settings := _settings_call(value)) is None:
                raise
        return self.variable("config", id(value), self.call(self.named(settings[0]), (), settings[1]), value)

    def forward_input(self, forward: Any, call: FunctionInput) -> tuple[Group, dict[str, str]]:
        """Without the keywords that have no source, such as a cache. Those come second, with the reasons."""
        kwargs = stated(call.kwargs, signature_of(forward).parameters)
        left_out = {}
        for name, value in kwargs.items():
            try:
                self.value(value)
            except (Inexpressible, RecursionError) as reason:
                left_out[name] = str(reason)
        kept = {name: value for name, value in kwargs.items() if name not in left_out}
        return self.function_input(FunctionInput(*call.args, **kept)), left_out


def _settings_call(value: Any) -> tuple[type, dict[str, Any]] | None:
    """For a plain object of settings: its class if that takes them all, or else a namespace."""
    held = own_attributes(value)
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return type(value), held
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard or callable(value) or not all(map(is_simple, held.values())):
        return None
    with contextlib.suppress(TypeError, ValueError):
        names = signature_of(type(value)).parameters
        if names.keys() <= held.keys() and (names or not held):
            return type(value), {name: held[name] for name in names}
    defaults = {name: each for name, each in inspect.getmembers(type(value), is_simple) if not name.startswith("_")}
    return (SimpleNamespace, defaults | held) if held else None


def adopted(writer: Writer, source: Source) -> Source:
    """Portable source in the names of one file."""
    if isinstance(source, str):
        return _IMPORT.sub(lambda found: writer.imported(found[1], found[2]), source)
    opening = text(adopted(writer, source.opening))
    parts = [adopted(writer, part) for part in source.parts]
    if source.variable is None:
        return Group(opening, parts, source.closing)
    return labelled(opening, writer.variable(source.variable[0], (source.variable, text(parts[0])), parts[0]))


def with_imports(statement: Source) -> str:
    writer = Writer()
    code = text(adopted(writer, statement))
    return f"{writer.preamble()}\n\n{code}"


def evaluated(source: Source) -> Any:
    """The value that the source will have in a file."""
    names: dict[str, Any] = {}
    exec(with_imports(labelled("value = ", source)), names)
    return names["value"]
