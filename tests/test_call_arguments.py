"""Layers and masks among the arguments of forward."""

import pytest
import torch
from helpers import custom, fails, results
from torch import nn

import gradspec
from gradspec import randn

EAGER = ["values", "gradients", "contract"]


class Residual(nn.Module):
    def forward(self, x, layers):
        return x + layers["inner"](x)


def test_a_layer_is_cast_and_copied_with_the_call():
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    found = results(Residual, EAGER, inputs=(randn(5, 4), {"inner": layer}), dtypes=(torch.float32, torch.float64))
    assert [result for result in found if result.status in ("failed", "error")] == []
    assert {result.check for result in found if result.status == "passed"} >= {"forward", "grad", "registration"}
    assert layer.training
    assert layer[1].num_batches_tracked == 0
    assert all(parameter.grad is None and parameter.dtype == torch.float32 for parameter in layer.parameters())


def test_the_gradients_of_a_layer_in_the_call_are_compared():
    class Detaches(nn.Module):
        def forward(self, x, layer):
            return x @ (layer.weight if x.is_contiguous() else layer.weight.detach())

    inputs = (randn(5, 4), nn.Linear(4, 4))
    fails(Detaches, "noncontiguous", inputs=inputs, tensor="gradient of input 'layer.weight'")


class Masks(nn.Module):
    add = staticmethod(custom(torch.add, lambda grad, x, mask: (grad, None)))

    def forward(self, x, mask=None, state=None):
        return self.add(x, state if mask is None else mask).sigmoid()


@pytest.mark.parametrize("mask", [torch.ones(3, 3).tril(), torch.full((3, 3), -1e9).triu(1), torch.ones(3, 3)])
def test_a_float_mask_gets_no_gradient(mask):
    assert gradspec.check_module(Masks(), (torch.randn(3, 3), mask), checks="grad", devices="cpu", require="grad").ok


@pytest.mark.parametrize("state", [torch.zeros(3, 3), torch.rand(3, 3)])
def test_another_float_input_gets_one(state):
    with pytest.raises(AssertionError, match="'state'"):
        gradspec.check_module(Masks(), torch.randn(3, 3), {"state": state}, checks="grad", devices="cpu")
