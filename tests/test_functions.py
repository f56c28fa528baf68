import pytest
import torch
from helpers import assert_facts, custom

import gradspec
from gradspec import UsageError, gradcheck, gradgradcheck

slightly_wrong = custom(torch.sin, lambda g, x: 1.001 * g * x.cos())


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_gradcheck_returns_a_bool_or_raises():
    assert gradcheck(torch.mm, (leaf(2, 3), leaf(3, 2))) is True
    assert gradcheck(slightly_wrong, leaf(3), raise_exception=False) is False
    with pytest.raises(AssertionError) as raised:
        gradcheck(slightly_wrong, leaf(3))
    assert_facts(raised.value, kind="wrong_gradient", tensor="gradient of input 'args[0]'")


def test_given_steps_and_tolerances_are_used():
    assert gradcheck(slightly_wrong, leaf(3), rtol=0.01)
    assert gradcheck(torch.sin, leaf(3), eps=1e-4, atol=1e-6, rtol=1e-4)
    assert not gradcheck(slightly_wrong, leaf(3), eps=1e-6, atol=1e-6, rtol=1e-5, raise_exception=False)


def test_float32_inputs_and_closures_need_no_tuning():
    weight = torch.randn(3, 3)
    assert gradcheck(lambda x: (x @ weight).tanh(), leaf(2, 3, dtype=torch.float32))
    assert not gradcheck(lambda x: slightly_wrong(x @ weight), leaf(2, 3, dtype=torch.float32), raise_exception=False)


def test_what_proves_nothing_is_never_true():
    x = leaf(3)
    assert gradcheck(lambda x: 1e14 + x.sin(), x, raise_exception=False) is False
    with pytest.raises(UsageError, match="requires grad"):
        gradcheck(torch.sin, x.detach())
    assert gradcheck(lambda _: slightly_wrong(x), x, raise_exception=False) is False


@pytest.mark.parametrize("options", [{}, {"gen_non_contig_grad_outputs": True}, {"grad_outputs": (torch.randn(3),)}])
def test_gradgradcheck(options):
    assert gradgradcheck(torch.tanh, leaf(3), **options)
    assert not gradgradcheck(
        custom(torch.exp, lambda g, x: g * x.exp().detach()), leaf(3), raise_exception=False, **options
    )


def test_full_jacobians():
    matrix, x = torch.randn(2, 3, dtype=torch.float64), leaf(3)
    for jacobian in (gradspec.numerical_jacobian, gradspec.analytical_jacobian):
        (linear,), (square,) = jacobian(lambda x: (matrix @ x, x * x), x)
        torch.testing.assert_close(linear, matrix)
        torch.testing.assert_close(square, torch.diag(2 * x.detach()))


def test_exhaustive_mode_holds_each_entry_to_its_own_size():
    scales = torch.tensor([1.0, 1e-9], dtype=torch.float64)
    faintly_wrong = custom(lambda x: scales * x, lambda g, x: g * scales * torch.tensor([1.0, 2.0]))
    assert gradcheck(lambda x: scales * x, leaf(2), exhaustive=True)
    with pytest.raises(AssertionError, match=r"d\(output\[1\]\)/d\(args\[0\]\[1\]\)"):
        gradcheck(faintly_wrong, leaf(2), exhaustive=True)


def test_a_jacobian_beyond_the_limit_is_refused():
    with pytest.raises(UsageError, match="4,000,000"):
        gradspec.numerical_jacobian(torch.sin, leaf(3000))


def test_gradcheck_differences_the_function_that_runs_with_gradients():
    def floor_if_training(x):
        return x + (x.floor() - x).detach() if torch.is_grad_enabled() else 1 * x

    assert not gradspec.gradcheck(floor_if_training, torch.tensor([0.5, 1.5]).requires_grad_(), raise_exception=False)
