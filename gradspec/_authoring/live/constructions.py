"""Remembers the arguments that modules were built with, as source, which keeps nothing of the program alive."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from gradspec._authoring.construction import configuration, is_simple, stated
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.source import Group, Inexpressible, Source
from gradspec._core.calls import FunctionInput
from gradspec._modules.constructors import constructor_parameters

# For one class. A configuration takes longer to write than its module to build.
_MOST_WRITTEN = 100
_MOST_COPIED = 1000
_parameters_of = functools.lru_cache(maxsize=1024)(constructor_parameters)


class Constructions:
    def __init__(self) -> None:
        #: Plain arguments as they are, the source of others, or why they have none.
        self._known: Any = WeakIdKeyDictionary()
        self._copied: Any = WeakIdKeyDictionary()
        self._originals: dict[int, Any] = {}
        self._written: Counter[str] = Counter()

    def built(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Before the constructor runs, since it may change its arguments."""
        kind = type(module)
        if not (args or kwargs) or kind in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            return
        if all(is_simple(each) and not isinstance(each, list) for each in (*args, *kwargs.values())):
            self._known[module] = FunctionInput(*args, **kwargs)
            return
        self._written[kind.__qualname__] += 1
        try:
            if self._written[kind.__qualname__] > _MOST_WRITTEN:
                raise Inexpressible(f"only the first {_MOST_WRITTEN} instances of {kind.__name__} are recorded")
            self._known[module] = self._source(kind, FunctionInput(*args, **kwargs))
        except Exception as error:
            self._known[module] = str(error)

    def copied(self, module: nn.Module) -> None:
        """A copy or an unpickled module is built with no arguments, and is known by being like its original."""
        if module in self._known and module not in self._copied and len(self._originals) < _MOST_COPIED:
            self._copied[module] = True
            with contextlib.suppress(Exception):  # It may be only half built.
                self._originals[_fingerprint(module)] = self._known[module]

    def _source(self, kind: type, call: FunctionInput) -> Group:
        return LiveWriter(self).function_input(FunctionInput(*call.args, **stated(call.kwargs, _parameters_of(kind))))

    def source_of(self, module: Any) -> Group:
        """A `FunctionInput(...)`. It is empty for a function, and for a module that was not seen being built."""
        kind = type(module)
        if kind is nn.Sequential:
            known = FunctionInput(*module)
        elif kind in (nn.ModuleList, nn.ModuleDict):
            known = FunctionInput(list(module) if kind is nn.ModuleList else dict(module.items()))
        elif module not in self._known and self._originals and isinstance(module, nn.Module):
            known = self._originals.get(_fingerprint(module), FunctionInput())
        else:
            known = self._known.get(module, FunctionInput())
        if isinstance(known, str):
            raise Inexpressible(known)
        return known if isinstance(known, Group) else self._source(kind, known)


def _fingerprint(module: nn.Module) -> int:
    return hash(repr(configuration(module)))


class LiveWriter(PortableWriter):
    """Writes a module with the arguments that it was built with."""

    def __init__(self, constructions: Constructions) -> None:
        super().__init__()
        self._constructions = constructions

    def _object(self, value: Any) -> Source:
        if isinstance(value, nn.Module):
            return Group(f"{self.named(type(value))}(", self._constructions.source_of(value).parts)
        return super()._object(value)
