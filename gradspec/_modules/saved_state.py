"""A module's state, saved so that it can be put back in place any number of times."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradspec._core.tensors import detached_copy, is_plain, overlaps
from gradspec._modules.attributes import held, hook_tables

_CONTAINERS = (dict, list, set, deque)
#: A dict, and a copy of what it held.
_SavedDict = tuple[dict[Any, Any], dict[Any, Any]]


def _refill(container: Any, content: Any) -> None:
    """Replaces what a dict, list, set or deque holds."""
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(content)
    else:
        container.extend(content)


def _items(container: Any) -> list[Any]:
    """Returns a container's items, and for a dict its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill_if_changed(container: Any, content: Any) -> None:
    """As `_refill`, for a subclass. That may be read-only, as a configuration often is."""
    now = _items(container)
    before = _items(content)
    if len(now) != len(before) or any(map(operator.is_not, now, before)):
        _refill(container, content)


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    """Gives a tensor its saved values, in its own memory wherever that still fits."""
    if tensor.grad_fn is not None:  # Forward wrote to it with gradients on.
        tensor.detach_()
    fits = tensor.shape == saved.shape and tensor.dtype == saved.dtype and not overlaps(tensor)
    if not fits:
        tensor.data = detached_copy(saved)
    elif tensor.is_cpu:
        tensor.data.copy_(saved)  # Through `.data`, so that graphs which saved the tensor stay valid.
    else:
        with torch.no_grad():
            tensor.copy_(saved)


def _restorer(value: Any) -> Callable[[], object] | None:
    """Returns a function that puts the object's present state back, or None if it has none that we can save."""
    if isinstance(value, _CONTAINERS):
        refill = _refill if type(value) in _CONTAINERS else _refill_if_changed
        return partial(refill, value, dict(value) if isinstance(value, dict) else list(value))
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    attributes = getattr(value, "__dict__", None)
    if isinstance(attributes, dict) and type(value).__module__ != "logging":
        return partial(_refill, attributes, dict(attributes))
    return None


def _can_save(tensor: Tensor) -> bool:
    """Whether the tensor has values that can be copied and written back."""
    if nn.parameter.is_lazy(tensor) or not is_plain(tensor):
        return False
    return not tensor.is_inference() and not tensor.is_meta and tensor.grad_fn is None


def _refill_dicts(saved_dicts: list[_SavedDict]) -> None:
    for table, content in saved_dicts:
        table.clear()
        table.update(content)


class SavedState:
    """A module's buffers, hooks and attributes, with the containers, objects and generators in them.

    With `trainable`, the trainable parameters and the tables of parameters and layers are saved too.
    """

    def __init__(self, module: nn.Module, trainable: bool = True) -> None:
        self._table_names = ("_buffers", "_parameters", "_modules") if trainable else ("_buffers",)
        self._skipped = set() if trainable else {id(tensor) for tensor in module.parameters() if tensor.requires_grad}
        self._saved_layers: set[int] = set()
        #: Each layer's `__dict__`.
        self._attributes: list[_SavedDict] = []
        #: Each layer's tables of buffers, parameters and layers.
        self._tables: list[_SavedDict] = []
        self._hooks: list[_SavedDict] = []
        #: For the other objects that the layers hold.
        self._restorers: list[Callable[[], object]] = []
        #: By id, each tensor and its copy.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._save_module(module)

    def _save_module(self, module: nn.Module) -> None:
        """Saves a module, and the modules that it holds outside its table of layers."""
        for layer in module.modules():
            self._save_layer(layer)
        for _, value in held(module):
            if isinstance(value, Tensor):
                self._save_tensor(value)
            elif isinstance(value, nn.Module):
                if id(value) not in self._saved_layers:
                    self._save_module(value)
            elif restorer := _restorer(value):
                self._restorers.append(restorer)

    def _save_layer(self, layer: nn.Module) -> None:
        """Saves one module's own attributes, tables, hooks and tensors."""
        self._saved_layers.add(id(layer))
        attributes = vars(layer)
        self._attributes.append((attributes, dict(attributes)))
        for name in self._table_names:
            table = attributes.get(name)
            if isinstance(table, dict):  # A scripted module has wrappers there.
                self._tables.append((table, dict(table)))
        self._hooks += [(table, dict(table)) for table in hook_tables(layer)]
        for tensor in (*layer._parameters.values(), *layer._buffers.values()):
            if tensor is not None:
                self._save_tensor(tensor)

    def _save_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self._skipped and id(tensor) not in self._tensors and _can_save(tensor):
            self._tensors[id(tensor)] = tensor, detached_copy(tensor)

    def restore_hooks(self) -> None:
        """Removes the hooks that have been added since, and puts back those that have been removed."""
        _refill_dicts([(table, saved) for table, saved in self._hooks if table != saved])

    def keep_later_hooks(self) -> None:
        """From now on, leaves the hooks as they are."""
        self._hooks.clear()

    def restore_attributes(self) -> None:
        """Puts back the Python state alone, which a trace or an export freezes."""
        self.restore_hooks()
        _refill_dicts(self._attributes)
        for restore in self._restorers:
            restore()

    def restore(self) -> None:
        """Puts back all that was saved."""
        self.restore_attributes()
        _refill_dicts(self._tables)
        for tensor, saved in self._tensors.values():
            _put_back(tensor, saved)


@contextmanager
def preserving(module: nn.Module) -> Iterator[SavedState]:
    """A context after which the module's state is as before."""
    snapshot = SavedState(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()
