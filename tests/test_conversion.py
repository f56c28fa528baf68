"""`conversion` moves a module to other dtypes and devices."""

import torch
from helpers import (
    Apply,
    expect,
    fails,
    narrow_sine,
    passes,
)
from torch import nn


def test_conversion_keeps_to_the_entrys_dtypes():
    kernel = narrow_sine({torch.float32: 1, torch.bfloat16: 1})
    passes(Apply, "conversion", init=(lambda x, w: kernel(x * w), 5), dtypes=["float32", "bfloat16"])
    passes(Apply, "conversion", "converted, but not run", init=(lambda x, w: kernel(x * w), 5))


def test_conversion_finds_a_cache_from_an_earlier_call():
    class Mixes(nn.Module):
        matrix = None

        def forward(self, x):
            self.matrix = torch.eye(5, dtype=x.dtype).flip(0) if self.matrix is None else self.matrix
            return x @ self.matrix

    fails(Mixes, "conversion", kind="exception")


class Bounded(nn.Module):
    """It checks its bounds whenever they are loaded or moved."""

    def __init__(self, inner=None):
        super().__init__()
        self.register_buffer("bounds", torch.zeros(8))

    def _validate(self):
        if (self.bounds.diff() < 0).any().item():
            raise ValueError("the bounds must be sorted")

    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self._validate()

    def _apply(self, function):
        if function(self.bounds).is_meta:
            function(self.bounds).sum().item()
        return super()._apply(function)

    def forward(self, x):
        return x + self.bounds.sum()


def test_a_module_that_reads_its_buffers_when_loaded_or_moved_is_not_blamed():
    passes(Bounded, "state_dict", "initial weights")
    passes(Bounded, "conversion", "no other device")
    expect("unsupported", Bounded, "meta_init", init=(Bounded(),), kind="refusal")
