"""For each check, the ways in which a script may show its fault. The shortest come first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch

from gradspec._authoring.repro import templates
from gradspec._authoring.source import Writer, text
from gradspec._backends.operator_trace import TraceOperators
from gradspec._checks.jit.custom_compilers import REGISTERED_COMPILERS
from gradspec._checks.registry import Check
from gradspec._checks.shared.axes import batch_axis, varying_axes
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.variants.axes import resized_apart
from gradspec._engine.variants.variant import FORWARD_ONLY, under

_WARM_UP = 3
_BOUND = 8
_DYNAMIC_SIZES = (7, 11, 2, 10, 13)
_GRADCHECK_OPTIONS = {
    "grad": "",
    "gradgrad": "",
    "forward_ad": ", check_forward_ad=True, check_backward_ad=False, check_undefined_grad=False",
    "vmap": ", check_batched_grad=True",
}


@attrs.frozen
class Recipe:
    """`ending` gets the writer, to import what it names."""

    calls: Sequence[FunctionInput]
    ending: Callable[[Writer], str]


def _tolerances(dtype: torch.dtype) -> str:
    """Well above rounding, so that the script ends with 0 once the fault is gone."""
    size = f"{torch.finfo(dtype).eps ** 0.5:.0e}"
    return f"rtol={size}, atol={size}"


def _fixed(calls: Sequence[FunctionInput], template: str, **fields: object) -> Recipe:
    return Recipe(calls, lambda _: template.format(**fields))


def _computes_below_float64(trial: Trial) -> bool:
    trace = TraceOperators()
    with contextlib.suppress(CheckFailed):
        trial.on_cpu.step(FORWARD_ONLY, under(lambda: trace))
    dtypes = {each.dtype for step in trace.steps for each in call_tensors(step.call) if each.requires_grad or each.ndim}
    return any(is_inexact(dtype) and torch.finfo(dtype).bits < 64 for dtype in dtypes)


def _gradient_recipes(check: str, trial: Trial) -> Iterator[Recipe]:
    function = "gradgradcheck" if check == "gradgrad" else "gradcheck"
    is_coarse = _computes_below_float64(trial)
    for accuracy in ["eps=1e-3, atol=1e-2, rtol=1e-2"] if is_coarse else ["atol=1e-5", "atol=1e-7, rtol=1e-6"]:
        for template in (templates.GRADCHECK, templates.GRADCHECK_ONE_AT_A_TIME):
            yield _fixed([trial.call], template, function=function, options=accuracy + _GRADCHECK_OPTIONS[check])
    if check == "forward_ad":
        yield _fixed([trial.call], templates.FORWARD_MODE_TWICE, tolerances=_tolerances(trial.dtype))
    if check == "vmap":
        yield _fixed([trial.call], templates.VMAP, tolerances=_tolerances(trial.dtype))


def _resized_calls(trial: Trial) -> list[FunctionInput]:
    axes = varying_axes(trial)
    return [resized_apart(trial.call, axes, size) for size in _DYNAMIC_SIZES] if axes else []


def _conversion(check: str, trial: Trial, writer: Writer, call: FunctionInput, is_dynamic: bool) -> str:
    if check == "jit_trace" and call.kwargs:
        return templates.TRACE_WITH_KEYWORDS
    if check in templates.CONVERSIONS:
        return templates.CONVERSIONS[check].format(shapes=templates.DYNAMIC_SHAPES if is_dynamic else "")
    if (compiler := REGISTERED_COMPILERS.get(check)) is None:
        return f'run = module.to("{trial.case.place}")'
    if compiler.capture is not None:
        return f"run = {writer.named(compiler.capture)}(module, args, kwargs)"
    return f"run = torch.compile(module, backend={text(writer.value(compiler.backend))})"


def _device_argument(trial: Trial) -> str:
    return "" if trial.device.name == "cpu" else f', "{trial.case.place}"'


def _side_by_side(trial: Trial, conversion: str, order: int) -> str:
    if trial.device.name != "cpu" and "module.to(" not in conversion:
        conversion = f'module.to("{trial.case.place}")\n{conversion}'
    return templates.SIDE_BY_SIDE.format(
        observe=templates.OBSERVE[order],
        conversion=conversion,
        device=_device_argument(trial),
        tolerances=_tolerances(trial.dtype),
    )


def side_by_side_recipe(
    check: str, trial: Trial, calls: Sequence[FunctionInput], order: int, is_dynamic: bool = False
) -> Recipe:
    def ending(writer: Writer) -> str:
        return _side_by_side(trial, _conversion(check, trial, writer, calls[0], is_dynamic), order)

    return Recipe(calls, ending)


def _device_compiler_recipe(trial: Trial, order: int) -> Recipe:
    conversion = f'run = torch.compile(module, backend="{trial.device.compile_backend}")'
    return Recipe([trial.call], lambda _: _side_by_side(trial, conversion, order))


def _recompilation_recipe(check: str, trial: Trial) -> Recipe:
    fields: dict[str, object] = {"observe": templates.OBSERVE[1], "device": _device_argument(trial)}
    if check == "dynamic_shapes":
        conversion = templates.CONVERSIONS[check]
        fields |= {"move": "", "conversion": conversion, "count": templates.DYNAMO_COMPILATIONS, "warm_up": 2}
        return _fixed(_resized_calls(trial), templates.RECOMPILATION, **fields)
    fields |= {
        "move": '.to("xla")',
        "conversion": "run = module",
        "count": templates.XLA_COMPILATIONS,
        "warm_up": _WARM_UP,
    }
    return _fixed([trial.other_call(draw) for draw in range(2 * _WARM_UP + 2)], templates.RECOMPILATION, **fields)


def _bounded_shapes_recipe(trial: Trial) -> Recipe:
    axis, _ = batch_axis(trial)
    fields = {"bound": _BOUND, "axis": trial.entry.batch_dim, "count": templates.XLA_COMPILATIONS}
    return _fixed(
        [axis.resized(trial.call, _BOUND)], templates.BOUNDED_SHAPES, tolerances=_tolerances(trial.dtype), **fields
    )


def has_recipes(check: Check) -> bool:
    return check.group in ("gradients", "device") or check.name in (*templates.CONVERSIONS, *REGISTERED_COMPILERS)


def highest_order(check: str) -> int:
    if check in REGISTERED_COMPILERS:
        return int(REGISTERED_COMPILERS[check].has_gradients)
    return 2 if check == "gradgrad" else 1


def recipes_for(check: str, trial: Trial, kind: Kind) -> Iterator[Recipe]:
    if check == "bounded_shapes":
        yield _bounded_shapes_recipe(trial)
    elif kind is Kind.RECOMPILATION:
        yield _recompilation_recipe(check, trial)
    elif check in _GRADCHECK_OPTIONS:
        if trial.device.name != "cpu":
            yield side_by_side_recipe(check, trial, [trial.call], highest_order(check))
        yield from _gradient_recipes(check, trial)
    else:
        order = highest_order(check)
        if check == "replicas":
            trial = trial.on(trial.device, 1)
        yield side_by_side_recipe(check, trial, [trial.call], order)
        yield side_by_side_recipe(check, trial, [trial.other_call(draw) for draw in (0, 0, 0, 1, 2, 3)], order)
        if order:
            yield side_by_side_recipe(check, trial, [trial.call], 0)
        if check == "device_parity" and trial.device.compile_backend:
            yield _device_compiler_recipe(trial, order)
        if resized := _resized_calls(trial):
            yield side_by_side_recipe(check, trial, resized, order, is_dynamic=True)
        if check.startswith("jit_") or check in ("export", "device_parity"):
            yield side_by_side_recipe(check, trial, [trial.call] * 3, 2)
