import torch
from helpers import WRONG_OUTPUT, Apply, custom, expect, fails, passes
from torch import nn


def sine(forward_factor=1.0, batch_factor=1.0):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos()

        @staticmethod
        def jvp(ctx, tangent):
            return forward_factor * tangent * ctx.saved_tensors[0].cos()

        @staticmethod
        def vmap(info, axes, x):
            return batch_factor * Sine.apply(x), axes[0]

    return Sine.apply


def test_forward_mode():
    passes(nn.Linear, "forward_ad", init=(5, 2))
    passes(Apply, "forward_ad", init=sine())
    fails(Apply, "forward_ad", init=sine(forward_factor=1.001), kind="wrong_gradient", tensor="tangent of input 'x'")


def test_forward_mode_nested():
    fails(nn.LayerNorm, "forward_ad", init=5, supports_forward_ad=True, kind="wrong_gradient")
    passes(nn.LayerNorm, "forward_ad", init=5)


def test_vmap():
    passes(nn.Linear, "vmap", init=(5, 2))
    passes(Apply, "vmap", init=sine())
    fails(Apply, "vmap", init=sine(batch_factor=2), **WRONG_OUTPUT)


def test_a_refusal_is_unsupported_unless_the_entry_claims_support():
    plain = custom(torch.sin, lambda g, x: g * x.cos())
    for check in ("forward_ad", "vmap"):
        expect("unsupported", Apply, check, init=plain, kind="refusal")
        fails(Apply, check, init=plain, kind="broken_claim", **{f"supports_{check}": True})
        expect("skipped", Apply, check, init=plain, kind="rule", **{f"supports_{check}": False})
