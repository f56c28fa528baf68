"""Nested values that hold tensors: sequences, mappings, dataclasses and plain objects, with or without slots.

The walks here are no nested functions. One that calls itself is a reference cycle, and would keep the tensors that it
has seen, with their graphs, alive until the next garbage collection.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradspec._core.errors import UsageError

#: Immutable values that hold no tensor.
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum, type)
#: What is always a leaf.
_OPAQUE = (Tensor, *ATOMS, torch.nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
_SEQUENCES = (tuple, list, deque)
_CONTAINERS = (*_SEQUENCES, Mapping)
# An object that is no container is a node only if a tensor lies within this many attributes of it, as in a cache.
_SEARCH_DEPTH = 4
# The search for hidden tensors follows any reference, so it needs an end.
_MOST_OBJECTS_SEARCHED = 2000
# No real input is beyond these, and a deeper one would exceed Python's limit on recursion.
_MOST_DEPTH = 50
_MOST_NODES = 100_000


class Leaf(NamedTuple):
    """A value at the end of a branch."""

    #: It ignores the kind of container, so a tuple and a named tuple agree.
    path: tuple[str, ...]
    #: The path for people, such as `output['logits']`.
    label: str
    value: Any
    #: Whether an object holds it as its own state, as a cache does, and no plain container.
    is_held: bool = False


def own_attributes(node: Any) -> dict[str, Any]:
    """Returns the attributes in an object's `__dict__` and in its slots."""
    found = dict(getattr(node, "__dict__", {}))
    for base in type(node).__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType)]
            found |= {name: getattr(node, name) for name in slots if hasattr(node, name)}
    return found


def _fields(node: Any) -> dict[Any, Any]:
    """Returns what an object holds, by index, key or attribute name."""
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
    """Whether the object is a tensor, or has one within that many steps."""
    if isinstance(node, _OPAQUE) or depth == 0:
        return isinstance(node, Tensor)
    return any(_holds_tensor(child, depth - 1) for child in _fields(node).values())


def _is_container(node: Any) -> bool:
    """Whether the object is there only to hold others."""
    return isinstance(node, (*_SEQUENCES, MutableMapping)) or dataclasses.is_dataclass(node)


def _children(node: Any) -> dict[Any, Any] | None:
    """Returns the children of a node, or None for a leaf."""
    if isinstance(node, _OPAQUE):
        return None
    if _is_container(node) or _holds_tensor(node, _SEARCH_DEPTH):
        return _fields(node)
    return None


def _accessor(node: Any, key: Any) -> str:
    """Returns the Python that gets this child of the node, such as `[0]` or `.logits`."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return f".{node._fields[key]}"
    return f"[{key!r}]" if isinstance(node, _CONTAINERS) else f".{key}"


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    """Returns a node of the same type with other children."""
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


def _leaves_below(node: Any, path: tuple[str, ...], label: str, ancestors: tuple[Any, ...]) -> Iterator[Leaf]:
    """Yields the leaves of a subtree. A node that is its own ancestor has none."""
    children = _children(node)
    if children is None:
        yield Leaf(path, label, node, is_held=not all(map(_is_container, ancestors[1:])))
    elif not any(node is ancestor for ancestor in ancestors):
        for key, child in children.items():
            yield from _leaves_below(child, (*path, str(key)), label + _accessor(node, key), (*ancestors, node))


def leaves(tree: Any, root: str = "") -> list[Leaf]:
    """Returns all leaves in order. Their labels begin with `root`."""
    if isinstance(tree, Tensor):
        return [Leaf((), root, tree)]
    return list(_leaves_below(tree, (), root, ()))


def require_sane(tree: Any) -> None:
    """Raises a UsageError for containers that hold themselves, or that no walk would get through."""
    waiting: list[tuple[Any, tuple[int, ...]]] = [(tree, ())]
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, ancestors = waiting.pop()
        if isinstance(node, (tuple, list, dict)):
            if id(node) in ancestors:
                raise UsageError(f"an input is cyclic: a {type(node).__name__} holds itself")
            if len(ancestors) > _MOST_DEPTH:
                raise UsageError(f"an input is nested more than {_MOST_DEPTH} deep")
            waiting += [(child, (*ancestors, id(node))) for child in _fields(node).values()]
    raise UsageError(f"an input has more than {_MOST_NODES:,} parts")


def _hides_tensor(leaf: Any) -> bool:
    """Whether a leaf holds a tensor out of reach of this file's walks, as a set or a generator may."""
    if isinstance(leaf, _OPAQUE):
        return False
    waiting = deque([leaf])
    for _ in range(_MOST_OBJECTS_SEARCHED):
        if not waiting:
            break
        referents = gc.get_referents(waiting.popleft())
        if any(isinstance(referent, Tensor) for referent in referents):
            return True
        waiting += [referent for referent in referents if not isinstance(referent, _OPAQUE)]
    return False


def holders_of_hidden_tensors(tree: Any) -> list[Any]:
    """Returns the leaves that hold tensors where the functions of this file cannot reach them."""
    is_flat = type(tree) is tuple and all(isinstance(item, _OPAQUE) for item in tree)
    if is_flat or isinstance(tree, _OPAQUE):
        return []
    return [leaf.value for leaf in leaves(tree) if _hides_tensor(leaf.value)]


def tensor_leaves(tree: Any, root: str = "") -> list[Leaf]:
    """Returns the leaves that are tensors."""
    return [leaf for leaf in leaves(tree, root) if isinstance(leaf.value, Tensor)]


def tensor_values(tree: Any, ancestors: tuple[int, ...] = ()) -> list[Tensor]:
    """Returns the values of `tensor_leaves`, without the cost of paths and labels."""
    if isinstance(tree, Tensor):
        return [tree]
    if id(tree) in ancestors:
        return []
    children = tree if type(tree) is tuple else (_children(tree) or {}).values()
    found = []
    for child in children:
        if isinstance(child, Tensor):
            found.append(child)
        elif not isinstance(child, _OPAQUE):
            found += tensor_values(child, (*ancestors, id(tree)))
    return found


def tensors(tree: Any) -> list[Tensor]:
    """Returns each tensor once, in the order of first appearance."""
    return list({id(tensor): tensor for tensor in tensor_values(tree)}.values())


def _as_key(step: str) -> int | str:
    """Returns a step of a path as an index if it was one, and else as it is."""
    return int(step) if step.isdecimal() and str(int(step)) == step else step


def from_paths(items: Iterable[tuple[tuple[str, ...], Any]]) -> Any:
    """Returns a tree of dicts whose leaves have these paths."""
    root: dict[Any, Any] = {}
    for path, value in items:
        if not path:
            return value
        node = root
        for step in path[:-1]:
            node = node.setdefault(_as_key(step), {})
        node[_as_key(path[-1])] = value
    return root


def _mapped(change: Callable[[Any], Any], node: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    """Returns the new subtree. `done` holds, by id, each node that has been met and what became of it."""
    if isinstance(node, ATOMS):
        return node
    if id(node) not in done:
        done[id(node)] = node, node  # Ends cycles, and keeps the id taken.
        children = _children(node)
        if children is None:
            new_node = change(node)
        else:
            new_node = _rebuild(node, {key: _mapped(change, child, done) for key, child in children.items()})
        done[id(node)] = node, new_node
    return done[id(node)][1]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a new tree with each leaf but the atoms changed. What appears twice is one object in the new tree too."""
    return _mapped(change, tree, {})


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Returns a new tree with each tensor changed."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)
