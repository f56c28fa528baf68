"""`grad` and `gradgrad`: backward against finite differences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.backward_contract import SameGradients, breach_of_contract
from gradspec._checks.gradients.helpers.culprit import name_function_at_fault
from gradspec._checks.gradients.helpers.lifting import bland_parameters, is_in_domain, lifted, saturation_residue, woken
from gradspec._checks.gradients.helpers.second_opinions import agrees_with_reference
from gradspec._checks.registry import register_check
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NotRepeatable, UsageError, within
from gradspec._core.faults import Kind
from gradspec._core.rng import generator, noise_like
from gradspec._harness.module_function import BackwardFunction, GraphPass, ModuleFunction
from gradspec._harness.trial import Trial
from gradspec._numerics.engine import examine
from gradspec._numerics.function import DifferenceOptions
from gradspec._numerics.point import Point


def _options(trial: Trial, step: float | None, **options: Any) -> DifferenceOptions:
    entry = trial.entry
    return DifferenceOptions(
        step, trial.context.tolerance, exhaustive=entry.exhaustive, nondet_tol=entry.gradcheck_nondet_tol, **options
    )


def _at_both_points(trial: Trial, function: ModuleFunction, prove: Callable[[list[Tensor], bool], list[str]]) -> None:
    source, doubt = generator(trial.seed, "wake"), None
    bland = bland_parameters(function)
    try:
        notes = prove(function.values, not bland)
    except Inconclusive as error:
        notes, doubt = [], error
    if bland:
        awake = woken(function, bland, source)
        try:
            with within("with zero, constant and tiny parameters moved"):
                notes += prove(awake, True)
            if doubt is not None:
                notes, doubt = [*notes, "undecided at the initial weights; proved with them moved"], None
        except (CheckFailed, Inconclusive) as slope_test:
            if isinstance(slope_test, CheckFailed) and is_in_domain(function, awake):
                raise
            if doubt is None:
                notes = [*prove(function.values, True), "undecided with zero, constant and tiny parameters moved"]
    if doubt is not None:
        raise doubt
    for note in notes:
        trial.note(note)


def first_order(trial: Trial, step: float | None = None) -> None:
    function, first = lifted(trial)
    settings = _options(trial, step, exempt=declared.exempt_pairs(trial, function))
    if not any(output.numel() for output in first.outputs) or not any(value.numel() for value in function.values):
        _require_zero_gradients(first)
        trial.note("the sample is empty; every gradient is empty or zero")
        return
    source, passes = generator(trial.seed, "grad"), [first]
    del first

    def prove(values: list[Tensor], last: bool) -> list[str]:
        forward = passes.pop() if passes else function.forward(values)
        point = Point(function, values, settings, source, forward)
        # On a lazy device, each variation would be a compilation.
        breach = (
            breach_of_contract(point, function, forward)
            if last and point.projections and not trial.device.lazy
            else None
        )
        del forward
        try:
            notes = examine(point).notes  # A wrong number says more than a breach that follows from it.
        except Inconclusive as doubt:
            raise doubt if breach is None or isinstance(doubt, NotRepeatable) else breach from None
        if breach is not None:
            raise breach
        return notes

    try:
        _at_both_points(trial, function, prove)
    except Inconclusive:
        if not agrees_with_reference(trial):
            raise
        trial.note("finite differences could not decide; backward agrees with the gradient of the reference")
    everything_exempt = len(settings.exempt) == len(function.variables) * len(function.output_names)
    if not declared.require_declared_references(trial, function) and everything_exempt:
        raise NotApplicable("every gradient is declared custom, and none has a reference")


def _require_zero_gradients(forward: GraphPass) -> None:
    found = forward.pull([torch.ones_like(output) for output in forward.outputs])
    for variable, gradient in zip(forward.function.variables, found, strict=True):
        if gradient is not None and gradient.any():
            raise CheckFailed(f"the gradient of {variable} is not zero, though no output element depends on it")
    if all(gradient is None for gradient in found):
        raise NotApplicable("the sample is empty, and has no gradient")


def second_order(
    trial: Trial, step: float | None = None, cotangents: Sequence[Tensor] | None = None, gapped: bool | None = None
) -> None:
    """With `gapped` None, the two layouts of cotangent must agree."""
    function, first = lifted(trial, second_order=True)
    variables, outputs = declared.undeclared(function, declared.exempt_pairs(trial, function))
    outputs = [at for at in outputs if first.results[at].requires_grad and first.results[at].numel()]
    if not variables or not outputs or not any(function.values[at].numel() for at in variables):
        raise NotApplicable("there is no gradient to differentiate")
    if cotangents is not None and [each.shape for each in cotangents] != [each.shape for each in first.outputs]:
        shapes = ", ".join(str(tuple(each.shape)) for each in first.outputs)
        raise UsageError(f"grad_outputs must have the shapes of the floating outputs: {shapes}")
    source = generator(trial.seed, "gradgrad")
    seeds = {
        at: _cotangent(first.outputs[at], source, None if cotangents is None else cotangents[at]) for at in outputs
    }
    settings = _options(trial, step, merge_outputs=True, residue=saturation_residue(first.outputs, function.values))
    del first

    def prove(values: list[Tensor], last: bool) -> list[str]:
        backward = BackwardFunction(function, values, seeds, variables, bool(gapped))
        point = Point(backward, backward.values, settings, source)
        notes = examine(point).notes
        if last and not trial.device.lazy:
            _require_one_backward(point, backward, both_layouts=gapped is None)
        return notes

    try:
        _at_both_points(trial, function, prove)
    except CheckFailed as failure:
        if failure.kind in (Kind.EXCEPTION, Kind.MISSING_GRADIENT):
            failure.advise("if the module is not meant to be differentiated twice,", "supports_gradgrad=False")
        raise


def _cotangent(output: Tensor, source: torch.Generator, given: Tensor | None) -> Tensor:
    if given is not None:
        return given.detach().cpu().to(output.dtype)
    return noise_like(output, source) * output.isfinite()


def _require_one_backward(point: Point, backward: BackwardFunction, both_layouts: bool) -> None:
    """Kernels may take another path with `create_graph`, or with a strided cotangent."""
    same = SameGradients.at(point, backward)
    with within("with create_graph=True"):
        same.require(point.outputs, backward.evaluate(point.values), ("then", "otherwise"))
    if both_layouts:
        (projection,) = point.projections
        backward.gapped = True
        with within("at second order, for a non-contiguous cotangent"):
            found = backward.forward(point.values).pull(projection.cotangents)
            usual = [point.total_gradient(at) for at in range(len(point.values))]
            finite = [None if each is None else each.nan_to_num(0.0, 0.0, 0.0) for each in found]
            same.require(finite, usual, ("strided", "contiguous"))


@register_check(
    "grad",
    group="gradients",
    dtypes="widest_of_each_kind",
    weights="both",
    locate=declared.leaves_submodules_checkable,
    diagnose=functools.partial(name_function_at_fault, first_order),
)
def check_grad(trial: Trial) -> None:
    first_order(trial)


@register_check(
    "gradgrad",
    group="gradients",
    dtypes="widest_of_each_kind",
    weights="both",
    claim="supports_gradgrad",
    locate=declared.leaves_submodules_checkable,
    diagnose=functools.partial(name_function_at_fault, second_order),
)
def check_gradgrad(trial: Trial) -> None:
    second_order(trial)
