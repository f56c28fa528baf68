"""Remembers the arguments that modules were built with, as source, which keeps nothing of the program alive."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections import Counter
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from gradspec._authoring.anonymous import AnonymousWriter
from gradspec._authoring.construction import configuration, is_simple, stated
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.source import Group, Inexpressible, Source
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._modules.constructors import constructor_parameters

# The limit for one class. A config takes longer to write than its module takes to build.
_MOST_WRITTEN = 100
_MOST_COPIED = 1000
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_parameters_of = functools.lru_cache(maxsize=1024)(constructor_parameters)


class _Written(NamedTuple):
    """The arguments of a constructor, as a `FunctionInput(...)`."""

    for_entry: Group
    #: For a module that is an argument of another. It is built as the file is imported, so it cannot take a spec.
    for_submodule: Group


#: Plain arguments as they are, the source of others, or the reason why they have none.
_Known = FunctionInput | _Written | str


def fingerprint(module: nn.Module) -> str:
    """Return a digest of the module's layers and settings, which is the same for a copy, also in another process."""
    settings = repr(configuration(module)).replace("__mp_main__", "__main__")
    return hashlib.sha256(settings.encode(errors="replace")).hexdigest()


class Constructions:
    """Listens to modules being built and copied. With `hides_data`, no data is written, only its shape and range."""

    def __init__(self, hides_data: bool = False) -> None:
        self._hides_data = hides_data
        self._known: Any = WeakIdKeyDictionary()
        self._copied: Any = WeakIdKeyDictionary()
        self._originals: dict[str, tuple[type, _Known]] = {}
        self._written: Counter[str] = Counter()

    def writer(self, keeps_order: bool = False) -> PortableWriter:
        """Return a writer that knows how the program's modules were built. See AnonymousWriter for `keeps_order`."""
        if self._hides_data:
            return _AnonymousLiveWriter(self, keeps_order)
        return _LiveWriter(self)

    def built(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Remember the arguments. This runs before the constructor, which may change them."""
        kind = type(module)
        if not (args or kwargs) or kind in _CONTAINERS:
            return
        call = FunctionInput(*args, **kwargs)
        if all(is_simple(value) and not isinstance(value, list) for value in (*args, *kwargs.values())):
            self._known[module] = call  # It cannot change, so it is written only if the module gets an entry.
            return
        self._written[kind.__qualname__] += 1
        if self._written[kind.__qualname__] > _MOST_WRITTEN:
            self._known[module] = f"only the first {_MOST_WRITTEN} instances of {kind.__name__} are recorded"
            return
        try:
            self._known[module] = self._write(kind, call)
        except Exception as error:  # Nothing that goes wrong here may reach the program.
            self._known[module] = str(error)

    def copied(self, module: nn.Module) -> None:
        """Remember the original. A copy is built with no arguments, and is later recognized by its fingerprint."""
        if module in self._known and module not in self._copied and len(self._originals) < _MOST_COPIED:
            self._copied[module] = True
            with contextlib.suppress(Exception):  # It may be only half built.
                self._originals[fingerprint(module)] = type(module), self._known[module]

    def _write(self, kind: type, call: FunctionInput) -> _Written:
        parameters = _parameters_of(kind)
        call = FunctionInput(*call.args, **stated(call.kwargs, parameters))
        for_entry = self.writer().function_input(call, parameters)
        writer = self.writer()
        if not (isinstance(writer, AnonymousWriter) and call_tensors(call)):
            return _Written(for_entry, for_entry)
        with writer.without_specs():
            return _Written(for_entry, writer.function_input(call, parameters))

    def _as_written(self, kind: type, known: _Known) -> _Written:
        if isinstance(known, str):
            raise Inexpressible(known)
        return known if isinstance(known, _Written) else self._write(kind, known)

    def was_seen_built(self, module: nn.Module) -> bool:
        """Return whether the module was seen being built with arguments."""
        return module in self._known

    def source_of_original(self, digest: str) -> Group | None:
        """Return the arguments of the module that was copied with this fingerprint, if there was one."""
        if digest not in self._originals:
            return None
        return self._as_written(*self._originals[digest]).for_entry

    def arguments_of(self, module: Any) -> _Written:
        """Return the arguments that a module was built with. A function has none."""
        kind = type(module)
        known: _Known = FunctionInput()
        if kind is nn.Sequential:
            known = FunctionInput(*module)
        elif kind is nn.ModuleList:
            known = FunctionInput(list(module))
        elif kind is nn.ModuleDict:
            known = FunctionInput(dict(module.items()))
        elif module in self._known:
            known = self._known[module]
        elif self._originals and isinstance(module, nn.Module):
            _, known = self._originals.get(fingerprint(module), (kind, known))
        return self._as_written(kind, known)


class _LiveWriter(PortableWriter):
    """Writes a module with the arguments that it was built with."""

    def __init__(self, constructions: Constructions, *options: Any) -> None:
        super().__init__(*options)
        self._constructions = constructions

    def _submodule(self, module: nn.Module) -> Source:
        arguments = self._constructions.arguments_of(module).for_submodule
        return Group(f"{self.named(type(module))}(", arguments.parts)


class _AnonymousLiveWriter(_LiveWriter, AnonymousWriter):
    """The same, without the data."""
