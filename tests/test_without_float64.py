"""Modules and kernels that cannot run in float64."""

import pytest
import torch
from helpers import (
    EAGER_GROUPS,
    WRONG_X_GRADIENT,
    Apply,
    custom,
    doubling,
    expect,
    fails,
    narrow_sine,
    not_ok,
    passes,
    results,
    statuses,
)
from torch import nn

import gradspec


@pytest.mark.parametrize("refuses_forward", [True, False])
def test_a_kernel_without_float64_is_checked_in_float32(refuses_forward):
    passes(Apply, "grad", "5e-03", init=narrow_sine({torch.float32: 1}, refuses_forward))
    fails(Apply, "grad", init=narrow_sine({torch.float32: 1.02}, refuses_forward), **WRONG_X_GRADIENT)
    halves = narrow_sine({torch.float32: 1, torch.float16: -1}, refuses_forward)
    fails(Apply, "precision", init=halves, dtypes="float16", **WRONG_X_GRADIENT)


def test_a_reference_stands_in_for_float64_unless_it_runs_the_same_code():
    kernel = narrow_sine({torch.float32: 1.00005})
    expect("unsupported", Apply, "precision", init=kernel, kind="refusal")
    for check in ("precision", "grad"):
        fails(Apply, check, init=kernel, reference_fn=lambda m, p, x: x.sin(), **WRONG_X_GRADIENT)
    expect(
        "unsupported", Apply, "precision", init=kernel, reference_fn=lambda m, p, x: kernel(x.float()), kind="refusal"
    )
    expect("inconclusive", nn.Tanh, "forward", reference_fn=lambda m, p, x: m.forward(x), kind="nothing_compared")
    drowned = {"init": lambda x: 1e14 + doubling(x), "dtypes": "float64"}
    expect("inconclusive", Apply, "grad", reference_fn=lambda m, p, x: m(x), **drowned)


def only_single_in_backward(cotangent, x):
    return cotangent @ torch.eye(5, device=cotangent.device)


@pytest.mark.parametrize(
    "mix",
    [lambda x: x @ torch.eye(5, device=x.device), custom(torch.clone, only_single_in_backward)],
    ids=["forward", "backward"],
)
def test_a_lack_of_float64_is_one_finding_and_hides_no_gradient(mix):
    options = {"dtypes": gradspec.floating_types(), "supports_gradgrad": False}
    found = results(Apply, EAGER_GROUPS, init=(lambda x, w: mix(x * w), (5,)), **options)
    (failure,) = not_ok(each for each in found if each.check != "pickle")  # It holds a lambda.
    assert (failure.check, failure.dtype, failure.suggestion) == ("forward", torch.float64, 'dtypes="float32"')
    assert statuses(found, "grad") == {"passed"}
    halving = custom(torch.clone, lambda g, x: g / 2)
    fails(Apply, "grad", init=lambda x: mix(halving(x)), kind="wrong_gradient", **options)
    fails(Apply, "grad", init=mix, dtypes="float64", kind="exception")
