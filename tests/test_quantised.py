"""Quantised outputs, inputs and buffers, in float8 and in integers."""

import pytest
import torch
from helpers import (
    KERNEL_GROUPS,
    kernel_status,
    results,
    run_kernel,
)
from torch import nn

import gradspec
from gradspec import randn


def quantised(x, dtype=torch.float8_e4m3fn, headroom=1.0, work=None):
    x = x.to(work or x.dtype).tanh()
    scale = x.abs().amax(-1, keepdim=True) / 100
    return ((x / (headroom * scale)).round() if dtype == torch.int8 else x / (headroom * scale)).to(dtype), scale


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_quantised_outputs_are_held_to_the_twins_rounding(stored, dtype):
    options = {"twin": lambda x: quantised(x, stored), "differentiable": False, "dtypes": dtype}
    assert run_kernel(lambda x: quantised(x, stored, work=torch.float32), KERNEL_GROUPS, **options).ok
    assert kernel_status(lambda x: quantised(x, stored, headroom=1.5), **options) == "failed"


def test_an_exact_tie_of_a_quantiser_may_go_either_way():
    def fake_quantised(x, rounded):
        scale = x.abs().amax(-1, keepdim=True) / 6.5
        return rounded(x / scale) * scale

    options = {"twin": lambda x: fake_quantised(x, torch.round), "differentiable": False}
    assert kernel_status(lambda x: fake_quantised(x, lambda y: (y + 0.5).floor()), **options) == "passed"
    assert kernel_status(lambda x: fake_quantised(x, torch.floor), **options) == "failed"


def test_float8_inputs_and_buffers_keep_their_dtype():
    class Dequantises(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(5, 2).to(torch.float8_e4m3fn))

        def forward(self, values, scale):
            assert values.dtype == self.weight.dtype == torch.float8_e4m3fn
            return (values.to(scale.dtype) * scale) @ self.weight.to(scale.dtype)

    inputs = (torch.randn(3, 5).to(torch.float8_e4m3fn), randn(3, 1))
    checks = ["values", "gradients", "noncontiguous", "pickle", "state_dict", "batch_independence", "twin"]
    found = results(Dequantises, checks, inputs=inputs, twin=Dequantises, batch_dim=0, dtypes=["float32", "float64"])
    assert {each.status for each in found} <= {"passed", "skipped"}


def test_a_buffer_of_torchs_quantised_dtypes_works():
    class Dequantises(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.quantize_per_tensor(torch.randn(5, 2), 0.1, 0, torch.qint8))

        def forward(self, x):
            return x @ self.weight.dequantize().to(x.dtype)

    found = results(Dequantises, ["values", "grad", "noncontiguous", "state_dict"])
    assert {each.status for each in found} <= {"passed", "skipped"}


@pytest.mark.slow
def test_a_million_quantised_elements_all_lie_within_the_twins_rounding():
    def scaled(factor):
        return lambda x: (x * factor).to(torch.float8_e4m3fn)

    options = {"twin": scaled(3), "differentiable": False, "dtypes": "bfloat16", "inputs": gradspec.rand(2**20, high=1)}
    assert kernel_status(scaled(3.04), **options) == "passed"
    assert kernel_status(scaled(3.3), **options) == "failed"
