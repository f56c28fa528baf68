"""Pickles an entry's class and arguments so that they load as the revision's own classes and functions."""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import attrs

from gradspec._checks.stored.old_entries import entries_module
from gradspec._checks.stored.old_imports import checkout_file
from gradspec._checks.stored.revisions import Revision
from gradspec._core.errors import UsageError, describe


class NotInRevision(Exception):
    """The revision has no such class or function. Its text is the name."""


@attrs.frozen
class EntriesFile:
    """The module that has an entry at its top level."""

    module: str
    file: str


@attrs.frozen
class _Reference:
    """A class or function of the user's, by name."""

    module: str
    name: str
    #: The checkout's file of the top-level package or module.
    package_file: str
    #: Other modules that offer the same object. If the class has moved, the revision has it in one of them.
    aliases: tuple[str, ...]


@attrs.frozen
class Packed:
    """A pickled value."""

    content: bytes
    #: The user's classes of which the value holds instances. Their pickled attributes were set by today's code.
    instance_classes: tuple[str, ...]


def _attribute(module: ModuleType, dotted_name: str) -> Any:
    value: Any = module
    for name in dotted_name.split("."):
        value = getattr(value, name, None)
    return value


def _reference_to(value: Any, revision: Revision, entries: EntriesFile | None) -> _Reference | None:
    """Return a reference if the value is a class or function that can be imported from the user's code."""
    if not isinstance(value, (type, FunctionType)) or value.__module__ == "__main__":
        return None
    home = sys.modules.get(value.__module__)
    if home is None or _attribute(home, value.__qualname__) is not value:
        return None
    is_in_entries_file = entries is not None and entries.module == value.__module__
    file = checkout_file(revision, value.__module__)
    if file is None and not is_in_entries_file:
        return None
    package = value.__module__.partition(".")[0]
    aliases = [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(value.__qualname__) is value
    ]
    package_file = checkout_file(revision, package) or file or ""
    return _Reference(value.__module__, value.__qualname__, package_file, tuple(sorted(aliases, key=len)))


def pack(value: Any, revision: Revision, entries: EntriesFile | None) -> Packed:
    """Pickle a value, with references in place of the user's classes and functions."""
    import cloudpickle

    instance_classes = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> _Reference | None:
            if _reference_to(type(part), revision, entries) is not None:
                instance_classes.add(type(part).__name__)
            return _reference_to(part, revision, entries)

        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType):  # cloudpickle drops the file name, which tells new code from old.
                return marshal.loads, (marshal.dumps(part),)
            return super().reducer_override(part)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return Packed(file.getvalue(), tuple(sorted(instance_classes)))


def cannot_import(revision: Revision, module: str, error: BaseException) -> UsageError:
    """Return the error for a revision whose code does not import."""
    reason = describe(error).replace(revision.tree, revision.name)
    return UsageError(f"{module} cannot be imported from {revision.name}, so nothing was compared: {reason}")


def _import_if_present(revision: Revision, module: str) -> ModuleType | None:
    """Import a module of the revision. Return None if it does not exist, and raise if it is broken."""
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise cannot_import(revision, module, error) from None


def _former_homes(revision: Revision, reference: _Reference) -> Iterator[str]:
    """Yield the modules of the package that defined this name in the revision, and no longer do."""
    package = reference.module.partition(".")[0]
    new_folder = Path(reference.package_file).parent
    old_folder = Path(revision.old_path(str(new_folder)))
    is_package = Path(reference.package_file).name == "__init__.py"
    definition = re.compile(rf"^(class|def) {re.escape(reference.name.partition('.')[0])}\b".encode(), re.MULTILINE)
    for old_file in sorted(old_folder.rglob("*.py") if is_package else old_folder.glob("*.py")):
        relative = old_file.relative_to(old_folder)
        new_file = new_folder / relative
        is_still_there = new_file.is_file() and definition.search(new_file.read_bytes())
        if not is_still_there and old_file.is_file() and definition.search(old_file.read_bytes()):
            parts = [package, *relative.with_suffix("").parts] if is_package else [relative.stem]
            yield ".".join(parts).removesuffix(".__init__")


def _first_definition(revision: Revision, modules: Iterator[str] | list[str], name: str) -> Any:
    for module_name in modules:
        module = _import_if_present(revision, module_name)
        if module is not None and (value := _attribute(module, name)) is not None:
            return value
    return None


def load_entries(revision: Revision, entries: EntriesFile) -> ModuleType:
    """Return today's entries file, run on the revision's code."""
    try:
        return entries_module(revision, entries.module, entries.file)
    except (Exception, SystemExit) as error:
        raise cannot_import(revision, entries.module, error) from None


def _resolve(reference: _Reference, revision: Revision, entries: EntriesFile | None) -> Any:
    """Return the revision's version of a class or function."""
    if entries is not None and reference.module == entries.module:
        value = _attribute(load_entries(revision, entries), reference.name)
    else:
        package = reference.module.partition(".")[0]
        if Path(reference.package_file).name == "__init__.py" and _import_if_present(revision, package) is None:
            raise UsageError(f"{revision.name} has no package {package}, so nothing was compared")
        value = _first_definition(revision, [reference.module, *reference.aliases], reference.name)
        if value is None:
            value = _first_definition(revision, _former_homes(revision, reference), reference.name)
    if value is None:
        raise NotInRevision(reference.name)
    return value


def unpack(packed: Packed, revision: Revision, entries: EntriesFile | None) -> Any:
    """Load a value in a process that has entered the revision. Raises NotInRevision if it names something new."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: _Reference) -> Any:
            return _resolve(reference, revision, entries)

    return Unpickler(io.BytesIO(packed.content)).load()
