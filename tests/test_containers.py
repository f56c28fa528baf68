"""Tensors in unusual containers and layouts, and containers that cannot be changed."""

import collections
import types

import pytest
import torch
from helpers import (
    EAGER_GROUPS,
    WRONG_X_GRADIENT,
    Apply,
    doubling,
    expect,
    fails,
    not_ok,
    passes,
    results,
)
from torch import nn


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


class Settings(dict):
    def clear(self):
        raise TypeError("read-only")


def test_a_read_only_mapping_in_a_module_is_left_alone():
    class Configured(nn.Tanh):
        def __init__(self):
            super().__init__()
            self.settings = Settings(width=5)

    assert not not_ok(results(Configured, EAGER_GROUPS))


def test_an_exception_of_ours_is_not_shown_as_the_modules():
    class Sneaks(nn.Tanh):
        def __init__(self):
            super().__init__()
            self.settings = Settings()

        def forward(self, x):
            self.settings["seen"] = True
            return super().forward(x)

    result = expect("error", Sneaks, "forward", kind="internal")
    assert __file__ not in result.message
