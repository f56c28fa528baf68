"""The laws of sequences: where they cut, how they combine, and how wide a cache must be."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EAGER_GROUPS,
    LEFT_PADDED,
    Apply,
    LeftPadded,
    expect,
    fails,
    not_ok,
    passes,
    results,
    statuses,
)

from gradspec import Causal, Incremental, Padding, randn


def leaking_at(position):
    def function(x):
        leak = (torch.arange(x.shape[1]) == position)[:, None] * F.pad(x[:, 1:], (0, 0, 0, 1))
        return x.cumsum(1) + leak.detach()

    return function


def test_causality_cuts_at_every_position():
    fails(Apply, "causality", "position 42 ", init=leaking_at(42), inputs=randn(1, 70, 2), laws=Causal(dim=1))


def test_where_that_is_costly_it_cuts_at_the_edges_of_blocks_and_says_so(monkeypatch):
    monkeypatch.setattr("gradspec._checks.laws.causality._MOST_WORK", 0)
    options = {"inputs": randn(1, 70, 2), "laws": Causal(dim=1)}
    fails(Apply, "causality", "position 47 ", init=leaking_at(47), **options)
    passes(Apply, "causality", "32, 48, 64, 69", init=leaking_at(42), **options)


SEQUENCE_LAWS = [Causal(dim=1), Incremental(LeftPadded.step, dim=1)]


def test_every_check_honours_the_padding_law():
    found = results(LeftPadded, EAGER_GROUPS, laws=[*SEQUENCE_LAWS, Padding("real", dim=1)], **LEFT_PADDED)
    assert not not_ok(found)
    assert all(statuses(found, check) == {"passed"} for check in ("grad", "causality", "incremental", "padding"))
    without = results(LeftPadded, ["grad", "laws"], laws=SEQUENCE_LAWS, **LEFT_PADDED)
    assert {each.check for each in not_ok(without)} == {"grad", "causality", "incremental"}


def test_the_padding_law_frees_no_real_position():
    class Peeks(LeftPadded):
        def forward(self, x, real):
            return self.attend(x, x, real) + x[:, -1:]

    fails(Peeks, "causality", laws=[Causal(dim=1), Padding("real", dim=1)], **LEFT_PADDED)


@pytest.mark.parametrize(("stored", "expected"), [(torch.bfloat16, "failed"), (torch.float32, "passed")])
def test_a_cache_must_be_as_wide_as_forward(stored, expected):
    def step(module, total, x):
        sums = x.cumsum(0) + (0 if total is None else total.to(x.dtype))
        return sums, sums[-1].to(stored)

    expect(expected, Apply, "incremental", init=lambda x: x.cumsum(0), laws=Incremental(step, dim=0))


def test_a_forward_that_rounds_to_16_bits_may_cache_in_them():
    def step(module, past, x):
        rows = torch.cat([x.bfloat16()] if past is None else [past, x.bfloat16()])
        return rows.to(x.dtype).cumsum(0)[-len(x) :], rows

    passes(Apply, "incremental", init=lambda x: x.bfloat16().to(x.dtype).cumsum(0), laws=Incremental(step, dim=0))
