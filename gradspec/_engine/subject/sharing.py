"""What one check has learnt about a sample, kept for the sample's other checks.

A fact must depend on the sample, the device, the dtype, the mode and the seed of the weights alone. Then a case has the
same verdict whether it finds the fact itself or reads it here.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs

from gradspec._core import trees
from gradspec._core.calls import call_tensors
from gradspec._core.tensors import is_plain
from gradspec._engine.case import Case
from gradspec._spec.samples import ModuleInput

Fact = TypeVar("Fact")

# The cases of an entry run close together, so these need only cover the samples of an entry or two.
_MOST_SAMPLES = 512
_MOST_BYTES = 256 * 2**20


def _bytes_in(value: Any) -> int:
    """Returns the size of the ordinary tensors that a value holds."""
    return sum(tensor.nbytes for tensor in trees.tensors(value) if is_plain(tensor))


@attrs.define(eq=False)
class SampleFacts:
    """The facts about one sample, by name."""

    #: Holding the sample keeps its id, which is part of the key, from being reused.
    sample: ModuleInput
    #: The size of the tensors that this record keeps alive.
    size_in_bytes: int = 0
    _facts: dict[Hashable, Any] = attrs.Factory(dict)

    def get(self, name: Hashable, find: Callable[[], Fact]) -> Fact:
        """Returns the fact of that name, and calls `find` if it is not known yet."""
        if name not in self._facts:
            self._facts[name] = find()
            self.size_in_bytes += _bytes_in(self._facts[name])
        return self._facts[name]


#: The most recently used record comes last.
_RECORDS: OrderedDict[Hashable, SampleFacts] = OrderedDict()


def _drop_oldest() -> None:
    """Makes room for one more record."""
    total = sum(record.size_in_bytes for record in _RECORDS.values())
    while len(_RECORDS) >= _MOST_SAMPLES or total > _MOST_BYTES:
        _, dropped = _RECORDS.popitem(last=False)
        total -= dropped.size_in_bytes


def facts_for(case: Case) -> SampleFacts:
    """Returns the record of the case's sample. A submodule, or a case with weights of its own, gets a new one."""
    if case.sample_seed is None or case.is_internal_copy:
        return SampleFacts(case.sample)
    key = (id(case.sample), case.entry, case.device, case.device_index, case.dtype, case.training, case.sample_seed)
    if key not in _RECORDS:
        _drop_oldest()
        inputs = call_tensors(case.sample.forward_input) if case.sample.forward_input else []
        _RECORDS[key] = SampleFacts(case.sample, _bytes_in(inputs))
    _RECORDS.move_to_end(key)
    return _RECORDS[key]


def forget_facts() -> None:
    """Drops all records, and with them the samples and entries that they hold."""
    _RECORDS.clear()
