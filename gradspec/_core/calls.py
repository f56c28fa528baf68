"""The arguments of one call, and fresh copies of them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.copying import independent_copy
from gradspec._core.dtypes import at_precision
from gradspec._core.signatures import signature_of
from gradspec._core.tensors import copy_tensor, detached_copy

_FLAT = (Tensor, *trees.ATOMS)


@attrs.define(init=False, eq=False, on_setattr=attrs.setters.NO_OP)
class FunctionInput:
    """The arguments of one call.

    Args:
        *args: The positional ones. They may be specs or ranges, also inside containers.
        **kwargs: The keywords.

    Examples:
        >>> call = FunctionInput(3, 4, bias=False)
        >>> call.args, call.kwargs
        ((3, 4), {'bias': False})
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


def _is_flat(call: FunctionInput) -> bool:
    """Whether each argument is a tensor, a number, a text or a flag. Most calls are, and need no walk of a tree."""
    return all(isinstance(value, _FLAT) for value in (*call.args, *call.kwargs.values()))


def call_tensors(call: FunctionInput) -> list[Tensor]:
    """Returns each tensor of the call once, in order. The weights of a layer among the arguments do not count."""
    return trees.tensors((*call.args, *call.kwargs.values()))


def _copy_if_possible(value: Any) -> Any:
    """Returns a deep copy, or the value itself if its class refuses to be copied."""
    try:
        return independent_copy(value)
    except Exception:
        return value


def map_call(change: Callable[[Tensor], Tensor], call: FunctionInput) -> FunctionInput:
    """Returns a call with each tensor changed and every other mutable argument, such as a cache or a layer, copied."""

    def change_or_copy(leaf: Any) -> Any:
        return change(leaf) if isinstance(leaf, Tensor) else _copy_if_possible(leaf)

    if not _is_flat(call):
        return map_arguments(change_or_copy, call)
    # By id, so that a tensor that is passed twice is still one tensor.
    tensors = {id(value): value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)}
    changed = {key: change(tensor) for key, tensor in tensors.items()}
    args = [changed.get(id(value), value) for value in call.args]
    kwargs = {name: changed.get(id(value), value) for name, value in call.kwargs.items()}
    return FunctionInput(*args, **kwargs)


def map_arguments(change: Callable[[Any], Any], call: FunctionInput) -> FunctionInput:
    """Returns a call with `change` applied to each leaf that is not a plain number, text or flag."""
    args, kwargs = trees.map_leaves(change, (call.args, call.kwargs))
    return FunctionInput(*args, **kwargs)


def with_tensors(call: FunctionInput, tensors: Iterable[Tensor]) -> FunctionInput:
    """Returns the call with these tensors instead of those that `call_tensors` lists."""
    replacements = dict(zip(map(id, call_tensors(call)), tensors, strict=True))
    return map_call(lambda given: replacements[id(given)], call)


def invoke(function: Callable[..., Any], call: FunctionInput) -> Any:
    """Calls the function with the call's arguments."""
    return function(*call.args, **call.kwargs)


def copy_call(call: FunctionInput) -> FunctionInput:
    """Returns a copy whose tensors are new leaves."""
    return map_call(copy_tensor, call)


def call_layers(call: FunctionInput) -> list[nn.Module]:
    """Returns the modules that are passed as arguments, also inside containers."""
    if _is_flat(call):
        return []
    return [leaf.value for leaf in trees.leaves((call.args, call.kwargs)) if isinstance(leaf.value, nn.Module)]


def convert_layers(call: FunctionInput, place: torch.device | None, dtype: torch.dtype | None) -> FunctionInput:
    """Moves and casts the layers among the arguments in place, as far as asked, and returns the call."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device=place, dtype=at_precision(tensor.dtype, dtype or tensor.dtype))

    for layer in call_layers(call):
        layer._apply(convert)  # Unlike `to`, this keeps real tensors real and complex ones complex.
    return call


def sent_to(place: torch.device, call: FunctionInput, dtype: torch.dtype | None = None) -> FunctionInput:
    """Returns a copy of the call whose tensors are leaves on that device, at the width of `dtype` if one is given."""

    def send(tensor: Tensor) -> Tensor:
        cast = detached_copy(tensor, dtype and at_precision(tensor.dtype, dtype))
        return cast.to(place).requires_grad_(tensor.requires_grad)

    return convert_layers(map_call(send, call), place, dtype)


@functools.lru_cache(maxsize=512)
def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of the parameters that can be given by position. A function with no signature has none."""
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(parameter.name for parameter in parameters if parameter.kind in kinds)


def argument_names(function: Callable[..., Any], call: FunctionInput) -> list[str]:
    """Returns a name for each positional argument, and then for each keyword argument."""
    unbound = getattr(function, "__func__", function)
    known = _positional_names(unbound) if inspect.isfunction(unbound) else ()
    if inspect.ismethod(function):
        known = known[1:]
    names = list(known[: len(call.args)])
    names += [f"args[{position}]" for position in range(len(names), len(call.args))]
    return names + list(call.kwargs)


def _named_leaves(function: Callable[..., Any], call: FunctionInput, kind: type) -> dict[str, Any]:
    """Returns each leaf of that type once, under the name of its argument and its path in that."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in zip(argument_names(function, call), (*call.args, *call.kwargs.values()), strict=True):
        for leaf in trees.leaves(value, name):
            if isinstance(leaf.value, kind):
                found.setdefault(id(leaf.value), (leaf.label, leaf.value))
    return dict(found.values())


def named_tensors(function: Callable[..., Any], call: FunctionInput) -> dict[str, Tensor]:
    """Returns each tensor of the call once, under a name such as `extras['shift'][0]`."""
    return _named_leaves(function, call, Tensor)


def named_layer_parameters(function: Callable[..., Any], call: FunctionInput) -> dict[str, Tensor]:
    """Returns the parameters of the layers among the arguments, under names such as `layer.weight`."""
    found: dict[str, Tensor] = {}
    if not _is_flat(call):
        for name, layer in _named_leaves(function, call, nn.Module).items():
            found.update(layer.named_parameters(name))
    return found


def as_call(args: Any, kwargs: Mapping[str, Any] | None = None) -> FunctionInput:
    """Makes a call of a user's arguments. Anything but a plain tuple or list is a single argument."""
    if type(args) not in (tuple, list):
        args = (args,)
    call = FunctionInput(*args, **(kwargs or {}))
    trees.require_sane((call.args, call.kwargs))
    return call
