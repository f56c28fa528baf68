"""Faults that a cap or a shortcut could hide."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_facts, custom, expect, fails, passes, results
from torch import nn

import gradspec
from gradspec import Causal, rand, randn

tripling = custom(torch.clone, lambda g, x: 3 * g)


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


def doubling_with(**rules):
    members = {
        "forward": lambda x: 2 * x,
        "setup_context": lambda ctx, inputs, output: None,
        "backward": lambda ctx, g: 2 * g,
    }
    return type(
        "Doubling", (torch.autograd.Function,), {k: staticmethod(v) for k, v in (members | rules).items()}
    ).apply


def raising(error):
    def rule(*_):
        raise error

    return rule


@pytest.mark.parametrize(
    ("check", "rules", "status"),
    [
        ("forward_ad", {"jvp": lambda ctx, t, other: t}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: t @ t}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: (2 * t, t)}, "failed"),
        ("forward_ad", {"jvp": lambda ctx, t: t[0]}, "failed"),
        ("forward_ad", {"jvp": raising(RuntimeError("no forward mode"))}, "unsupported"),
        ("forward_ad", {}, "unsupported"),
        ("vmap", {"vmap": lambda info, axes, x: (2 * x, 0, 0)}, "failed"),
        ("vmap", {"vmap": lambda info, axes, x: (x @ x, 0)}, "failed"),
        ("vmap", {"vmap": lambda info, x: (2 * x, 0)}, "failed"),
        ("vmap", {"vmap": raising(NotImplementedError())}, "unsupported"),
        ("vmap", {}, "unsupported"),
    ],
)
def test_a_broken_rule_is_no_refusal(check, rules, status):
    expect(status, Apply, check, init=doubling_with(**rules))


@pytest.mark.parametrize("check", ["forward_ad", "vmap"])
def test_a_lack_of_memory_is_no_verdict(check):
    def rule(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    expect("error", Apply, check, init=doubling_with(jvp=rule, vmap=rule), kind="out_of_memory")


def test_a_vmap_rule_meets_a_batch_in_the_last_axis_and_in_the_weights():
    fails(Apply, "vmap", "last axis", init=doubling_with(vmap=lambda info, axes, x: (2 * x, 0)))

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda x, w: x * w)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]))

        @staticmethod
        def vmap(info, axes, x, w):
            return (x * w.flip(0), 0) if axes[0] is None else (x.movedim(axes[0], 0) * w, 0)

    fails(Apply, "vmap", "stacked weights", init=(Product.apply, (3, 5)), kind="wrong_value")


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


def test_conversion_finds_a_cache_from_an_earlier_call():
    class Mixes(nn.Module):
        matrix = None

        def forward(self, x):
            self.matrix = torch.eye(5, dtype=x.dtype).flip(0) if self.matrix is None else self.matrix
            return x @ self.matrix

    fails(Mixes, "conversion", kind="exception")


def test_gradcheck_differences_the_function_that_runs_with_gradients():
    def floor_if_training(x):
        return x + (x.floor() - x).detach() if torch.is_grad_enabled() else 1 * x

    assert not gradspec.gradcheck(floor_if_training, torch.tensor([0.5, 1.5]).requires_grad_(), raise_exception=False)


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


def test_eval_mode_must_not_switch_dropout_off_for_good():
    class Drops(nn.Module):
        is_active = True

        def forward(self, x):
            self.is_active = self.is_active and self.training
            return F.dropout(x, 0.5, self.is_active)

    assert_facts(results(Drops, "train_eval")[0], status="failed", kind="broken_contract")


def test_edge_values_are_tried_in_16_bits():
    def normalised(x):
        return x / (x.abs().sum(-1, keepdim=True) + 1e-10)

    found = results(Apply, "edge_values", init=normalised, dtypes=["float32", "float16"])
    assert [(each.dtype, each.status) for each in found] == [(torch.float32, "passed"), (torch.float16, "failed")]
    passes(Apply, "edge_values", init=lambda x: normalised(x.float()).to(x.dtype), dtypes="float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_positions_must_not_collide_along_a_declared_axis(dtype):
    def with_positions(counted_in):
        return lambda x: x + torch.arange(len(x)).to(counted_in or x.dtype).sin()[:, None].to(x.dtype)

    options = {"dtypes": dtype, "dynamic_axes": {"x": 0}}
    fails(Apply, "precision", init=with_positions(None), tensor="output", **options)
    passes(Apply, "precision", init=with_positions(torch.float32), **options)


@pytest.mark.parametrize("bound", [{"atol": 1e-9}, {"rtol": 1e-9}])
def test_a_tolerance_rule_only_widens(bound):
    nearly = custom(torch.clone, lambda g, x: g * (1 + 1e-6))
    passes(Apply, "grad", init=nearly, skips=gradspec.tolerance("grad", reason="rounded", **bound))
    point = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert not gradspec.gradcheck(nearly, point, raise_exception=False, **bound)


def test_eval_mode_gets_cases_of_its_own_where_it_differs():
    class WrongInEval(nn.Module):
        def forward(self, x):
            return x.sin() if self.training else tripling(x).sin()

    found = results(WrongInEval, "grad")
    assert [(each.id, each.status) for each in found] == [
        ("test_grad_WrongInEval_cpu_float32[default]", "passed"),
        ("test_grad_WrongInEval_eval_mode_cpu_float32[default]", "failed"),
    ]
    expect("xfailed", WrongInEval, "grad", skips=gradspec.xfail("grad", mode="eval", reason="known"))
    assert [each.training for each in results(nn.Tanh, "grad")] == [True]
    assert [each.training for each in results(nn.Dropout, "forward", init=1e-6)] == [True, False]


def test_the_command_finds_the_case_in_eval_mode_again(command):
    with open("drops.py", "w") as file:
        file.write("import torch, gradspec\ne = gradspec.ModuleInfo(torch.nn.Dropout, inputs=gradspec.randn(9))")
    case = "test_grad_nn_Dropout_eval_mode_cpu_float64[default]"
    assert command("run", "drops.py", "--case", case, "--json", "r.json")[0] == 0
    assert [each.id for each in gradspec.Report.load("r.json").results] == [case]


def test_all_gradients_that_look_intended_get_one_declaration_and_the_others_are_proved():
    reverse = custom(torch.clone, lambda g, x: -0.5 * g)

    class Reverses(nn.Module):
        def forward(self, x):
            return reverse(x)

    def adversarial(last=nn.Tanh):
        return nn.Sequential(nn.Linear(5, 4), Reverses(), nn.Linear(4, 2), last())

    result = fails(adversarial, "grad", "every other gradient is right")
    assert result.suggestion.count("CustomGradient") == 2
    passes(adversarial, "grad", **eval(f"dict({result.suggestion})"))
    wrong = custom(torch.add, lambda g, x, w: (g, g.mean(0)))
    fails(lambda: adversarial(lambda: Apply(wrong, (2,))), "grad", "would not explain", "3.weights.0")
