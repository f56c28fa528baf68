"""`batch_independence` finds rows that affect each other."""

import pytest
import torch
from helpers import (
    Apply,
    fails,
    passes,
)
from torch import nn

import gradspec
from gradspec import rand, randn


def test_batch_statistics_need_no_rule_and_hide_no_other_fault():
    passes(nn.BatchNorm1d, "batch_independence", init=5, batch_dim=0)
    fails(nn.Sequential, "batch_independence", init=(nn.BatchNorm1d(5), nn.Softmax(0)), batch_dim=0)


def test_rows_are_separate_at_the_size_of_the_sample():
    def ninth_row_sees_the_second(x):
        return torch.cat([x[:8], x[8:9] + x[1:2].detach(), x[9:]])

    fails(
        Apply, "batch_independence", init=ninth_row_sees_the_second, inputs=randn(12, 2), batch_dim=0, tensor="output"
    )


@pytest.mark.parametrize("inputs", [randn(3, 5), rand(3, 5)], ids=["others grow", "all start quiet"])
def test_rows_are_separate_beside_far_louder_ones(inputs):
    def floored(x, axes):
        return torch.maximum(x.abs(), 1e-7 * x.detach().abs().amax(axes, keepdim=True))

    fails(Apply, "batch_independence", init=lambda x: floored(x, (0, 1)), inputs=inputs, batch_dim=0, tensor="output")
    passes(Apply, "batch_independence", init=lambda x: floored(x, 1), inputs=inputs, batch_dim=0)


def test_the_batch_is_found_among_many_inputs_of_its_size():
    def weighted(x, table, *rows):
        return (x * table + sum(rows)).tanh()

    inputs = (gradspec.randn(4, 4), gradspec.randn(4), *[gradspec.randn(4, 1)] * 6)
    entry = gradspec.FunctionInfo(weighted, inputs=inputs, batch_dim=0, dtypes="float64")
    assert gradspec.run(entry, checks="batch_independence", devices="cpu", require="batch_independence").ok
