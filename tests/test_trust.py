"""What must not pass unproved or be excused, and correct modules that must not be blamed."""

import collections
import importlib
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    Apply,
    custom,
    expect,
    fails,
    passes,
    results,
    write,
    wrong_gradient_of,
)
from torch import nn

import gradspec
from gradspec import Backward, randn

doubling = custom(torch.clone, lambda g, x: 2 * g)


@pytest.mark.parametrize("function", [lambda x: (-1 - x * x).log(), lambda x: x * 0])
def test_nan_and_zero_prove_nothing(function):
    checks = ["precision", "grad", "gradgrad", "forward_ad", "vmap", "noncontiguous", "state_dict", "grad_mode"]
    found = results(Apply, checks, init=function)
    assert {(each.status, each.kind) for each in found} == {("inconclusive", "nothing_compared")}


def test_a_nan_gradient_beside_an_infinite_input_fails():
    masked = torch.tensor([[-torch.inf, -torch.inf], [1.0, 2.0]])
    fails(
        Apply,
        "grad",
        init=lambda x: x.log_softmax(-1)[1],
        inputs=masked,
        kind="not_finite",
        tensor="gradient of input 'x'",
    )


class Slots:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("wrap", [Slots, lambda y: collections.deque([y]), lambda y: types.MappingProxyType({"y": y})])
def test_tensors_in_any_container_are_checked(wrap):
    fails(Apply, "grad", init=lambda x: (x.sin(), wrap(doubling(x))), **WRONG_X_GRADIENT)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=torch.jagged),
        lambda: torch.randn(3, 3).tril().to_sparse_csr(),
    ],
)
def test_jagged_and_compressed_inputs_are_checked(make):
    fails(Apply, "grad", init=lambda x: doubling(x.values()), inputs=(make(),), **WRONG_X_GRADIENT)
    passes(Apply, "grad", init=lambda x: x.values().sin(), inputs=(make(),))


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


def narrow_sine(factors, refuses_forward=True):
    """Its backward has the dtypes in `factors`, and is off by their values."""

    def forward(x):
        if refuses_forward and x.dtype not in factors:
            raise TypeError("no such kernel")
        return x.sin()

    return custom(forward, lambda g, x: factors[g.dtype] * g * x.cos())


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


def test_a_slip_in_the_users_code_is_no_refusal():
    class Misspelt(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: 2 * g)
        jvp = staticmethod(lambda ctx, t: eval("2 * tangnet"))

    fails(Apply, "forward_ad", init=Misspelt.apply, kind="exception", raised="NameError")


def test_a_folder_named_torch_is_still_the_users(folder, monkeypatch):
    (folder / "torch").mkdir()
    write("torch/frozen_layers.py", "def scale(x, w):\n    return x * w if w.requires_grad else (x * w).detach()")
    monkeypatch.syspath_prepend(folder / "torch")
    fails(Apply, "grad", init=(importlib.import_module("frozen_layers").scale, 5), **WRONG_X_GRADIENT)


@pytest.mark.skipif(not hasattr(torch.autograd.Function, "boxed_grads_call"), reason="this torch has no boxed calls")
def test_a_boxed_backward_keeps_the_contract():
    class Boxed(torch.autograd.Function):
        boxed_grads_call = True
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grads: grads[0].mul_(2))

    fails(Apply, "grad", init=lambda x: Boxed.apply(x).tanh(), kind="broken_contract", culprit="BoxedBackward")


def test_a_refused_second_derivative_fails_only_if_it_is_claimed():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g))

    expect("unsupported", Apply, "gradgrad", "once_differentiable", init=lambda x: Once.apply(x).sin(), kind="refusal")
    fails(Apply, "gradgrad", init=lambda x: Once.apply(x).sin(), supports_gradgrad=True, kind="broken_claim")


def test_declared_liberties_of_a_backward():
    spends = custom(torch.sin, lambda g, x: x.data.copy_(g * x.cos()).clone())
    result = fails(Apply, "grad", init=spends, kind="broken_contract", culprit="HandwrittenBackward")
    assert result.suggestion == "backward=gradspec.Backward(repeatable=False)"
    found = results(Apply, ["gradients", "contract"], init=spends, backward=Backward(repeatable=False))
    assert found[0].status == "passed" and not {"failed", "error"} & {
        each.status for each in found if each.check != "pickle"
    }
    scribbles = custom(lambda x: 2 * x, lambda g, x: g.mul_(2))
    for check in ("grad", "noncontiguous"):
        passes(Apply, check, init=scribbles, backward=Backward(overwrites_cotangent=True))


def test_an_overwritten_saved_tensor_is_reported_before_its_effects():
    spends = custom(torch.sin, lambda g, x: x.data.copy_(g * x.cos()).clone())

    def network(x, *weights):
        hidden = (x * sum(weights)).exp()
        return spends(hidden)

    result = fails(Apply, "grad", init=(network, *[5] * 12), kind="broken_contract", culprit="HandwrittenBackward")
    assert len(result.message.splitlines()) <= 4


def test_the_search_for_the_submodule_says_when_its_tries_ran_out(monkeypatch):
    def deep():
        return nn.Sequential(*(nn.Softsign() for _ in range(60)), Apply(doubling))

    fails(deep, "grad", submodule="60")
    monkeypatch.setattr("gradspec._run.judging._MOST_PARTS", 5)
    fails(deep, "grad", "5 tries", submodule="")


def test_a_hook_from_the_first_call_does_not_pile_up():
    seen = []

    class Installs(nn.Sequential):
        is_installed = False

        def forward(self, x):
            if not self.is_installed:
                self[0].register_forward_hook(lambda module, args, output: seen.append(output))
                self.is_installed = True
            seen.clear()
            return super().forward(x), tuple(seen)

    for check in ("grad", "noncontiguous", "aot_autograd"):
        passes(Installs, check, init=nn.Linear(5, 2))


def test_batch_statistics_need_no_rule_and_hide_no_other_fault():
    passes(nn.BatchNorm1d, "batch_independence", init=5, batch_dim=0)
    fails(nn.Sequential, "batch_independence", init=(nn.BatchNorm1d(5), nn.Softmax(0)), batch_dim=0)


def test_conversion_keeps_to_the_entrys_dtypes():
    kernel = narrow_sine({torch.float32: 1, torch.bfloat16: 1})
    passes(Apply, "conversion", init=(lambda x, w: kernel(x * w), 5), dtypes=["float32", "bfloat16"])
    passes(Apply, "conversion", "converted, but not run", init=(lambda x, w: kernel(x * w), 5))


@pytest.mark.torchscript
def test_a_convolution_before_layer_norm_passes_jit_autodiff():
    passes(nn.Sequential, "jit_autodiff", init=(nn.Conv2d(4, 4, 1), nn.LayerNorm(4)), inputs=randn(2, 4, 4, 4))


def test_a_capture_may_draw_in_another_order_but_must_draw(own_checks):
    def noisy(x):
        return F.dropout(x, 0.5) + F.dropout(x[:1], 0.25)

    def reordered(x):
        return F.dropout(x[:1], 0.25) + F.dropout(x, 0.5)

    forms = {"reorders": reordered, "forgets": lambda x: 2 * x + x[:1], "doubles": lambda x: 2 * reordered(x)}
    for name, function in forms.items():
        gradspec.register_compiler(name, capture=lambda module, args, kwargs, function=function: function)
    assert [each.status for each in results(Apply, list(forms), init=noisy)] == ["passed", "failed", "failed"]


@pytest.mark.torchscript
def test_masks_and_lengths_vary_or_are_named():
    class Counts(nn.Module):
        def forward(self, x, given):
            return x / int(given.sum())

    for given in (torch.ones(2, 6, dtype=torch.bool), torch.eye(4), torch.tensor([9, 4, 2])):
        fails(Counts, "jit_trace", inputs=(randn(3), given), **WRONG_OUTPUT)
    causal = torch.ones(4, 4, dtype=torch.bool).tril()
    passes(Counts, "jit_trace", "'given'", inputs=(randn(3), causal))
