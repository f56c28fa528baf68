"""Makes a worker import the user's modules from an exported revision, however they are installed."""

from __future__ import annotations

import filecmp
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gradspec._checks.stored.revisions import Revision
from gradspec._core.errors import UsageError
from gradspec._core.user_code import is_users_file

#: Where projects keep their top-level packages, relative to the checkout.
_SOURCE_FOLDERS = ("", "src", "lib", "python")


def _file_of(module: ModuleType | None) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # Lazy modules import on any attribute access.
    return file if isinstance(file, str) else None


def _source_of_installed_copy(revision: Revision, name: str, file: str) -> str | None:
    """Return the checkout's file for a top-level module that `pip install .` has copied elsewhere, or None."""
    relative = Path(name, "__init__.py") if Path(file).name == "__init__.py" else Path(f"{name}.py")
    projects = [Path(revision.checkout), Path.cwd()]
    for candidate in (project / folder / relative for project in projects for folder in _SOURCE_FOLDERS):
        if candidate.is_file() and revision.holds(str(candidate)):
            return str(candidate)
    return None


def checkout_file(revision: Revision, module_name: str) -> str | None:
    """Return the file in the checkout that an imported module comes from, or None if it is someone else's.

    Raises UsageError if the module is an installed copy that differs from the checkout, since the comparison would
    then say nothing about the user's edits.
    """
    file = _file_of(sys.modules.get(module_name))
    if file is None or not is_users_file(file):
        return None
    if revision.holds(file):
        return os.path.realpath(file)
    package = module_name.partition(".")[0]
    package_file = _file_of(sys.modules.get(package))
    source = package_file and _source_of_installed_copy(revision, package, package_file)
    if not package_file or not source:
        return None
    counterpart = os.path.normpath(Path(source).parent / os.path.relpath(file, os.path.dirname(package_file)))
    if not os.path.isfile(counterpart) or not filecmp.cmp(file, counterpart, shallow=False):
        raise UsageError(
            f"{module_name} is imported from {file}, which differs from the checkout's {counterpart}; "
            "install the package again, or use `pip install -e`"
        )
    return counterpart


def package_files(revision: Revision) -> dict[str, str]:
    """Return the file in the checkout of each top-level module or package that this process has imported from it."""
    files = {}
    for name in [name for name in sys.modules if "." not in name and name != "__main__"]:
        file = _file_of(sys.modules.get(name))
        if file is None or not is_users_file(file):
            continue
        if revision.holds(file):
            files[name] = os.path.realpath(file)
        elif source := _source_of_installed_copy(revision, name, file):
            files[name] = source
    return files


class _RevisionFinder:
    """An import hook that answers with the revision's file wherever Python would import the checkout's.

    Changing `sys.path` is not enough: editable installs have import hooks of their own, and an installed copy would
    stand in silently for a module that the revision lacks.
    """

    def __init__(self, revision: Revision) -> None:
        self.revision = revision
        self.package_files: dict[str, str] = {}

    def _usual_specs(self, name: str, path: Sequence[str] | None) -> Iterator[ModuleSpec]:
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                yield spec

    def _old_spec(self, name: str, new_file: str) -> ModuleSpec | None:
        old_file = Path(self.revision.old_path(new_file))
        if old_file.is_file():
            return importlib.util.spec_from_file_location(name, old_file)
        # The module may have become a package since, or the project may have moved to a `src` layout.
        beside = old_file.parents[1] if old_file.name == "__init__.py" else old_file.parent
        folders = [str(beside)]
        if "." not in name:
            folders += [os.path.join(self.revision.tree, folder) for folder in _SOURCE_FOLDERS]
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in self.package_files:
            return self._old_spec(name, self.package_files[name])
        spec = next(self._usual_specs(name, path), None)
        if spec is None:
            return None
        if spec.has_location and spec.origin and self.revision.holds(spec.origin):
            return self._old_spec(name, spec.origin)
        folders = list(spec.submodule_search_locations or ())
        if spec.origin is None and any(map(self.revision.holds, folders)):  # A namespace package.
            spec.submodule_search_locations = _in_revision(self.revision, folders)
        return spec


def _in_revision(revision: Revision, folders: Sequence[str]) -> list[str]:
    return [revision.old_path(folder) if revision.holds(folder) else folder for folder in folders]


def enter_revision(revision: Revision, files: dict[str, str]) -> None:
    """Make this process import from the revision from now on. `files` is what `package_files` gave the caller."""
    sys.path[:] = _in_revision(revision, sys.path)
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _RevisionFinder)), None)
    if finder is None:
        finder = _RevisionFinder(revision)
        sys.meta_path.insert(0, finder)
        # The old code reads its own configuration files, and writes nothing into the checkout.
        if revision.holds(os.getcwd()):
            os.makedirs(revision.old_path(os.getcwd()), exist_ok=True)
            os.chdir(revision.old_path(os.getcwd()))
        # An old test file must not start a comparison of its own while it is imported.
        os.environ.pop("GRADSPEC_AGAINST", None)
        # A forked worker may have inherited modules of the checkout.
        for name, module in list(sys.modules.items()):
            file = _file_of(module)
            if name != "__main__" and (name.partition(".")[0] in files or (file and revision.holds(file))):
                del sys.modules[name]
    finder.package_files.update(files)
