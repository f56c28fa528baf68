import itertools

import torch
from helpers import Apply, custom, fails, passes


def test_a_second_backward_must_agree():
    def drifting():
        calls = itertools.count()
        return Apply(custom(torch.sin, lambda g, x: g * x.cos() + 1e-9 * (next(calls) % 2) * g.sign()))

    fails(drifting, "grad", "second backward", "gradcheck_nondet_tol")
    passes(drifting, "grad", gradcheck_nondet_tol=1e-8)


def test_a_zero_cotangent_must_give_zero():
    fails(Apply, "grad", "for a zero cotangent", init=custom(torch.sin, lambda g, x: g / g.norm() * g.norm() * x.cos()))


def test_an_undefined_cotangent_must_be_accepted():
    class Unready(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    fails(Apply, "grad", "for an undefined cotangent", init=Unready.apply)


def test_the_cotangent_must_stay_as_it_is_even_deep_in_the_graph():
    doubling = custom(lambda x: 2 * x, lambda g, x: g.mul_(2))
    fails(Apply, "grad", "writes to its cotangent", init=lambda x: doubling(x).tanh())


def test_a_strided_cotangent_must_work():
    fails(Apply, "grad", "non-contiguous", init=custom(torch.neg, lambda g, x: -g.view(-1).view_as(x)))


def test_the_gradient_must_have_the_inputs_shape_and_dtype():
    fails(Apply, "grad", "invalid gradient", init=custom(torch.neg, lambda g, x: -g.T))
    fails(Apply, "grad", "float32 gradient", init=custom(torch.neg, lambda g, x: -g.float()))


def test_each_subset_must_get_its_gradients():
    class Lazy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, g):
            return (g, g.sum(0)) if ctx.needs_input_grad[1] else (None, None)

    fails(Apply, "grad", "when only input 'x' requires grad", init=(Lazy.apply, 5))
    fails(Apply, "grad", "when only input 'x'", init=(lambda x, w: x * w if w.requires_grad else (x * w).detach(), 5))
