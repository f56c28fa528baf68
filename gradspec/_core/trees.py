"""Nested values that hold tensors: sequences, mappings, dataclasses and plain objects, with or without slots."""

from __future__ import annotations

import copy
import dataclasses
import enum
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradspec._core.errors import UsageError

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum, type)
_OPAQUE = (*ATOMS, Tensor, torch.nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
_SEQUENCES = (tuple, list, deque)
_CONTAINERS = (*_SEQUENCES, Mapping)
_SEARCH_DEPTH = 4
_MOST_OBJECTS_SEARCHED = 2000
_MOST_DEPTH = 50
_MOST_NODES = 100_000


class Leaf(NamedTuple):
    """`path` ignores the kind of container, so a tuple and a named tuple agree; `label` is for people."""

    path: tuple[str, ...]
    label: str
    value: Any
    #: Whether an object holds it as its own state, as a cache does, and no plain container.
    is_held: bool = False


def own_attributes(node: Any) -> dict[str, Any]:
    """Those in its `__dict__` and those in its slots."""
    found = dict(getattr(node, "__dict__", {}))
    for base in type(node).__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, each in vars(base).items() if isinstance(each, types.MemberDescriptorType)]
            found |= {name: getattr(node, name) for name in slots if hasattr(node, name)}
    return found


def _fields(node: Any) -> dict[Any, Any]:
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if attrs.has(type(node)):
        return attrs.asdict(node, recurse=False)
    return own_attributes(node)


def _holds_tensor(node: Any, depth: int) -> bool:
    if isinstance(node, _OPAQUE) or depth == 0:
        return isinstance(node, Tensor)
    return any(_holds_tensor(child, depth - 1) for child in _fields(node).values())


def _is_container(node: Any) -> bool:
    return isinstance(node, (*_SEQUENCES, MutableMapping)) or dataclasses.is_dataclass(node)


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, _OPAQUE):
        return None
    return _fields(node) if _is_container(node) or _holds_tensor(node, _SEARCH_DEPTH) else None


def _step(node: Any, key: Any) -> str:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return f".{node._fields[key]}"
    return f"[{key!r}]" if isinstance(node, _CONTAINERS) else f".{key}"


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, PackedSequence):  # Its batch sizes must stay dense, and on the CPU.
        return PackedSequence(children[0], node.batch_sizes, children[2], children[3])
    if isinstance(node, tuple):
        make = getattr(node, "_make", type(node))
        return make(list(children.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return cast(Any, type(node))(children)
    copied = copy.copy(node)
    assign = type(copied).__setitem__ if isinstance(node, _CONTAINERS) else object.__setattr__
    for key, child in children.items():
        assign(copied, key, child)
    return copied


def leaves(tree: Any, root: str = "") -> list[Leaf]:
    if isinstance(tree, Tensor):
        return [Leaf((), root, tree)]
    found: list[Leaf] = []

    def visit(node: Any, path: tuple[str, ...], label: str, above: tuple[Any, ...]) -> None:
        children = _children(node)
        if children is None:
            found.append(Leaf(path, label, node, not all(map(_is_container, above[1:]))))
        elif not any(node is each for each in above):
            for key, child in children.items():
                visit(child, (*path, str(key)), label + _step(node, key), (*above, node))

    visit(tree, (), root, ())
    return found


def require_sane(tree: Any) -> None:
    """Refuses containers that hold themselves, or that no walk would get through."""
    waiting: list[tuple[Any, tuple[int, ...]]] = [(tree, ())]
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, above = waiting.pop()
        if isinstance(node, (tuple, list, dict)):
            if id(node) in above:
                raise UsageError(f"an input is cyclic: a {type(node).__name__} holds itself")
            if len(above) > _MOST_DEPTH:
                raise UsageError(f"an input is nested more than {_MOST_DEPTH} deep")
            waiting += [(child, (*above, id(node))) for child in _fields(node).values()]
    raise UsageError(f"an input has more than {_MOST_NODES:,} parts")


def _hides_tensor(leaf: Any) -> bool:
    """Whether a leaf holds a tensor out of reach of this module, as a set or a generator may."""
    if isinstance(leaf, _OPAQUE):
        return False
    waiting = deque([leaf])
    for _ in range(_MOST_OBJECTS_SEARCHED):
        if not waiting:
            break
        parts = gc.get_referents(waiting.popleft())
        if any(isinstance(part, Tensor) for part in parts):
            return True
        waiting += [part for part in parts if not isinstance(part, _OPAQUE)]
    return False


def holders_of_hidden_tensors(tree: Any) -> list[Any]:
    """Returns the leaves that hold tensors where the functions of this file cannot reach them."""
    is_flat = type(tree) is tuple and all(isinstance(item, _OPAQUE) for item in tree)
    if is_flat or isinstance(tree, _OPAQUE):
        return []
    return [leaf.value for leaf in leaves(tree) if _hides_tensor(leaf.value)]


def tensor_leaves(tree: Any, root: str = "") -> list[Leaf]:
    return [leaf for leaf in leaves(tree, root) if isinstance(leaf.value, Tensor)]


def tensor_values(tree: Any, above: tuple[int, ...] = ()) -> list[Tensor]:
    """The values of `tensor_leaves`, without the cost of paths and labels."""
    if isinstance(tree, Tensor):
        return [tree]
    children = {} if id(tree) in above else _children(tree) or {}
    return [tensor for child in children.values() for tensor in tensor_values(child, (*above, id(tree)))]


def tensors(tree: Any) -> list[Tensor]:
    """Each tensor once, in the order of first appearance."""
    return list({id(tensor): tensor for tensor in tensor_values(tree)}.values())


def from_paths(items: Iterable[tuple[tuple[str, ...], Any]]) -> Any:
    """A tree of dicts whose leaves have these paths."""
    root: dict[Any, Any] = {}
    for path, value in items:
        if not path:
            return value
        node = root
        keys = [int(step) if step.isdecimal() and str(int(step)) == step else step for step in path]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = value
    return root


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """A new tree. What appears twice in the old one is one object in the new one too."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, ATOMS):
            return node
        if id(node) not in done:
            done[id(node)] = node, node  # Ends cycles, and keeps the id taken.
            children = _children(node)
            if children is None:
                done[id(node)] = node, change(node)
            else:
                done[id(node)] = node, _rebuild(node, {key: visit(child) for key, child in children.items()})
        return done[id(node)][1]

    changed = visit(tree)
    done.clear()  # `visit` refers to itself, so the old leaves would live until the next collection.
    return changed


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)
