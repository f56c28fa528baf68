"""Carries a function from the initial weights on to the moved ones, which saves two constructions and a probe.

The search for moves almost always keeps its first try. So `grad` makes that move unprobed, and sees in its own forward
and backward whether the search would have kept it.
"""

from __future__ import annotations

from gradspec._checks.gradients.helpers.lifting import Lifted, lifted_in_float64
from gradspec._harness.module_function import ModuleFunction
from gradspec._harness.trial import Trial
from gradspec._harness.weights import first_moves
from gradspec._numerics.point import Point


def prepare(trial: Trial, function: ModuleFunction) -> None:
    """Keeps a function in float64 if every tensor to move is one of its variables, which it is known to read anew."""
    weights = trial.weights
    is_reusable = trial.device.name == "cpu" and function.shares_parameters
    if is_reusable and not weights.is_last_pass and function.parameters.keys() >= set(weights.names or ()):
        weights.carried = function


def is_possible(trial: Trial) -> bool:
    return trial.weights.carried is not None and trial.weights.moves is None


def make(trial: Trial) -> Lifted:
    weights = trial.weights
    function = weights.carried
    assert function is not None
    weights.carried = None
    values = function.parameter_values
    weights.moves = first_moves({name: values[name] for name in weights.names or ()}, trial.seed)
    for name, moved in weights.moves.values.items():
        values[name].copy_(moved)
    return lifted_in_float64(trial, function)


def take_back(trial: Trial) -> None:
    """The next module that is built starts a search."""
    trial.weights.moves = None


def holds(trial: Trial, point: Point) -> bool:
    """Whether the outputs are finite, and no clamp keeps them from noticing a tensor that was moved."""
    names = set(trial.weights.names or ())
    variables = enumerate(point.function.variables)
    moved = [at for at, variable in variables if variable.kind == "parameter" and variable.name in names]
    gradients = map(point.total_gradient, moved)
    return not point.sets_outputs_aside and all(each is None or each.any() for each in gradients)
