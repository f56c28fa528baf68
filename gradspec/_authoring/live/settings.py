"""Finds what a program changed on a module after building it, as in `block.fused = True`."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.anonymous import AnonymousWriter
from gradspec._authoring.construction import is_simple
from gradspec._authoring.source import Inexpressible, Source
from gradspec._modules.attributes import hook_tables

_BOOKKEEPING = frozenset(vars(nn.Module()))
# A longer list is a table or a history, and no setting.
_LONGEST_SETTING = 16


@attrs.frozen
class Settings:
    """What decides which code a module runs, other than its inputs. All keys are paths from the module."""

    #: The source of each flag, number, text and function, or None if it has none.
    values: dict[str, Source | None] = attrs.Factory(dict)
    #: The class of each submodule, the shape of each weight, and the hooks.
    structure: dict[str, str] = attrs.Factory(dict)


def switches(module: nn.Module) -> tuple[Any, ...]:
    """Return the module's own flags and texts. This is cheap enough to do on every call."""
    return tuple(value for name, value in vars(module).items() if type(value) in (bool, str) and name != "training")


def _attributes_of(owner: nn.Module) -> dict[str, Any]:
    """Return the instance's attributes, and the constants of its classes, which a program may also assign."""
    attributes: dict[str, Any] = {}
    for base in reversed(type(owner).__mro__):
        if base is not object and not base.__module__.startswith("torch."):
            constants = vars(base).items()
            attributes |= {name: value for name, value in constants if name[:2] != "__" and is_simple(value)}
    return attributes | {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def _source_of(name: str, value: Any) -> Source | None:
    with contextlib.suppress(Inexpressible):
        return AnonymousWriter().argument(name, value)
    return None


def settings_of(module: nn.Module) -> Settings:
    """Return the present settings of the module and its submodules."""
    settings = Settings()
    for prefix, owner in module.named_modules():
        tensors = [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]
        shapes = {name: str(tuple(tensor.shape)) for name, tensor in tensors if not nn.parameter.is_lazy(tensor)}
        if prefix:
            settings.structure[prefix] = f"{type(owner).__name__} {shapes}"
        else:
            settings.structure.update(shapes)
        if any(hook_tables(owner)):
            settings.structure[f"the hooks of {prefix or 'the module'}"] = "some"
        for name, value in _attributes_of(owner).items():
            is_long = isinstance(value, (list, tuple)) and len(value) > _LONGEST_SETTING
            if (is_simple(value) and not is_long) or inspect.isroutine(value) or name == "forward":
                settings.values[f"{prefix}.{name}".lstrip(".")] = _source_of(name, value)
    return settings


def changed_by_program(recorded: dict[str, Any], as_built: dict[str, Any], after_forward: dict[str, Any]) -> list[str]:
    """Return the keys at which a recorded module differs from a new one, unless `forward` changes them itself."""
    missing = object()
    return [
        key
        for key in recorded | as_built
        if recorded.get(key, missing) != as_built.get(key, missing) == after_forward.get(key, missing)
    ]
