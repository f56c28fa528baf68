"""The finite differences on their own, with no module in between."""

import pytest
import torch

from gradspec._core import tolerances
from gradspec._core.errors import CheckFailed, Inconclusive
from gradspec._numerics import jacobians, richardson
from gradspec._numerics.engine import examine
from gradspec._numerics.function import DifferenceOptions, Variable
from gradspec._numerics.point import Point
from gradspec._numerics.screen import Screen
from gradspec._numerics.slope_test import Agreement, compare_slope


class Elementwise:
    """The sum of `function` over its variables, with the derivative that the test claims for each."""

    def __init__(self, function, *derivatives):
        self.function = function
        self.derivatives = derivatives
        self.variables = [Variable("input", f"x{at}") for at in range(len(derivatives))]
        self.output_names = ["y"]
        self.evaluations = 0

    def evaluate(self, values):
        self.evaluations += 1
        return [sum(map(self.function, values))]

    evaluate_quickly = evaluate

    def forward(self, values, live=None):
        self.values = values
        self.outputs = self.evaluate(values)
        return self

    def pull(self, cotangents):
        return [cotangents[0] * slope(x) for slope, x in zip(self.derivatives, self.values, strict=True)]


def point_of(function, *derivatives, at=(0.3, -1.2, 2.0), dtype=torch.float64):
    values = [torch.tensor(at, dtype=dtype) for _ in derivatives]
    return Point(Elementwise(function, *derivatives), values, DifferenceOptions(), torch.Generator().manual_seed(0))


def slope_test(point):
    (projection,) = point.projections
    return compare_slope(point, projection, 0, point.size(projection, 0), projection.magnitude)


@pytest.mark.parametrize(("function", "derivative"), [(torch.sin, torch.cos), (torch.exp, torch.exp)])
def test_each_estimate_lies_within_its_own_error(function, derivative):
    point = point_of(function, derivative)
    (projection,) = point.projections
    direction = point.random_direction(0)
    true_slope = point.slope(projection, 0, direction)
    estimates = richardson.with_measured_noise(list(richardson.estimates_by_step(point, projection, 0, direction)))
    assert all(abs(each.slope - true_slope) <= tolerances.CONFIDENCE * each.error for each in estimates)
    assert min(each.error for each in estimates) < 1e-10


def test_the_four_answers_of_a_slope_test():
    assert slope_test(point_of(torch.sin, torch.cos)).agreement is Agreement.AGREES
    assert slope_test(point_of(torch.sin, lambda x: 1.0001 * x.cos())).agreement is Agreement.DIFFERS
    assert slope_test(point_of(torch.abs, lambda x: x * 0 + 1, at=(0.0, 0.0))).agreement is Agreement.NOT_SMOOTH
    assert slope_test(point_of(lambda x: 1e14 + x.sin(), torch.cos)).agreement is Agreement.UNRESOLVED


def test_the_screen_clears_many_variables_at_once_and_finds_the_wrong_one():
    right = point_of(torch.sin, *[torch.cos] * 32)
    assert list(Screen(right, range(32)).suspects()) == [] and right.function.evaluations == 3
    wrong = point_of(torch.sin, *[torch.cos] * 20, torch.sin, *[torch.cos] * 11)
    assert [each.variable for each in Screen(wrong, range(32)).suspects()] == [20]


def test_a_proof_says_which_gradients_are_zero():
    assert examine(point_of(torch.sin, torch.cos)).has_slope == {0: True}
    assert examine(point_of(torch.floor, torch.zeros_like, at=(0.5, 1.5))).has_slope == {0: False}


def test_float32_resolves_a_percent_and_bfloat16_nothing():
    assert examine(point_of(torch.sin, torch.cos, dtype=torch.float32)).resolution < tolerances.USEFUL_BOUND_IN_SINGLE
    with pytest.raises(CheckFailed) as raised:
        examine(point_of(torch.sin, lambda x: 1.01 * x.cos(), dtype=torch.float32))
    assert raised.value.kind == "wrong_gradient"
    with pytest.raises(Inconclusive):
        examine(point_of(torch.sin, lambda x: 1.01 * x.cos(), dtype=torch.bfloat16))


def test_the_numerical_jacobian_comes_with_errors():
    point = point_of(torch.exp, torch.exp)
    [[matrix]], [errors] = jacobians.numerical(point)
    torch.testing.assert_close(matrix, torch.diag(point.values[0].exp()), rtol=0, atol=1e-9)
    assert 0 < errors.max() < 1e-8


def test_a_mask_value_does_not_count_for_a_tensors_scale():
    assert tolerances.scale_of(torch.tensor([-1e9, 2.0, -3.0])) == 3
    assert tolerances.scale_of(torch.tensor([-1e9, -0.9e9])) == 1e9
