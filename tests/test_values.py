import pytest
import torch
from helpers import WRONG_OUTPUT, Apply, assert_facts, expect, fails, passes, wrong_gradient_of
from torch import nn

import gradspec
from gradspec import ErrorModuleInput, FunctionInput, ModuleInput, rand, randn

OF_ANOTHER_STRUCTURE = {"kind": "wrong_structure", "tensor": "output"}


@pytest.mark.parametrize(
    ("reference", "status", "facts"),
    [
        (lambda module, params, x: x.clamp(min=0), "passed", {}),
        (lambda module, params, x: x.detach().numpy().astype("float64").clip(0), "passed", {}),
        (lambda module, params, x: x.abs(), "failed", WRONG_OUTPUT),
        (lambda module, params, x: x.clamp(min=0)[None], "failed", OF_ANOTHER_STRUCTURE),
        (lambda module, params, x: x.clamp(min=0).double(), "failed", OF_ANOTHER_STRUCTURE),
        (lambda module, params, x: (x, x), "failed", OF_ANOTHER_STRUCTURE),
        (lambda module, params, x: x.nonsense, "error", {"kind": "bad_entry", "raised": "AttributeError"}),
    ],
)
def test_forward_against_a_reference(reference, status, facts):
    expect(status, nn.ReLU, "forward", reference_fn=reference, **facts)


def test_forward_finds_nan_and_changed_inputs():
    fails(Apply, "forward", init=torch.log, kind="not_finite", tensor="output")
    fails(Apply, "forward", init=torch.relu_, kind="broken_contract", tensor="x", suggestion="inplace=True")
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
    expect("inconclusive", Apply, "forward", init=lambda x: (x >= 0.5) * 1.0, kind="undecided", **tied)


def test_overflow_and_cancellation_fail():
    offset = rand(3, 5, low=1000, high=1001)
    fails(Apply, "precision", init=lambda x: (x * x).sqrt(), inputs=offset, dtypes=torch.float16, tensor="output")
    fails(Apply, "precision", init=lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, inputs=offset, **WRONG_OUTPUT)
    passes(Apply, "precision", init=lambda x: x.var(-1), inputs=offset)
    passes(Apply, "precision", init=lambda x: (10 * x).tanh(), inputs=rand(5, low=0.5, high=0.6))
    passes(Apply, "precision", init=torch.exp, dtypes=torch.complex64)


@pytest.mark.parametrize(
    ("init", "declared", "status", "kind", "raised"),
    [
        (2.0, {"error_type": ValueError, "error_regex": "between 0 and 1"}, "passed", None, ""),
        (2.0, {"error_type": KeyError}, "failed", "exception", "ValueError"),
        (2.0, {"error_type": ValueError, "error_regex": "other words"}, "failed", "broken_contract", "ValueError"),
        (0.5, {"error_type": ValueError}, "failed", "broken_contract", ""),
        (0.5, {"error_type": TypeError, "error_on": "forward"}, "passed", None, ""),
    ],
)
def test_errors(init, declared, status, kind, raised):
    bad = ErrorModuleInput(ModuleInput(FunctionInput(init), FunctionInput("no tensor")), **declared)
    options = {"inputs": randn(2), "module_error_inputs_func": lambda *args, **kwargs: [bad]}
    expect(status, nn.Dropout, "errors", kind=kind, raised=raised, **options)


def convolution_then_batch_norm():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.GELU())


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_a_bias_before_a_normalisation_is_only_rounding(seed):
    entry = gradspec.ModuleInfo(convolution_then_batch_norm, inputs=gradspec.randn(8, 4, 24, 24))
    report = gradspec.run(entry, checks="precision", devices="cpu", dtypes="float32", seed=seed)
    assert [result.status for result in report.results] == ["passed", "passed"], report


def test_a_gradient_that_should_cancel_and_does_not_fails():
    def model():
        made = convolution_then_batch_norm()
        made.register_forward_hook(leak_into_the_bias)
        return made

    def leak_into_the_bias(made, _args, output):
        bias = made[0].bias[:, None, None]
        return output + 0.01 * (bias - bias.detach()) * (output.dtype == torch.float32)

    entry = gradspec.ModuleInfo(model, inputs=gradspec.randn(8, 4, 24, 24))
    result, _ = gradspec.run(entry, checks="precision", devices="cpu", dtypes="float32").results
    assert_facts(result, status="failed", **wrong_gradient_of("0.bias"))
