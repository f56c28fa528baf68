"""The checks of a sample share work, and each still gives the verdict that it gives alone."""

import gc

import pytest
import torch
from helpers import fails, passes, results
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, randn
from gradspec._engine.subject import sharing, subject

CHECKS = ["grad", "noncontiguous", "inplace", "state_dict", "training_loop"]


class Gated(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.gate = nn.Parameter(torch.zeros(5))

    def forward(self, x):
        return self.linear(x) * (self.gate if x.is_contiguous() else self.gate.detach())


def test_the_search_for_perturbed_weights_runs_once_for_a_sample(monkeypatch):
    searches = []
    search = subject.search_moves
    monkeypatch.setattr(subject, "search_moves", lambda *args: searches.append(args) or search(*args))
    assert len(results(Gated, CHECKS, train_and_eval_differ=False)) == len(CHECKS)
    assert len(searches) == 1


def test_a_case_has_the_same_result_alone_and_after_the_others():
    def facts(result):
        return result.id, result.status, result.message, result.allowance_used

    together = results(Gated, CHECKS)
    assert any(result.status == "failed" for result in together)
    alone = [result for check in reversed(CHECKS) for result in results(Gated, check)]
    assert set(map(facts, together)) == set(map(facts, alone))


def test_old_facts_are_dropped_and_none_outlive_the_run(monkeypatch):
    counts = []

    class Counting(nn.LayerNorm):
        def forward(self, x):
            counts.append(len(sharing._CACHE.records))
            return super().forward(x)

    monkeypatch.setattr(sharing, "_MOST_BYTES", 5000)
    samples = [ModuleInput(FunctionInput(256), FunctionInput(randn(2, 256)), f"s{index}") for index in range(6)]
    passes(Counting, "noncontiguous", samples=samples, train_and_eval_differ=False)
    assert max(counts) == 2  # Each holds 4,096 bytes.
    assert not sharing._CACHE.records


def test_a_forward_that_always_raises_is_searched_once_and_with_plain_calls():
    calls = []

    class Counted(nn.Tanh):
        def forward(self, x):
            calls.append(x)
            return super().forward(x)

    def broken():
        return nn.Sequential(Counted(), nn.Linear(4, 4))

    checks = ["noncontiguous", "training_loop", "grad_mode"]
    found = results(broken, checks, train_and_eval_differ=False)
    assert [result.status for result in found] == ["failed"] * len(checks)
    assert {result.place.submodule for result in found} == {"1"}
    assert len(calls) <= 3 * len(checks)


def test_training_loop_needs_no_full_collection(monkeypatch):
    class Cyclic(nn.Linear):
        def forward(self, x):
            cycle = [super().forward(x)]
            cycle.append(cycle)
            return cycle[0]

    generations = []
    collect = gc.collect
    monkeypatch.setattr(gc, "collect", lambda generation=2: generations.append(generation) or collect(generation))
    passes(nn.Linear, "training_loop", init=(5, 2))
    passes(Cyclic, "training_loop", init=(5, 2))
    assert generations == [0]
    assert gc.isenabled()


def with_shapes(shapes):
    return [ModuleInput(FunctionInput(), FunctionInput(randn(*shape)), f"s{n}") for n, shape in enumerate(shapes)]


def test_training_loop_is_linear_in_the_samples():
    def calls_for(count):
        calls = []
        tanh = type("Counted", (nn.Module,), {"forward": lambda self, x: calls.append(1) or x.tanh()})
        samples = with_shapes((rows + 1, 2) for rows in range(count))
        gradspec.run(ModuleInfo(tanh, samples=samples), checks="training_loop", devices="cpu")
        return len(calls)

    assert calls_for(24) < 3.2 * calls_for(8)


@pytest.mark.parametrize("key", [torch.Tensor.numel, lambda x: 0])
def test_a_stale_cache_is_found_among_many_samples(key):
    class Caches(nn.Module):
        def __init__(self):
            super().__init__()
            self.widths = {}

        def forward(self, x):
            return x / (x.shape[1] if self.training else self.widths.setdefault(key(x), x.shape[1]))

    shapes = [(1, 5), (2, 6), (3, 5), (4, 5), (5, 5), (6, 5), (7, 5), (8, 5), (3, 4)]
    fails(Caches, "training_loop", "after a call on another sample", samples=with_shapes(shapes))
