"""The tolerance logic on its own, with no module."""

import math

import pytest
import torch

from gradspec._core.errors import CheckFailed, Inconclusive
from gradspec._core.tolerances import Tolerance, relative_bound, residue_bound, same_algorithm, scale_of
from gradspec._engine.compare.compare import Fixed, compare, difference
from gradspec._engine.compare.errors import ErrorSizes, allowance_used, signed_errors, within_range
from gradspec._engine.compare.peer import Peer
from gradspec._engine.compare.rounding import Rounding
from gradspec._engine.evidence import Evidence
from gradspec._engine.observation import GRADIENT, OUTPUT, Observation, Part, observed

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SIDES = ("actual", "expected")


def tensor(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def output(value):
    return observed("output", value)


def function_of(function, x):
    """An observation of `function(x)`, whose reruns move `x` up and down in turn."""

    def rerun(perturbation):
        return output(function(x * (1 + perturbation.size * (-1) ** perturbation.number)))

    return Observation(output(function(x)).parts, rerun=rerun)


def judged(actual, expected, allowance):
    evidence = Evidence()
    compare(actual, expected, allowance, SIDES, evidence)
    return evidence


def test_errors_of_values_that_are_not_finite():
    actual = tensor(math.nan, math.inf, math.inf, math.nan, 1.5)
    expected = tensor(math.nan, math.inf, -math.inf, 1, 1)
    assert signed_errors(actual, expected).tolist() == [0, 0, math.inf, math.inf, 0.5]


def test_large_integers_that_are_one_float_differ():
    assert allowance_used(torch.tensor([2**62 + 1]), torch.tensor([2**62]), Tolerance()) == math.inf


def test_the_share_used_is_that_of_the_worst_element():
    assert allowance_used(tensor(0.25, 13), tensor(0, 10), Tolerance(atol=0.5, rtol=0.1)) == pytest.approx(2)


def test_the_last_element_of_a_long_tensor_counts():
    expected = torch.ones(2**18 + 5)
    actual = expected.clone()
    actual[-1] = 3
    assert allowance_used(actual, expected, Tolerance(atol=1)) == 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_rounding_passes_and_three_bounds_fail(dtype):
    expected = tensor(1, -0.5, 0, dtype=dtype)
    tolerance = same_algorithm(expected)
    assert allowance_used(expected * (1 + torch.finfo(dtype).eps), expected, tolerance) <= 1
    assert allowance_used(expected * (1 + 3 * relative_bound(dtype)), expected, tolerance) > 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_zeros_never_pass(dtype, scale):
    expected = scale * tensor(1, -0.5, dtype=dtype)
    assert difference(output(torch.zeros_like(expected)), output(expected), Fixed()) is not None
    assert residue_bound(dtype) < 0.02


def test_a_mask_value_does_not_widen_the_tolerance():
    assert scale_of(tensor(-1e9, -math.inf, 2, -3)) == 3
    assert difference(output(tensor(-1e9, 2.01)), output(tensor(-1e9, 2)), Fixed()) is not None


def test_overflow_is_right_only_where_the_truth_does_not_fit():
    actual = tensor(math.inf, math.inf, dtype=torch.float16)
    got, wanted = within_range(actual, tensor(1e6, 100))
    assert signed_errors(got, wanted).tolist() == [0, math.inf]


def test_a_wrong_factor_lies_along_the_truth():
    expected = tensor(3, 4)
    assert ErrorSizes.of(2 * expected, expected) == pytest.approx((4, 5, 5))
    assert ErrorSizes.of(expected + tensor(4, -3), expected) == pytest.approx((4, 5, 0))


def test_a_gradient_may_keep_the_rounding_of_the_largest_one():
    def gradients(small):
        parts = {(GRADIENT, "a"): Part("a", tensor(100)), (GRADIENT, "b"): Part("b", tensor(small))}
        return Observation(parts | {(OUTPUT,): Part("output", tensor(1))})

    judged(gradients(1e-5), gradients(0), Rounding(gradients(0), torch.float32, None))
    with pytest.raises(CheckFailed, match=r"^b differs"):
        judged(gradients(1e-4), gradients(0), Rounding(gradients(0), torch.float32, None))


def test_the_tolerance_grows_with_the_measured_conditioning():
    expected = function_of(lambda x: x - 1000, tensor(1001))
    assert judged(output(tensor(1.0002)), expected, Rounding(expected, torch.float32, None)).is_informative
    with pytest.raises(CheckFailed):
        judged(output(tensor(1.01)), expected, Rounding(expected, torch.float32, None))
    well_conditioned = function_of(lambda x: x, tensor(1))
    with pytest.raises(CheckFailed):
        judged(output(tensor(1.0002)), well_conditioned, Rounding(well_conditioned, torch.float32, None))


def test_a_jump_within_rounding_is_no_pass():
    expected = function_of(lambda x: (x >= 1) + 1.0, tensor(1))
    with pytest.raises(Inconclusive, match="rounding alone moves it as far"):
        judged(output(tensor(1)), expected, Rounding(expected, torch.float32, None))


def test_a_users_tolerance_that_would_pass_zeros_is_no_evidence():
    expected = output(tensor(1))
    assert judged(output(tensor(1.05)), expected, Rounding(expected, torch.float32, Tolerance(0.1))).is_informative
    assert not judged(output(tensor(1.05)), expected, Rounding(expected, torch.float32, Tolerance(2))).is_informative


@pytest.mark.parametrize(("times", "is_right"), [(2.5, True), (4, False)])
def test_a_kernel_may_be_three_times_as_far_off_as_its_twin(times, is_right):
    truth = output(tensor(1, 1, dtype=torch.float64))
    error = tensor(1e-4, -1e-4)
    actual = output(1 + times * error)
    allowance = Peer(actual, truth, output(1 + error), torch.float32, None, None)
    assert (difference(actual, truth, allowance, exact_dtype=False) is None) == is_right
