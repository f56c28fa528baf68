import pytest
import torch
from helpers import Apply, expect, fails, passes
from torch import nn

import gradspec
from gradspec import ErrorModuleInput, FunctionInput, ModuleInput, rand, randn


@pytest.mark.parametrize(
    ("reference", "status", "phrase"),
    [
        (lambda module, params, x: x.clamp(min=0), "passed", ""),
        (lambda module, params, x: x.detach().numpy().astype("float64").clip(0), "passed", ""),
        (lambda module, params, x: x.abs(), "failed", "output differs: worst at ["),
        (lambda module, params, x: x.clamp(min=0)[None], "failed", "differs in shape"),
        (lambda module, params, x: x.clamp(min=0).double(), "failed", "differs in dtype"),
        (lambda module, params, x: (x, x), "failed", "differs in structure"),
        (lambda module, params, x: x.nonsense, "error", "the reference raised AttributeError"),
    ],
)
def test_forward_against_a_reference(reference, status, phrase):
    expect(status, nn.ReLU, "forward", phrase, reference_fn=reference)


def test_forward_finds_nan_and_changed_inputs():
    fails(Apply, "forward", "is NaN, from finite inputs", init=torch.log)
    fails(Apply, "forward", "changed its input 'x'", init=torch.relu_)
    passes(Apply, "forward", init=torch.relu_, inplace=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_honest_rounding_passes(dtype):
    def network():
        return nn.Sequential(
            nn.Linear(5, 32), nn.LayerNorm(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 4), nn.Softmax(-1)
        )

    for seed in range(5):
        passes(network, "precision", dtypes=dtype, seed=seed)


def test_a_difference_that_rounding_could_explain_is_no_pass():
    tied = {"inputs": torch.full((3,), 0.5), "reference_fn": lambda module, params, x: (x > 0.5) * 1.0}
    expect("inconclusive", Apply, "forward", "a kink or a tie", init=lambda x: (x >= 0.5) * 1.0, **tied)


def test_overflow_and_cancellation_fail():
    offset = rand(3, 5, low=1000, high=1001)
    fails(Apply, "precision", "float16", init=lambda x: (x * x).sqrt(), inputs=offset, dtypes=torch.float16)
    fails(Apply, "precision", init=lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, inputs=offset)
    passes(Apply, "precision", init=lambda x: x.var(-1), inputs=offset)
    passes(Apply, "precision", init=lambda x: (10 * x).tanh(), inputs=rand(5, low=0.5, high=0.6))
    passes(Apply, "precision", init=torch.exp, dtypes=torch.complex64)


@pytest.mark.parametrize(
    ("init", "declared", "status", "phrase"),
    [
        (2.0, {"error_type": ValueError, "error_regex": "between 0 and 1"}, "passed", ""),
        (2.0, {"error_type": KeyError}, "failed", "must raise KeyError, but raised ValueError"),
        (2.0, {"error_type": ValueError, "error_regex": "other words"}, "failed", "must match"),
        (0.5, {"error_type": ValueError}, "failed", "accepted the input"),
        (0.5, {"error_type": TypeError, "error_on": "forward"}, "passed", ""),
    ],
)
def test_errors(init, declared, status, phrase):
    bad = ErrorModuleInput(ModuleInput(FunctionInput(init), FunctionInput("no tensor")), **declared)
    expect(
        status, nn.Dropout, "errors", phrase, inputs=randn(2), module_error_inputs_func=lambda *args, **kwargs: [bad]
    )


def convolution_then_batch_norm():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.GELU())


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_a_bias_before_a_normalisation_is_only_rounding(seed):
    entry = gradspec.ModuleInfo(convolution_then_batch_norm, inputs=gradspec.randn(8, 4, 24, 24))
    report = gradspec.run(entry, checks="precision", devices="cpu", dtypes="float32", seed=seed)
    assert [result.status for result in report.results] == ["passed"], report


def test_a_gradient_that_should_cancel_and_does_not_fails():
    def model():
        made = convolution_then_batch_norm()
        made.register_forward_hook(leak_into_the_bias)
        return made

    def leak_into_the_bias(made, _args, output):
        bias = made[0].bias[:, None, None]
        return output + 0.01 * (bias - bias.detach()) * (output.dtype == torch.float32)

    entry = gradspec.ModuleInfo(model, inputs=gradspec.randn(8, 4, 24, 24))
    (result,) = gradspec.run(entry, checks="precision", devices="cpu", dtypes="float32").results
    assert result.status == "failed" and "'0.bias'" in result.message
