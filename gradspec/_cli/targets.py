"""Finds the entries of files, folders and modules."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from gradspec._cli.entry_search import files_with_entries
from gradspec._cli.import_roots import ImportRoots
from gradspec._core.errors import UsageError, describe
from gradspec._run.plan import as_entries
from gradspec._spec.discovery import entries_of_module
from gradspec._spec.entry import ModuleInfo

_RELATIVE_IMPORT = re.compile(rb"^from\s+(\.+)", re.MULTILINE)


def root_and_packages(path: Path) -> tuple[Path, list[str]]:
    """Return the folder that must be on `sys.path` to import a file, and the packages between the two."""
    levels = max(map(len, _RELATIVE_IMPORT.findall(path.read_bytes())), default=0)
    root = path.parent
    packages: list[str] = []
    # A relative import shows a package even where there is no __init__.py.
    while ((root / "__init__.py").is_file() or len(packages) < levels) and root != root.parent:
        packages.insert(0, root.name)
        root = root.parent
    if packages:  # It may be part of a namespace package that can already be imported.
        for folder in root.parents:
            between = root.relative_to(folder).parts
            if str(folder) in sys.path and folder != Path.cwd() and all(map(str.isidentifier, between)):
                return folder, [*between, *packages]
    return root, packages


def _is_found_under(root: Path, name: str) -> bool:
    """Return whether importing a top-level name would find it in this folder."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # Something of that name is loaded, and has no file.
        return False
    locations = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(location and Path(location).resolve().parent == root for location in locations)


def _import_under_free_name(path: Path, name: str) -> ModuleType:
    """Import a file by its path. Underscores are added to the name until no other module has it."""
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UsageError("it is not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class Targets:
    """Imports targets, and remembers under which folder each entry's code lies."""

    def __init__(self, pythonpath: Sequence[str] = (), plugins: Sequence[str] = ()) -> None:
        self._roots = ImportRoots()
        self._root_of_entry: dict[ModuleInfo, Path] = {}
        self._last_root: Path | None = None
        sys.path[:0] = [folder for folder in map(os.path.abspath, pythonpath) if folder not in sys.path]
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        for plugin in plugins:
            self.load(plugin)

    def _import_file(self, path: Path) -> ModuleType:
        """Import a file, if possible under the name that it would have anyway, so that its classes can be pickled."""
        root, packages = root_and_packages(path)
        parts = packages if path.stem == "__init__" else [*packages, path.stem]
        self._roots.activate(root)
        self._last_root = root
        if path.suffix == ".py" and all(map(str.isidentifier, parts)) and _is_found_under(root, parts[0]):
            return importlib.import_module(".".join(parts))
        return _import_under_free_name(path, "_".join(parts))

    def load(self, target: str) -> ModuleType:
        """Import a file, a package folder or a module name. Raise UsageError, with the cause, if that fails."""
        path = Path(target)
        if path.is_dir() and (path / "__init__.py").is_file():
            path /= "__init__.py"
        is_name = not path.is_file() and not target.endswith(".py") and all(map(str.isidentifier, target.split(".")))
        if not is_name and not path.is_file():
            raise UsageError(f"{target} is a folder, and no package" if path.is_dir() else f"{target}: no such file")
        self._last_root = None
        try:
            return importlib.import_module(target) if is_name else self._import_file(path.resolve())
        except UsageError as error:
            raise UsageError(f"{target}: {error}") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Such as sys.exit(), or a skip of pytest's.
            if isinstance(error, ModuleNotFoundError) and is_name and f"{target}.".startswith(f"{error.name}."):
                raise UsageError(f"{target}: no such file or module") from None
            raise UsageError(f"{target} failed to import: {' '.join(describe(error).splitlines())}") from None

    def _entries_of_module(self, target: str) -> list[ModuleInfo]:
        found = entries_of_module(self.load(target))
        if self._last_root is not None:
            self._root_of_entry = dict.fromkeys(found, self._last_root) | self._root_of_entry
        return found

    def _entries_of(self, target: str) -> list[ModuleInfo]:
        """Return the entries of a file, a module or a folder.

        An entry that a package exports hides those of the same name in its files.
        """
        path = Path(target)
        if not path.is_dir():
            return self._entries_of_module(target)
        exported = self._entries_of_module(target) if (path / "__init__.py").is_file() else []
        names = {entry.name for entry in exported}
        found = [entry for file in files_with_entries(path) for entry in self._entries_of_module(str(file))]
        return exported + [entry for entry in found if entry.name not in names]

    def entries(self, targets: Sequence[str]) -> list[ModuleInfo]:
        """Return the entries of all targets, or the database of torch.nn if there is no target."""
        entries = [] if targets else self._entries_of_module("modules_db")
        for target in targets:
            if not (found := self._entries_of(target)):
                raise UsageError(f"{target} has no ModuleInfo entry at its top level")
            entries += found
        return as_entries(entries)

    def activate(self, entry: ModuleInfo) -> None:
        """Make imports and pickles find the modules that lie beside the entry's file."""
        if entry in self._root_of_entry:
            self._roots.activate(self._root_of_entry[entry])
