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


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(content)


def _refill_if_changed(container: Any, content: Any) -> None:
    """A subclass may be read-only, as a configuration often is."""
    now, then = ([*each, *each.values()] if isinstance(each, dict) else list(each) for each in (container, content))
    if len(now) != len(then) or any(map(operator.is_not, now, then)):
        _refill(container, content)


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    if tensor.grad_fn is not None:  # Forward wrote to it with gradients on.
        tensor.detach_()
    fits = tensor.shape == saved.shape and tensor.dtype == saved.dtype and not overlaps(tensor)
    if not fits:
        tensor.data = detached_copy(saved)
    elif tensor.device.type == "cpu":
        tensor.data.copy_(saved)  # Through `.data`, so that graphs which saved the tensor stay valid.
    else:
        with torch.no_grad():
            tensor.copy_(saved)


def _restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, (dict, list, set, deque)):
        refill = _refill if type(value) in (dict, list, set, deque) else _refill_if_changed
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
    own = getattr(value, "__dict__", None)
    return partial(_refill, own, dict(own)) if isinstance(own, dict) and type(value).__module__ != "logging" else None


def _can_save(tensor: Tensor) -> bool:
    usable = not nn.parameter.is_lazy(tensor) and is_plain(tensor) and not tensor.is_inference()
    return usable and tensor.grad_fn is None and not tensor.is_meta


class SavedState:
    """Buffers, hooks, attributes, the containers and generators in them and, if asked, parameters and layers."""

    def __init__(self, module: nn.Module, trainable: bool = True) -> None:
        self._attributes: list[Callable[[], object]] = []
        self._registries: list[Callable[[], object]] = []
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._trainable = set() if trainable else {id(each) for each in module.parameters() if each.requires_grad}
        self._hooks: list[tuple[dict[int, Any], dict[int, Any]]] = []
        self._tables = ("_buffers", "_parameters", "_modules") if trainable else ("_buffers",)
        self._seen: set[int] = set()
        self._take(module)

    def _take(self, module: nn.Module) -> None:
        for owner in module.modules():
            self._seen.add(id(owner))
            own = vars(owner)
            self._attributes.append(partial(_refill, own, dict(own)))
            tables = [own[name] for name in self._tables if isinstance(own.get(name), dict)]
            self._registries += [partial(_refill, table, dict(table)) for table in tables]
            self._hooks += [(table, dict(table)) for table in hook_tables(owner)]
            for tensor in (*owner._parameters.values(), *owner._buffers.values()):
                self._save(tensor)
        for _, value in held(module):
            if isinstance(value, Tensor):
                self._save(value)
            elif isinstance(value, nn.Module):
                if id(value) not in self._seen:
                    self._take(value)
            elif restorer := _restorer(value):
                self._attributes.append(restorer)

    def _save(self, tensor: Tensor | None) -> None:
        if tensor is not None and id(tensor) not in self._trainable and _can_save(tensor):
            self._tensors[id(tensor)] = tensor, detached_copy(tensor)

    def restore_hooks(self) -> None:
        for table, saved in self._hooks:
            if table != saved:
                _refill(table, saved)

    def keep_later_hooks(self) -> None:
        self._hooks.clear()

    def restore_attributes(self) -> None:
        """Python state alone, which a trace or an export freezes."""
        self.restore_hooks()
        for restore in self._attributes:
            restore()

    def restore(self) -> None:
        self.restore_attributes()
        for restore in self._registries:
            restore()
        for tensor, saved in self._tensors.values():
            _put_back(tensor, saved)


@contextmanager
def preserving(module: nn.Module) -> Iterator[SavedState]:
    snapshot = SavedState(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()
