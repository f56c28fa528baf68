"""An exception is either a lack of support or a bug, and the two are told apart."""

import torch
from helpers import (
    Apply,
    custom,
    expect,
    fails,
)


def test_a_slip_in_the_users_code_is_no_refusal():
    class Misspelt(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: 2 * g)
        jvp = staticmethod(lambda ctx, t: eval("2 * tangnet"))

    fails(Apply, "forward_ad", init=Misspelt.apply, kind="exception", raised="NameError")


def test_a_refused_second_derivative_fails_only_if_it_is_claimed():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g))

    expect("unsupported", Apply, "gradgrad", "once_differentiable", init=lambda x: Once.apply(x).sin(), kind="refusal")
    fails(Apply, "gradgrad", init=lambda x: Once.apply(x).sin(), supports_gradgrad=True, kind="broken_claim")


def test_a_decorator_is_not_taken_for_a_rule_by_its_name():
    def wrapped_func(x):
        return x.sin() if x.sum() > 0 else x.cos()

    expect("unsupported", Apply, "aot_autograd", init=wrapped_func, kind="refusal")


def test_a_kernel_that_refuses_a_second_derivative_aloud_is_not_blamed():
    def refuse(*_):
        raise RuntimeError("double backwards on this kernel not supported")

    backward = custom(lambda cotangent, x: cotangent * x.cos(), refuse)
    expect("unsupported", Apply, "gradgrad", init=custom(torch.sin, backward), kind="refusal")
    fails(Apply, "gradgrad", init=custom(torch.sin, backward), supports_gradgrad=True, kind="broken_claim")
