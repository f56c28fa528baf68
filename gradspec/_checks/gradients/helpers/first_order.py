"""Checks a module's gradients by finite differences, and its backward against the contract."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.backward_contract import RUNS_ONCE, Breach, breach_of_contract
from gradspec._checks.gradients.helpers.intent import examine_allowing_stops
from gradspec._checks.gradients.helpers.lifting import least_step, lifted
from gradspec._checks.gradients.helpers.masks import waive_masks_without_gradient
from gradspec._checks.gradients.helpers.parts_first import explaining_in_parts
from gradspec._checks.gradients.helpers.saved_tensors import blaming_overwrites, naming_overwritten_buffer
from gradspec._checks.shared.failures import failure_in
from gradspec._checks.shared.references import independent_gradients
from gradspec._checks.shared.twins import TwinComparison
from gradspec._core.dtypes import dtype_name, epsilon
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, NotRepeatable, within
from gradspec._core.faults import Kind
from gradspec._core.rng import generator
from gradspec._core.tolerances import useful_bound
from gradspec._engine import GraphPass, Trial
from gradspec._engine.locate import trial_of
from gradspec._engine.observation import GRADIENT
from gradspec._engine.proving import CheckFunction, has_final_weights
from gradspec._engine.variants.values import redrawn
from gradspec._modules.casting import cast_call
from gradspec._numerics.engine import Proof
from gradspec._numerics.function import DifferenceOptions
from gradspec._numerics.point import Point

# If every gradient is zero at three random points, more points are unlikely to help.
_OTHER_DRAWS = 2


def difference_options(trial: Trial, step: float | None, may_stop: bool = False, **options: Any) -> DifferenceOptions:
    """Returns the options for finite differences that the case asks for."""
    entry = trial.entry
    return DifferenceOptions(
        step,
        trial.case.tolerance,
        trial.case.is_tolerance_strict,
        exhaustive=entry.exhaustive,
        is_costly=trial.is_large,
        stops_early=may_stop and trial.is_large,
        nondet_tol=entry.gradcheck_nondet_tol,
        **options,
    )


def record_proof(trial: Trial, point: Point, proof: Proof, obstacle: str) -> None:
    """Adds what finite differences showed to the case's evidence. `obstacle` says why it is not in float64."""
    for note in proof.notes:
        trial.note(note)
    for waiver in proof.waivers:
        trial.evidence.waive(waiver)
    bound = useful_bound(point.eps)
    trial.evidence.record(any(proof.has_slope.values()), min(proof.resolution / bound, 1.0))
    if obstacle:
        dtype = dtype_name(max((value.dtype for value in point.values), key=epsilon))
        reason = f"checked in {dtype}, to a resolution of {bound:.0e} of each gradient, since {obstacle}"
        trial.waive("no_float64", reason)


@contextmanager
def naming_obstacle(obstacle: str) -> Iterator[None]:
    """Starts the message of an inconclusive result with the reason why the module is not in float64."""
    try:
        yield
    except Inconclusive as doubt:
        if obstacle:
            doubt.args = (f"{obstacle}; {doubt}",)
        raise


def until_informative(trial: Trial, prove_at: CheckFunction) -> None:
    """Checks the sample, and then other values of it for as long as every gradient is zero.

    Below a ReLU's kink, for one, the sample shows nothing.
    """
    prove_at(trial)
    for draw in range(1, _OTHER_DRAWS + 1):
        if trial.evidence.is_informative or not has_final_weights(trial):
            return
        with within("at other values than the sample's, where every gradient is zero"):
            case = attrs.evolve(trial.with_call(redrawn(trial.case, draw)).case, seed=trial.seed + draw)
            prove_at(Trial.of(case, trial.variant, trial.evidence))


def _require_zero_gradients(trial: Trial, forward: GraphPass) -> None:
    """For an empty sample: fails if any gradient is not zero, and otherwise skips the case."""
    gradients = forward.pull([torch.ones_like(output) for output in forward.outputs])
    pairs = zip(forward.function.variables, gradients, strict=True)
    wrong = [f"gradient of {variable}" for variable, gradient in pairs if gradient is not None and gradient.any()]
    if wrong:
        text = f"the {wrong[0]} is not zero, though no output element depends on it"
        raise failure_in(wrong, text, Kind.WRONG_GRADIENT)
    raise NotApplicable("the sample is empty, and every gradient is empty or zero")


def _carry_over_from_twin(trial: Trial) -> None:
    """Checks the twin's gradients by finite differences, and then the module's against the twin's."""
    comparison = TwinComparison(trial)
    call = cast_call(trial.call, torch.float64)
    of_twin = trial_of(
        trial.where_float64_is, comparison.truth.loaded(), call, custom_gradients=trial.case.custom_gradients
    )
    with within("in the twin"):
        first_order(of_twin)
    trial.evidence.record(False)
    if not of_twin.evidence.is_informative:
        return
    with within("against the gradient of the twin"):
        comparison.require(trial.call, is_sample=True)
    trial.note("checked by finite differences on the twin, and carried over")


def agrees_with_reference(trial: Trial) -> bool:
    """Compares backward with autograd on the sample's reference. Returns False if that gives no gradient."""
    expected = independent_gradients(trial, torch.float64) or independent_gradients(trial, trial.dtype)
    if expected is None:
        return False
    with within("against the gradient of the reference"):
        trial.compare(trial.step(), expected.only(GRADIENT), ("backward", "reference"), exact_dtype=False)
    return True


def _examine_with_contract(
    trial: Trial, point: Point, examine: Callable[[], Proof], find_breach: Breach, obstacle: str
) -> None:
    """Checks the gradients' values, and then the contract of backward.

    A wrong number says more than a violation that follows from it, so it comes first. Where finite differences cannot
    decide, the twin or the reference stands in.
    """
    if obstacle and trial.entry.twin is not None:
        _carry_over_from_twin(trial)
        if breach := find_breach():
            raise breach
        return
    try:
        with naming_obstacle(obstacle):
            proof = examine()
    except Inconclusive as doubt:
        if not isinstance(doubt, NotRepeatable) and (breach := find_breach()):
            raise breach from breach.__cause__
        if trial.entry.twin is not None:
            _carry_over_from_twin(trial)
        elif agrees_with_reference(trial):
            reason = "finite differences could not decide; backward agrees with the gradient of the reference"
            trial.waive("gradient_of_reference", reason)
        else:
            raise
        return
    if breach := find_breach():
        raise breach
    record_proof(trial, point, proof, obstacle)
    for variable, has_slope in proof.has_slope.items():
        name = str(point.function.variables[variable])
        trial.evidence.has_slope[name] = has_slope or trial.evidence.has_slope.get(name, False)
    if obstacle and agrees_with_reference(trial):
        trial.note("backward also agrees with the gradient of the reference")


def _prove_at_sample(trial: Trial, may_stop: bool, step: float | None) -> None:
    """Checks the first derivative at the sample. With `may_stop`, a large module may raise `ClearGap`."""
    function, forward, obstacle = lifted(trial)
    exempt = declared.exempt_pairs(trial, function) | waive_masks_without_gradient(trial, function, forward)
    options = difference_options(trial, step, may_stop, exempt=exempt, least_step=least_step(function))
    if not any(output.numel() for output in forward.outputs) or not any(value.numel() for value in function.values):
        _require_zero_gradients(trial, forward)
    point = Point(function, function.values, options, generator(trial.seed, "grad"), forward)

    def remake_point() -> Point:
        thorough = attrs.evolve(options, stops_early=False)
        return Point(function, function.values, thorough, generator(trial.seed, "grad"))

    examine = functools.partial(examine_allowing_stops, trial, function, point, remake_point)
    with naming_overwritten_buffer(function), blaming_overwrites(function):
        # On a lazy device, each variation of the contract would be a compilation.
        has_contract = has_final_weights(trial) and point.projections and not trial.device.lazy
        breach = breach_of_contract(point, function, forward) if has_contract else lambda: None
        del forward  # Its graph is as large as the module.
        _examine_with_contract(trial, point, examine, breach, obstacle)
    is_all_exempt = len(point.options.exempt) == len(function.variables) * len(function.output_names)
    if not declared.require_declared_references(trial, function) and is_all_exempt:
        raise NotApplicable("every gradient is declared custom, and none has a reference")


def first_order(trial: Trial, step: float | None = None) -> None:
    """Checks the first derivative by finite differences, with a fixed `step` if one is given."""
    check = functools.partial(first_order, step=step)
    check_at_sample = functools.partial(_prove_at_sample, step=step)
    try:
        until_informative(trial, functools.partial(explaining_in_parts, check, check_at_sample))
    except CheckFailed as failure:
        if failure.kind is not Kind.EXCEPTION or failure.suggestion != RUNS_ONCE:
            raise
        # A second backward raises, which misleads nobody and matters only with retain_graph=True.
        trial.fail_unless_lenient(failure)
        entry = attrs.evolve(trial.entry, backward=attrs.evolve(trial.entry.backward, repeatable=False))
        check(Trial.of(attrs.evolve(trial.case, entry=entry), trial.variant, trial.evidence))
