"""`factory_kwargs` and `conversion`: a dtype or a device must reach every tensor."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.contract.reach import (
    converted_arguments,
    meta_arguments,
    naming_plain_tensors,
    not_in,
    not_on_meta,
    require_each,
)
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._core.calls import invoke, map_call
from gradspec._core.dtypes import at_precision, dtype_name, epsilon, is_double, is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.locate import fails
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._modules.attributes import held, plain_tensors, registered_tensors, ties
from gradspec._modules.casting import CAST_METHODS, cast_call, cast_module


def _made_with_dtype(trial: Trial) -> dict[str, Tensor]:
    is_telling = is_inexact(trial.dtype) and trial.dtype != torch.get_default_dtype()
    dtype = trial.dtype if is_telling else torch.float64

    def cast(thing: Tensor | nn.Module) -> Any:
        return cast_module(thing, dtype) if isinstance(thing, nn.Module) else thing.to(at_precision(thing.dtype, dtype))

    call = converted_arguments(trial, cast)
    with must_work(f"the constructor with dtype={dtype}"):
        tensors = registered_tensors(trial.subject.constructor.construct(0, call, dtype=dtype))
    require_each(tensors, f"with dtype={dtype}", not_in(dtype))
    return tensors


def _made_with_device(trial: Trial) -> dict[str, Tensor]:
    with must_work("the constructor with device='meta'"):
        tensors = registered_tensors(trial.subject.constructor.construct(0, meta_arguments(trial), device="meta"))
    require_each(tensors, "with device='meta'", not_on_meta)
    return tensors


@register_check("factory_kwargs", group="contract", devices="cpu", dtypes="one", lacks=lacks_module)
def check_factory_kwargs(trial: Trial) -> None:
    """`device=` and `dtype=` of the constructor reach every parameter and buffer.

    Catches: a parameter that is made without them.

    Message:

        with dtype=torch.float64, 'scale' is float32

    Fix: Pass both to every tensor that the constructor makes.
    """
    ways = {"dtype": _made_with_dtype, "device": _made_with_device}
    made = [make(trial) for option, make in ways.items() if trial.subject.constructor.takes(option)]
    if not made:
        raise NotApplicable("the constructor takes neither device= nor dtype=")
    if not any(made):
        raise NotApplicable("the module has no parameter or buffer")
    trial.proved()


@contextmanager
def _swapping(enabled: bool) -> Iterator[None]:
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(enabled)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def _require_device_follows(trial: Trial, module: nn.Module) -> None:
    """A plain tensor is no fault if forward moves it, so this goes by behaviour."""
    try:
        with must_work(".to('meta')"):
            module.to("meta")
    except CheckFailed as failure:
        if "meta tensor" not in str(failure.__cause__):
            raise
        return trial.note("no other device was tried: it reads values when it is moved, and the meta device has none")
    require_each(registered_tensors(module), "after .to('meta')", not_on_meta)
    if all(tensor.dim() == 0 or tensor.is_meta for tensor in plain_tensors(module).values()):
        return
    try:
        invoke(module, map_call(lambda tensor: tensor.detach().to("meta"), trial.call))
    except Exception as error:  # Any other exception is an operation that needs values.
        if all(word in str(error) for word in ("device", "cpu", "meta")):
            with within("after .to('meta')"), naming_plain_tensors(module, not_on_meta), must_work("forward"):
                raise


def _require_same_shapes(actual: Observation, expected: Observation) -> None:
    """How close the values are is for `precision` to judge."""
    for key, (label, before) in expected.of_kind(OUTPUT).items():
        after = actual.parts[key].value if key in actual.parts else None
        if isinstance(before, Tensor) and not (isinstance(after, Tensor) and after.shape == before.shape):
            raise CheckFailed(
                f"{label} is no longer a tensor of shape {tuple(before.shape)}", kind=Kind.WRONG_STRUCTURE, tensor=label
            )


def _require_converts(module: nn.Module, convert: Callable[[nn.Module], object], dtype: torch.dtype) -> None:
    tied = ties(module)
    with must_work("the conversion"):
        convert(module)
    floating = {
        name: each
        for name, each in registered_tensors(module).items()
        if each.is_floating_point() and is_inexact(each.dtype)
    }
    require_each(floating, "not every tensor followed", not_in(dtype))
    if ties(module) != tied:
        raise CheckFailed(f"{' and '.join(tied[0])} are no longer one parameter", tensor=tied[0][0])


def _conversions(module: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[nn.Module], object]]]:
    yield f".{CAST_METHODS[dtype]}()", operator.methodcaller(CAST_METHODS[dtype])
    if not any(tensor.is_complex() for tensor in registered_tensors(module).values()):
        yield f".to({dtype})", operator.methodcaller("to", dtype)


def _holds_tensors(module: nn.Module) -> bool:
    return bool(registered_tensors(module)) or any(isinstance(each, (Tensor, nn.Module)) for _, each in held(module))


def _target_dtype(trial: Trial) -> torch.dtype:
    """Another dtype of the entry's, the widest first. If it has no other, the nearest."""
    others = [each for each in trial.entry.dtypes if each in CAST_METHODS and each != trial.dtype.to_real()]
    return min(others, key=epsilon, default=torch.float32 if is_double(trial.dtype) else torch.float64)


def _runs_with_plain_tensors_cast(trial: Trial, module: nn.Module, dtype: torch.dtype) -> bool:
    for tensor in plain_tensors(module).values():
        tensor.data = tensor.data.to(at_precision(tensor.dtype, dtype))
    return not fails(trial, lambda trial: trial.observe(module, cast_call(trial.call, dtype), order=None))


def _require_runs_in(trial: Trial, module: nn.Module, dtype: torch.dtype, expected: Observation) -> None:
    try:
        with naming_plain_tensors(module, not_in(dtype)):
            actual = trial.observe(cast_module(module, dtype), cast_call(trial.call, dtype), order=None)
    except CheckFailed:
        if _runs_with_plain_tensors_cast(trial, module, dtype):
            raise
        trial.note(f"converted, but not run: it refuses {dtype_name(dtype)}")  # That is for `forward` to report.
    else:
        _require_same_shapes(actual, expected)


def _require_cache_follows(trial: Trial, dtype: torch.dtype) -> None:
    """A module that has been called and then converted must run, wherever one that was converted first does."""
    call = cast_call(trial.call, dtype)

    def called_twice(is_converted_first: bool) -> Observation:
        module = cast_module(trial.build(), dtype) if is_converted_first else trial.build()
        trial.observe(module, call if is_converted_first else None, order=0, keep_state=True)
        with naming_plain_tensors(module, not_in(dtype)):
            return trial.observe(cast_module(module, dtype), call, order=0, keep_state=True)

    try:
        with within(f"after a call and then .{CAST_METHODS[dtype]}()"):
            called_twice(False)
    except CheckFailed:
        if not fails(trial, lambda _: called_twice(True)):
            raise


@register_check("conversion", group="contract", devices="cpu", dtypes="one", lacks=lacks_module)
def check_conversion(trial: Trial) -> None:
    """`.to()` and `.double()` reach every tensor that forward needs, and keep shared parameters shared.

    It converts only to dtypes that the entry has, with and without swapped parameters, and also after a call.

    Catches: a constant matrix in a plain attribute.

    Message:

        after .double(): forward raised RuntimeError: expected m1 and m2 to have the same dtype, but got: double !=
        float

    Fix: Use `register_buffer`, with `persistent=False` if it should not be saved. A buffer follows `.bfloat16()` too,
    so compute in forward what must stay in float32, such as rotary frequencies.
    """
    used = trial.build()
    expected = trial.observe(used, order=None, keep_state=True)
    dtype = _target_dtype(trial)
    for swap, (name, convert) in itertools.product((False, True), _conversions(used, dtype)):
        module = trial.build()
        with within(f"after {name}{' with swapped parameters' if swap else ''}"), _swapping(swap):
            _require_converts(module, convert, dtype)
            _require_runs_in(trial, module, dtype, expected)
    _require_cache_follows(trial, dtype)
    if not _holds_tensors(used):
        raise NotApplicable("the module holds no tensor")
    _require_device_follows(trial, trial.build())
    trial.proved()
