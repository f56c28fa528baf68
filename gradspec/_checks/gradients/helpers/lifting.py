"""Makes a module fit for finite differences: 64 bits throughout, and no weights that hide a gradient."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.draws import math_attention
from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._core import tolerances
from gradspec._core.calls import call_tensors
from gradspec._core.dtypes import dtype_name, is_inexact, widest
from gradspec._core.errors import CheckFailed, NotApplicable
from gradspec._core.rng import generator, signed_noise
from gradspec._core.tensors import as_real_vector, from_real_vector, is_plain, same_values
from gradspec._core.tolerances import largest_scale
from gradspec._harness.attributes import gradient_hooks
from gradspec._harness.casting import cast_call, cast_module
from gradspec._harness.module_function import GraphPass, ModuleFunction
from gradspec._harness.trial import Trial

_TINY_WEIGHT = 5e-3
_WAKING = 0.3


@contextlib.contextmanager
def _both(first: Callable[[], Any], second: Callable[[], Any]) -> Iterator[None]:
    with first(), second():
        yield


def _is_wide(tensors: Sequence[Tensor]) -> bool:
    return all(widest(tensor.dtype) == tensor.dtype for tensor in tensors)


def _started(
    trial: Trial, second_order: bool, wide: bool = True, forced: bool = False
) -> tuple[ModuleFunction, GraphPass]:
    module, call = trial.on_cpu.build(), trial.call
    if wide and (widest(trial.dtype) != trial.dtype or trial.builder.is_instance or not _is_wide(call_tensors(call))):
        module, call = cast_module(module, torch.float64), cast_call(call, torch.float64)
    function = ModuleFunction(trial, trial.move(module), call)
    if not function.variables:
        raise NotApplicable("no input or parameter requires grad")
    base: Callable[[], Any] = math_attention if second_order else contextlib.nullcontext
    if forced:  # It closes over narrow tensors, which no cast of the module reaches.
        base = functools.partial(_both, base, Widen)
    narrowing = FindNarrowing(torch.float64)
    function.context = (lambda: _both(base, lambda: narrowing)) if wide and not forced else base
    first = function.forward(function.values)
    function.context = base
    has_hooks = any(map(gradient_hooks, function.parameters.values()))
    function.steers_autograd = narrowing.steers_autograd or has_hooks or forced or not wide
    if not function.output_names:
        raise NotApplicable("no output is a floating tensor")
    if _wrote_to_parameters(function):
        trial.note("forward writes to its parameters; checked from the state after one call")
        function.start_from_here()
        first = function.forward(function.values)
    else:
        function.shares_parameters = True
    if narrowing.coarsest != torch.float64:
        function.context = lambda: _both(base, Widen)
        try:
            first = function.forward(function.values)
            where = ", ".join(list(narrowing.places)[:3]) or "its own tensors"
            trial.note(f"{dtype_name(narrowing.coarsest)} inside the module was lifted to float64, at {where}")
        except CheckFailed:
            function.context = base
            first = function.forward(function.values)
    return function, first


def _wrote_to_parameters(function: ModuleFunction) -> bool:
    if function.device.lazy:  # Projection them back would cost a compilation.
        return False
    pairs = zip(function.parameters.values(), function.values[len(function.inputs) :], strict=True)
    return not all(same_values(parameter.detach().cpu(), value) for parameter, value in pairs)


def lifted(trial: Trial, second_order: bool = False) -> tuple[ModuleFunction, GraphPass]:
    """The trial's module as a function, with its first pass. In 64 bits, unless it runs only in its own dtype."""
    if not is_inexact(trial.dtype):
        trial = attrs.evolve(trial, dtype=torch.float64)
    if torch.float64 not in trial.device.missing_dtypes:
        try:
            return _started(trial, second_order)
        except CheckFailed:
            if widest(trial.dtype) == trial.dtype:
                raise
        _started(trial, second_order, wide=False)  # A module that fails in its own dtype is at fault.
        with contextlib.suppress(CheckFailed):
            return _started(trial, second_order, forced=True)
    started = _started(trial, second_order, wide=False)
    trial.note(f"checked in {dtype_name(trial.dtype)}, since it does not run in float64")
    return started


def _is_bland(vector: Tensor) -> bool:
    """Zeros, ones and tiny values make wrong formulas agree with right ones."""
    head = vector[:256].tolist()
    if not head:
        return False
    constant = len(set(head)) == 1 and (len(head) > 1 or head[0] in (0.0, 1.0))
    return constant or math.hypot(*head) < _TINY_WEIGHT * len(head) ** 0.5 or 2 * head.count(0.0) >= len(head)


def bland_parameters(function: ModuleFunction) -> list[int]:
    return [
        at for at in range(len(function.inputs), len(function.values)) if _is_bland(as_real_vector(function.values[at]))
    ]


def woken(function: ModuleFunction, bland: list[int], source: torch.Generator) -> list[Tensor]:
    """The function's point with these parameters moved."""
    values = list(function.values)
    for at in bland:
        vector, fan_in = as_real_vector(values[at]), values[at][0].numel() if values[at].dim() > 1 else 1
        noise = signed_noise(vector.numel(), source).mul_(_WAKING / fan_in**0.5)
        values[at] = from_real_vector(vector + noise * vector.abs().clamp(min=1), values[at])
    return values


def is_in_domain(function: ModuleFunction, values: list[Tensor]) -> bool:
    try:
        return not any(output.isnan().any() for output in function.evaluate(values))
    except CheckFailed:
        return False


def saturation_residue(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> float:
    """A backward such as `1 - y * y` keeps the rounding of the outputs, however small its result is."""
    return tolerances.SATURATION_RESIDUE * largest_scale(outputs) / max(1.0, largest_scale(values))


def for_transforms(trial: Trial) -> tuple[ModuleFunction, list[Tensor], list[Tensor]]:
    """For forward mode and vmap: the function, the values of its variables, and its outputs."""
    function, _ = lifted(trial, second_order=True)
    if not all(map(is_plain, function.inputs.values())):
        raise NotApplicable("an input is sparse")
    values = woken(function, bland_parameters(function), generator(trial.seed, "wake"))
    values = values if is_in_domain(function, values) else function.values
    outputs = function.evaluate(values)
    if not any(output.numel() for output in outputs):
        raise NotApplicable("the outputs are empty")
    return function, values, outputs
