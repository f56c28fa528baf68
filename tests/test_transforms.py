import pytest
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


def doubling_with(**rules):
    members = {
        "forward": lambda x: 2 * x,
        "setup_context": lambda ctx, inputs, output: None,
        "backward": lambda ctx, g: 2 * g,
    }
    return type(
        "Doubling", (torch.autograd.Function,), {k: staticmethod(v) for k, v in (members | rules).items()}
    ).apply


def raising(error):
    def rule(*_):
        raise error

    return rule


@pytest.mark.parametrize(
    ("check", "rules", "status"),
    [
        ("forward_ad", {"jvp": lambda ctx, t, other: t}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: t @ t}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: (2 * t, t)}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: t[0]}, "failed"),
        ("forward_ad", {"jvp": raising(RuntimeError("no forward mode"))}, "unsupported"),
        ("forward_ad", {}, "unsupported"),
        ("vmap", {"vmap": lambda info, axes, x: (2 * x, 0, 0)}, "failed"),
        ("vmap", {"vmap": lambda info, axes, x: (x @ x, 0)}, "failed"),
        ("vmap", {"vmap": lambda info, x: (2 * x, 0)}, "failed"),
        ("vmap", {"vmap": raising(NotImplementedError())}, "unsupported"),
        ("vmap", {}, "unsupported"),
    ],
)
def test_a_broken_rule_is_no_refusal(check, rules, status):
    expect(status, Apply, check, init=doubling_with(**rules))


@pytest.mark.parametrize("check", ["forward_ad", "vmap"])
def test_a_lack_of_memory_is_no_verdict(check):
    def rule(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    expect("error", Apply, check, init=doubling_with(jvp=rule, vmap=rule), kind="out_of_memory")


def test_a_vmap_rule_meets_a_batch_in_the_last_axis_and_in_the_weights():
    fails(Apply, "vmap", "last axis", init=doubling_with(vmap=lambda info, axes, x: (2 * x, 0)))

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda x, w: x * w)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]))

        @staticmethod
        def vmap(info, axes, x, w):
            return (x * w.flip(0), 0) if axes[0] is None else (x.movedim(axes[0], 0) * w, 0)

    fails(Apply, "vmap", "stacked weights", init=(Product.apply, (3, 5)), kind="wrong_value")


def test_vmap_meets_the_fast_path_of_torchs_attention():
    def layer():
        return nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)

    # Under vmap, eval mode takes the fast path, which reads this additive mask as a boolean one.
    inputs = (torch.randn(2, 3, 8, requires_grad=True), -torch.rand(3, 3) - 0.1)
    fails(layer, "vmap", "output differs", inputs=inputs, train_and_eval_differ=True, dtypes=torch.float64)


@pytest.mark.parametrize("orthogonal_map", ["householder", "cayley"])
def test_a_wrong_second_derivative_in_torchs_linalg_does_not_fail_its_caller(orthogonal_map):
    def layer():
        return nn.utils.parametrizations.orthogonal(nn.Linear(5, 3), orthogonal_map=orthogonal_map)

    passes(layer, "forward_ad", dtypes=torch.float64)
