"""Source that carries its own imports and variables, so that it can be stored or sent to another process.

In such source, an imported name is a marker that holds its module and its name. `adopted` replaces the markers once
it is known which file the source goes into.
"""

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
from gradspec._core.calls import FunctionInput, argument_names
from gradspec._core.signatures import signature_of
from gradspec._core.trees import own_attributes

# No literal holds this character, since `repr` escapes it.
_IMPORT_MARKER = re.compile("\0([\\w.]+):(\\w*)\0")
_MAIN_GUARD = re.compile(rb"""^if\s+__name__\s*==\s*["']__main__""", re.MULTILINE)
#: What a script is called while it runs, and in the processes that multiprocessing spawns for it.
SCRIPT_NAMES = ("__main__", "__mp_main__")


class PortableWriter(Writer):
    """Writes portable source. It also writes plain objects of settings, such as a Namespace."""

    def imported(self, home: str, name: str = "") -> str:
        if home in SCRIPT_NAMES:  # A script is imported by the name of its file.
            path = Path(sys.modules[home].__file__ or "")
            if not _MAIN_GUARD.search(path.read_bytes()):
                raise Inexpressible(f'importing {path.name} would run it, since it has no `if __name__ == "__main__":`')
            home = path.stem
        super().imported(home, name)  # It rejects what cannot be imported.
        return f"\0{home}:{name}\0"

    def variable(self, stem: str, key: object, source: Source, value: Any = None) -> Source:
        # Equal configs become one variable. Equal specs of one call must stay two tensors, so they are numbered.
        number = 0 if stem == "config" else len(self.variables)
        group = Group("", [source], "", variable=(stem, number))
        return self.variables.setdefault(key, (group, source, value))[0]

    def _home_of(self, thing: Any) -> str:
        """Return the outermost package that exports the class or function."""
        homes = itertools.accumulate(thing.__module__.split("."), "{}.{}".format)
        for home in homes:
            if getattr(sys.modules.get(home), "__dict__", {}).get(thing.__name__) is thing:
                return home
        return thing.__module__

    def _object(self, value: Any) -> Source:
        if isinstance(value, np.generic):
            return self.value(value.item())
        if isinstance(value, PurePath):
            return self.value(str(value))
        try:
            return super()._object(value)
        except Inexpressible:
            if isinstance(value, dict):
                return self.call(self.named(type(value)), [dict(value)])
            settings = _as_settings(value)
            if settings is None:
                raise
        return self.variable("config", id(value), self._settings(*settings), value)

    def forward_input(self, forward: Any, call: FunctionInput) -> tuple[Group, dict[str, str]]:
        """Write a call of `forward`, without the keywords that have no source, such as a cache.

        Returns the source, and the reason for each keyword that was left out.
        """
        kwargs = stated(call.kwargs, signature_of(forward).parameters)
        left_out = {}
        for name, value in kwargs.items():
            try:
                self.argument(name, value)
            except (Inexpressible, RecursionError) as reason:
                left_out[name] = str(reason)
        kept = {name: value for name, value in kwargs.items() if name not in left_out}
        return self.function_input(FunctionInput(*call.args, **kept), argument_names(forward, call)), left_out


def _is_plain_data(value: Any) -> bool:
    """Return whether the value is a number, a text or a path, or a list, tuple or dictionary of them."""
    if type(value) is dict:
        return all(map(_is_plain_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return is_simple(value) or isinstance(value, PurePath)


def _as_settings(value: Any) -> tuple[type, dict[str, Any]] | None:
    """Return a class and keywords that stand in for a plain object of settings, or None if it is no such object.

    The class is the object's own if its constructor takes the settings, and a namespace otherwise.
    """
    attributes = own_attributes(value)
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return type(value), attributes
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard or callable(value) or not all(map(_is_plain_data, attributes.values())):
        return None
    with contextlib.suppress(TypeError, ValueError):
        parameters = signature_of(type(value)).parameters
        if parameters.keys() <= attributes.keys() and (parameters or not attributes):
            return type(value), {name: attributes[name] for name in parameters}
    if not attributes:
        return None
    members = inspect.getmembers(type(value), is_simple)
    defaults = {name: default for name, default in members if not name.startswith("_")}
    return SimpleNamespace, defaults | attributes


def adopted(writer: Writer, source: Source) -> Source:
    """Turn portable source into source for the writer's file, and add its imports and variables to that file."""
    if isinstance(source, str):
        return _IMPORT_MARKER.sub(lambda marker: writer.imported(marker[1], marker[2]), source)
    opening = text(adopted(writer, source.opening))
    parts = [adopted(writer, part) for part in source.parts]
    if source.variable is None:
        return Group(opening, parts, source.closing)
    stem, _ = source.variable
    return labelled(opening, writer.variable(stem, (source.variable, text(parts[0])), parts[0]))


def with_imports(statement: Source) -> str:
    """Return a program that consists of the statement and what it needs."""
    writer = Writer()
    code = text(adopted(writer, statement))
    return f"{writer.preamble()}\n\n{code}"


def evaluated(source: Source) -> Any:
    """Return the value that the portable source will have in a file."""
    names: dict[str, Any] = {}
    exec(with_imports(labelled("value = ", source)), names)
    return names["value"]
