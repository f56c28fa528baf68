"""Finds the modules of a package and the nn.Module classes in them, without running the package's scripts."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.script_detection import work_on_import
from gradspec._core.errors import summarize

# By convention these hold no library code, so they are left out without a remark.
_NOT_LIBRARY = re.compile(r"__main__|__pycache__|setup|conftest|tests?|test_\w+|\..*")


@attrs.define
class Submodules:
    """What lies directly inside a package."""

    #: The full names of the modules and packages to import.
    names: list[str] = attrs.Factory(list)
    #: For each file or folder that is not to be imported, a line that names it and says why.
    skipped: list[str] = attrs.Factory(list)


@attrs.define
class ImportedPackage:
    """A package with all the modules below it."""

    modules: list[ModuleType] = attrs.Factory(list)
    #: A line for each module that was skipped or could not be imported.
    omissions: list[str] = attrs.Factory(list)


def _is_source_folder(folder: Path) -> bool:
    """Return whether a folder without `__init__.py` holds Python code of the package."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    is_link_upwards = folder.parent.resolve().is_relative_to(folder.resolve())
    return not is_environment and not is_link_upwards and any(folder.rglob("*.py"))


def _children(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name of each module or package in the folder, with the source file that it would have."""
    names = {module.name for module in pkgutil.iter_modules([str(folder)])}
    if folder.is_dir():  # It may also lie in a zip file.
        others = [path for path in folder.iterdir() if path.name not in names and path.is_dir()]
        names |= {path.name for path in others if not _NOT_LIBRARY.fullmatch(path.name) and _is_source_folder(path)}
    for name in sorted(names):
        yield name, folder / f"{name}.py"


def submodules_of(package: ModuleType) -> Submodules:
    """List the modules and packages directly inside a package, including folders that have no `__init__.py`.

    Nothing is imported. A module that is no package has none.
    """
    found = Submodules()
    for folder in getattr(package, "__path__", []):
        for name, source in _children(Path(folder)):
            full_name = f"{package.__name__}.{name}"
            if _NOT_LIBRARY.fullmatch(name) or full_name in found.names:
                continue
            if not name.isidentifier():
                found.skipped.append(f"{full_name} was skipped: no import statement can name it")
            elif work := work_on_import(source):
                found.skipped.append(f"{full_name} was skipped, because it is a script: {work}")
            else:
                found.names.append(full_name)
    return found


def import_failure(name: str, reason: object) -> str:
    """Return the line that reports a module which could not be imported."""
    return f"{name} could not be imported: {' '.join(str(reason).splitlines())}"


def import_package(package: ModuleType) -> ImportedPackage:
    """Import all the modules below a package into this process. Call it with the user's files protected."""
    imported = ImportedPackage([package])
    for module in imported.modules:  # The list grows as packages are found.
        submodules = submodules_of(module)
        imported.omissions += submodules.skipped
        for name in submodules.names:
            try:
                submodule = importlib.import_module(name)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # Such as sys.exit(), or a skip of pytest's.
                imported.omissions.append(import_failure(name, summarize(error)))
            else:
                if submodule not in imported.modules:  # A module may put another in its place.
                    imported.modules.append(submodule)
    return imported


def is_callable_module(value: Any) -> bool:
    """Return whether the value is an nn.Module class with a `forward`. A container or a base class has none."""
    is_module = isinstance(value, type) and issubclass(value, nn.Module)
    return is_module and value.forward is not nn.Module.forward and not inspect.isabstract(value)


def is_public_class_of(package: str, value: Any) -> bool:
    """Return whether the value is a public nn.Module class that the package defines, and not only imports."""
    if not is_callable_module(value):
        return False
    return f"{value.__module__}.".startswith(f"{package}.") and not value.__name__.startswith("_")
