"""`factory_kwargs`, `conversion`, `meta_init` and `meta_load`: a dtype or a device must reach every tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.registry import built_in, one_dtype
from gradspec._checks.state import saved_state
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, map_call
from gradspec._core.dtypes import at_precision, dtype_name, is_inexact, widest
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._harness.attributes import held, plain_tensors, registered_tensors, ties
from gradspec._harness.builder import is_lazy
from gradspec._harness.casting import cast_call, cast_module
from gradspec._harness.cloning import clone_module, copy_constructor_call
from gradspec._harness.observation import OUTPUT, Observation
from gradspec._harness.trial import Trial


def _require_each(tensors: dict[str, Tensor], setting: str, describe: Callable[[Tensor], str | None]) -> None:
    wrong = [f"{name!r} is {found}" for name, tensor in tensors.items() if (found := describe(tensor))]
    if wrong:
        raise CheckFailed(f"{setting}, {', '.join(wrong[:4])}{', ...' if wrong[4:] else ''}")


def _not_in(dtype: torch.dtype) -> Callable[[Tensor], str | None]:
    return lambda tensor: None if at_precision(tensor.dtype, dtype) == tensor.dtype else dtype_name(tensor.dtype)


def _not_on_meta(tensor: Tensor) -> str | None:
    return None if tensor.is_meta else f"on {tensor.device}"


def _converted_arguments(trial: Trial, change: Callable[[Any], Any]) -> FunctionInput:
    """Whoever asks for a dtype or a device also passes tensors and layers that have it."""
    call = copy_constructor_call(trial.sample.constructor_input)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter):
            return nn.Parameter(change(leaf.detach()), leaf.requires_grad)
        return change(leaf) if isinstance(leaf, (Tensor, nn.Module)) else leaf

    args, kwargs = trees.map_leaves(convert, (call.args, call.kwargs))
    return FunctionInput(*args, **kwargs)


def _to_meta(thing: Any) -> Any:
    return thing.to("meta")


@built_in(where="cpu", dtypes=one_dtype)
def check_factory_kwargs(trial: Trial) -> None:
    builder, reached = trial.builder, False
    if not builder.takes("dtype") and not builder.takes("device"):
        raise NotApplicable("the constructor takes neither device= nor dtype=")
    if builder.takes("dtype"):
        dtype = (
            torch.float64 if trial.dtype == torch.get_default_dtype() or not is_inexact(trial.dtype) else trial.dtype
        )
        call = _converted_arguments(
            trial, lambda x: cast_module(x, dtype) if isinstance(x, nn.Module) else x.to(at_precision(x.dtype, dtype))
        )
        with must_work(f"the constructor with dtype={dtype}"):
            tensors = registered_tensors(builder.construct(0, call, dtype=dtype))
        _require_each(tensors, f"with dtype={dtype}", _not_in(dtype))
        reached = bool(tensors)
    if builder.takes("device"):
        with must_work("the constructor with device='meta'"):
            tensors = registered_tensors(builder.construct(0, _converted_arguments(trial, _to_meta), device="meta"))
        _require_each(tensors, "with device='meta'", _not_on_meta)
        reached = reached or bool(tensors)
    if not reached:
        raise NotApplicable("the module has no parameter or buffer")


@contextlib.contextmanager
def _swapping(enabled: bool) -> Iterator[None]:
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(enabled)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


@contextlib.contextmanager
def _naming_plain_tensors(module: nn.Module, describe: Callable[[Tensor], str | None]) -> Iterator[None]:
    try:
        yield
    except CheckFailed as failure:
        if names := [name for name, tensor in plain_tensors(module).items() if describe(tensor)]:
            failure.add_line(f"left behind in plain attributes: {', '.join(names[:6])}; use register_buffer")
        raise


def _require_device_follows(trial: Trial, module: nn.Module) -> None:
    """A plain tensor is no fault if forward moves it, so this goes by behaviour."""
    with must_work(".to('meta')"):
        module.to("meta")
    _require_each(registered_tensors(module), "after .to('meta')", _not_on_meta)
    if all(tensor.dim() == 0 or tensor.is_meta for tensor in plain_tensors(module).values()):
        return
    call = map_call(lambda tensor: tensor.detach().to("meta"), trial.call)
    try:
        module(*call.args, **call.kwargs)
    except Exception as error:  # Any other exception is an operation that needs values.
        if "device" in str(error) and "cpu" in str(error) and "meta" in str(error):
            with within("after .to('meta')"), _naming_plain_tensors(module, _not_on_meta), must_work("forward"):
                raise


@built_in(where="cpu", dtypes=one_dtype)
def check_conversion(trial: Trial) -> None:
    original = trial.build()
    if (
        not registered_tensors(original)
        and not plain_tensors(original)
        and not any(isinstance(value, nn.Module) for _, value in held(original))
    ):
        raise NotApplicable("the module holds no tensor")
    dtype = torch.float32 if widest(trial.dtype) == trial.dtype else torch.float64
    method = "float" if dtype == torch.float32 else "double"
    expected = trial.observe(original, backward=False)
    real = not any(tensor.is_complex() for tensor in registered_tensors(original).values())
    for swap in (False, True):
        for name in (f".{method}()", f".to({dtype})") if real else (f".{method}()",):
            module = clone_module(original)
            with within(f"after {name}{' with swapped parameters' if swap else ''}"), _swapping(swap):
                tied = ties(module)
                with must_work("the conversion"):
                    module.to(dtype) if name.startswith(".to") else getattr(module, method)()
                floating = {key: each for key, each in registered_tensors(module).items() if each.is_floating_point()}
                _require_each(floating, "not every tensor followed", _not_in(dtype))
                if ties(module) != tied:
                    raise CheckFailed(f"{' and '.join(tied[0])} are no longer one parameter")
                with _naming_plain_tensors(module, _not_in(dtype)):
                    actual = trial.observe(cast_module(module, dtype), cast_call(trial.call, dtype), backward=False)
                _require_same_shapes(actual, expected)
    _require_device_follows(trial, original)


def _require_same_shapes(actual: Observation, expected: Observation) -> None:
    """How close the values are is for `precision` to judge."""
    for key, (label, before) in expected.of_kind(OUTPUT).items():
        after = actual.parts[key].value if key in actual.parts else None
        if isinstance(before, Tensor) and not (isinstance(after, Tensor) and after.shape == before.shape):
            raise CheckFailed(f"{label} is no longer a tensor of shape {tuple(before.shape)}")


def _emptied(trial: Trial) -> tuple[nn.Module, nn.Module]:
    """An ordinary instance, and one made on the meta device and then given memory that holds NaN."""
    if trial.builder.is_instance:
        raise NotApplicable("it needs a constructor, and there is only an instance")
    if is_lazy(trial.builder.build(materialize=False)):
        raise NotApplicable("a lazy module has no shapes before its first call")
    source, call = trial.build(), _converted_arguments(trial, _to_meta)
    complex_weights = {"dtype": trial.dtype} if trial.dtype.is_complex and trial.builder.takes("dtype") else {}
    with must_work("the constructor under torch.device('meta')"), torch.device("meta"):
        module = trial.builder.construct(0, call, **complex_weights)
    _require_each(registered_tensors(module), "under torch.device('meta')", _not_on_meta)
    with must_work("to_empty"):
        trial.builder.prepare(module.to_empty(device="cpu"))
    real = registered_tensors(source)
    for name, tensor in registered_tensors(module).items():
        if tensor.is_meta:
            raise CheckFailed(f"after to_empty, {name!r} is still on the meta device")
        dtype = real[name].dtype if name in real else tensor.dtype
        tensor.data = torch.full_like(tensor, torch.nan if is_inexact(dtype) else 0, dtype=dtype)
    return source, module


def _require_same_outputs(trial: Trial, module: nn.Module, source: nn.Module) -> None:
    expected = trial.observe(source, backward=False).only(OUTPUT)
    with _naming_plain_tensors(module, lambda tensor: "meta" if tensor.is_meta else None):
        trial.compare(trial.observe(module, backward=False), expected, ("from meta", "ordinary"))


@built_in(where="cpu", dtypes=one_dtype)
def check_meta_init(trial: Trial) -> None:
    source, module = _emptied(trial)
    values = registered_tensors(source)
    for name, tensor in registered_tensors(module).items():
        if name not in values or values[name].shape != tensor.shape:
            raise CheckFailed(f"made on the meta device, {name!r} has shape {tuple(tensor.shape)}, unlike otherwise")
        tensor.data = values[name].detach().clone()
    with within("made on the meta device, then given memory and values"):
        _require_same_outputs(trial, module, source)


@built_in(where="cpu", dtypes=one_dtype)
def check_meta_load(trial: Trial) -> None:
    source, module = _emptied(trial)
    with within("made on the meta device, then loaded"):
        state = saved_state(source)
        with must_work("load_state_dict"):
            module.load_state_dict(state)
        try:
            _require_same_outputs(trial, module, source)
        except CheckFailed as failure:
            if lost := [name for name in registered_tensors(module) if name not in state]:
                failure.add_line(f"not in the state_dict, so never filled: {', '.join(lost[:6])}")
            raise
