"""What a module holds: its registered tensors, and what plain attributes keep out of sight of `parameters()`."""

from __future__ import annotations

import io
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._core.errors import must_work
from gradspec._core.tensors import same_values
from gradspec._core.trees import ATOMS, own_attributes

#: The attributes that every nn.Module has.
_BOOKKEEPING = frozenset(vars(nn.Module()))
#: What holds no state of the module's.
_STATELESS = (*ATOMS, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Deep enough for a tensor in a list in a dict in a cache object. Further down lies the rest of the program.
_DEPTH = 4


def _joined(prefix: str, name: str) -> str:
    """Returns the path of an attribute of the submodule at `prefix`."""
    return f"{prefix}.{name}" if prefix else name


def _contents(value: Any) -> Iterable[tuple[str, Any]]:
    """Returns what an object holds, each item with the Python that gets it, such as `[0]` or `.cache`."""
    if isinstance(value, (list, tuple, deque)):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    # A logger leads to every other logger and to open streams.
    if isinstance(value, (Tensor, nn.Module)) or type(value).__module__ == "logging":
        return ()
    return ((f".{name}", item) for name, item in own_attributes(value).items())


def _objects_below(path: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields the object and, down to that depth, those in it whose ids are not in `seen`."""
    seen.add(id(value))
    yield path, value
    if depth:
        for accessor, item in _contents(value):
            if not isinstance(item, _STATELESS) and id(item) not in seen:
                yield from _objects_below(path + accessor, item, depth - 1, seen)


def held(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields every object in a plain attribute of the module or its submodules, once, with its path."""
    seen: set[int] = set()
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if name not in _BOOKKEEPING and not isinstance(value, _STATELESS) and id(value) not in seen:
                yield from _objects_below(_joined(prefix, name), value, _DEPTH, seen)


def parameters_and_buffers(module: nn.Module) -> list[Tensor]:
    """Returns them in one walk that makes no names. A shared one may come twice."""
    found: list[Tensor | None] = []
    for owner in module.modules():
        found += owner._parameters.values()
        found += owner._buffers.values()
    return [tensor for tensor in found if tensor is not None]


def device_types(module: nn.Module) -> set[str]:
    """Returns the types of the devices that hold the module's parameters and buffers."""
    return {tensor.device.type for tensor in parameters_and_buffers(module)}


def is_lazy(module: nn.Module) -> bool:
    """Whether some parameter or buffer gets its shape only at the first call."""
    return any(map(nn.parameter.is_lazy, parameters_and_buffers(module)))


def registered_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers under all their names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def tensor_places(module: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers with one name for each slot that holds one.

    A layer that is used twice has two names for one slot, and `functional_call` corrupts a layer that it swaps twice.
    """
    places: dict[str, Tensor] = {}
    for prefix, owner in module.named_modules():
        places.update(owner.named_parameters(prefix, recurse=False, remove_duplicate=False))
        places.update(owner.named_buffers(prefix, recurse=False, remove_duplicate=False))
    return places


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the dicts that hold this module's own forward and backward hooks."""
    return [vars(module).get(name, {}) for name in _HOOK_TABLES]


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that are neither parameters nor buffers, by path."""
    registered = set(map(id, parameters_and_buffers(module)))
    return {path: value for path, value in held(module) if isinstance(value, Tensor) and id(value) not in registered}


def plain_values(module: nn.Module) -> dict[str, Any]:
    """Returns the numbers, flags and texts in the attributes of the module and its submodules, by path."""
    values = {}
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if isinstance(value, ATOMS) and name not in _BOOKKEEPING:
                values[_joined(prefix, name)] = value
    return values


def put_plain_values(module: nn.Module, values: dict[str, Any]) -> None:
    """Puts back what `plain_values` returned, and removes the values that have been added since."""
    for path in {**plain_values(module), **values}:
        prefix, _, name = path.rpartition(".")
        attributes = vars(module.get_submodule(prefix))
        if path in values:
            attributes[name] = values[path]
        else:
            del attributes[name]


def ties(module: nn.Module) -> list[list[str]]:
    """Returns the groups of names that stand for one parameter."""
    groups: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def retie(module: nn.Module, groups: list[list[str]]) -> bool:
    """Makes each group of names one parameter again. Returns whether any was not."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    has_changed = False
    for group in groups:
        names = [name for name in group if name in parameters]
        for name in names[1:]:
            if parameters[name] is not parameters[names[0]]:
                prefix, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(prefix), attribute, parameters[names[0]])
                has_changed = True
    return has_changed


def copied_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns copies of the parameters and buffers by name."""
    return {name: tensor.detach().clone() for name, tensor in registered_tensors(module).items()}


def changed_state(module: nn.Module, before: dict[str, Tensor]) -> list[str]:
    """Returns the names of the parameters and buffers that differ from an earlier `copied_state`."""
    now = registered_tensors(module)
    return [name for name, value in before.items() if name in now and not same_values(value, now[name].detach())]


def stored_state(module: nn.Module) -> Any:
    """Returns the state_dict after saving and loading it, as a checkpoint is."""
    file = io.BytesIO()
    with must_work("saving the state_dict"):
        torch.save(module.state_dict(), file)
        file.seek(0)
        return torch.load(file, weights_only=False)
