"""The ways in which a script in plain torch may show a failure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradspec._authoring.repro import templates
from gradspec._backends.operator_trace import Program, TraceOperators
from gradspec._checks.jit.custom_compilers import REGISTERED_COMPILERS
from gradspec._checks.registry import Check
from gradspec._checks.shared.axes import batch_axis, varying_axes
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.faults import Kind
from gradspec._core.tensors import copy_tensor
from gradspec._engine import Trial
from gradspec._engine.variants.axes import resized_apart
from gradspec._engine.variants.variant import FORWARD_ONLY, under

# The number of rows from which a script for `bounded_shapes` selects.
_BOUND = 8
# Sizes for the axes that may vary. They exclude 0 and 1, for which torch.compile always specializes.
_DYNAMIC_SIZES = (7, 11, 2, 10, 13)
_GRADCHECK_OPTIONS = {
    "forward_ad": ", check_forward_ad=True, check_backward_ad=False, check_undefined_grad=False",
    "vmap": ", check_batched_grad=True",
}


class Recipe(NamedTuple):
    """What one script does."""

    calls: Sequence[FunctionInput]
    #: The code after the definitions of the module and the calls.
    ending: str
    #: Operators that stand in the module's place.
    program: Program | None = None


class Fault(NamedTuple):
    """The failure to reproduce."""

    headline: str
    kind: Kind | None
    #: If one operator shows the bug alone: its program, and the order of the derivative that is wrong.
    witness: Any = None
    #: Whether it fails only a strict run.
    is_warning: bool = False


def _tolerances(trial: Trial) -> str:
    """Return tolerances well above rounding, so that the script passes once the bug is fixed."""
    return "rtol={0:.0e}, atol={0:.0e}".format(torch.finfo(trial.dtype).eps ** 0.5)


def _side_by_side(trial: Trial, change: str, order: int = 1, loop: str = templates.SAME_RESULTS, **fields: Any) -> str:
    """Return an ending that compares the plain module with one that the code in `change` has altered."""
    loop = loop.format(tolerances=_tolerances(trial), **fields)
    return templates.SIDE_BY_SIDE.format(order=order, device=trial.case.place, change=change, loop=loop)


def _conversion(check: str, call: FunctionInput) -> str:
    """Return the code that compiles, traces or exports the module as the check does."""
    if check == "jit_trace" and call.kwargs:
        return templates.TRACE_WITH_KEYWORDS
    if check in templates.CONVERSIONS or check not in REGISTERED_COMPILERS:
        return templates.CONVERSIONS.get(check, "")
    is_capture = REGISTERED_COMPILERS[check].capture is not None
    return "run = compiler(module, args, kwargs)" if is_capture else "run = torch.compile(module, backend=compiler)"


def _gradient_recipes(check: str, trial: Trial) -> Iterator[Recipe]:
    """Yield recipes that use torch's gradcheck, and then any for what it does not try."""
    trace = TraceOperators()
    trial.on_cpu.attempt(FORWARD_ONLY, under(lambda: trace))
    operands = [tensor for step in trace.steps for tensor in call_tensors(step.call)]
    dtypes = {tensor.dtype for tensor in operands if tensor.requires_grad or tensor.ndim}
    # gradcheck's default step drowns in rounding if any part of the module computes below float64.
    is_coarse = any(is_inexact(dtype) and torch.finfo(dtype).bits < 64 for dtype in dtypes)
    function = "gradgradcheck" if check == "gradgrad" else "gradcheck"
    for accuracy in ["eps=1e-3, atol=1e-2, rtol=1e-2"] if is_coarse else ["atol=1e-5", "atol=1e-7, rtol=1e-6"]:
        options = accuracy + _GRADCHECK_OPTIONS.get(check, "")
        yield Recipe([trial.call], templates.AS_FUNCTION + templates.GRADCHECK.format(function, options))
    if ending := templates.BEYOND_GRADCHECK.get(check):
        yield Recipe([trial.call], templates.AS_FUNCTION + ending.format(tolerances=_tolerances(trial)))


def _backend_recipes(check: str, trial: Trial, kind: Kind | None) -> Iterator[Recipe]:
    """Yield recipes that compare a compiler or a device with eager mode on the CPU."""
    change = _conversion(check, trial.call)
    axes = varying_axes(trial)
    resized = [resized_apart(trial.call, axes, size) for size in _DYNAMIC_SIZES if axes]
    redrawn = [trial.other_call(draw) for draw in (0, 0, 0, 1, 2, 3, 4, 5)]
    if check == "bounded_shapes":
        fields = {"bound": _BOUND, "axis": trial.entry.batch_dim, "count": templates.XLA_GRAPHS}
        call = batch_axis(trial)[0].resized(trial.call, _BOUND)
        yield Recipe([call], _side_by_side(trial, "", 1, templates.BOUNDED_SHAPES, **fields))
    elif kind is Kind.RECOMPILATION:
        if change:
            calls, count, warm_up = resized, templates.DYNAMO_GRAPHS, 2
        else:
            calls, count, warm_up = redrawn, templates.XLA_GRAPHS, 3
        yield Recipe(calls, _side_by_side(trial, change, 1, templates.NO_MORE_GRAPHS, count=count, warm_up=warm_up))
    else:
        order = int(check not in REGISTERED_COMPILERS or REGISTERED_COMPILERS[check].has_gradients)
        for calls, highest in (([trial.call], order), (redrawn, order), ([trial.call], 0)):
            yield Recipe(calls, _side_by_side(trial, change, highest))
        if check == "device_parity" and (backend := trial.device.compile_backend):
            yield Recipe([trial.call], _side_by_side(trial, f'run = torch.compile(module, backend="{backend}")'))
        if "export(module" in change:
            change = f"{templates.ANY_SIZES}\n{change.replace('kwargs)', 'kwargs, dynamic_shapes=shapes)', 1)}"
        if resized:
            yield Recipe(resized, _side_by_side(trial, change, order))
        if check.startswith("jit_") or check in ("export", "device_parity"):
            yield Recipe([trial.call] * 3, _side_by_side(trial, _conversion(check, trial.call), 2))


def recipes_for(check: Check, trial: Trial, fault: Fault) -> Iterator[Recipe]:
    """Yield the recipes that may show the failure, the shortest first."""
    if check.name == "replicas":
        trial = trial.on(trial.device, 1)
    if fault.witness is not None:
        program, order = fault.witness
        inputs = [copy_tensor(x).requires_grad_(bool(order) and is_inexact(x.dtype)) for x in program.inputs]
        call = FunctionInput(*inputs)
        yield Recipe([call], _side_by_side(trial, _conversion(check.name, call), order), program)
    if check.group == "gradients":
        if trial.device.name != "cpu":
            yield Recipe([trial.call], _side_by_side(trial, "", 2 if check.name == "gradgrad" else 1))
        yield from _gradient_recipes(check.name, trial)
    elif check.group == "device" or check.name in (*templates.CONVERSIONS, *REGISTERED_COMPILERS):
        yield from _backend_recipes(check.name, trial, fault.kind)
    elif trial.device.name == "cpu" and trial.sample.forward_input is not None:
        for pattern, change in templates.CHANGES.items():
            found = re.match(pattern, f"{check.name}: {fault.headline}")
            if found and not ("lay_out" in change and trial.plain.drew):  # One seed gives other draws in each layout.
                yield Recipe([trial.call], _side_by_side(trial, found.expand(change), int(trial.entry.differentiable)))
