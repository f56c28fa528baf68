"""Whether a dtype or a device has reached every tensor of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, map_arguments
from gradspec._core.dtypes import at_precision, dtype_name, is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, listed, must_work
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT
from gradspec._modules.attributes import is_lazy, plain_tensors, registered_tensors
from gradspec._modules.cloning import copy_constructor_call

#: Says what is wrong with a tensor, or returns None.
Objection = Callable[[Tensor], str | None]


def not_in(dtype: torch.dtype) -> Objection:
    return lambda tensor: None if at_precision(tensor.dtype, dtype) == tensor.dtype else dtype_name(tensor.dtype)


def not_on_meta(tensor: Tensor) -> str | None:
    return None if tensor.is_meta else f"on {tensor.device}"


def require_each(tensors: dict[str, Tensor], setting: str, objection: Objection) -> None:
    wrong = {name: found for name, tensor in tensors.items() if (found := objection(tensor))}
    if wrong:
        described = listed((f"{name!r} is {found}" for name, found in wrong.items()), 4)
        raise CheckFailed(f"{setting}, {described}", tensor=next(iter(wrong)))


@contextmanager
def naming_plain_tensors(module: nn.Module, objection: Objection) -> Iterator[None]:
    try:
        yield
    except CheckFailed as failure:
        if names := [name for name, tensor in plain_tensors(module).items() if objection(tensor)]:
            failure.details.append(f"left behind in plain attributes: {listed(names)}; use register_buffer")
        raise


def converted_arguments(trial: Trial, change: Callable[[Any], Any]) -> FunctionInput:
    """Whoever asks a constructor for a dtype or a device also passes tensors and layers that have it."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter):
            return nn.Parameter(change(leaf.detach()), leaf.requires_grad)
        return change(leaf) if isinstance(leaf, (Tensor, nn.Module)) else leaf

    return map_arguments(convert, copy_constructor_call(trial.sample.constructor_input))


def meta_arguments(trial: Trial) -> FunctionInput:
    return converted_arguments(trial, lambda thing: thing.to("meta"))


def made_on_meta(trial: Trial) -> tuple[nn.Module, nn.Module]:
    """An instance made on the meta device and then given memory that holds NaN, and an ordinary one."""
    if trial.subject.constructor.is_instance:
        raise NotApplicable("it needs a constructor, and there is only an instance")
    if is_lazy(trial.subject.constructor.build(materialize=False)):
        raise NotApplicable("a lazy module has no shapes before its first call")
    ordinary = trial.build()
    call = meta_arguments(trial)
    complex_weights = (
        {"dtype": trial.dtype} if trial.dtype.is_complex and trial.subject.constructor.takes("dtype") else {}
    )
    with must_work("the constructor under torch.device('meta')"), torch.device("meta"):
        module = trial.subject.constructor.construct(0, call, **complex_weights)
    require_each(registered_tensors(module), "under torch.device('meta')", not_on_meta)
    with must_work("to_empty"):
        trial.subject.constructor.prepare(module.to_empty(device="cpu"))
    real = registered_tensors(ordinary)
    for name, tensor in registered_tensors(module).items():
        if tensor.is_meta:
            raise CheckFailed(f"after to_empty, {name!r} is still on the meta device", tensor=name)
        dtype = real[name].dtype if name in real else tensor.dtype
        tensor.data = torch.full_like(tensor, torch.nan if is_inexact(dtype) else 0, dtype=dtype)
    return module, ordinary


def require_works_from_meta(trial: Trial, module: nn.Module, ordinary: nn.Module) -> None:
    expected = trial.observe(ordinary, order=None).only(OUTPUT)
    with naming_plain_tensors(module, lambda tensor: "meta" if tensor.is_meta else None):
        trial.compare(trial.observe(module, order=None), expected, ("from meta", "ordinary"))
