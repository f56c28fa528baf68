"""Kernels that touch memory outside their buffers, or rely on an address or on strides."""

import faulty
import pytest
import torch
from helpers import Apply, custom, expect, fails, passes, run_kernel
from torch import nn

from gradspec import randn


@pytest.mark.parametrize("check", ["twin", "training_loop"])
def test_a_result_that_is_cached_by_address_fails(check):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.known = {}

        def forward(self, x):
            if torch.is_grad_enabled():
                return x.tanh()
            return self.known.setdefault(x.data_ptr(), (x, x.tanh()))[1]

    fails(Remembers, check, "same tensors", twin=nn.Tanh)


def test_strides_and_new_memory_are_tried_in_16_bits():
    def dense_in_half(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2 if x.dtype == torch.float16 else x * 2

    def unwritten_in_half(x):
        return x + 0 * torch.empty_like(x) if x.dtype == torch.float16 else x + torch.empty_like(x).zero_()

    for check, function in (("noncontiguous", dense_in_half), ("uninitialized", unwritten_in_half)):
        found = run_kernel(function, check, dtypes=["float32", "float16"]).results
        assert [each.status for each in found] == ["passed", "failed"]


def past(tensor, distance):
    """The element that lies so far from the tensor's edge, or its own first one if the storage ends before."""
    at = tensor.numel() + distance - 1 if distance > 0 else distance
    is_stored = 0 <= tensor.storage_offset() + at < tensor.untyped_storage().nbytes() // tensor.element_size()
    return faulty.raw_memory(tensor, at, 1) if is_stored else torch.zeros(1)


def clearing(tensor, distance):
    past(tensor, distance).zero_()
    return tensor


@pytest.mark.parametrize(
    ("forward", "backward", "tensor"),
    [
        (lambda x, w: clearing(x, -2) * w, None, "input 'x'"),
        (lambda x, w: x * clearing(w, 300), None, "'weights.0'"),
        (torch.mul, lambda g, x, w: (clearing(g, 1) * w, (g * x).sum(0)), "a cotangent"),
        (lambda x, w: x * w + 0 * past(x, 1), None, "output"),
        (lambda x, w: torch.fmax(x * w, past(2 * x, 1) - 100), None, "output"),
    ],
)
def test_bounds(forward, backward, tensor):
    function = custom(forward, backward or (lambda g, x, w: (g * w, (g * x).sum(0))))
    fails(Apply, "bounds", init=(function, (5,)), tensor=tensor)


def test_bounds_passes_a_kernel_that_stays_inside_and_skips_plain_torch():
    def fills_in_two_parts(x):
        out = x.new_empty(x.shape)
        out[:2], out[2:] = x[:2].sin(), x[2:].cos()
        return out

    passes(Apply, "bounds", init=fills_in_two_parts)
    expect("skipped", nn.Tanh, "bounds")


def test_large_offsets():
    fails(Apply, "large_offsets", init=custom(faulty.with_narrow_offsets, lambda g, x: g), tensor="output")
    passes(nn.Linear, "large_offsets", init=(5, 2), inputs=randn(3, 4, 5))
