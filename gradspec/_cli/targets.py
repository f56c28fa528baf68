"""Finds the entries of files and modules."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from gradspec._core.errors import UsageError, describe
from gradspec._run.plan import as_entries
from gradspec._spec.entry import ModuleInfo

_DEPTH = 3


def _import_file(path: Path) -> ModuleType:
    """Under the name that it would have anyway, so that its classes can be pickled."""
    root, parts = path.parent, [path.stem] if path.stem != "__init__" else []
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(parts)
    if path.suffix == ".py" and all(part.isidentifier() for part in parts):
        found = importlib.util.find_spec(parts[0])
        if (
            found is not None
            and found.origin is not None
            and Path(found.origin)
            .resolve()
            .is_relative_to(root / parts[0] if parts[1:] or path.stem == "__init__" else path)
        ):
            return importlib.import_module(name)
    name = name.replace(".", "_")
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UsageError("it is not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load(target: str) -> ModuleType:
    path = Path(target)
    if path.is_dir() and (path / "__init__.py").is_file():
        path /= "__init__.py"
    is_name = (
        not path.is_file() and not target.endswith(".py") and all(part.isidentifier() for part in target.split("."))
    )
    if path.is_dir():
        raise UsageError(f"{target} is a folder; name the files that hold entries")
    if not is_name and not path.is_file():
        raise UsageError(f"{target}: no such file")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(target) if is_name else _import_file(path.resolve())
    except UsageError as error:
        raise UsageError(f"{target}: {error}") from None
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and is_name and f"{target}.".startswith(f"{error.name}."):
            raise UsageError(f"{target}: no such file or module") from None
        raise UsageError(f"{target} failed to import: {describe(error).replace(chr(10), ' ')}") from None


def _entries_in(value: Any, depth: int) -> Iterator[ModuleInfo]:
    if isinstance(value, ModuleInfo):
        yield value
    elif isinstance(value, (list, tuple, dict)) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _entries_in(item, depth - 1)
    elif isinstance(value, type) and hasattr(value, "_gradspec_suite"):
        yield from value._gradspec_suite.entries


def entries_of(targets: Sequence[str]) -> list[ModuleInfo]:
    entries = []
    for target in targets or ["modules_db"]:
        values = [value for name, value in vars(load(target)).items() if not name.startswith("__")]
        if not (found := list(_entries_in(values, _DEPTH + 1))):
            raise UsageError(f"{target} has no ModuleInfo entry at its top level")
        entries += found
    return as_entries(entries)
