"""`autocast` compares values, and `checkpoint` tries both forms."""

import pytest
import torch
from helpers import Apply, custom, expect, fails, line_of, passes
from torch import nn

from gradspec import randn
from gradspec._backends.autocast import FastHalfProducts


class Rotary(nn.Module):
    def __init__(self, start, in_float32=False):
        super().__init__()
        self.start = start
        self.in_float32 = in_float32

    def forward(self, x):
        positions = self.start + torch.arange(len(x), dtype=x.dtype)
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu") and not self.in_float32):
            angles = positions[:, None] @ 0.5 ** torch.arange(5, dtype=x.dtype)[None]
        return x * angles.float().cos()


def test_positions_that_collapse_in_a_product_fail_with_their_line():
    fails(Rotary, "autocast", "integers up to 1002", init=1000, source=line_of(Rotary.forward, 3), lenient=True)
    passes(Rotary, "autocast", init=(1000, True))


def test_one_output_can_be_wrong_beside_a_right_one():
    fails(Apply, "autocast", init=lambda x: (x.sin(), Rotary(1000)(x)), kind="wrong_value", tensor="output[1]")


def test_a_declared_axis_is_tried_past_what_bfloat16_can_count():
    passes(Rotary, "autocast", init=0)
    fails(Rotary, "autocast", "at size 1024", init=0, dynamic_axes={"x": (0,)})
    passes(Rotary, "autocast", init=(0, True), dynamic_axes={"x": (0,)})


def halved_in_16_bits(cotangent, x, weight):
    share = 1.0 if cotangent.dtype == torch.float32 else 0.5
    return share * cotangent.float() @ weight.T, x.T @ cotangent.float()


class BiasBeforeNorm(nn.Module):
    """The gradient of its bias is zero but for rounding."""

    def __init__(self, product):
        super().__init__()
        self.project = Apply(product, (5, 4))
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.layers(self.project(x))


def test_a_gradient_that_is_all_rounding_excuses_no_other():
    options = {"inputs": randn(16, 5), "train_and_eval_differ": False}
    result = passes(BiasBeforeNorm, "autocast", init=torch.mm, **options)
    assert [waiver.tensors for waiver in result.waivers] == [("gradient of parameter 'layers.0.bias'",)]
    fails(BiasBeforeNorm, "autocast", init=custom(torch.mm, halved_in_16_bits), kind="wrong_gradient", **options)


def stock_network():
    blocks = [nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU()) for _ in range(6)]
    return nn.Sequential(*blocks, nn.MaxPool1d(2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_stock_network_passes(seed):
    passes(stock_network, "autocast", inputs=randn(4, 4, 8), seed=seed, train_and_eval_differ=False)


def scatters_probabilities(x, weight):
    rows = torch.arange(len(x))
    return torch.zeros_like(x).index_add(0, rows, (x @ weight).softmax(-1))


def test_a_failure_that_cudas_autocast_would_not_have_only_warns_a_lenient_entry():
    fails(Apply, "autocast", "only on the CPU", init=(scatters_probabilities, (5, 5)))
    expect("warning", Apply, "autocast", init=(scatters_probabilities, (5, 5)), lenient=True)


class RotaryForCuda(Rotary):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x)


def product_for(device_type):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device_type)
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        @torch.amp.custom_bwd(device_type=device_type)
        def backward(ctx, cotangent):
            x, weight = ctx.saved_tensors
            return cotangent @ weight.T, x.T @ cotangent

    return lambda: Apply(Product.apply, (5, 2))


def test_code_that_handles_autocast_on_cuda_alone_does_not_fail_a_lenient_entry():
    expect("warning", RotaryForCuda, "autocast", "only on the CPU", init=1000, lenient=True)
    assert not torch.is_autocast_enabled("cuda")
    expect("unsupported", product_for("cuda"), "autocast", "on cuda alone")
    passes(product_for("cpu"), "autocast")


def test_fast_products_round_as_the_kernels_do():
    left, right = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    with FastHalfProducts():
        fast = left @ right
    assert torch.equal(fast, (left.float() @ right.float()).bfloat16())


def test_checkpoint_tries_the_reentrant_form():
    def skips_work_without_gradients(x):
        return {"value": x.sin() if torch.is_grad_enabled() else x.clone()}

    fails(Apply, "checkpoint", "reentrant", init=skips_work_without_gradients, train_and_eval_differ=False)
    passes(Apply, "checkpoint", init=(lambda x, weight: {"value": x * weight}, 5), train_and_eval_differ=False)
