"""Checks the derivative of a module's backward by finite differences."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from gradspec._backends.autograd import has_handwritten_backward, is_missing_derivative
from gradspec._backends.draws import math_attention
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.backward_contract import SameGradients
from gradspec._checks.gradients.helpers.first_order import (
    difference_options,
    naming_obstacle,
    record_proof,
    until_informative,
)
from gradspec._checks.gradients.helpers.intent import examine_allowing_stops
from gradspec._checks.gradients.helpers.lifting import least_step, lifted, saturation_residue
from gradspec._checks.gradients.helpers.masks import waive_masks_without_gradient
from gradspec._checks.gradients.helpers.parts_first import explaining_in_parts
from gradspec._checks.gradients.helpers.saved_tensors import naming_overwritten_buffer
from gradspec._checks.shared.leniency import report_explained
from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    NotApplicable,
    NothingCompared,
    Unsupported,
    UsageError,
    within,
)
from gradspec._core.faults import Kind
from gradspec._core.rng import generator, noise_like
from gradspec._engine import BackwardFunction, ModuleFunction, Trial
from gradspec._engine.proving import has_final_weights
from gradspec._engine.variants.variant import under
from gradspec._numerics.engine import Proof
from gradspec._numerics.point import Point


def _condensed(backward: BackwardFunction, gradients: list[Tensor | None]) -> list[Tensor | None]:
    """Returns the variables' gradients, condensed and with zero where not finite, and then the cotangents'."""
    count = len(backward.wrt)
    finite = [
        gradient if gradient is None or gradient.isfinite().all() else gradient.nan_to_num(0.0, 0.0, 0.0)
        for gradient in gradients
    ]
    return [*backward.condensed(finite[:count], backward.values[:count]), *finite[count:]]


def _examine(trial: Trial, function: ModuleFunction, backward: BackwardFunction, point: Point) -> Proof:
    """Compares the second derivative with finite differences of the first."""

    def remake_point() -> Point:
        again = BackwardFunction(function, function.values, backward.cotangents, backward.wrt, backward.gapped)
        options = attrs.evolve(point.options, stops_early=False)
        return Point(again, again.values, options, generator(trial.seed, "gradgrad"))

    try:
        with naming_overwritten_buffer(function):
            return examine_allowing_stops(trial, function, point, remake_point)
    except CheckFailed as failure:
        if function.parameters and not function.shares_parameters and not failure.cause:
            failure.details.append("forward writes to its parameters, which autograd does not see")
        raise


def _report_singular_point(
    trial: Trial, function: ModuleFunction, backward: BackwardFunction, point: Point, failure: CheckFailed
) -> None:
    """Reports a second derivative that is not finite, and then checks those that are.

    Torch's own formulas give that only where no second derivative exists, as for a norm at zero.
    """
    explanation = "the gradient is finite, but the sample is on a kink, where its own derivative is not"
    report_explained(trial, failure, explanation, cause=f"{trial.entry.name}: no second derivative at a kink")
    point = Point(backward, backward.values, attrs.evolve(point.options, stops_early=False), point.source)
    gradients = map(point.total_gradient, range(len(point.values)))
    singular = [
        index for index, gradient in enumerate(gradients) if gradient is not None and not gradient.isfinite().all()
    ]
    exempt = frozenset(itertools.product(singular, range(len(point.outputs))))
    point.options = attrs.evolve(point.options, exempt=exempt)
    with contextlib.suppress(Inconclusive):  # The warning already says that the case is no pass.
        _examine(trial, function, backward, point)


@attrs.frozen(kw_only=True)
class SecondOrder:
    """Checks the second derivative: backward is taken as a function, and its own backward is checked."""

    step: float | None = None
    #: One for each floating output. By default they are random.
    cotangents: Sequence[Tensor] | None = None
    #: Whether the cotangents have gaps between their elements. With None, both layouts must agree.
    gapped: bool | None = None

    def __call__(self, trial: Trial) -> None:
        try:
            until_informative(trial, functools.partial(explaining_in_parts, self, self._prove_at_sample))
        except CheckFailed as failure:
            if is_missing_derivative(failure.__cause__):
                raise Unsupported(f"there is no second derivative: {failure.__cause__}") from failure.__cause__
            failure.suggestion = ""  # No CustomGradient declares a second derivative.
            if failure.kind in (Kind.EXCEPTION, Kind.MISSING_GRADIENT) and not failure.cause:
                failure.advise("if the module is not meant to be differentiated twice,", "supports_gradgrad=False")
            if failure.kind is not Kind.EXCEPTION or trial.entry.claim("supports_gradgrad") or not trial.attempt():
                raise
            # One backward works, and the second one raises. That misleads nobody, and few modules ever need it.
            trial.fail_unless_lenient(failure)

    def _cotangents(self, outputs: list[Tensor], chosen: list[int], source: torch.Generator) -> dict[int, Tensor]:
        """Returns the given or a random cotangent for each chosen output."""
        if self.cotangents is None:
            return {index: noise_like(outputs[index], source) * outputs[index].isfinite() for index in chosen}
        if [cotangent.shape for cotangent in self.cotangents] != [output.shape for output in outputs]:
            shapes = ", ".join(str(tuple(output.shape)) for output in outputs)
            raise UsageError(f"grad_outputs must have the shapes of the floating outputs: {shapes}")
        return {index: self.cotangents[index].detach().to(outputs[index]) for index in chosen}

    def _prove_at_sample(self, trial: Trial, may_stop: bool) -> None:
        """Checks the second derivative at the sample. With `may_stop`, a large module may raise `ClearGap`."""
        function, forward, obstacle = lifted(trial, under(math_attention))
        exempt = declared.exempt_pairs(trial, function) | waive_masks_without_gradient(trial, function, forward)
        variables, outputs = declared.undeclared(function, exempt)
        outputs = [
            output for output in outputs if forward.results[output].requires_grad and forward.results[output].numel()
        ]
        if not variables or not outputs or not any(function.values[variable].numel() for variable in variables):
            raise NotApplicable("there is no gradient to differentiate")
        if not any(forward.outputs[output].isfinite().any() for output in outputs):
            raise NothingCompared("no output is finite; choose a sample inside the module's domain")
        source = generator(trial.seed, "gradgrad")
        cotangents = self._cotangents(forward.outputs, outputs, source)
        residue = saturation_residue(forward.outputs, function.values)
        options = difference_options(
            trial,
            self.step,
            may_stop and self.cotangents is None,
            merge_outputs=True,
            residue=residue,
            least_step=least_step(function),
        )
        is_handwritten = has_handwritten_backward(forward.results)
        del forward  # Its graph is as large as the module.
        # Where none of the user's code runs in backward, only torch's kernels see the layout. For a large module, one
        # strided pass against finite differences then stands for a contiguous one and a strided one beside it.
        is_torchs_own = not is_handwritten and not function.steers_autograd
        starts_strided = self.gapped is None and is_torchs_own and trial.is_large and has_final_weights(trial)
        backward = BackwardFunction(function, function.values, cotangents, variables, self.gapped or starts_strided)
        point = Point(backward, backward.values, options, source)
        try:
            with naming_obstacle(obstacle):
                proof = _examine(trial, function, backward, point)
        except CheckFailed as failure:
            if failure.kind is not Kind.NOT_FINITE or is_handwritten:
                raise
            _report_singular_point(trial, function, backward, point, failure)
            return
        if has_final_weights(trial) and not trial.device.lazy:
            self._require_one_backward(point, backward)
        record_proof(trial, point, proof, obstacle)

    def _require_one_backward(self, point: Point, backward: BackwardFunction) -> None:
        """Fails if `create_graph` or a strided cotangent changes a gradient. Kernels may take another path then."""
        same = SameGradients.at(point, backward)
        with within("with create_graph=True"):
            same.require(point.outputs, backward.evaluate(point.values), ("then", "otherwise"))
        if self.gapped is not None or backward.gapped:
            return
        (projection,) = point.projections
        backward.gapped = True
        usual = _condensed(backward, [point.total_gradient(variable) for variable in range(len(point.values))])
        projection.gradients.clear()  # They are as large as the module.
        with within("at second order, for a non-contiguous cotangent"):
            found = _condensed(backward, backward.forward(point.values).pull(projection.cotangents))
            same.require(found, usual, ("strided", "contiguous"))
