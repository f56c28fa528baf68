"""`factory_kwargs` and `conversion`: a dtype or a device must reach every tensor."""

from __future__ import annotations

import inspect
import itertools
import operator
import re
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
from gradspec._checks.shared.failures import failure_in
from gradspec._core.calls import invoke, map_call
from gradspec._core.dtypes import at_precision, dtype_name, epsilon, is_double, is_float8, is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, summarize, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import is_raised_aloud
from gradspec._engine import Trial
from gradspec._engine.locate import fails
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, NO_GRAD, Variant
from gradspec._modules.attributes import held, plain_tensors, registered_tensors, ties
from gradspec._modules.casting import CAST_METHODS, cast_call, cast_module
from gradspec._modules.constructors import constructor_parameters

# Annotations that allow a torch.dtype, and errors of code that expects a string or a NumPy type in its place.
_TORCH_DTYPE = re.compile(r"torch\.\w*dtype|(?<![.\w])(_?dtype|Dtype|DType|Any)\b")
_NOT_A_TORCH_DTYPE = re.compile(r"Cannot interpret 'torch\.|must be str|'torch\.dtype' object")


def _takes_torchs_argument(trial: Trial, name: str) -> bool:
    """Whether the constructor has an argument `dtype` or `device` that means what it does for torch's layers.

    A `dtype` may also be a name such as "fp8", a NumPy type, or the integer type that weights are quantised to.
    """
    parameters = constructor_parameters(trial.entry.module_cls)
    if name not in parameters:
        return False
    if name == "device":
        return True
    call = trial.sample.constructor_input
    given = dict(zip(parameters, call.args, strict=False)) | call.kwargs
    for value in (given.get(name), parameters[name].default):
        if value is not None and value is not inspect.Parameter.empty:
            return isinstance(value, torch.dtype) and is_inexact(value) and not is_float8(value)
    annotation = parameters[name].annotation
    return annotation is inspect.Parameter.empty or _TORCH_DTYPE.search(str(annotation)) is not None


def _rejects_torch_dtypes(error: BaseException | None) -> bool:
    """Whether the constructor raised on purpose, looked the dtype up by name, or passed it on to NumPy."""
    if error is None:
        return False
    return is_raised_aloud(error) or isinstance(error, KeyError) or _NOT_A_TORCH_DTYPE.search(str(error)) is not None


def _require_dtype_followed(trial: Trial) -> bool:
    """Constructs the module with another dtype than the default. Returns whether there was a tensor to look at."""
    is_telling = is_inexact(trial.dtype) and trial.dtype != torch.get_default_dtype()
    dtype = trial.dtype if is_telling else torch.float64

    def cast(thing: Tensor | nn.Module) -> Any:
        return cast_module(thing, dtype) if isinstance(thing, nn.Module) else thing.to(at_precision(thing.dtype, dtype))

    try:
        with must_work(f"the constructor with dtype={dtype}"):
            module = trial.constructor.construct(0, converted_arguments(trial, cast), dtype=dtype)
    except CheckFailed as failure:
        if not _rejects_torch_dtypes(failure.__cause__):
            raise
        reason = f"the constructor does not take dtype={dtype}: {summarize(failure.__cause__ or failure)}"
        trial.waive("dtype_rejected", reason, leaves_unchecked=True)
        return False
    tensors = registered_tensors(module)
    try:
        require_each(tensors, f"with dtype={dtype}", not_in(dtype))
    except CheckFailed as failure:
        # Scales and rotary frequencies are often kept in float32 on purpose. Then forward copes with the mix.
        followed = [tensor for tensor in tensors.values() if tensor.dtype == dtype]
        if followed and not _runs(trial, module.train(trial.training), dtype) and trial.attempt(IN_FLOAT64):
            raise
        trial.fail_unless_lenient(failure)
    return bool(tensors)


def _runs(trial: Trial, module: nn.Module, dtype: torch.dtype) -> bool:
    """Whether forward takes the sample in this dtype."""
    return not fails(trial, lambda trial: trial.observe(module, cast_call(trial.call, dtype), order=None))


def _require_device_followed(trial: Trial) -> bool:
    """Constructs the module on the meta device. Returns whether there was a tensor to look at."""
    try:
        with must_work("the constructor with device='meta'"):
            module = trial.constructor.construct(0, meta_arguments(trial), device="meta")
    except CheckFailed as failure:
        if "meta" not in str(failure.__cause__).lower():
            raise
        trial.fail_unless_lenient(failure)  # It reads values, which a real device would have.
        return False
    tensors = registered_tensors(module)
    try:
        require_each(tensors, "with device='meta'", not_on_meta)
    except CheckFailed as failure:
        # A scalar on the CPU mixes with tensors of any device. And if nothing follows, the argument is for other uses.
        is_split = {tensor.is_meta for tensor in tensors.values() if tensor.dim()} == {True, False}
        if is_split:
            raise
        trial.fail_unless_lenient(failure)
    return bool(tensors)


@register_check("factory_kwargs", group="contract", devices="cpu", dtypes="one", lacks=lacks_module)
def check_factory_kwargs(trial: Trial) -> None:
    """`device=` and `dtype=` of the constructor reach every parameter and buffer.

    A `dtype` that is not torch's, such as a string or a quantised type, is left alone. For a lenient entry it is a
    warning if a tensor stays behind and does no harm: a scalar on the CPU, or a dtype that forward copes with.

    Catches: a parameter that is made without them.

    Message:

        with dtype=torch.float64, 'scale' is float32

    Fix: Pass both to every tensor that the constructor makes.
    """
    requirements = {"dtype": _require_dtype_followed, "device": _require_device_followed}
    has_compared = [require(trial) for name, require in requirements.items() if _takes_torchs_argument(trial, name)]
    if not has_compared:
        raise NotApplicable("the constructor takes neither device= nor a torch dtype=")
    if not any(has_compared):
        raise NotApplicable("\n".join(trial.evidence.notes) or "the module has no parameter or buffer")
    trial.proved()


@contextmanager
def _swapping(enabled: bool) -> Iterator[None]:
    """Inside, conversions swap parameters in place of assigning to their `.data`, or do not."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(enabled)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def _require_device_follows(trial: Trial, module: nn.Module) -> None:
    """Moves the module to the meta device and calls it. A plain tensor may stay behind if forward moves it."""
    try:
        with must_work(".to('meta')"):
            module.to("meta")
    except CheckFailed as failure:
        if "meta tensor" not in str(failure.__cause__):
            raise
        reason = "no other device was tried: it reads values when it is moved, and the meta device has none"
        return trial.waive("no_meta_device", reason, leaves_unchecked=True)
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
    """Fails if an output has changed its shape. How close the values are is for `precision` to judge."""
    for key, (label, before) in expected.of_kind(OUTPUT).items():
        after = actual.parts[key].value if key in actual.parts else None
        if isinstance(before, Tensor) and not (isinstance(after, Tensor) and after.shape == before.shape):
            raise CheckFailed(
                f"{label} is no longer a tensor of shape {tuple(before.shape)}", kind=Kind.WRONG_STRUCTURE, tensor=label
            )


def _require_converts(module: nn.Module, convert: Callable[[nn.Module], object], dtype: torch.dtype) -> None:
    """Converts the module, and fails if a floating tensor keeps its dtype or shared parameters come apart."""
    tied = ties(module)
    with must_work("the conversion"):
        convert(module)
    floating = {
        name: tensor
        for name, tensor in registered_tensors(module).items()
        if tensor.is_floating_point() and is_inexact(tensor.dtype)
    }
    require_each(floating, "not every tensor followed", not_in(dtype))
    if ties(module) != tied:
        untied = [names for names in tied if names not in ties(module)] or tied
        raise failure_in([names[0] for names in untied], f"{' and '.join(untied[0])} are no longer one parameter")


def _conversions(module: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[nn.Module], object]]]:
    """Yields the name and the function of each way to convert the module to this dtype."""
    yield f".{CAST_METHODS[dtype]}()", operator.methodcaller(CAST_METHODS[dtype])
    if not any(tensor.is_complex() for tensor in registered_tensors(module).values()):
        yield f".to({dtype})", operator.methodcaller("to", dtype)


def _holds_tensors(module: nn.Module) -> bool:
    return bool(registered_tensors(module)) or any(isinstance(value, (Tensor, nn.Module)) for _, value in held(module))


def _target_dtype(trial: Trial) -> torch.dtype:
    """Returns the widest of the entry's other dtypes, or float32 or float64 if it has no other."""
    others = [dtype for dtype in trial.entry.dtypes if dtype in CAST_METHODS and dtype != trial.dtype.to_real()]
    return min(others, key=epsilon, default=torch.float32 if is_double(trial.dtype) else torch.float64)


def _runs_with_plain_tensors_cast(trial: Trial, module: nn.Module, dtype: torch.dtype) -> bool:
    """Casts the tensors in plain attributes too, and returns whether forward then runs."""
    for tensor in plain_tensors(module).values():
        tensor.data = tensor.data.to(at_precision(tensor.dtype, dtype))
    return _runs(trial, module, dtype)


def _require_runs_in(trial: Trial, module: nn.Module, dtype: torch.dtype, expected: Observation) -> None:
    """Fails if the converted module raises because of a tensor that was left behind, or changes a shape."""
    try:
        with naming_plain_tensors(module, not_in(dtype)):
            actual = trial.observe(cast_module(module, dtype), cast_call(trial.call, dtype), order=None)
    except CheckFailed:
        if _runs_with_plain_tensors_cast(trial, module, dtype):
            raise
        # That is for `forward` to report.
        trial.waive("dtype_rejected", f"converted, but not run: it refuses {dtype_name(dtype)}")
    else:
        _require_same_shapes(actual, expected)


def _require_cache_follows(trial: Trial, dtype: torch.dtype) -> None:
    """A module that has been called and then converted must run, wherever one that was converted first does."""
    call = cast_call(trial.call, dtype)

    def called_twice(is_converted_first: bool) -> Observation:
        module = cast_module(trial.build(), dtype) if is_converted_first else trial.build()
        trial.advance(module, NO_GRAD, Variant(call=call if is_converted_first else None))
        with naming_plain_tensors(module, not_in(dtype)):
            return trial.advance(cast_module(module, dtype), NO_GRAD, Variant(call=call))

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
    expected = trial.advance(used, FORWARD_ONLY)
    dtype = _target_dtype(trial)
    for swap, (name, convert) in itertools.product((False, True), _conversions(used, dtype)):
        module = trial.build()
        try:
            with within(f"after {name}{' with swapped parameters' if swap else ''}"), _swapping(swap):
                _require_converts(module, convert, dtype)
                _require_runs_in(trial, module, dtype, expected)
        except CheckFailed as failure:
            # Few modules are ever run in float64, or with torch's future way of swapping parameters.
            is_unusual = swap or (is_double(dtype) and failure.kind is Kind.EXCEPTION)
            if not is_unusual:
                raise
            if not swap:
                failure.cause = f"{trial.entry.name}: no float64"
            trial.fail_unless_lenient(failure)
            break
    _require_cache_follows(trial, dtype)
    if not _holds_tensors(used):
        raise NotApplicable("the module holds no tensor")
    _require_device_follows(trial, trial.build())
    trial.proved()
