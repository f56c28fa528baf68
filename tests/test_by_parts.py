"""A module that does not fit in memory is checked by parts, and that hides nothing."""

import functools

import pytest
import torch
from helpers import Apply, assert_facts, custom
from torch import nn

import gradspec
from gradspec._core.calls import FunctionInput
from gradspec._engine.designs import design_of

WIDTH = 500
doubled = custom(torch.sin, lambda grad, x: 2 * grad * x.cos())


class Block(nn.Linear):
    def __init__(self, window=(1, 1), width=WIDTH):
        super().__init__(width, width)
        self.window = window

    def forward(self, x):
        return (torch.sin if self.window == (1, 1) else doubled)(super().forward(x))


class Residuals(nn.ModuleList):
    def __init__(self, skip=torch.clone, last_window=(1, 1)):
        super().__init__([*(Block() for _ in range(4)), Block(last_window)])
        self.skip = skip

    def forward(self, x):
        for block in self:
            x = self.skip(x) + block(x)
        return x


@pytest.fixture
def run(accelerator):
    def run(model, free=50e6, **options):
        entry = gradspec.ModuleInfo(model, name="Model", inputs=gradspec.randn(2, WIDTH), train_and_eval_differ=False)
        return gradspec.run(entry, checks="grad", devices=accelerator(free_memory=lambda _: free), **options)

    return run


def test_a_pass_by_parts_is_waived_and_meets_no_requirement(run):
    report = run(Residuals, require="grad")
    (result,) = report.results
    assert result.status == "passed"
    waivers = {waiver.rule: waiver for waiver in result.waivers if waiver.leaves_unchecked}
    assert waivers.keys() == {"by_parts", "repeated_submodule"}
    assert waivers["by_parts"].tensors == tuple(f"parameter '{index}.weight'" for index in range(5))
    assert not report.ok


def test_a_bug_between_the_parts_fails(run):
    (result,) = run(functools.partial(Residuals, skip=torch.detach)).results
    assert_facts(result, status="failed", submodule="")


def test_parts_alone_are_no_pass(run):
    (result,) = run(functools.partial(Residuals, skip=torch.detach), free=30e6).results
    assert result.status == "inconclusive"
    assert "its submodules pass" in result.message


def test_a_block_with_another_tuple_is_no_repeat(run):
    (result,) = run(functools.partial(Residuals, last_window=(1, 2))).results
    assert result.status == "failed"
    assert result.message.startswith("in '4'")


class Settings:
    def __init__(self, value):
        self.nested = {"values": [value]}


def with_attribute(name, make):
    def block(value):
        made = Block(width=2)
        setattr(made, name, make(value))
        return made

    return block


def with_mask(value):
    block = Block(width=2)
    block.register_buffer("mask", torch.full((2,), float(value)), persistent=False)
    return block


@pytest.mark.parametrize(
    "block",
    [
        with_attribute("sizes", lambda value: [3, value]),
        with_attribute("config", Settings),
        with_attribute("layer_idx", int),
        with_attribute("table", torch.tensor),
        with_attribute("act", lambda value: functools.partial(torch.softmax, dim=value)),
        with_attribute("inner", lambda value: Apply(lambda x: x * value)),
        with_mask,
    ],
)
def test_blocks_repeat_each_other_only_if_all_but_their_weights_agree(block):
    call = FunctionInput(torch.randn(2))
    assert design_of(block(0), call) == design_of(block(0), call)
    assert design_of(block(0), call) != design_of(block(1), call)
