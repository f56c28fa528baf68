"""The arguments of one call, and fresh copies of them."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._core import trees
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


def call_tensors(call: FunctionInput) -> list[Tensor]:
    return trees.tensors((call.args, call.kwargs))


def _copy_if_possible(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # Locks and files cannot be copied; sharing them is the best there is.
        return value


def map_call(change: Callable[[Tensor], Tensor], call: FunctionInput) -> FunctionInput:
    """A call with each tensor changed and every other mutable argument, such as a cache, copied."""
    given = (*call.args, *call.kwargs.values())
    if all(isinstance(value, _FLAT) for value in given):  # The usual case.
        changed = {id(value): value for value in given if isinstance(value, Tensor)}
        changed = {key: change(tensor) for key, tensor in changed.items()}
        flat = {name: changed.get(id(value), value) for name, value in call.kwargs.items()}
        return FunctionInput(*[changed.get(id(value), value) for value in call.args], **flat)
    return map_arguments(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else _copy_if_possible(leaf), call)


def map_arguments(change: Callable[[Any], Any], call: FunctionInput) -> FunctionInput:
    """A call with `change` applied to each leaf that is not a plain number, text or flag."""
    args, kwargs = trees.map_leaves(change, (call.args, call.kwargs))
    return FunctionInput(*args, **kwargs)


def with_tensors(call: FunctionInput, tensors: Iterable[Tensor]) -> FunctionInput:
    """The call with these tensors in place of those that `call_tensors` lists."""
    chosen = dict(zip(map(id, call_tensors(call)), tensors, strict=True))
    return map_call(lambda given: chosen[id(given)], call)


def invoke(function: Callable[..., Any], call: FunctionInput) -> Any:
    return function(*call.args, **call.kwargs)


def copy_call(call: FunctionInput) -> FunctionInput:
    return map_call(copy_tensor, call)


def sent_to(place: torch.device, call: FunctionInput, dtype: torch.dtype | None = None) -> FunctionInput:
    """A copy of the call whose tensors are leaves on that device, at the width of `dtype` if one is given."""

    def send(tensor: Tensor) -> Tensor:
        cast = detached_copy(tensor, dtype and at_precision(tensor.dtype, dtype))
        return cast.to(place).requires_grad_(tensor.requires_grad)

    return map_call(send, call)


@functools.lru_cache(maxsize=512)
def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))


def argument_names(function: Callable[..., Any], call: FunctionInput) -> list[str]:
    """A name for each positional and then each keyword argument."""
    is_method = inspect.ismethod(function)
    plain = getattr(function, "__func__", function)
    known = _positional_names(plain)[is_method:] if inspect.isfunction(plain) else ()
    return [known[at] if at < len(known) else f"args[{at}]" for at in range(len(call.args))] + list(call.kwargs)


def named_tensors(function: Callable[..., Any], call: FunctionInput) -> dict[str, Tensor]:
    """Each tensor of the call once, under a name such as `extras['shift'][0]`."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, value in zip(argument_names(function, call), (*call.args, *call.kwargs.values()), strict=True):
        for leaf in trees.tensor_leaves(value, name):
            found.setdefault(id(leaf.value), (leaf.label, leaf.value))
    return dict(found.values())


def as_call(args: Any, kwargs: Mapping[str, Any] | None = None) -> FunctionInput:
    """Anything but a plain tuple or list is a single argument."""
    call = FunctionInput(*(args if type(args) in (tuple, list) else (args,)), **(kwargs or {}))
    trees.require_sane((call.args, call.kwargs))
    return call
