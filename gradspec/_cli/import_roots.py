"""Keeps modules apart that have the same name, but lie in the folders of different targets."""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType


def _top_level_names(root: Path) -> set[str]:
    return {path.stem for path in root.iterdir() if path.suffix == ".py" or path.is_dir()}


def _root_of(module: ModuleType | None) -> Path | None:
    """Return the folder in which a top-level module or package was found."""
    locations = list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None)]
    return Path(locations[0]).resolve().parent if locations[0] else None


class ImportRoots:
    """Of two modules with one name, `sys.modules` holds the one under the active root."""

    def __init__(self) -> None:
        self._set_aside: dict[Path, dict[str, ModuleType]] = {}
        self._active: Path | None = None

    def activate(self, root: Path) -> None:
        """Put a folder first on `sys.path`, and set aside the modules of other folders whose names it also has."""
        if root == self._active:
            return
        self._active = root
        own = self._set_aside.pop(root, {})
        for name in _top_level_names(root) & sys.modules.keys():
            if (owner := _root_of(sys.modules[name])) in self._set_aside:
                family = [other for other in sys.modules if other.partition(".")[0] == name]
                self._set_aside[owner] |= {member: sys.modules.pop(member) for member in family}
        sys.modules.update(own)
        self._set_aside[root] = {}
        sys.path[:] = [str(root), *(folder for folder in sys.path if folder != str(root))]
