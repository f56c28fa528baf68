import itertools

import pytest
import torch
from helpers import (
    WRONG_X_GRADIENT,
    Apply,
    custom,
    fails,
    line_of,
    passes,
)


def test_a_second_backward_must_agree():
    def drifting():
        calls = itertools.count()
        return Apply(custom(torch.sin, lambda g, x: g * x.cos() + 1e-9 * (next(calls) % 2) * g.sign()))

    repeatable = "backward=gradspec.Backward(repeatable=False)"
    fails(drifting, "grad", "gradcheck_nondet_tol", suggestion=repeatable, **WRONG_X_GRADIENT)
    passes(drifting, "grad", gradcheck_nondet_tol=1e-8)


def test_a_zero_cotangent_must_give_zero():
    normalising = custom(torch.sin, lambda g, x: g / g.norm() * g.norm() * x.cos())
    fails(Apply, "grad", init=normalising, culprit="HandwrittenBackward", **WRONG_X_GRADIENT)


def test_an_undefined_cotangent_must_be_accepted():
    class Unready(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    fails(Apply, "grad", "undefined cotangent", init=Unready.apply, raised="TypeError", culprit="UnreadyBackward")


def test_the_cotangent_must_stay_as_it_is_even_deep_in_the_graph():
    doubling = custom(lambda x: 2 * x, lambda g, x: g.mul_(2))
    result = fails(
        Apply, "grad", init=lambda x: doubling(x).tanh(), kind="broken_contract", culprit="HandwrittenBackward"
    )
    assert result.suggestion == "backward=gradspec.Backward(overwrites_cotangent=True)"


def test_a_strided_cotangent_must_work():
    def viewing(g, x):
        return -g.view(-1).view_as(x)

    fails(Apply, "grad", init=custom(torch.neg, viewing), kind="exception", source=line_of(viewing, 1))


def test_the_gradient_must_have_the_inputs_shape_and_dtype():
    fails(Apply, "grad", init=custom(torch.neg, lambda g, x: -g.T), kind="exception", culprit="HandwrittenBackward")
    narrowing = custom(torch.neg, lambda g, x: -g.float())
    fails(Apply, "grad", init=narrowing, dtypes="float64", kind="wrong_structure", culprit="HandwrittenBackward")
    passes(Apply, "grad", init=narrowing, dtypes="float32")


def test_each_subset_must_get_its_gradients():
    class Lazy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, g):
            return (g, g.sum(0)) if ctx.needs_input_grad[1] else (None, None)

    fails(Apply, "grad", init=(Lazy.apply, 5), culprit="LazyBackward", **WRONG_X_GRADIENT)
    fails(Apply, "grad", init=(lambda x, w: x * w if w.requires_grad else (x * w).detach(), 5), **WRONG_X_GRADIENT)


def test_subsets_are_tried_in_a_model_of_any_size():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return (g * w, (g * x).sum(0)) if ctx.needs_input_grad[0] else (None, None)

    def deep(x, *weights):
        return Product.apply(x + sum(weights[:20]), weights[20]) + sum(weights[21:])

    fails(Apply, "grad", init=(deep, *[5] * 40), tensor="gradient of parameter 'weights.20'", culprit="ProductBackward")


@pytest.mark.skipif(not hasattr(torch.autograd.Function, "boxed_grads_call"), reason="this torch has no boxed calls")
def test_a_boxed_backward_keeps_the_contract():
    class Boxed(torch.autograd.Function):
        boxed_grads_call = True
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grads: grads[0].mul_(2))

    fails(Apply, "grad", init=lambda x: Boxed.apply(x).tanh(), kind="broken_contract", culprit="BoxedBackward")


def test_an_overwritten_saved_tensor_is_reported_before_its_effects():
    spends = custom(torch.sin, lambda g, x: x.data.copy_(g * x.cos()).clone())

    def network(x, *weights):
        hidden = (x * sum(weights)).exp()
        return spends(hidden)

    result = fails(Apply, "grad", init=(network, *[5] * 12), kind="broken_contract", culprit="HandwrittenBackward")
    assert len(result.message.splitlines()) <= 4
