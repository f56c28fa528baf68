"""Eval mode gets cases wherever it differs from train mode, also by crashing or with gradients off."""

import unittest

import pytest
import torch
from helpers import (
    EAGER_GROUPS,
    cli,
    expect,
    not_ok,
    results,
    tripling,
    write,
)
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, Report, randn
from gradspec._run.modes import Probe, probe_in_workers
from gradspec._workers.post_mortem import Crashed


class InEval(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x.sin() if self.training else self.function(x)


def exits(x):
    raise SystemExit(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin() if torch.is_grad_enabled() else x,
        lambda x: x if torch.is_inference_mode_enabled() else x.sin(),
        lambda x: x.sin() if torch.is_grad_enabled() else x.typo,
        exits,
    ],
    ids=["no_grad", "inference_mode", "raises under no_grad", "exits"],
)
def test_a_bug_in_eval_mode_alone_gets_a_failing_case(function):
    report = gradspec.run(ModuleInfo(InEval, init=function, inputs=randn(3)), checks="grad_mode", devices="cpu")
    assert {(result.training, result.ok) for result in report.results} == {(True, True), (False, False)}


def test_equal_modes_get_no_further_case():
    entries = [ModuleInfo(InEval, init=torch.sin, inputs=randn(3)), ModuleInfo(nn.Linear, init=(2, 2), inputs=randn(3))]
    assert all(result.training for result in gradspec.run(entries, checks="forward", devices="cpu").results)


def test_a_quick_sample_gets_forward_in_both_modes_and_no_gradient_check():
    samples = [ModuleInput(FunctionInput(), FunctionInput(randn(3)), "quick", quick=True)]
    entry = ModuleInfo(nn.Tanh, samples=samples, dtypes="float32")
    results = gradspec.run(entry, checks=["forward", "grad"], devices="cpu").results
    assert [(result.check, result.training) for result in results] == [("forward", True), ("forward", False)]


def test_after_a_crash_each_sample_is_probed_alone():
    def ask(probe):
        if probe == Probe():
            return dict.fromkeys(["same", "differs", "eval hangs", "train crashes"], "*")
        if probe is None or probe.sample == "train crashes":
            return Crashed("crashed")
        if probe == Probe("eval hangs", "no_grad"):
            return Crashed("timed out")
        return {"differs": "*"} if probe == Probe("differs", "backward") else {}

    assert list(probe_in_workers(ask)) == ["differs", "eval hangs"]


@pytest.mark.slow
def test_a_crash_in_eval_mode_alone_is_an_error(folder):
    source = """
        import ctypes, torch, gradspec
        class Fused(torch.nn.Module):
            def forward(self, x):
                return x.sin() if self.training else ctypes.string_at(0)
        entry = gradspec.ModuleInfo(Fused, inputs=gradspec.randn(3))
    """
    cli("run", write("entries.py", source), "--check", "grad", "--device", "cpu", "--json", "report.json")
    results = Report.load("report.json").results
    assert [(result.training, result.kind) for result in results] == [(True, None), (False, "crash")]


def run_own_test(entries, body):
    class TestOwn(gradspec.TestCase):
        @gradspec.modules(entries, allowed_dtypes=[torch.float32])
        def test_own(self, device, dtype, module_info, training):
            body(module_info.name, training)

    scope = {}
    gradspec.instantiate_device_type_tests(TestOwn, scope, only_for="cpu")
    outcome = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(scope["TestOwnCPU"]).run(outcome)
    return outcome


def test_an_own_test_runs_in_eval_mode_where_that_differs():
    seen = []
    run_own_test([ModuleInfo(cls, inputs=randn(9)) for cls in (nn.Dropout, nn.Tanh)], lambda *case: seen.append(case))
    assert seen == [("nn_Dropout", True), ("nn_Dropout", False), ("nn_Tanh", True)]


@pytest.mark.parametrize(
    ("rules", "failures", "expected_failures"),
    [
        ([], 1, 0),
        ([gradspec.skip("test_own", mode="train", reason="why")], 1, 0),
        ([gradspec.skip("test_own", mode="eval", reason="why")], 0, 0),
        ([gradspec.xfail("test_own", mode="eval", reason="why")], 0, 1),
    ],
)
def test_each_mode_of_an_own_test_has_its_own_rules(rules, failures, expected_failures):
    def fails_in_eval_mode(name, training):
        assert training

    outcome = run_own_test([ModuleInfo(nn.Dropout, inputs=randn(9), skips=rules)], fails_in_eval_mode)
    assert (len(outcome.failures), len(outcome.expectedFailures), outcome.errors) == (failures, expected_failures, [])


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


def test_dropout_and_batch_norm_need_no_flag():
    found = results(lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()), EAGER_GROUPS, batch_dim=0)
    assert not not_ok(found)
    assert [each.training for each in found if each.check == "grad" and each.status == "passed"] == [True, False]
