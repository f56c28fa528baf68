"""Finds the entries at the top level of a Python module."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gradspec._spec.entry import ModuleInfo


def _entries_in(value: Any, seen: set[int]) -> Iterator[ModuleInfo]:
    if isinstance(value, ModuleInfo):
        yield value
    elif isinstance(value, (list, tuple, set, frozenset, dict)) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _entries_in(item, seen)
    elif isinstance(value, type) and hasattr(value, "_gradspec_suite"):
        yield from value._gradspec_suite.entries


def entries_of_module(module: ModuleType) -> list[ModuleInfo]:
    """Return the entries among a module's variables, also those inside containers and test classes."""
    values = [value for name, value in vars(module).items() if not name.startswith("__")]
    return list(_entries_in(values, set()))
