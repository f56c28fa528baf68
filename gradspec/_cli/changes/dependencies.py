"""Decides which entries an edit can affect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gradspec._cli.changes.outlines import Outline

#: A file, and the name of a top-level definition in it.
Address = tuple[str, str]


def definitions_at(lines: Mapping[str, Collection[int]], outlines: Mapping[str, Outline]) -> set[Address]:
    """Return the definitions in whose functions these lines lie."""
    return {
        (file, name)
        for file in lines.keys() & outlines.keys()
        for name, definition in outlines[file].definitions.items()
        if definition.contains_any(lines[file])
    }


class NameGraph:
    """Follows the names that definitions use, from file to file.

    Coverage misses a function whose result came from a cache that another entry had filled, and one that TorchScript
    or Triton has compiled. The code that calls such a function still names it.
    """

    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self._outlines = outlines
        self._files_with: defaultdict[str, list[str]] = defaultdict(list)
        for file, outline in outlines.items():
            renamed = [name for name, (_, original) in outline.imports.items() if name != original]
            for name in (*outline.definitions, *outline.wrappers, *renamed):
                self._files_with[name].append(file)

    def _anywhere(self, name: str) -> list[Address]:
        """Return every definition of a name. Taking too many costs only time, and needs no model of imports."""
        return [(file, name) for file in self._files_with.get(name, ())]

    def _meanings(self, file: str, name: str) -> list[Address]:
        outline = self._outlines[file]
        if name.startswith("."):
            return self._anywhere(name[1:])
        if name in outline.definitions or name in outline.wrappers or name in outline.imports:
            return [(file, name)]
        return self._anywhere(name) if "*" in outline.imports else []

    def _neighbours(self, file: str, name: str) -> Iterable[Address]:
        outline = self._outlines[file]
        used = list(outline.wrappers.get(name, ()))
        if name in outline.definitions:
            used += outline.definitions[name].uses
        for other in used:
            yield from self._meanings(file, other)
        if name in outline.imports and outline.imports[name][0].partition(".")[0] != "torch":
            yield from self._anywhere(outline.imports[name][1])

    def reachable_from(self, addresses: Iterable[Address]) -> set[Address]:
        """Return these definitions, and all that they name directly or indirectly."""
        reached = {address for address in addresses if address[0] in self._outlines}
        waiting = list(reached)
        while waiting:
            new = set(self._neighbours(*waiting.pop())) - reached
            reached |= new
            waiting += new
        return {(file, name) for file, name in reached if name in self._outlines[file].definitions}


def edited_definitions(old: Outline, new: Outline) -> list[str]:
    """Return the names of the definitions that were changed or removed."""
    digests = {name: definition.digest for name, definition in new.definitions.items()}
    return [name for name, definition in old.definitions.items() if digests.get(name) != definition.digest]


def can_affect_any_entry(old: Outline, new: Outline, tracked: Collection[str]) -> bool:
    """Return whether the edit of a file may matter even to entries that do not depend on the edited definitions.

    `tracked` names the definitions of the file that some entry is known to depend on.
    """
    if old.rest != new.rest or any(new.imports.get(name, source) != source for name, source in old.imports.items()):
        return True
    used = {name for definition in new.definitions.values() for name in definition.uses}
    if (old.imports.keys() - new.imports.keys()) & used:
        return True
    # A new name may hide an imported or built-in one, and a decorator may register the definition somewhere.
    known = {name for definition in old.definitions.values() for name in definition.uses} | old.imports.keys()
    added = (new.definitions.keys() - old.definitions.keys()) | (new.imports.keys() - old.imports.keys())
    if added & known or any(new.definitions[name].is_decorated for name in added & new.definitions.keys()):
        return True
    # A class of nothing but attributes, or a compiled function, can be used through a table without running a line.
    for name in edited_definitions(old, new):
        before, now = old.definitions[name], new.definitions.get(name)
        if name not in tracked and (before.is_decorated or (now is not None and now.header != before.header)):
            return True
    return False
