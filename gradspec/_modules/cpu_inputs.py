"""Arguments that stay on the CPU when a module runs on a device, as the lengths of a packed sequence must."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names
from gradspec._core.errors import UsageError, unknown
from gradspec._core.signatures import signature_of


def _back_to_cpu(names: Collection[str], module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A forward pre-hook that moves the named arguments to the CPU."""

    def placed(name: str, value: Any) -> Any:
        return trees.map_tensors(Tensor.cpu, value) if name in names else value

    positional = argument_names(module.forward, FunctionInput(*args))
    return tuple(map(placed, positional, args)), {name: placed(name, value) for name, value in kwargs.items()}


def keep_on_cpu(module: nn.Module, names: Collection[str], call: FunctionInput) -> None:
    """Makes the module get these arguments on the CPU. Raises a UsageError for a name that forward does not have."""
    known = [*signature_of(module.forward).parameters, *call.kwargs]
    for name in set(names) - set(known):
        raise UsageError(f"cpu_inputs: {unknown('argument', name, known)}")
    module.register_forward_pre_hook(functools.partial(_back_to_cpu, names), with_kwargs=True, prepend=True)
