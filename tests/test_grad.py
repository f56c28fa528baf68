import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WRONG_INPUT_GRADIENT,
    WRONG_X_GRADIENT,
    Apply,
    custom,
    expect,
    fails,
    passes,
    results,
    wrong_gradient_of,
)
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from gradspec import CustomGradient, FunctionInput, randint, randn


def scaled_sine(factor):
    return custom(torch.sin, lambda g, x: factor * g * x.cos())


def wrong_at(index):
    def backward(g, x):
        gradient = (g * x.cos()).flatten().clone()
        gradient[index] *= -1
        return gradient.view_as(x)

    return custom(torch.sin, backward)


@pytest.mark.parametrize("seed", range(3))
def test_the_stated_resolution(seed):
    fails(Apply, "grad", init=scaled_sine(1.0002), seed=seed, **WRONG_X_GRADIENT)
    fails(Apply, "grad", init=wrong_at(7777), inputs=randn(100, 100), seed=seed, element=(77, 77), **WRONG_X_GRADIENT)
    faint = FunctionInput(lambda x, loud, quiet: x * loud * 1e4 + 1e-4 * scaled_sine(0.9)(quiet), 5, 5)
    fails(Apply, "grad", init=faint, seed=seed, **wrong_gradient_of("weights.1"))


def test_a_failure_names_the_submodule_and_the_function():
    def network():
        return nn.Sequential(nn.Linear(5, 5), nn.Sequential(nn.Tanh(), Apply(scaled_sine(2))), nn.Linear(5, 2))

    result = fails(network, "grad", submodule="1.1", culprit="HandwrittenBackward", **WRONG_INPUT_GRADIENT)
    assert len(result.message) < 600 and result.error_map.shape == (3, 5)


@dataclasses.dataclass
class Pair:
    values: torch.Tensor
    rank: torch.Tensor
    nothing: None = None


def test_nested_inputs_and_outputs():
    def nested(sine):
        return lambda given: {"a": (given["x"].exp(), Pair(sine(given["more"][0]), given["x"].argmax()))}

    inputs = ({"x": randn(3), "more": [randn(2)]},)
    passes(Apply, "grad", init=nested(torch.sin), inputs=inputs)
    wrong = {"kind": "wrong_gradient", "tensor": "gradient of input x['more'][0]"}
    fails(Apply, "grad", "output['a'][1].values", init=nested(scaled_sine(2)), inputs=inputs, **wrong)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.calls, self.source = [], 0, torch.Generator().manual_seed(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.history.append(x.detach().sum().item() * 0 + 1)
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.source) + torch.rand(())
        output = x.sin() * (self.calls + len(self.history) + self.total.item() + noise)
        self.total += x.detach().sum()
        return output


SOUND = {
    "kink": (Apply, {"init": torch.abs, "inputs": torch.tensor([0.0, 1.0, 0.0])}),
    "beside a kink": (Apply, {"init": lambda x: (x - 1e-9).relu() + x, "inputs": torch.tensor([0.0, 1.0])}),
    "tie": (Apply, {"init": lambda x: x.amax(), "inputs": torch.ones(4)}),
    "median of equals": (Apply, {"init": lambda x: x.median(0).values, "inputs": torch.ones(3)}),
    "near a pole": (Apply, {"init": torch.reciprocal, "inputs": torch.tensor([1e-7, 3e-7])}),
    "huge": (Apply, {"init": lambda x: x**3, "inputs": torch.tensor([1e8, -3e9])}),
    "infinite part": (Apply, {"init": lambda x: x.sin().masked_fill(torch.eye(3, 5, dtype=torch.bool), -torch.inf)}),
    "constant part": (Apply, {"init": lambda x: (x.sin(), x.softmax(-1).sum(-1))}),
    "stride 0": (Apply, {"init": lambda x: x.cumprod(0), "inputs": torch.randn(1, 3).expand(4, 3)}),
    "sparse input": (Apply, {"init": (torch.sparse.mm, (3, 2)), "inputs": torch.eye(3).to_sparse().requires_grad_()}),
    "sparse gradient": (nn.Embedding, {"init": FunctionInput(4, 2, sparse=True), "inputs": randint(3, high=4)}),
    "packed": (nn.LSTM, {"init": (2, 2), "inputs": (pack_sequence([torch.randn(3, 2), torch.randn(1, 2)]),)}),
    "lazy": (nn.LazyLinear, {"init": 2}),
    "in place": (nn.SiLU, {"init": True}),
    "stateful and random": (Remembers, {}),
    "complex": (Apply, {"init": lambda z: z.conj() * z.abs(), "dtypes": torch.complex64}),
    "old weight norm": (lambda: nn.utils.weight_norm(nn.Linear(5, 2)), {}),
    "reentrant checkpoint": (Apply, {"init": lambda x: checkpoint(torch.sin, x, use_reentrant=True)}),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_modules_pass(name):
    module_cls, options = SOUND[name]
    for seed in range(3):
        passes(module_cls, "grad", seed=seed, **options)


def test_a_gradient_that_is_wrong_at_just_the_sample_fails():
    at_zero = {"inputs": torch.zeros(3), "kind": "missing_gradient"}
    fails(Apply, "grad", init=lambda x: torch.where(x == 0, x * 0, x.sinh()), **at_zero)
    fails(Apply, "grad", init=lambda x: torch.where(x.abs() < 1e-9, x * 0, x.sinh()), **at_zero)
    greedy = custom(lambda x: x.amax(), lambda g, x: g * (x == x.amax()))
    fails(Apply, "grad", init=greedy, inputs=torch.ones(4), **WRONG_X_GRADIENT)
    steep = custom(torch.relu, lambda g, x: g * torch.where(x == 0, 5.0, (x > 0).to(g.dtype)))
    fails(Apply, "grad", init=steep, inputs=torch.tensor([0.0, 1.0]), **WRONG_X_GRADIENT)


def test_a_float32_cast_is_lifted_and_hides_nothing():
    passes(Apply, "grad", init=lambda x: x.float().softmax(-1).to(x.dtype))
    fails(Apply, "grad", init=lambda x: scaled_sine(1.001)(x.float()).to(x.dtype), **WRONG_X_GRADIENT)


def test_zero_weights_hide_nothing():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(5))

        def forward(self, x):
            return x + self.gate * scaled_sine(2)(x)

    fails(Gated, "grad", **WRONG_X_GRADIENT)


def test_what_cannot_be_resolved_is_inconclusive_unless_a_reference_decides():
    options = {"init": lambda x: 1e14 + x.sin(), "dtypes": torch.float64}
    expect("inconclusive", Apply, "grad", kind="undecided", **options)
    passes(Apply, "grad", reference_fn=lambda module, params, x: 1e14 + x.sin(), **options)
    fails(Apply, "grad", reference_fn=lambda module, params, x: 1e14 + x.cos(), **options, **WRONG_X_GRADIENT)


def test_an_unseeded_generator_is_inconclusive():
    expect("inconclusive", Apply, "grad", init=lambda x: x * random.SystemRandom().random(), kind="undecided")


def test_nothing_to_differentiate_is_no_pass():
    expect("skipped", nn.Identity, "grad", inputs=randint(3, high=3), kind="not_applicable")
    expect("skipped", nn.Linear, "grad", init=(5, 2), inputs=randn(0, 5), kind="not_applicable")
    expect("inconclusive", Apply, "grad", init=lambda x: x.softmax(-1).sum(-1), kind="nothing_compared")


def straight_through(x, weight):
    return (x.round() - x).detach() + x, weight.sin()


def test_a_declared_gradient_is_left_out_and_the_rest_is_checked():
    declared = CustomGradient(wrt="x", output=0, reason="straight through")
    result = fails(Apply, "grad", init=(straight_through, 3), **WRONG_X_GRADIENT)
    assert result.suggestion.startswith("custom_gradients=gradspec.CustomGradient(wrt='x',")
    for check in ("grad", "gradgrad", "forward_ad"):
        passes(Apply, check, init=(straight_through, 3), custom_gradients=declared)
    broken = (lambda x, w: (straight_through(x, w)[0], scaled_sine(2)(w)), 3)
    fails(Apply, "grad", init=broken, custom_gradients=declared, **wrong_gradient_of("weights.0"))


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_a_declared_gradient_is_held_to_its_reference(factor, status):
    declared = CustomGradient(wrt=0, output=0, reason="straight through", reference=lambda module, g, x: factor * g)
    expect(status, Apply, "grad", init=(straight_through, 3), custom_gradients=declared)


def test_a_declaration_that_names_nothing_is_an_error():
    misspelt = CustomGradient(wrt="wieght", reason="r")
    expect("error", nn.Linear, "grad", "'weight'", init=(5, 2), custom_gradients=misspelt, kind="bad_entry")


def test_second_order():
    frozen_slope = custom(torch.exp, lambda g, x: g * x.exp().detach())
    passes(Apply, "grad", init=frozen_slope)
    fails(Apply, "gradgrad", init=frozen_slope, kind="missing_gradient", suggestion="supports_gradgrad=False")
    expect("skipped", Apply, "gradgrad", init=frozen_slope, supports_gradgrad=False, kind="rule")
    passes(Apply, "gradgrad", init=scaled_sine(1))
    passes(Apply, "gradgrad", init=lambda x: F.scaled_dot_product_attention(x, x, x), inputs=randn(1, 2, 3, 4))


def test_second_order_takes_a_strided_cotangent():
    wrong_if_strided = custom(torch.exp, lambda g, x: g * x.exp() * (1 if g.is_contiguous() else 2))
    fails(Apply, "gradgrad", init=wrong_if_strided, culprit="HandwrittenBackward", **WRONG_X_GRADIENT)


class DeepTanh(nn.Module):
    """Its gradients vanish: a layer shrinks them to about a half."""

    def __init__(self, depth, calls, change_of_bias=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(depth))
        self.count_call = lambda: calls.append(None)
        self.change_of_bias = change_of_bias or {}

    def forward(self, x):
        self.count_call()
        for at, layer in enumerate(self.layers):
            x = F.linear(x, layer.weight, self.change_of_bias.get(at, torch.clone)(layer.bias)).tanh()
        return x


@pytest.mark.slow
@pytest.mark.parametrize("check", ["grad", "gradgrad"])
def test_tensors_whose_gradients_vanish_are_not_measured_one_by_one(check):
    calls = []
    expect("inconclusive", lambda: DeepTanh(100, calls), check, "rounding drowns", kind="undecided")
    assert 0 < len(calls) < 400  # One ladder of steps for each of the 200 tensors would be 9,000.


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "factor"), [(59, 1.001), (48, 1.001), (40, 1.01), (45, 1e-20), (45, 0.0), (2, 1e20)])
def test_a_wrong_gradient_is_found_among_those_that_vanish(layer, factor):
    wrong = custom(torch.clone, lambda g, bias: factor * g)
    fails(lambda: DeepTanh(60, [], {layer: wrong}), "grad", tensor=f"gradient of parameter 'layers.{layer}.bias'")


class OneHugeWeight(nn.Module):
    def __init__(self, function, size):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.zeros(5, 5))
        self.weight.data[1, 2] = size

    def forward(self, x):
        return self.function(x @ self.weight)


@pytest.mark.parametrize("size", [1e13, 4e15, 1e20])
def test_steps_that_saturate_a_function_are_no_ground_for_blame(size):
    passes(OneHugeWeight, "grad", init=(torch.tanh, size))
    expect("inconclusive", OneHugeWeight, "grad", init=(torch.sin, size), kind="undecided")
    doubled = custom(torch.tanh, lambda g, x: 2 * g / x.cosh() ** 2)
    fails(OneHugeWeight, "grad", init=(doubled, size), kind="wrong_gradient")


@pytest.mark.parametrize("function", [torch.tanh, nn.functional.softsign])
@pytest.mark.parametrize("seed", range(4))
def test_saturation_at_the_smallest_step_is_not_taken_for_a_wrong_kink(function, seed):
    (result,) = results(OneHugeWeight, "grad", init=(function, 1e28), seed=seed)
    assert result.status in ("passed", "inconclusive"), result.message


@pytest.mark.parametrize("now", [1.7e12, 1.7e18], ids=["milliseconds", "nanoseconds"])
def test_a_phase_that_a_timestamp_swallows_is_not_blamed(now):
    expect("inconclusive", Apply, "grad", init=(lambda x, rate, phase: (rate * (x + now) + phase).sin(), 5, 5))


def test_a_wrong_factor_beside_a_timestamp_is_still_found():
    wrong_sine = custom(torch.sin, lambda g, x: 2 * g * x.cos())
    wave = (lambda x, rate, phase: wrong_sine(rate * (x + 1.7e12) + phase), 5, 5)
    fails(Apply, "grad", init=wave, **wrong_gradient_of("weights.0"))


def test_a_missing_gradient_is_found_where_every_call_returns_the_same_memory():
    workspace = torch.empty(3, 5, dtype=torch.float64)

    def in_workspace(x):
        return torch.sin(x.detach(), out=workspace)

    fails(Apply, "grad", init=in_workspace, dtypes="float64", kind="missing_gradient", tensor="gradient of input 'x'")


def test_the_wrong_output_is_named_in_a_result_that_holds_itself():
    def cyclic(x):
        result = {"right": x.cos(), "count": x.argmax()}
        result["itself"] = result
        result["wrong"] = scaled_sine(2)(x)
        return result

    fails(lambda: Apply(cyclic), "grad", "output['wrong']", **WRONG_X_GRADIENT)


def test_a_nan_gradient_beside_an_infinite_input_fails():
    masked = torch.tensor([[-torch.inf, -torch.inf], [1.0, 2.0]])
    fails(
        Apply,
        "grad",
        init=lambda x: x.log_softmax(-1)[1],
        inputs=masked,
        kind="not_finite",
        tensor="gradient of input 'x'",
    )
