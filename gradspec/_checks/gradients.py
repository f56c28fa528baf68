"""`grad` and `gradgrad`: backward against finite differences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends import autograd
from gradspec._backends.registry import CPU
from gradspec._checks import declared_gradients as declared
from gradspec._checks.backward_contract import SAME_GRADIENT, breach_of_contract, require_same
from gradspec._checks.lifting import bland_parameters, is_in_domain, lifted, saturation_residue, woken
from gradspec._checks.registry import built_in, widest_of_each_kind
from gradspec._core.calls import FunctionInput, copy_call
from gradspec._core.compare import Tolerance
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, UsageError, within
from gradspec._core.rng import generator, noise_like
from gradspec._harness.instances import FunctionModule
from gradspec._harness.locate import fails, trial_of
from gradspec._harness.programs import BackwardProgram, GraphPass, ModuleProgram
from gradspec._harness.trial import Trial
from gradspec._numerics.engine import examine
from gradspec._numerics.program import Settings
from gradspec._numerics.site import Site

_MOST_CALLS_TRIED = 8


def _settings(trial: Trial, step: float | None) -> Settings:
    entry = trial.entry
    return Settings(
        step, trial.surroundings.tolerance, exhaustive=entry.exhaustive, nondet_tol=entry.gradcheck_nondet_tol
    )


def _at_both_points(trial: Trial, program: ModuleProgram, prove: Callable[[list[Tensor], bool], list[str]]) -> None:
    """At the sample, and again with bland weights moved. `prove` is told whether the point is the last."""
    source, doubt = generator(trial.seed, "wake"), None
    bland = bland_parameters(program)
    try:
        notes = prove(program.values, not bland)
    except Inconclusive as error:
        notes, doubt = [], error
    if bland:
        awake = woken(program, bland, source)
        try:
            with within("with zero, constant and tiny parameters moved"):
                notes += prove(awake, True)
            if doubt is not None:
                notes, doubt = [*notes, "undecided at the initial weights; proved with them moved"], None
        except (CheckFailed, Inconclusive) as verdict:
            if isinstance(verdict, CheckFailed) and is_in_domain(program, awake):
                raise
            if doubt is None:
                notes = [*prove(program.values, True), "undecided with zero, constant and tiny parameters moved"]
    if doubt is not None:
        raise doubt
    for note in notes:
        trial.note(note)


def first_order(trial: Trial, step: float | None = None) -> None:
    program, first = lifted(trial)
    settings = attrs.evolve(_settings(trial, step), exempt=declared.exempt_pairs(trial, program))
    if not any(output.numel() for output in first.outputs) or not any(value.numel() for value in program.values):
        _require_zero_gradients(first)
        trial.note("the sample is empty; every gradient is empty or zero")
        return
    source, passes = generator(trial.seed, "grad"), [first]
    del first

    def prove(values: list[Tensor], last: bool) -> list[str]:
        forward = passes.pop() if passes else program.forward(values)
        site = Site(program, values, settings, source, forward)
        # On a lazy device, each variation would be a compilation.
        breach = (
            breach_of_contract(site, program, forward) if last and site.readings and not trial.device.lazy else None
        )
        del forward
        try:
            notes = examine(site)  # A wrong number says more than a breach that follows from it.
        except Inconclusive as doubt:
            raise doubt if breach is None or "two calls" in str(doubt) else breach from None
        if breach is not None:
            raise breach
        return notes

    try:
        _at_both_points(trial, program, prove)
    except Inconclusive:
        if not declared.agrees_with_reference(trial):
            raise
        trial.note("finite differences could not decide; backward agrees with the gradient of the reference")
    everything_exempt = len(settings.exempt) == len(program.variables) * len(program.output_names)
    if not declared.require_declared_references(trial, program) and everything_exempt:
        raise NotApplicable("every gradient is declared custom, and none has a reference")


def _require_zero_gradients(forward: GraphPass) -> None:
    found = forward.pull([torch.ones_like(output) for output in forward.outputs])
    for variable, gradient in zip(forward.program.variables, found, strict=True):
        if gradient is not None and gradient.any():
            raise CheckFailed(f"the gradient of {variable} is not zero, though no output element depends on it")
    if all(gradient is None for gradient in found):
        raise NotApplicable("the sample is empty, and has no gradient")


def second_order(
    trial: Trial, step: float | None = None, cotangents: Sequence[Tensor] | None = None, gapped: bool | None = None
) -> None:
    """With `gapped` None, the two layouts of cotangent must agree."""
    program, first = lifted(trial, second_order=True)
    variables, outputs = declared.undeclared(program, declared.exempt_pairs(trial, program))
    outputs = [at for at in outputs if first.results[at].requires_grad and first.results[at].numel()]
    if not variables or not outputs or not any(program.values[at].numel() for at in variables):
        raise NotApplicable("there is no gradient to differentiate")
    if cotangents is not None and [each.shape for each in cotangents] != [each.shape for each in first.outputs]:
        shapes = ", ".join(str(tuple(each.shape)) for each in first.outputs)
        raise UsageError(f"grad_outputs must have the shapes of the floating outputs: {shapes}")
    source = generator(trial.seed, "gradgrad")
    seeds = {
        at: _cotangent(first.outputs[at], source, None if cotangents is None else cotangents[at]) for at in outputs
    }
    settings = attrs.evolve(
        _settings(trial, step), merge_outputs=True, residue=saturation_residue(first.outputs, program.values)
    )
    del first

    def prove(values: list[Tensor], last: bool) -> list[str]:
        backward = BackwardProgram(program, values, seeds, variables, bool(gapped))
        site = Site(backward, backward.values, settings, source)
        notes = examine(site)
        if last and not trial.device.lazy:
            _require_one_backward(site, backward, both_layouts=gapped is None)
        return notes

    try:
        _at_both_points(trial, program, prove)
    except CheckFailed as failure:
        if "raised" in str(failure) or "gives no gradient" in str(failure):
            failure.add_line("if the module is not meant to be differentiated twice, set supports_gradgrad=False")
        raise


def _cotangent(output: Tensor, source: torch.Generator, given: Tensor | None) -> Tensor:
    if given is not None:
        return given.detach().cpu().to(output.dtype)
    return noise_like(output, source) * output.isfinite()


def _require_one_backward(site: Site, backward: BackwardProgram, both_layouts: bool) -> None:
    """Kernels may take another path with `create_graph`, or with a strided cotangent."""
    bounds = Tolerance(site.settings.nondet_tol, SAME_GRADIENT).widened(site.settings.tolerance)
    with within("with create_graph=True"):
        require_same(backward, site.outputs, backward.evaluate(site.values), ("then", "otherwise"), bounds)
    if both_layouts:
        (reading,) = site.readings
        backward.gapped = True
        with within("at second order, for a non-contiguous cotangent"):
            found = backward.forward(site.values).pull(reading.cotangents)
            usual = [site.total_gradient(at) for at in range(len(site.values))]
            finite = [None if each is None else each.nan_to_num(0.0, 0.0, 0.0) for each in found]
            require_same(backward, finite, usual, ("strided", "contiguous"), bounds)


def _function_at_fault(check: Callable[[Trial], None], trial: Trial) -> str | None:
    """The first autograd Function that fails on its own, with the arguments that it got."""
    module = trial.build(device=CPU)
    seen = trial.observe(module, device=CPU, backward=False)
    results = [value for value in seen.raw_outputs() if value.requires_grad]
    functions = {
        autograd.function_of(node): autograd.node_name(node) for node in reversed(autograd.custom_nodes(results))
    }
    for function, name in list(functions.items())[:_MOST_CALLS_TRIED]:
        calls: list[FunctionInput] = []
        with autograd.recording_calls(function, functools.partial(_keep, calls)):
            trial.observe(module, device=CPU, backward=False)
        if any(
            fails(trial_of(trial, FunctionModule(function.apply), call), check) for call in calls[:_MOST_CALLS_TRIED]
        ):
            return name
    return None


def _keep(calls: list[FunctionInput], args: tuple[Any, ...]) -> None:
    calls.append(copy_call(FunctionInput(*args)))


@built_in(
    where="everywhere",
    dtypes=widest_of_each_kind,
    locates=True,
    culprit=functools.partial(_function_at_fault, first_order),
)
def check_grad(trial: Trial) -> None:
    first_order(trial)


@built_in(
    where="everywhere",
    dtypes=widest_of_each_kind,
    claim="supports_gradgrad",
    locates=True,
    culprit=functools.partial(_function_at_fault, second_order),
)
def check_gradgrad(trial: Trial) -> None:
    second_order(trial)
