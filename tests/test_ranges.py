"""An ordinary run replaces the last value of a range only if the module rejects it on purpose."""

import pytest
import torch
from helpers import fails, passes
from torch import nn

import gradspec
from gradspec import between, one_of, randint, randn

ACCIDENTS = {
    "typo": lambda layer, x: layer.wieght,
    "index": lambda layer, x: x[7],
    "shapes": lambda layer, x: x @ x,
    "call": lambda layer, x: layer.linear(x, x),
}


class Layer(nn.Module):
    def __init__(self, mode):
        super().__init__()
        if mode == "rejected":
            raise ValueError("no such mode")
        self.mode = mode
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        assert self.mode != "asserted"
        return ACCIDENTS[self.mode](self, x) if self.mode in ACCIDENTS else self.linear(x)


@pytest.mark.parametrize("mode", ACCIDENTS)
def test_a_value_that_crashes_by_accident_is_kept(mode):
    fails(Layer, "forward", init=one_of("plain", mode))


@pytest.mark.parametrize("mode", ["rejected", "asserted"])
def test_a_value_that_the_module_rejects_is_replaced(mode):
    passes(Layer, "forward", init=one_of("plain", mode))


class Wrapper(nn.Sequential):
    def __init__(self, kernel, groups):
        super().__init__(nn.Conv1d(4, 4, kernel, groups=groups))


@pytest.mark.parametrize("init", [(between(1, 9), 1), (1, between(1, 3))])
def test_sizes_that_a_layer_of_torch_rejects_are_replaced(init):
    passes(Wrapper, "forward", init=init, inputs=randn(2, 4, 5))


def test_whole_numbers_keep_an_integer_dtype_and_follow_a_floating_one():
    pixels = randint(50, low=3, high=256, dtype=torch.uint8).make("cpu", torch.float64, True)
    labels = randint(50, high=2, dtype=torch.float32).make("cpu", torch.float64, True)
    assert (pixels.dtype, labels.dtype, labels.requires_grad) == (torch.uint8, torch.float64, False)
    assert pixels.min() >= 3 and labels.unique().tolist() == [0, 1]
    with pytest.raises(gradspec.UsageError, match="randmask"):
        randint(3, high=2, dtype=torch.bool)
