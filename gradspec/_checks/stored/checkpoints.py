"""Loads an old state_dict into today's module, and works out where a load hook has put each tensor."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradspec._checks.stored.snapshot_files import Snapshot
from gradspec._core.errors import CheckFailed, listed, must_work
from gradspec._core.faults import Kind
from gradspec._core.tensors import is_plain, same_values

_MOST_NAMED = 4


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the plain tensors of a module's state_dict."""
    state = module.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and is_plain(value)}


def _checkpoint(module: nn.Module, snapshot: Snapshot, weights: Mapping[str, Tensor]) -> OrderedDict[str, Any]:
    """Return a state_dict as the old code saved it. What a snapshot cannot hold is taken from the module."""
    storable = saved_tensors(module)
    state = OrderedDict((name, value) for name, value in module.state_dict().items() if name not in storable)
    state.update((name, tensor.clone()) for name, tensor in weights.items())  # A hook may write to them.
    if snapshot.details is not None:  # A load hook may ask which version wrote the checkpoint.
        vars(state)["_metadata"] = {path: dict(facts) for path, facts in snapshot.details.versions.items()}
    return state


def load_weights(module: nn.Module, snapshot: Snapshot) -> None:
    """Load the snapshot's weights as a user would load a checkpoint: strictly, and through any load hooks."""
    with must_work("loading the snapshot's weights"):
        module.load_state_dict(_checkpoint(module, snapshot, snapshot.weights))


def _changed_keys(module: nn.Module, snapshot: Snapshot) -> dict[str, str]:
    """Return a description for each key that keeps the checkpoint from loading."""
    old = snapshot.weights
    new = saved_tensors(module)
    missing = [name for name in new if name not in old]
    unexpected = [name for name in old if name not in new]
    with contextlib.suppress(Exception):  # Hooks may deal with some keys. Other shapes raise even without `strict`.
        missing, unexpected = module.load_state_dict(_checkpoint(module, snapshot, old), strict=False)
    changes = {}
    for name in unexpected:
        # The likeliest new name has the same shape, and ends alike.
        successors = [key for key in missing if name in old and key in new and new[key].shape == old[name].shape]
        successors.sort(key=lambda key: key.rpartition(".")[2] != name.rpartition(".")[2])
        if successors:
            missing.remove(successors[0])
            changes[name] = f"{name!r} is now {successors[0]!r}"
        else:
            changes[name] = f"{name!r} is gone"
    changes |= {name: f"{name!r} is new" for name in missing}
    for name in old:
        if name in new and new[name].shape != old[name].shape:
            changes[name] = f"{name!r} had the shape {tuple(old[name].shape)}, and now has {tuple(new[name].shape)}"
    return changes


def explain_failed_load(failure: CheckFailed, module: nn.Module, snapshot: Snapshot) -> CheckFailed:
    """Return a failure that names the old and the new keys, or the given one if the keys are not the cause."""
    changes = _changed_keys(module, snapshot)
    if not changes:
        return failure
    explained = CheckFailed(
        f"old checkpoints no longer load: {listed(changes.values(), _MOST_NAMED)}",
        "to keep them loading, convert the old keys in `_load_from_state_dict`",
        kind=Kind.WRONG_STRUCTURE,
        tensor=f"parameter '{next(iter(changes))}'",
    )
    explained.tensors = tuple(f"parameter '{name}'" for name in changes)
    return explained


class _Piece(NamedTuple):
    """Elements of an old tensor that lie in the new tensor `name`. Positions count through the flattened tensors."""

    name: str
    old_positions: Tensor
    new_positions: Tensor


def _pieces_after_loading(scratch: nn.Module, snapshot: Snapshot) -> dict[str, list[_Piece]]:
    """Load a checkpoint in which each element holds its own serial number, and read off where the numbers went."""
    numbered = {}
    first_numbers = {}
    count = 0
    for name, tensor in snapshot.weights.items():
        first_numbers[name] = count
        numbers = torch.arange(count, count + tensor.numel()).reshape(tensor.shape)
        numbered[name] = numbers.double() if tensor.is_floating_point() else numbers
        count += tensor.numel()
    scratch.double().load_state_dict(_checkpoint(scratch, snapshot, numbered))
    pieces: dict[str, list[_Piece]] = {name: [] for name in snapshot.weights}
    for new_name, loaded in saved_tensors(scratch).items():
        numbers = (loaded.real if loaded.is_complex() else loaded).reshape(-1).long()
        lowest, highest = (numbers.min(), numbers.max()) if len(numbers) else (0, -1)
        for name, first in first_numbers.items():
            end = first + snapshot.weights[name].numel()
            if lowest < end and highest >= first:
                (positions,) = torch.where((numbers >= first) & (numbers < end))
                pieces[name].append(_Piece(new_name, numbers[positions] - first, positions))
    return pieces


class KeyMap:
    """Gives today's tensors under the old names and in the old shapes.

    It follows a load hook that renames, joins, splits or transposes tensors. It cannot follow one that computes new
    values, and lists those tensors in `lost`.
    """

    def __init__(self, loaded: nn.Module, snapshot: Snapshot, build: Callable[[], nn.Module]) -> None:
        self._old = snapshot.weights
        state = {name: tensor.cpu() for name, tensor in saved_tensors(loaded).items()}
        self._unchanged = {name for name in self._old if name in state and self._is_old_value(name, state[name])}
        self._pieces: dict[str, list[_Piece]] = {}
        moved = [name for name in self._old if name not in self._unchanged]
        if moved:
            with contextlib.suppress(Exception):  # A hook may reject the serial numbers. The tensors are then lost.
                self._pieces = _pieces_after_loading(build(), snapshot)
        for name in moved:
            pieces = self._pieces.get(name, [])
            is_whole = sum(len(piece.old_positions) for piece in pieces) == self._old[name].numel()
            if not pieces or not is_whole or not self._is_old_value(name, self.as_old(name, state)):
                self._pieces.pop(name, None)
        self.lost = [name for name in moved if name not in self._pieces]

    def _is_old_value(self, name: str, tensor: Tensor | None) -> bool:
        return tensor is not None and same_values(tensor, self._old[name].to(tensor.dtype))

    def new_names(self, old_name: str) -> list[str]:
        """Return the names of the tensors that hold an old one now."""
        if old_name in self._unchanged:
            return [old_name]
        return [piece.name for piece in self._pieces.get(old_name, ())]

    def as_old(self, old_name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Assemble an old tensor from `tensors`, which have the new names. Return None if a part is missing."""
        names = self.new_names(old_name)
        if not names or not all(name in tensors for name in names):
            return None
        if old_name in self._unchanged:
            return tensors[old_name]
        assembled = torch.zeros(self._old[old_name].numel(), dtype=tensors[names[0]].dtype)
        for piece in self._pieces[old_name]:
            assembled[piece.old_positions] = tensors[piece.name].detach().cpu().reshape(-1)[piece.new_positions]
        return assembled.reshape(self._old[old_name].shape)

    def all_as_old(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return every old tensor that can be assembled from `tensors`."""
        assembled = {name: self.as_old(name, tensors) for name in self._old}
        return {name: tensor for name, tensor in assembled.items() if tensor is not None}
