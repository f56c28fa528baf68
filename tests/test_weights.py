"""Faults that initial values hide, and weights that were never initialised."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    assert_facts,
    custom,
    expect,
    fails,
    passes,
    results,
    tripling,
)
from torch import nn

import gradspec

doubling = custom(torch.clone, lambda g, x: 2 * g)


class Gated(nn.Module):
    """`x + squash(gate) * branch(x)`, with the gate held in one of three ways."""

    def __init__(self, branch, start=0.0, shape=(5,), held="parameter", squash=torch.clone):
        super().__init__()
        self.branch = branch
        self.squash = squash
        gate = torch.full(shape, start)
        if held == "buffer":
            self.register_buffer("gate", gate)
        else:
            self.gate = nn.Parameter(gate, requires_grad=held == "parameter")

    def forward(self, x):
        return x + self.squash(self.gate) * self.branch(x)


@pytest.mark.parametrize("held", ["parameter", "frozen", "buffer"])
@pytest.mark.parametrize(
    ("check", "branch", "facts"),
    [
        ("grad", doubling, WRONG_X_GRADIENT),
        ("train_eval", F.dropout, WRONG_OUTPUT),
        ("batch_independence", lambda x: x.detach().softmax(0), WRONG_OUTPUT),
        ("batch_independence", lambda x: (x - x.detach()).roll(1, 0), WRONG_X_GRADIENT),
        ("grad_mode", lambda x: x + torch.is_grad_enabled(), WRONG_OUTPUT),
        ("noncontiguous", lambda x: x * x.stride(0), WRONG_OUTPUT),
        ("aot_autograd", lambda x: x * (type(x) is torch.Tensor), WRONG_OUTPUT),
    ],
)
def test_a_zero_gate_hides_nothing(check, branch, facts, held):
    fails(Gated, check, init={"branch": branch, "held": held}, batch_dim=0, **facts)


@pytest.mark.parametrize("held", ["parameter", "buffer"])
@pytest.mark.parametrize(
    ("start", "squash"),
    [(0.0, torch.relu), (0.0, lambda g: g.clamp(max=0)), (1.0, lambda g: g.clamp(min=1) - 1), (1.0, torch.log)],
)
@pytest.mark.parametrize(("check", "branch"), [("batch_independence", lambda x: x.softmax(0)), ("grad", doubling)])
def test_a_move_that_a_clamp_undoes_is_made_the_other_way(check, branch, start, squash, held):
    init = {"branch": branch, "start": start, "shape": (), "held": held, "squash": squash}
    fails(Gated, check, init=init, batch_dim=0)


def test_grad_constructs_one_module_for_each_set_of_weights():
    gates = []
    built = []

    class Watched(Gated):
        def __init__(self):
            super().__init__(torch.sin)
            built.append(self)

        def forward(self, x):
            gates.append(self.gate.detach().clone())
            return super().forward(x)

    passes(Watched, "grad", train_and_eval_differ=False)
    assert len(built) == 3  # The third is for the search for perturbed weights, which other checks then share.
    assert not gates[0].any()
    assert gates[-1].abs().min() > 0.1


def test_a_move_keeps_inside_the_domain_or_the_case_does_not_pass():
    narrow = {"branch": torch.sin, "start": 0.1, "squash": lambda g: (0.105 - g).sqrt() + (g - 0.095).sqrt()}
    passes(Gated, "grad", init=narrow)
    fixed = {"branch": torch.sin, "held": "buffer", "squash": lambda g: (-g * g).sqrt()}
    expect("inconclusive", Gated, "grad_mode", "gate", init=fixed, kind="undecided")


def test_a_mask_in_a_buffer_stays_as_it_is():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(5, 5).tril())

        def forward(self, x):
            return x @ self.mask

    passes(Masked, "forward", reference_fn=lambda m, p, x: x @ torch.ones(5, 5).tril())


def test_a_reference_is_held_to_moved_weights_and_to_the_buffers_that_it_writes():
    def with_squared_weight(m, p, x):
        return F.layer_norm(x, (5,), p[0] ** 2, p[1])

    fails(nn.LayerNorm, "forward", init=5, reference_fn=with_squared_weight, **WRONG_OUTPUT)

    def with_momentum(momentum):
        return lambda m, p, x: F.batch_norm(x, m.running_mean, m.running_var, *p, m.training, momentum)

    passes(nn.BatchNorm1d, "forward", init=5, reference_fn=with_momentum(0.1))
    training, _ = results(nn.BatchNorm1d, "forward", init=5, reference_fn=with_momentum(0.2))
    assert_facts(training, status="failed", tensor="buffer 'running_mean'")


class Experts(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.empty(2, width, width))

    def forward(self, x):
        return (x @ self.weight).tanh().sum(0)


def test_weights_left_as_empty_are_filled_the_same_way_on_each_run():
    first = results(Experts, ["forward", "grad", "state_dict"])
    torch.full((2, 5, 5), torch.nan)  # Freed at once, for the next allocation to find.
    assert first == results(Experts, ["forward", "grad", "state_dict"])
    assert all(each.status == "passed" and "filled with random values: weight" in each.message for each in first)


@pytest.mark.parametrize("garbage", [(torch.nan, 0), (-3e30, 0), (4e15, 0), (7e8, 4.6e-41)])
def test_record_and_check_module_keep_such_blocks_working(garbage):
    model = nn.Sequential(Experts(), nn.Tanh())
    model[0].weight.data.zero_()[0, 0, :2] = torch.tensor(garbage)
    assert gradspec.run(gradspec.record(model, torch.randn(3, 5)), checks="grad", devices="cpu", require="grad").ok
    assert "filled" in gradspec.check_module(model, torch.randn(3, 5), checks="grad", devices="cpu").results[0].message


def test_a_weight_that_is_made_nan_is_named():
    fails(Gated, "forward", "gate", init={"branch": torch.sin, "start": torch.nan}, kind="not_finite")


def test_a_module_given_to_a_constructor_can_be_made_on_the_meta_device():
    entry = gradspec.ModuleInfo(nn.Sequential, init=(nn.Linear(3, 2),), inputs=gradspec.randn(4, 3))
    report = gradspec.run(entry, checks=["meta_init", "meta_load"], devices="cpu")
    assert report.ok and "passed" in {result.status for result in report.results}, report


def with_part(fill):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(400, 5))
            fill(self.weight.detach())
            self.start = self.weight.detach().clone()

        def forward(self, x):
            is_unmoved = self.start == self.start[-1, -1]
            return x @ self.weight.T + tripling(x) @ ((self.weight - self.start) * is_unmoved).T

    return Packed


@pytest.mark.parametrize(
    "fill",
    [lambda w: w[-1].zero_(), lambda w: w[-40:].fill_(0.7), lambda w: w[:, -1].fill_(1.0)],
    ids=["one row of zeros", "constant rows", "a column of ones"],
)
def test_a_weight_is_moved_if_a_part_of_it_is_constant(fill):
    fails(with_part(fill), "grad", kind="wrong_gradient", dtypes="float64")


@pytest.mark.parametrize("is_off", [lambda flag: bool(flag[0]), lambda flag: (flag.sum() != 0).item()])
def test_a_flag_stays_while_other_buffers_move(is_off):
    seen = []

    class Switched(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("off", torch.zeros(2))
            self.register_buffer("shift", torch.zeros(5))

        def forward(self, x):
            seen.append(self.shift.clone())
            return x + self.shift if is_off(self.off) else (x + self.shift).cumsum(0)

    fails(Switched, "batch_independence", batch_dim=0, kind="wrong_gradient")
    assert torch.stack(seen).any()


@pytest.mark.parametrize(("rows_filled", "rows_used", "status"), [(2, 3, "failed"), (3, 3, "skipped")])
def test_a_weight_that_the_constructor_never_fills(rows_filled, rows_used, status):
    class Offsets(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.empty(4, 5))
            nn.init.normal_(self.table[:rows_filled])

        def forward(self, x):
            return x + self.table[:rows_used]

    expect(status, Offsets, "uninitialized", tensor="table" if status == "failed" else "")
