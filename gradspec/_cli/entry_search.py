"""Finds the files of a folder that may hold entries. It only reads, since importing a script would run it."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gradspec._core.user_code import is_own_file, is_users_file

_MAKERS = {"ModuleInfo", "FunctionInfo", "module_db", "block_db"}
# Other libraries have these names too, so they count only in a file that names gradspec.
_COMMON_NAMES = {"from_torch", "record"}
_IMPORT = re.compile(r"[\n;:] *(?:from +([\w.]+) +)?import +(\([^)]*\)|(?:\\\r?\n|[^\n;#])*)")
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages"}


def _python_files(folder: Path) -> Iterator[Path]:
    """Yield the Python files under a folder, except those of hidden folders, builds and virtual environments."""
    for path in sorted(folder.iterdir()):
        is_built = path.name in ("build", "dist") and not any(path.glob("*.py"))
        if path.is_file() and path.suffix == ".py":
            yield path
        elif path.is_dir():
            is_environment = (path / "pyvenv.cfg").exists()
            if not (path.name.startswith(".") or path.name in _NOT_SOURCE or is_built or is_environment):
                yield from _python_files(path)


def _files_named(name: str, root: str) -> list[Path]:
    """Return the files that a module name could stand for, if it were imported from `root`."""
    stem = os.path.join(root, *name.split("."))
    files = f"{stem}.py", os.path.join(stem, "__init__.py")
    return [Path(file).resolve() for file in files if os.path.isfile(file) and is_users_file(file)]


def _names_made_with(related: set[str], statement: ast.stmt) -> set[str] | None:
    """Return the names that a statement defines, or None if it uses none of the related names."""
    nodes = list(ast.walk(statement))
    if not any(getattr(node, field, None) in related for node in nodes for field in ("id", "attr", "name")):
        return None
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name in related}
    return imported | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


class _Search:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, set[str]] = {}
        self._files_named = functools.cache(_files_named)

    def entry_names(self, file: Path) -> set[str]:
        """Return the names that make or hold entries in a file. The set is empty if the file has no use for entries."""
        if file not in self._known:
            self._known[file] = set()  # For circular imports.
            self._known[file] = self._read(file)
        return self._known[file]

    def _names_in(self, module: str, roots: list[str]) -> set[str]:
        files = [file for root in roots for file in self._files_named(module, root)]
        return {name for file in files for name in self.entry_names(file)}

    def _imported_names(self, text: str, folder: Path) -> Iterator[str]:
        """Yield the names that make or hold entries among those that a file imports."""
        roots = [*map(str, (folder, *folder.parents)), *sys.path]  # Wherever an import might lead.
        for package, listed in _IMPORT.findall("\n" + text):
            names = re.findall(r"[\w.]+", listed)
            yield from (name for name in self._names_in(package, roots) if name in names or "*" in listed)
            for name in names:  # Each may be a module.
                yield from self._names_in(f"{package}.{name}", roots)

    def _read(self, file: Path) -> set[str]:
        source = file.read_bytes()
        text = source.decode("utf-8-sig", "replace").expandtabs()
        is_own_package = file.name == "__init__.py" and is_own_file(str(file))
        if not (file.is_relative_to(self._folder) or is_own_package or "gradspec" in text):
            return set()
        related = {*_MAKERS, *self._imported_names(text, file.parent)}
        if "gradspec" in text:
            related |= _COMMON_NAMES
        if not any(name in text for name in related):
            return set()
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError):
            return related  # Importing it will say what is wrong.
        found: set[str] = set()
        for statement in statements * 2:  # Twice, since a function may call one that is defined below it.
            if (made := _names_made_with(related | found, statement)) is not None:
                found |= made | (related - _COMMON_NAMES)
        return found


def files_with_entries(folder: Path) -> list[Path]:
    """Return the files under a folder that may declare entries."""
    search = _Search(folder.resolve())
    return [file for file in _python_files(folder) if search.entry_names(file.resolve())]
