"""Decides whether a gradient that is not the derivative was meant to be so.

It was if stop-gradients that the code spells out explain the whole difference, and no parameter is left unable to
train. Then a lenient entry gets a warning. Otherwise the case fails, with no hint on how to silence it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import graph_leaves
from gradspec._checks.gradients.helpers.estimators import find_estimators, holding_estimators
from gradspec._checks.gradients.helpers.stop_gradients import WRITE, Constants, HoldStops, Stop
from gradspec._checks.shared.eval_state import keeps_running_statistics
from gradspec._checks.shared.leniency import report_explained
from gradspec._checks.shared.obstacles import LOST_GRADIENT
from gradspec._core import tolerances
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import CheckFailed, Inconclusive, listed
from gradspec._core.faults import Kind
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import largest
from gradspec._engine import ModuleFunction, Trial
from gradspec._engine.variants.variant import Variant, under
from gradspec._numerics.engine import Proof, examine
from gradspec._numerics.explain import DECLARATION_HINT
from gradspec._numerics.point import Point

# Each costs up to two evaluations. Beyond that many, a stop is taken to matter without trying it.
_MOST_STOPS_TRIED = 24
_MOST_STOPS_NAMED = 3
# To see whether something affects the outputs, values move by this share: above the rounding of float32, and small
# enough to stay in most domains.
_PROBE_STEP = 1e-3
# These multiples of an input are large enough for a normalisation's epsilon not to matter. Between them, its output
# changes by far less than the share below, and that of a linear map by half.
_SCALE_PROBES = (100.0, 200.0)
_INVARIANCE_BOUND = 0.05


class _HeldFunction:
    """A module's function, with the means to hold its stop-gradients at the values that they have for the sample."""

    def __init__(self, function: ModuleFunction) -> None:
        self.function = function
        self._estimators = find_estimators(function)
        self._constants = Constants()
        self.mode = HoldStops(self._constants)
        with self.holding(()):
            forward = function.forward(function.values)
        self._constants.is_recording = False
        self.outputs = forward.outputs
        reached = set(map(id, [*graph_leaves(forward.results), *forward.results]))
        #: The positions of the variables that backward cannot reach.
        self.cut_off = [position for position, leaf in enumerate(forward.leaves) if id(leaf) not in reached]
        self.leaves = forward.leaves
        self.claims_a_gradient = any(result.requires_grad for result in forward.results)

    @contextlib.contextmanager
    def holding(self, stops: Collection[Stop]) -> Iterator[None]:
        """Inside, the function has constants in place of these stops."""
        function = self.function
        variant = function.variant
        steers_autograd = function.steers_autograd

        def run(module: nn.Module, call: FunctionInput) -> Any:
            with self.mode.one_call():
                return variant.run(module, call)

        self._constants.active = set(stops)
        estimators = functools.partial(holding_estimators, self._estimators, self._constants)
        function.variant = variant | Variant(run=run) | under(estimators)
        function.steers_autograd = True
        try:
            yield
        finally:
            function.variant = variant
            function.steers_autograd = steers_autograd

    def outputs_at(self, values: Sequence[Tensor], stops: Collection[Stop] = ()) -> list[Tensor] | None:
        """Returns the outputs with these stops held constant, or None if forward raises."""
        with contextlib.suppress(CheckFailed), self.holding(stops):
            return self.function.evaluate(values)
        return None

    def values_nearby(self, positions: Collection[int]) -> list[Tensor]:
        """Returns the sample's values, with a small random change in these variables."""
        source = generator(self.function.case.seed, "stop-gradients")
        values = list(self.function.values)
        for position in positions:
            value = values[position]
            noise = noise_like(value, source).to(value.device)
            # A relative change keeps signs, and so stays in the domain. Zeros move upward.
            change = torch.where(value == 0, noise.abs().to(value.dtype), noise * value.nan_to_num(0.0, 0.0, 0.0))
            values[position] = value + _PROBE_STEP * change
        return values

    def stops_that_matter(self) -> list[Stop]:
        """Returns the stops that change a gradient. The detached maximum in a softmax, for one, does not.

        A stop matters if holding it changes the outputs nearby, either alone or while all others are held. Each test
        misses some: two stops in a row hide each other in the second, and in the first, a quantised value is constant
        anyway until its estimator is held.
        """
        found = list(self._constants.found)
        if not found:
            return []
        change_no_value = self.mode.gradient_hooks | {estimator.stop for estimator in self._estimators}
        values = self.values_nearby(range(len(self.function.values)))
        with_none = self.outputs_at(values)
        with_all = self.outputs_at(values, found)

        def changes_outputs(stop: Stop) -> bool:
            if not _are_close(self.outputs_at(values, [stop]), with_none):
                return True
            return not _are_close(self.outputs_at(values, set(found) - {stop}), with_all)

        tried = set(found[:_MOST_STOPS_TRIED]) - change_no_value
        return [stop for stop in found if stop not in tried or changes_outputs(stop)]

    def is_normalisation_cut_by(self, stop: Stop) -> bool:
        """Whether the outputs ignore the scale of the first input, and stop doing so once this stop is constant."""
        return bool(self.function.inputs) and self._ignores_scale(()) and not self._ignores_scale([stop])

    def _ignores_scale(self, stops: Collection[Stop]) -> bool:
        """Whether the outputs are about the same for two large multiples of the first input."""
        first, *others = self.function.values
        smaller, larger = (self.outputs_at([factor * first, *others], stops) for factor in _SCALE_PROBES)
        if smaller is None or larger is None:
            return False
        for one, other in zip(smaller, larger, strict=False):
            if one.shape != other.shape or not (one - other).norm() <= _INVARIANCE_BOUND * other.norm():
                return False
        return True

    def parameters_that_never_train(self) -> list[str]:
        """Returns the parameters that affect the outputs and get no gradient, unless they are frozen on purpose."""
        names = []
        for position in self.cut_off:
            variable = self.function.variables[position]
            if variable.kind != "parameter" or self.mode.is_frozen_on_purpose(self.leaves[position]):
                continue
            if any(declared.covers_variable(variable.name, []) for declared in self.function.case.custom_gradients):
                continue
            if not _are_close(self.outputs_at(self.values_nearby([position])), self.outputs):
                names.append(str(variable))
        return names


def _are_close(first: Sequence[Tensor] | None, second: Sequence[Tensor] | None) -> bool:
    """Whether two results are equal up to rounding."""
    if first is None or second is None or [output.shape for output in first] != [output.shape for output in second]:
        return False
    for one, other in zip(first, second, strict=True):
        allowed = tolerances.SINGLE_BOUND_IN_EPS * epsilon(other.dtype) * largest(other)
        if not torch.allclose(one, other, rtol=0.0, atol=allowed, equal_nan=True):
            return False
    return True


def _as_bug(failure: CheckFailed, explanation: str = "", stop: Stop | None = None, cause: str = "") -> CheckFailed:
    """Takes away the hint that would silence the failure, and adds what is known of its cause."""
    failure.suggestion = ""
    failure.details = [line.removesuffix(DECLARATION_HINT) for line in failure.details]
    failure.cause = cause
    if explanation:
        failure.details.append(explanation)
    if stop is not None:
        failure.locate(source=stop.source)
    return failure


def _require_no_lost_gradient(trial: Trial, held: _HeldFunction, stops: list[Stop], failure: CheckFailed) -> None:
    """Raises the failure if a stop is one of the bugs that resemble a deliberate stop-gradient."""
    for stop in stops:
        if not held.mode.looks_deliberate(stop):
            raise _as_bug(failure, f"the gradient is lost through {stop}", stop, f"{LOST_GRADIENT} {stop}")
    if len(held.cut_off) == len(held.leaves):
        if held.claims_a_gradient:
            explanation = f"the output requires grad, but {stops[0]} cuts it off from every input and parameter"
            raise _as_bug(failure, explanation, stops[0], f"{LOST_GRADIENT} {stops[0]}")
        if held.mode.leaves_torch:  # NumPy forces that detach() on its callers, so it shows no intent.
            raise _as_bug(failure, f"the output is rebuilt from plain numbers, after {stops[0]}", stops[0])
        return  # The whole module is for inference.
    # Code that normalises its input by detached statistics mostly means to. A batch norm never does: its backward needs
    # their gradient, and the stop was meant for the update of the running statistics alone.
    if trial.training and keeps_running_statistics(trial):
        for stop in filter(held.is_normalisation_cut_by, stops[:_MOST_STOPS_TRIED]):
            explanation = f"it normalises by the batch's statistics, but {stop} cuts them off from the gradient"
            raise _as_bug(failure, explanation, stop, f"{LOST_GRADIENT} {stop}")
    names = held.parameters_that_never_train()
    if names and not trial.training:  # Eval mode need not train them, but a declaration would cover train mode too.
        failure.suggestion = ""
    elif names:
        explanation = f"{listed(names)} affects the output but never trains, because of {listed(stops, 2)}"
        raise _as_bug(
            failure, explanation, stops[0], f"{trial.entry.name}: no gradient reaches {listed(sorted(names))}"
        )


def _examine_held(trial: Trial, make_point: Callable[[], Point], named: str, failure: CheckFailed) -> Proof:
    """Checks the gradients with the stops held constant. If they are still wrong, there is a bug beside the stops."""
    try:
        return examine(make_point())
    except CheckFailed as other:
        if other.kind is Kind.EXCEPTION:  # The substitution itself does not work for this module.
            raise _as_bug(failure) from None
        if not trial.entry.lenient:
            raise _as_bug(failure, f"{named} would not explain this: {other.summary}") from None
        raise _as_bug(other, f"this is apart from {named}, which was held constant") from None
    except Inconclusive as doubt:
        if not trial.entry.lenient:
            failure.details.append(f"{named} may explain this")
            raise failure from None
        raise Inconclusive(f"the gradient is changed by {named}; of the rest, {doubt}") from None


def examine_allowing_stops(trial: Trial, function: ModuleFunction, point: Point, remake: Callable[[], Point]) -> Proof:
    """Compares backward with finite differences, and looks for the cause of a difference in forward's stop-gradients.

    Args:
        trial: The case.
        function: The module as a function. The point is one of this function, or of its backward.
        point: Where to compare.
        remake: Makes the point again, after `function` has been changed.
    """
    try:
        return examine(point)
    except CheckFailed as raised:
        if raised.kind not in (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT) or trial.device.lazy:
            raise
        failure = raised
    try:
        held = _HeldFunction(function)
    except CheckFailed:  # Forward does not run under a torch function mode.
        raise _as_bug(failure) from None
    stops = held.stops_that_matter()
    if not stops:
        raise _as_bug(failure)
    _require_no_lost_gradient(trial, held, stops, failure)
    if not _are_close(held.outputs_at(function.values, stops), held.outputs):
        raise _as_bug(failure)
    named = listed(stops, _MOST_STOPS_NAMED)
    with held.holding(stops):
        proof = _examine_held(trial, remake, named, failure)
    explanation = f"the gradient is not the derivative because of {named}; apart from that, it is right"
    if function.parameters and not function.shares_parameters and any(stop.form in (WRITE, ".data") for stop in stops):
        explanation = f"forward writes to its parameters, so {explanation}"
    failure.locate(source=stops[0].source)
    report_explained(trial, failure, explanation, cause=str(stops[0]) if stops[0].source else "")
    return proof
