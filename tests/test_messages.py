"""The wording that matters, beyond the one message of each check that test_explanations.py holds."""

import random

import pytest
import torch
from faulty import applying, entry, linear, scaled
from helpers import custom
from torch import nn

import gradspec
from gradspec import Causal, randint, randn


def sine(backward):
    return applying(custom(torch.sin, backward))


def scaled_sine(factor):
    return sine(lambda g, x: factor * g * x.cos())


def relu_against(reference):
    return entry(nn.ReLU, reference_fn=lambda module, params, x: reference(x.relu()))


def drowned(**options):
    return applying(lambda x: 1e14 + x.sin(), dtypes="float64", **options)


def holding_ones():
    return entry(linear(scaled, lambda self: {"scale": torch.ones(5)}))


def only_in_float32(x):
    if x.dtype != torch.float32:
        raise TypeError("no such kernel")
    return x.sin()


DOUBLING = custom(torch.clone, lambda g, x: 2 * g)
GATED = entry(linear(lambda self, x: x + self.gate * DOUBLING(x), lambda self: {"gate": nn.Parameter(torch.zeros(5))}))
HALVES = torch.full((3,), 0.5)
VIEWING = applying(custom(torch.neg, lambda g, x: -g.view(-1).view_as(x)))

# Rules drafted by 0.3 and earlier match a failure's first line, up to its first number. They break if it changes.
FIRST_LINES = {
    "output differs in shape": ("forward", relu_against(lambda y: y[None])),
    "output differs in dtype": ("forward", relu_against(torch.Tensor.double)),
    "the output differs in structure": ("forward", relu_against(lambda y: (y, y))),
    "forward changed its input 'x'": ("forward", applying(torch.relu_)),
    "forward raised RuntimeError": ("forward", entry(nn.Linear, init=(2, 2))),
    "with zero, constant and tiny parameters moved: d(output)/d(input 'x') is wrong": ("grad", GATED),
    "d(output)/d(input 'x') is NaN where the output is finite": ("grad", applying(lambda x: x.sqrt().where(x > 0, x))),
    "d(output)/d(input 'x') is wrong at a tie": (
        "grad",
        applying(custom(torch.amax, lambda g, x: g * (x == x.amax())), inputs=torch.ones(4)),
    ),
    "d(output)/d(input 'x') is wrong at a kink": (
        "grad",
        applying(custom(torch.relu, lambda g, x: g * (5 * (x == 0) + (x > 0))), inputs=torch.tensor([0.0, 1.0])),
    ),
    "against the gradient of the reference": ("grad", drowned(reference_fn=lambda m, p, x: 1e14 + x.cos())),
    "for a zero cotangent": ("grad", sine(lambda g, x: g / g.norm() * g.norm() * x.cos())),
    "for a non-contiguous cotangent: backward raised": ("grad", VIEWING),
    "in a second backward through the same graph: HandwrittenBackward writes to its cotangent": (
        "grad",
        applying(lambda x: custom(lambda x: 2 * x, lambda g, x: g.mul_(2))(x).tanh()),
    ),
    "HandwrittenBackward overwrites a tensor of shape (4, 5) that was saved": (
        "grad",
        sine(lambda g, x: x.data.copy_(g * x.cos()).clone()),
    ),
    "when only input 'x' requires grad": (
        "grad",
        applying(lambda x, w: x * w if w.requires_grad else (x * w).detach(), 5),
    ),
    "at second order, for a non-contiguous cotangent": (
        "gradgrad",
        sine(lambda g, x: g * x.cos() * (1 if g.is_contiguous() else 2)),
    ),
    "jacfwd(jacfwd(f)) is wrong": ("forward_ad", entry(nn.LayerNorm, init=5, supports_forward_ad=True)),
    "supports_forward_ad=True, but forward mode declined": (
        "forward_ad",
        applying(DOUBLING, supports_forward_ad=True),
    ),
    "with transposed cotangents": ("noncontiguous", VIEWING),
    "with expanded inputs": ("noncontiguous", applying(lambda x: x * (1 + (0 in x.stride())))),
    "with strided parameters": ("noncontiguous", applying(lambda x, w: x * w.as_strided((5,), (1,)), 5)),
    "with transposed parameters": ("noncontiguous", applying(lambda x, w: x * w.view(-1).sum(), (5, 2))),
    "with inplace=True: output differs": ("inplace", entry(linear(lambda self, x: x.tanh_() if self.inplace else -x))),
    "under no_grad: output differs": ("grad_mode", applying(lambda x: x + torch.is_grad_enabled())),
    "with device='meta', 'scale' is on cpu": (
        "factory_kwargs",
        entry(linear(scaled, lambda self: {"scale": nn.Parameter(torch.ones(5, dtype=self.weight.dtype))})),
    ),
    "after .to('meta')": ("conversion", holding_ones()),
    "for a batch of one": ("batch_independence", applying(torch.squeeze, batch_dim=0)),
    "for ties": ("edge_values", applying(lambda x: x.var(-1).sqrt(), inputs=gradspec.rand(3, 5, low=1, high=2))),
    "with the inputs times 100": ("twin", applying(lambda x: x.exp().log1p(), twin=nn.Softplus)),
}

HINTS = {
    "1.0002 times": ("grad", scaled_sine(1.0002)),
    "wrong sign": ("grad", scaled_sine(-1)),
    "the gradient is missing": ("grad", scaled_sine(0)),
    "gives no gradient": ("grad", applying(lambda x, w: x * w.data, 5)),
    "transpose": ("grad", applying(custom(torch.mm, lambda g, x, w: (g @ w.T, g.T @ x)), (5, 5))),
    "conjugate": ("grad", applying(custom(lambda z: 2 * z, lambda g, z: 2 * g.conj()), dtypes="complex128")),
    "declare a CustomGradient": ("grad", applying(lambda x: (x.round() - x).detach() + x)),
    "moved from their initial values: gate": ("grad", GATED),
    "first wrong in submodule '1' (Softmax)": (
        "causality",
        entry(nn.Sequential, init=(nn.Tanh(), nn.Softmax(1)), laws=Causal(dim=1)),
    ),
    "left behind in plain attributes: scale": ("conversion", holding_ones()),
    "plain attributes: scale": ("meta_init", holding_ones()),
    "the smallest size that shows it: 9, along axis 0": (
        "twin",
        applying(lambda x: x.tanh() * (torch.arange(len(x)) < 8)[:, None], twin=nn.Tanh, batch_dim=0),
    ),
}

CAVEATS_OF_A_PASS = {
    "lifted to float64, at test_messages.py": ("grad", applying(lambda x: x.float().softmax(-1).to(x.dtype))),
    "since it does not run in float64": ("grad", applying(only_in_float32)),
    "agrees with the gradient of the reference": ("grad", drowned(reference_fn=lambda m, p, x: 1e14 + x.sin())),
    "zero at every point tried: the gradient of parameter 'weights.0'": ("grad", applying(lambda x, w: x + 0 * w, 5)),
    "not checked: the tensors inside a set in the output": ("grad", applying(lambda x: (x.sin(), {x.cos()}))),
    "jacfwd(jacfwd(f)) is wrong": ("forward_ad", entry(nn.LayerNorm, init=5)),
    "torch's own layers": ("noncontiguous", entry(nn.Sequential, init=(nn.BatchNorm1d(5),))),
    "since they track statistics": (
        "batch_independence",
        entry(nn.BatchNorm1d, init=5, batch_dim=0, train_and_eval_differ=False),
    ),
    "drops the custom backward": ("export", applying(DOUBLING)),
}

REASONS_FOR_NO_VERDICT = {
    "a pass needs": ("grad", drowned()),
    "two calls": ("grad", applying(lambda x: x * random.SystemRandom().random())),
    "no input or parameter": ("grad", entry(nn.Identity, inputs=randint(3, high=3))),
    "the sample is empty": ("grad", entry(nn.Linear, init=(5, 2), inputs=randn(0, 5))),
    "zero at every point tried": ("grad", applying(lambda x: x.softmax(-1).sum(-1))),
    "calls the module": ("forward", entry(nn.Tanh, reference_fn=lambda m, p, x: m.forward(x))),
    "a kink or a tie": (
        "forward",
        applying(lambda x: (x >= 0.5) * 1.0, inputs=HALVES, reference_fn=lambda m, p, x: (x > 0.5) * 1.0),
    ),
    "does not run in float64: forward raised TypeError": ("precision", applying(only_in_float32)),
    "no batch_dim": ("batch_independence", entry(nn.ReLU)),
}


def message_of(check, made, statuses):
    result = gradspec.run(made, checks=check, devices="cpu").results[-1]
    assert result.status in statuses, result.message
    return result.message


@pytest.mark.parametrize("words", FIRST_LINES)
def test_the_first_line_of_a_failure(words):
    assert message_of(*FIRST_LINES[words], ["failed"]).startswith(words)


@pytest.mark.parametrize("words", HINTS)
def test_the_hint_at_a_likely_cause(words):
    assert words in message_of(*HINTS[words], ["failed"])


@pytest.mark.parametrize("words", CAVEATS_OF_A_PASS)
def test_the_caveat_of_a_pass(words):
    assert words in message_of(*CAVEATS_OF_A_PASS[words], ["passed"])


@pytest.mark.parametrize("words", REASONS_FOR_NO_VERDICT)
def test_the_reason_for_no_verdict(words):
    assert words in message_of(*REASONS_FOR_NO_VERDICT[words], ["inconclusive", "unsupported", "skipped"])


def test_a_report_says_which_required_check_proved_nothing():
    printed = repr(gradspec.run(applying(DOUBLING), checks="forward_ad", require="forward_ad", devices="cpu"))
    assert "UNSUPPORTED, BUT REQUIRED forward_ad" in printed
    assert "1 unsupported in forward_ad (Layer): forward mode declined" in printed
