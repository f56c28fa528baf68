"""Whether a dtype or a device has reached every tensor of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.shared.failures import failure_in
from gradspec._core.calls import FunctionInput, map_arguments
from gradspec._core.dtypes import at_precision, dtype_name
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.refusals import may_decline
from gradspec._engine import Trial
from gradspec._modules.attributes import plain_tensors
from gradspec._modules.cloning import copy_constructor_call

#: Says what is wrong with a tensor, or returns None.
Objection = Callable[[Tensor], str | None]


def not_in(dtype: torch.dtype) -> Objection:
    return lambda tensor: None if at_precision(tensor.dtype, dtype) == tensor.dtype else dtype_name(tensor.dtype)


def not_on_meta(tensor: Tensor) -> str | None:
    return None if tensor.is_meta else f"on {tensor.device}"


def require_each(tensors: dict[str, Tensor], setting: str, objection: Objection) -> None:
    """Fails if there is an objection to any of the tensors. `setting` starts the message."""
    wrong = {name: found for name, tensor in tensors.items() if (found := objection(tensor))}
    if wrong:
        described = listed((f"{name!r} is {found}" for name, found in wrong.items()), 4)
        raise failure_in(list(wrong), f"{setting}, {described}")


@contextmanager
def naming_plain_tensors(module: nn.Module, objection: Objection) -> Iterator[None]:
    """Adds to a failure the tensors in plain attributes to which there is an objection."""
    try:
        yield
    except CheckFailed as failure:
        if names := [name for name, tensor in plain_tensors(module).items() if objection(tensor)]:
            failure.details.append(f"left behind in plain attributes: {listed(names)}")
            failure.details.append("use register_buffer, or compute it in forward if it must not be narrowed by a cast")
        raise


def converted_arguments(trial: Trial, change: Callable[[Any], Any]) -> FunctionInput:
    """Returns the constructor's arguments with tensors and layers changed, as a caller would pass them."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter):
            return nn.Parameter(change(leaf.detach()), leaf.requires_grad)
        return change(leaf) if isinstance(leaf, (Tensor, nn.Module)) else leaf

    return map_arguments(convert, copy_constructor_call(trial.sample.constructor_input))


def meta_arguments(trial: Trial) -> FunctionInput:
    with may_decline("moving its arguments to the meta device"):
        return converted_arguments(trial, lambda thing: thing.to("meta"))
