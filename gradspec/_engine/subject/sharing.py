"""What one check has learnt about a sample, kept for the sample's other checks.

A fact must depend on the sample, the device, the dtype, the mode and the seed of the weights alone. Then a case has the
same verdict whether it finds the fact itself or reads it here.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs
from torch import Tensor

from gradspec._core import trees
from gradspec._core.calls import call_tensors
from gradspec._core.tensors import is_plain
from gradspec._engine.case import Case
from gradspec._spec.samples import ModuleInput

Fact = TypeVar("Fact")

# The cases of an entry run close together, so these need only cover the samples of an entry or two.
_MOST_SAMPLES = 512
_MOST_BYTES = 256 * 2**20


@attrs.define(eq=False)
class SampleFacts:
    """The facts about one sample, by name."""

    #: Holding the sample keeps its id, which is part of the key, from being reused.
    sample: ModuleInput
    #: The size of the tensors that this record keeps alive.
    size_in_bytes: int = 0
    #: Is told of each addition to that size.
    on_growth: Callable[[int], None] | None = None
    _facts: dict[Hashable, Any] = attrs.Factory(dict)

    def count(self, tensors: list[Tensor]) -> None:
        """Adds these tensors to the record's size."""
        size = sum(tensor.nbytes for tensor in tensors if is_plain(tensor))
        self.size_in_bytes += size
        if self.on_growth is not None:
            self.on_growth(size)

    def get(self, name: Hashable, find: Callable[[], Fact]) -> Fact:
        """Returns the fact of that name, and calls `find` if it is not known yet."""
        if name not in self._facts:
            self._facts[name] = find()
            self.count(trees.tensors(self._facts[name]))
        return self._facts[name]


class _Cache:
    """The records of the most recently used samples."""

    def __init__(self) -> None:
        #: The most recently used one comes last.
        self.records: OrderedDict[Hashable, SampleFacts] = OrderedDict()
        self._size_in_bytes = 0

    def record_for(self, key: Hashable, sample: ModuleInput) -> SampleFacts:
        """Returns the record under that key. For a new one, the oldest ones make room."""
        if key not in self.records:
            while self.records and (len(self.records) >= _MOST_SAMPLES or self._size_in_bytes > _MOST_BYTES):
                _, dropped = self.records.popitem(last=False)
                self._size_in_bytes -= dropped.size_in_bytes
                dropped.on_growth = None
            self.records[key] = SampleFacts(sample, on_growth=self._grow)
            self.records[key].count(call_tensors(sample.forward_input) if sample.forward_input else [])
        self.records.move_to_end(key)
        return self.records[key]

    def _grow(self, size_in_bytes: int) -> None:
        self._size_in_bytes += size_in_bytes

    def clear(self) -> None:
        """Drops all records."""
        self.records.clear()
        self._size_in_bytes = 0


_CACHE = _Cache()


def facts_for(case: Case) -> SampleFacts:
    """Returns the record of the case's sample. A submodule, or a case with weights of its own, gets a new one."""
    if case.sample_seed is None or case.is_internal_copy:
        return SampleFacts(case.sample)
    key = (id(case.sample), case.entry, case.device, case.device_index, case.dtype, case.training, case.sample_seed)
    return _CACHE.record_for(key, case.sample)


def forget_facts() -> None:
    """Drops all records, and with them the samples and entries that they hold."""
    _CACHE.clear()
