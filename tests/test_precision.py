"""`precision` tells a wrong result in a narrow dtype from rounding."""

import pytest
import torch
from helpers import (
    Apply,
    custom,
    expect,
    fails,
    not_ok,
    passes,
    results,
    wrong_gradient_of,
)
from torch import nn

import gradspec
from gradspec import randn


def relu_net(last=torch.clone):
    return nn.Sequential(Apply(last), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (0, "failed"), (1.3, "failed")])
def test_half_precision_tells_a_wrong_factor_from_kinks(factor, status, seed):
    scaled = custom(torch.clone, lambda g, x: g * factor if g.dtype == torch.bfloat16 else g)
    expect(status, relu_net, "precision", init=scaled, inputs=randn(8, 16), dtypes="bfloat16", seed=seed)


def test_a_small_gradient_in_half_precision_is_not_excused_by_a_large_one():
    dropped = custom(torch.clone, lambda g, w: g * (g.dtype != torch.bfloat16))
    faint = (lambda x, w: x + 1e-3 * dropped(w), 5)
    fails(Apply, "precision", init=faint, dtypes="bfloat16", **wrong_gradient_of("weights.0"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_positions_must_not_collide_along_a_declared_axis(dtype):
    def with_positions(counted_in):
        return lambda x: x + torch.arange(len(x)).to(counted_in or x.dtype).sin()[:, None].to(x.dtype)

    options = {"dtypes": dtype, "dynamic_axes": {"x": 0}}
    fails(Apply, "precision", init=with_positions(None), tensor="output", **options)
    passes(Apply, "precision", init=with_positions(torch.float32), **options)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("layers", "inputs", "dtype"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), gradspec.rand(2, 6, low=2, high=4), "float32"),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), randn(8, 6), "bfloat16"),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), randn(2, 3, 8, 8), "bfloat16"),
    ],
)
def test_precision_does_not_blame_a_stock_batch_norm(layers, inputs, dtype, seed):
    assert not not_ok(results(layers, "precision", inputs=inputs, dtypes=dtype, seed=seed))


def test_precision_holds_autocast_inside_a_module_to_its_dtype():
    def product(x, weight, error=0.0):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ weight).to(x.dtype) * (1 + error * (x.dtype == torch.float32))

    passes(Apply, "precision", init=(product, (5, 4)))
    fails(Apply, "precision", init=(lambda x, weight: product(x, weight, 0.5), (5, 4)), tensor="output")


def test_nan_in_float64_alone_is_no_loss_of_precision():
    def masked_softmax(x):
        hidden = torch.zeros_like(x).index_fill(0, torch.tensor([0]), torch.finfo(x.dtype).min)
        return (x + hidden).softmax(-1, dtype=torch.float32).to(x.dtype)

    passes(Apply, "precision", "lifted", init=masked_softmax)
