"""What each check lets a lenient entry off with a warning, beside a similar bug that still fails."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, expect, fails, line_of, passes
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from gradspec import FunctionInput, randn

IMAGES = randn(2, 3, 4, 4)


def warns(module, check, *phrases, **options):
    """A lenient entry gets a warning, and any other fails."""
    fails(module, check, **options)
    return expect("warning", module, check, *phrases, lenient=True, **options)


def reads_as_dense(x):
    return x.as_strided((x.numel(),), (1,))


@pytest.mark.parametrize("check", ["noncontiguous", "memory_format"])
def test_a_view_that_raises_warns_and_hides_no_wrong_numbers(check):
    warns(Apply, check, "view size", init=lambda x: x.view(2, -1), inputs=IMAGES)
    wrong = {"init": lambda x: x.view(2, -1).sum() * reads_as_dense(x), "inputs": IMAGES}
    fails(Apply, check, lenient=True, kind="wrong_value", **wrong)


def test_a_backward_that_views_its_cotangent_fails():
    kernel = custom(lambda x: 2 * x, lambda grad, x: 2 * grad.view(-1).view(x.shape))
    fails(Apply, "noncontiguous", "cotangents", init=kernel, lenient=True)


class Centres(nn.Module):
    def __init__(self, only_eval_reads_it=False):
        super().__init__()
        self.only_eval_reads_it = only_eval_reads_it
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, x):
        centre = x.mean(0) if self.training and self.only_eval_reads_it else self.centre
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return x - centre


def test_state_that_moves_in_eval_mode_warns_unless_it_is_running_statistics():
    warns(Centres, "train_eval", "'centre'")
    fails(Centres, "train_eval", init=True, lenient=True, tensor="centre")


def test_sampling_in_eval_mode_warns_and_dropout_fails():
    def drops(x):
        return F.dropout(x + torch.randn_like(x), 0.5)

    warns(Apply, "train_eval", "random", init=lambda x: x + torch.randn_like(x))
    fails(Apply, "train_eval", "dropout still runs", init=drops, lenient=True, source=line_of(drops, 1))


def test_a_module_that_lacks_only_float64_warns():
    warns(Apply, "forward", init=lambda x: x @ torch.ones(5, 2), dtypes=(torch.float32, torch.float64))
    fails(Apply, "forward", init=lambda x: x @ torch.ones(4, 2), dtypes=(torch.float32, torch.float64), lenient=True)


def test_a_module_that_lacks_only_bfloat16_warns():
    warns(Apply, "forward", "not in bfloat16", init=lambda x: x @ torch.ones(5, 2), dtypes=torch.bfloat16)
    fails(Apply, "forward", init=lambda x: x @ torch.ones(4, 2), dtypes=torch.bfloat16, lenient=True)


def test_a_kink_at_second_order_warns_and_the_other_variables_are_checked():
    def distances(x):
        return (x[:, None] - x).norm(dim=-1)

    warns(Apply, "gradgrad", "kink", init=distances)
    lost = (lambda x, weight: (distances(x), weight.sin() * weight.data), 3)
    fails(Apply, "gradgrad", init=lost, lenient=True, tensor="gradient of parameter 'weights.0'")


def test_a_backward_that_runs_only_once_warns_and_is_still_checked():
    def kernel(factor):
        class Forgets(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.slope = x.cos()
                return x.sin()

            @staticmethod
            def backward(ctx, grad):
                slope = ctx.slope
                del ctx.slope
                return factor * grad * slope

        return Forgets.apply

    warns(Apply, "grad", "second backward", init=kernel(1))
    fails(Apply, "grad", init=kernel(2), lenient=True, kind="wrong_gradient")


def test_a_slight_loss_of_precision_warns_and_a_large_one_fails():
    def with_epsilon(times):
        return lambda x: x + times * torch.finfo(x.dtype).eps

    warns(Apply, "precision", "a little less accurate", init=with_epsilon(2e3))
    fails(Apply, "precision", init=with_epsilon(1e6), lenient=True)


def test_in_half_precision_a_few_flipped_elements_warn_and_many_fail():
    def changes(count):
        return lambda x: x + (torch.arange(100) < count * (x.dtype == torch.bfloat16))

    options = {"inputs": randn(100), "dtypes": torch.bfloat16}
    warns(Apply, "precision", "a few elements", init=changes(2), **options)
    fails(Apply, "precision", init=changes(50), lenient=True, **options)


def test_in_half_precision_a_gradient_that_should_be_zero_warns():
    def function(x, weight):
        return x + (x.dtype == torch.bfloat16) * (weight - weight.detach())

    warns(Apply, "precision", "cancels to zero", init=(function, 5), dtypes=torch.bfloat16)


def test_dropout_that_waits_for_gradients_warns():
    def drops(x):
        return F.dropout(x, 0.5, training=torch.is_grad_enabled())

    warns(Apply, "grad_mode", "only while gradients are on", init=drops)
    fails(Apply, "grad_mode", init=lambda x: x + torch.is_grad_enabled(), lenient=True)


def test_a_gradient_below_the_rounding_of_a_cancelled_term_is_not_wrong():
    expect("inconclusive", Apply, "grad", init=lambda x: (1 + 1e-19 * x.tanh()) - 1)


def normalised_layer(activation):
    return nn.Sequential(weight_norm(nn.Linear(5, 3)), Apply(activation))


def test_torchs_bug_in_weight_norm_is_named_and_hides_no_other():
    assert "known bug of torch's" in fails(normalised_layer, "gradgrad", init=torch.sin).message
    warns(normalised_layer, "gradgrad", "weight_norm", init=torch.sin)
    wrong = custom(torch.exp, lambda grad, x: grad * x.exp().detach())
    assert "known bug" not in fails(normalised_layer, "gradgrad", init=wrong, lenient=True).message


@pytest.mark.parametrize("function", [lambda x: x.view(2, -1), reads_as_dense], ids=["raises", "wrong numbers"])
def test_a_layout_bug_behind_batch_norm_is_not_taken_for_torchs(function):
    result = fails(lambda: nn.Sequential(nn.BatchNorm2d(3), Apply(function)), "memory_format", inputs=IMAGES)
    assert "known bug" not in result.message


def test_torchs_bug_in_the_layout_of_batch_norm_is_named():
    fails(nn.BatchNorm1d, "noncontiguous", "known bug of torch's", init=5)


class Counts(nn.Module):
    def __init__(self, shape=(), device=None):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(5, device=device))
        self.register_buffer("offset", torch.zeros(shape))

    def forward(self, x):
        return x * self.weight + self.offset


class Projects(nn.Module):
    def __init__(self, combine, dtype=None):
        super().__init__()
        self.combine = combine
        self.first = nn.Linear(5, 5, dtype=dtype)
        self.second = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.combine(self.first(x), self.second)


def test_a_tensor_that_ignores_the_factory_arguments_fails_only_if_it_does_harm():
    warns(Counts, "factory_kwargs", tensor="offset")
    fails(Counts, "factory_kwargs", init=5, lenient=True, tensor="offset")
    warns(Projects, "factory_kwargs", init=torch.mul, tensor="second")
    fails(Projects, "factory_kwargs", init=torch.matmul, lenient=True, tensor="second")


class NamesItsDtype(nn.Linear):
    def __init__(self, dtype="float32"):
        super().__init__(5, 3)


class QuantisesToItsDtype(nn.Linear):
    def __init__(self, dtype=torch.int8):
        super().__init__(5, 3)


class GivesItsDtypeToNumpy(nn.Linear):
    def __init__(self, dtype=None):
        super().__init__(5, 3)
        self.table = np.zeros(3, dtype=dtype)


@pytest.mark.parametrize("module", [NamesItsDtype, QuantisesToItsDtype, GivesItsDtypeToNumpy])
def test_an_argument_named_dtype_need_not_be_torchs(module):
    expect("skipped", module, "factory_kwargs")
    passes(nn.Linear, "factory_kwargs", init=FunctionInput(5, 3, dtype=torch.float32))


def holding(value):
    inner = nn.Linear(5, 3)
    inner.options = {"size": 3, "extra": [0, value]}
    return nn.Sequential(nn.Tanh(), inner)


def test_a_copy_that_raises_names_the_attribute():
    function = lambda x: x  # noqa: E731
    path = "1.options['extra'][1]"
    fails(lambda: holding(function), "pickle", path, submodule="1", source=line_of(function))
    fails(lambda: holding(threading.Lock()), "deepcopy", path, submodule="1")
