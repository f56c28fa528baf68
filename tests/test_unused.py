"""The check `unused`. Each kind of warning comes with similar code that is correct."""

import pytest
import torch
import torch.nn.functional as F
from helpers import expect, line_of, passes
from torch import nn

from gradspec import FunctionInput, randmask, randn

MASKED = FunctionInput(randn(3, 5), randmask(3, 5))


def warns(module_cls, phrase, **options):
    return expect("warning", module_cls, "unused", phrase, **options)


class DropsResult(nn.Module):
    """Args:
    mask: The positions that are ignored.
    """

    def forward(self, x, mask):
        x.masked_fill(mask, 0)
        return x.sin()


class LosesKeyword(nn.Module):
    def forward(self, x, **kwargs):
        return x * kwargs.get("mask", 1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x, mask):
        return x + (self.gate * x.masked_fill(mask, 0)).detach()


class MasksInEvalMode(nn.Module):
    def forward(self, x, mask):
        return x if self.training else x * mask


class SaysSo(nn.Module):
    def forward(self, x, mask):  # The mask is unused.
        return x.sin()


def test_a_mask_that_changes_nothing():
    result = warns(DropsResult, "the mask 'mask' has no effect", inputs=MASKED)
    assert result.place.source == line_of(DropsResult.forward)
    padding = torch.tensor([[1, 1, 1, 0, 0]] * 3)
    warns(LosesKeyword, "'attention_mask'", inputs=FunctionInput(randn(3, 5), attention_mask=padding))


@pytest.mark.parametrize("module_cls", [Gated, MasksInEvalMode, SaysSo])
def test_a_mask_that_matters_elsewhere_or_is_said_not_to(module_cls):
    passes(module_cls, "unused", inputs=MASKED)


class ForgetsContext(nn.Module):
    def forward(self, x, context):
        return x @ x.T


class ReadsShape(ForgetsContext):
    def forward(self, x, context):
        return x.expand_as(context)


class KeepsSignature(ReadsShape):
    def forward(self, x, context):
        return x.sin()


def test_a_tensor_that_is_never_read():
    inputs = (randn(3, 5), randn(3, 5))
    warns(ForgetsContext, "the input 'context' has no effect", inputs=inputs)
    passes(ReadsShape, "unused", inputs=inputs)
    passes(KeepsSignature, "unused", inputs=inputs)


class Flags(nn.Module):
    def forward(self, x, return_weights=None, chunked=False, as_list=False):
        y = torch.cat([row.relu() for row in x.split(1)]) if chunked else x.relu()
        outputs = (y, x) if return_weights is not None else (y,)
        return list(outputs) if as_list else outputs


def test_a_flag_whose_value_does_not_matter():
    warns(Flags, "'return_weights' of forward", inputs=FunctionInput(randn(3, 5), False))
    passes(Flags, "unused", inputs=FunctionInput(randn(3, 5), chunked=True, as_list=True))


class Options(nn.Module):
    def __init__(self, eps=1e-5, causal=False, scale=1.0, out_features=None, width=5, inplace=False, **kwargs):
        super().__init__()
        out_features = out_features or 5
        self.causal, self.scale, self.width = causal, scale, width
        self.norm = nn.LayerNorm(5)

    def forward(self, x):
        return self.norm(x)

    def decode(self, x):
        return x * self.scale

    def extra_repr(self):
        return f"causal={self.causal}"


@pytest.mark.parametrize(
    ("option", "evidence"),
    [
        ({"eps": 0.5}, "the constructor never reads it"),
        ({"causal": True}, "it is stored as 'causal', which nothing reads"),
        ({"out_features": 7}, "no output has an axis of size 7"),
        ({"epsilon": 0.5}, "it ends in **kwargs"),
    ],
)
def test_an_option_that_is_set_in_vain(option, evidence):
    warns(Options, f"the option {next(iter(option))!r} has no effect: {evidence}", init=option)


@pytest.mark.parametrize(
    "option", [{"eps": 1e-5}, {"scale": 2.0}, {"out_features": 5}, {"width": 9}, {"inplace": True}]
)
def test_an_option_at_its_default_or_for_other_code(option):
    passes(Options, "unused", init=option)


class Merges(nn.Module):
    def __init__(self, corners):
        super().__init__()
        self.corners = corners

    def forward(self, x):
        return torch.cat([x[..., row::2, column::2] for row, column in self.corners], 1)


class Pools(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x.relu(), 2)


def test_input_elements_that_no_crop_or_stride_leaves_out():
    image = randn(2, 1, 4, 4)
    warns(Merges, "8 of the 32 elements of input 'x'", init=([(0, 0), (0, 1), (1, 0), (0, 1)],), inputs=image)
    passes(Merges, "unused", init=([(0, 0), (0, 1)],), inputs=image)
    passes(Pools, "unused", inputs=image)


def test_it_leaves_an_exception_to_the_other_checks():
    expect("skipped", ForgetsContext, "unused", "other checks report")
