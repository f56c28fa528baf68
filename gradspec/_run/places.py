"""Gives every failure, error and warning a file and a line: the exact one if known, or else that of the class."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import os
import re
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from gradspec._core.faults import Place
from gradspec._core.function_module import FunctionMaker
from gradspec._core.user_code import SourceLine, is_users_file
from gradspec._engine import Trial
from gradspec._modules.cloning import CopyOf
from gradspec._spec.entry import ModuleInfo, declaration_line

_LINE_IN_MESSAGE = re.compile(r"^at (.+)$", re.MULTILINE)


def users_line_in(message: str) -> SourceLine | None:
    """Return the line of user code that an error's message names. A crashed worker leaves nothing but that text."""
    for text in _LINE_IN_MESSAGE.findall(message):
        line = SourceLine.parse(text)
        if line is not None and is_users_file(line.file):
            return line
    return None


@functools.lru_cache(maxsize=256)
def _class_line(cls: Any) -> SourceLine | None:
    """Return the line that defines a class."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        file = inspect.getfile(cls)
        linecache.checkcache(file)
        statement = re.compile(rf"\s*class {re.escape(cls.__name__)}\b")
        numbers = [number for number, line in enumerate(linecache.getlines(file), 1) if statement.match(line)]
        # `inspect` tells classes of one name apart, but parses the whole file for that.
        return SourceLine(file, numbers[0] if len(numbers) == 1 else inspect.getsourcelines(cls)[1])
    # `inspect` finds no source for a class from a notebook, or from a module that is no longer imported.
    for member in vars(cls).values():
        if inspect.isfunction(member):
            return _definition_line(member)
    return None


def _definition_line(thing: Any) -> SourceLine | None:
    """Return the line that defines a class, a function or the class of a callable object."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    if isinstance(thing, type):
        return _class_line(thing)
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        code = getattr(inspect.unwrap(thing), "__code__", thing.__code__)
        return SourceLine(code.co_filename, code.co_firstlineno)
    return _definition_line(type(thing))


def _written_by_user(thing: Any) -> SourceLine | None:
    line = _definition_line(thing)
    return line if line is not None and is_users_file(line.file) else None


def _entry_line(entry: ModuleInfo) -> SourceLine | None:
    """Return the line of the entry's class, factory or function, without building anything."""
    maker: Any = entry.module_cls
    if isinstance(maker, CopyOf):
        return _definition_line(type(maker.module))
    if isinstance(maker, FunctionMaker):
        function_class = getattr(maker.function, "__self__", None)  # The `apply` of an autograd Function.
        if isinstance(function_class, type):
            return _definition_line(function_class)
        # A native operator has no line of its own.
        return _written_by_user(maker.function) or declaration_line(entry)
    return _definition_line(maker)


def _class_name(module: nn.Module) -> str:
    """Return the qualified name of the module's class, or "" if the class does not say what the module computes."""
    cls = type(module)
    is_container = cls.forward is nn.Sequential.forward
    # One wrapper class can hold any function, and one factory can make many local classes of the same name.
    is_generic = "<locals>" in cls.__qualname__ or any(inspect.isroutine(value) for value in vars(module).values())
    if is_container or is_generic:
        return ""
    return f"{cls.__module__}.{cls.__qualname__}"


def with_class(place: Place, trial: Trial) -> Place:
    """Add the wrong module's class to a place, and the line of the innermost class around it that is the user's."""
    # The failure may be that the module cannot be built. `completed` then uses the entry's line.
    with contextlib.suppress(Exception):
        modules = [trial.probing.module]
        for name in filter(None, place.submodule.split(".")):
            modules.append(modules[-1].get_submodule(name))
        place = attrs.evolve(place, module_class=_class_name(modules[-1]))
        if place.file:
            return place
        for module in reversed(modules):
            if line := _written_by_user(type(module)):
                return attrs.evolve(place, file=line.file, line=line.line)
    return place


def _relative_if_inside(file: str) -> str:
    """Return the path relative to the working folder if the file is inside that, and the absolute path otherwise."""
    if file.startswith("<"):  # Such as <stdin>.
        return file
    for spelling in (os.path.abspath(file), os.path.realpath(file)):
        with contextlib.suppress(ValueError, OSError):
            return Path(spelling).relative_to(Path.cwd()).as_posix()
    return os.path.abspath(file)


def completed(place: Place | None, entry: ModuleInfo) -> Place:
    """Return the place with the most exact file and line that are known."""
    place = place or Place()
    line = SourceLine.parse(place.source)
    if line is None and place.file and place.line:
        line = SourceLine(place.file, place.line)
    line = line or _entry_line(entry) or declaration_line(entry)
    if line is None:
        return place
    return attrs.evolve(place, file=_relative_if_inside(line.file), line=line.line)
