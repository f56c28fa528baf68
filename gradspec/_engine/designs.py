"""Tells which blocks of a model repeat each other, so that checking one of them stands for all."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput
from gradspec._core.copying import gradient_hooks
from gradspec._core.tensors import contiguous, dense
from gradspec._core.trees import ATOMS, own_attributes
from gradspec._engine.variants.values import form_of

# Below this depth an object stands for itself alone, so two blocks that hold such objects count as different.
_DEEPEST = 30


class _Identity:
    """Equal only for one and the same object, which it keeps alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _digest(tensor: Tensor) -> bytes:
    """Returns a hash of the tensor's values."""
    values = contiguous(dense(tensor.detach()).cpu()).reshape(-1)
    return hashlib.blake2b(values.view(torch.uint8).numpy().tobytes()).digest()


class _Description:
    """Describes everything that a block holds, except the values of what training changes."""

    def __init__(self, block: nn.Module) -> None:
        state = block.state_dict(keep_vars=True).values()
        #: The parameters and the floating buffers of the state_dict. Other tensors are masks, tables and settings.
        self._trained = {id(tensor) for tensor in state if isinstance(tensor, Tensor) and tensor.is_floating_point()}
        self._trained.update(map(id, block.parameters()))
        #: By id, each object with the order in which it was first met. That describes ties, and ends cycles.
        self._met: dict[int, tuple[int, object]] = {}

    def of(self, value: Any, depth: int = 0) -> Hashable:
        """Returns something that is equal for two values exactly if they would make a block behave alike."""
        if isinstance(value, type):
            return _Identity(value)
        if isinstance(value, ATOMS):
            return type(value).__name__, repr(value)
        if isinstance(value, tuple):
            return tuple(self.of(item, depth + 1) for item in value)
        if id(value) in self._met:
            return "the object met at", self._met[id(value)][0]
        self._met[id(value)] = len(self._met), value
        if depth > _DEEPEST:
            return _Identity(value)
        return _Identity(type(value)), self._content(value, depth + 1)

    def _content(self, value: Any, depth: int) -> Hashable:
        """Describes what an object holds."""
        if isinstance(value, Tensor):
            values = None if id(value) in self._trained else _digest(value)
            hooks = self.of(tuple(gradient_hooks(value)), depth)
            return value.shape, value.dtype, value.requires_grad, values, hooks
        if isinstance(value, Mapping):
            return self.of(tuple(value.items()), depth)
        if isinstance(value, (list, deque)):
            return self.of(tuple(value), depth)
        if isinstance(value, (set, frozenset)):
            return frozenset(self.of(item, depth) for item in value)
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords), depth)
        if inspect.ismethod(value):
            return self.of((value.__func__, value.__self__), depth)
        if inspect.isbuiltin(value):
            return value.__name__, self.of(value.__self__, depth)
        if inspect.isfunction(value):
            variables = inspect.getclosurevars(value).nonlocals
            return _Identity(value.__code__), self.of((variables, value.__defaults__, value.__kwdefaults__), depth)
        attributes = own_attributes(value)
        if not attributes or inspect.ismodule(value):
            return _Identity(value)  # What it holds is out of sight, as an array's elements are.
        return self.of(tuple(attributes.items()), depth)


def design_of(block: nn.Module, call: FunctionInput) -> Hashable:
    """Returns a value that is equal for blocks that differ in nothing but the values of their weights and inputs.

    A block that knows its own position in the model differs from the others, since it may branch on that.
    """
    return repr(form_of(call)), _Description(block).of(block)
