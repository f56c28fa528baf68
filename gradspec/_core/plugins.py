"""What installed packages offer through entry points."""

from __future__ import annotations

import functools
import importlib.metadata
from typing import Any


@functools.cache
def _installed() -> Any:
    return importlib.metadata.entry_points()


def entry_points(group: str) -> list[importlib.metadata.EntryPoint]:
    return sorted(_installed().select(group=group), key=lambda point: point.name)
