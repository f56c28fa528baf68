"""Gradients and properties of a backward that the entry declares."""

import torch
from helpers import (
    Apply,
    custom,
    fails,
    passes,
    results,
)
from torch import nn

import gradspec
from gradspec import Backward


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


def test_all_gradients_that_look_intended_get_one_declaration_and_the_others_are_proved():
    reverse = custom(torch.clone, lambda g, x: -0.5 * g)

    class Reverses(nn.Module):
        def forward(self, x):
            return reverse(x)

    def adversarial(last=nn.Tanh):
        return nn.Sequential(nn.Linear(5, 4), Reverses(), nn.Linear(4, 2), last())

    result = fails(adversarial, "grad", "every other gradient is right")
    assert result.suggestion.count("CustomGradient") == 2
    passes(adversarial, "grad", **eval(f"dict({result.suggestion})", {"gradspec": gradspec}))
    wrong = custom(torch.add, lambda g, x, w: (g, g.mean(0)))
    fails(lambda: adversarial(lambda: Apply(wrong, (2,))), "grad", "would not explain", "3.weights.0")
