"""What a module holds in plain attributes, out of sight of `parameters()` and `buffers()`."""

from __future__ import annotations

import io
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._core.copying import gradient_hooks as gradient_hooks
from gradspec._core.errors import must_work
from gradspec._core.tensors import same_values
from gradspec._core.trees import ATOMS, own_attributes

_BOOKKEEPING = frozenset(vars(nn.Module()))
_SHARED = (*ATOMS, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_DEPTH = 4


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, (list, tuple, deque)):
        return ((f"[{at}]", item) for at, item in enumerate(value))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    # A logger leads to every other logger and to open streams.
    if isinstance(value, (Tensor, nn.Module)) or type(value).__module__ == "logging":
        return ()
    return ((f".{key}", item) for key, item in own_attributes(value).items())


def held(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every object in a plain attribute of the module or its submodules, once, under its path."""
    seen: set[int] = set()

    def visit(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        seen.add(id(value))
        yield path, value
        for step, item in _parts(value) if depth else ():
            if not isinstance(item, _SHARED) and id(item) not in seen:
                yield from visit(path + step, item, depth - 1)

    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if name not in _BOOKKEEPING and not isinstance(value, _SHARED) and id(value) not in seen:
                yield from visit(f"{prefix}.{name}" if prefix else name, value, _DEPTH)


def parameters_and_buffers(module: nn.Module) -> list[Tensor]:
    """In one walk, and with no names made. A shared one may come twice."""
    tables = (table for owner in module.modules() for table in (owner._parameters, owner._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def device_types(module: nn.Module) -> set[str]:
    return {tensor.device.type for tensor in parameters_and_buffers(module)}


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, parameters_and_buffers(module)))


def registered_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under all their names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module).get(name, {}) for name in _HOOK_TABLES]


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    registered = set(map(id, registered_tensors(module).values()))
    return {path: value for path, value in held(module) if isinstance(value, Tensor) and id(value) not in registered}


def plain_values(module: nn.Module) -> dict[str, Any]:
    """Numbers, flags and texts in attributes."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, owner in module.named_modules()
        for name, value in vars(owner).items()
        if isinstance(value, ATOMS) and name not in _BOOKKEEPING
    }


def put_plain_values(module: nn.Module, values: dict[str, Any]) -> None:
    """Those that have been added since are removed."""
    for path in {**plain_values(module), **values}:
        owner, _, name = path.rpartition(".")
        if path in values:
            vars(module.get_submodule(owner))[name] = values[path]
        else:
            del vars(module.get_submodule(owner))[name]


def ties(module: nn.Module) -> list[list[str]]:
    """The groups of names that stand for one parameter."""
    groups: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def retie(module: nn.Module, groups: list[list[str]]) -> bool:
    """Makes each group of names one parameter again. Returns whether any was not."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    changed = False
    for first, *others in filter(None, ([name for name in names if name in parameters] for names in groups)):
        for name in others:
            if parameters[name] is not parameters[first]:
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, parameters[first])
                changed = True
    return changed


def copied_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach().clone() for name, each in registered_tensors(module).items()}


def changed_state(module: nn.Module, before: dict[str, Tensor]) -> list[str]:
    """The parameters and buffers that differ from an earlier `copied_state`."""
    now = registered_tensors(module)
    return [name for name, value in before.items() if name in now and not same_values(value, now[name].detach())]


def stored_state(module: nn.Module) -> Any:
    """The state_dict, saved and loaded as a checkpoint is."""
    with must_work("saving the state_dict"):
        torch.save(module.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def tensor_places(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, with one name for each place. `functional_call` corrupts a layer that it swaps twice."""
    places: dict[str, Tensor] = {}
    for prefix, owner in module.named_modules():
        places.update(owner.named_parameters(prefix, recurse=False, remove_duplicate=False))
        places.update(owner.named_buffers(prefix, recurse=False, remove_duplicate=False))
    return places
