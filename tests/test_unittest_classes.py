import io
import unittest

import pytest
import torch
from helpers import ROOT, Apply, python, write
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, UsageError, randn

LINEAR = ModuleInfo(nn.Linear, init=(3, 2), inputs=randn(2, 3))
DROPOUT = ModuleInfo(nn.Dropout, inputs=randn(2), dtypes="float32", train_and_eval_differ=True)


def instantiate(template):
    scope = {template.__name__: template}
    gradspec.instantiate_device_type_tests(template, scope, only_for="cpu")
    (generated,) = scope.values()
    return generated


def run(generated):
    return unittest.TextTestRunner(io.StringIO()).run(unittest.defaultTestLoader.loadTestsFromTestCase(generated))


def names(generated):
    return unittest.defaultTestLoader.getTestCaseNames(generated)


def test_classes_and_methods_have_the_promised_names():
    generated = instantiate(gradspec.suite([LINEAR, DROPOUT], checks="forward"))
    assert generated.__name__ == "TestModuleCPU"
    assert names(generated) == [
        "test_forward_nn_Dropout_eval_mode_cpu_float32",
        "test_forward_nn_Dropout_train_mode_cpu_float32",
        "test_forward_nn_Linear_cpu_float32",
        "test_forward_nn_Linear_cpu_float64",
    ]
    assert run(generated).wasSuccessful()


def outcome_of(functions, **options):
    samples = [ModuleInput(FunctionInput(each), FunctionInput(randn(3)), name) for name, each in functions.items()]
    return run(instantiate(gradspec.suite(ModuleInfo(Apply, samples=samples, **options), checks="grad")))


def test_samples_are_subtests_that_hide_nothing():
    known = gradspec.xfail(sample="known", reason="known")
    result = outcome_of({"a": torch.detach, "known": torch.detach, "good": torch.sin, "b": torch.detach}, skips=known)
    assert [text.count("Apply[a]") + 2 * text.count("Apply[b]") for _, text in result.failures] == [1, 2]
    result = outcome_of({"known": torch.detach, "good": torch.sin}, skips=known)
    assert result.wasSuccessful() and len(result.expectedFailures) == 1


def test_what_proves_nothing_is_a_skip_and_a_broken_entry_an_error():
    result = outcome_of({"drowned": lambda x: x.sin() + 1e14})
    assert result.skipped[0][1].startswith("inconclusive: ")
    assert len(run(instantiate(gradspec.suite(ModuleInfo(nn.Linear, inputs=randn(2)), checks="grad"))).errors) == 1
    result = outcome_of({"good": torch.sin}, skips=gradspec.skip(sample="god", reason="r"))
    assert "did you mean 'good'" in result.errors[0][1]


def test_a_template_that_was_never_instantiated_fails():
    assert "is a template" in run(gradspec.suite(LINEAR)).failures[0][1]


def test_no_class_is_silently_empty_or_replaced():
    with pytest.raises(UsageError, match="nothing is selected"):
        instantiate(gradspec.suite(LINEAR, checks="device_parity"))
    scope = {}
    gradspec.instantiate_device_type_tests(gradspec.suite(LINEAR), scope)
    with pytest.raises(UsageError, match="its tests would be lost"):
        gradspec.instantiate_device_type_tests(gradspec.suite(DROPOUT), scope)


def test_own_tests_are_expanded_over_entries_modes_and_dtypes():
    seen = []

    class TestMine(gradspec.TestCase):
        @gradspec.modules([LINEAR, DROPOUT], allowed_dtypes=[torch.float32])
        def test_sees(self, device, dtype, module_info, training):
            seen.append((device, dtype, module_info.name, training))

        @gradspec.dtypes(torch.float32, torch.int64)
        def test_typed(self, device, dtype):
            self.assertEqual(torch.zeros(1, dtype=dtype, device=device), torch.tensor([0]).to(dtype))

        @gradspec.onlyOn("xla")
        def test_elsewhere(self, device):
            self.fail()

        @gradspec.skipCPUIf(True, "because")
        def test_skipped(self):
            self.fail()

    result = run(instantiate(TestMine))
    assert (result.testsRun, len(result.skipped), result.wasSuccessful()) == (7, 2, True)
    assert seen == [
        ("cpu", torch.float32, *case) for case in [("nn_Dropout", False), ("nn_Dropout", True), ("nn_Linear", True)]
    ]


def test_an_entrys_rules_reach_own_tests():
    rules = [
        gradspec.SkipInfo("TestMine", "test_known", expected_failure=True),
        gradspec.SkipInfo("TestMine", "test_fixed", expected_failure=True),
        gradspec.tolerance("test_rough", atol=0.2, reason="rough"),
    ]
    over_entry = gradspec.modules([ModuleInfo(nn.ReLU, inputs=randn(2), dtypes="float32", skips=rules)])

    class TestMine(gradspec.TestCase):
        @over_entry
        def test_known(self, device, dtype, module_info):
            self.fail()

        @over_entry
        def test_fixed(self, device, dtype, module_info):
            self.assertEqual(1, 1)

        @over_entry
        def test_rough(self, device, dtype, module_info):
            self.assertEqual(torch.tensor(1.1), torch.tensor(1.0))

    result = run(instantiate(TestMine))
    assert len(result.expectedFailures) == 1
    assert [test._testMethodName for test, _ in result.failures] == ["test_fixed_nn_ReLU_cpu_float32"]


@pytest.mark.parametrize(
    ("second", "phrase"),
    [
        ({"a": [torch.tensor([1.0, 2.5])]}, r"value\['a'\]\[0\] differs: worst at \[1\]"),
        ({"a": [torch.tensor([[1.0, 2.0]])]}, "in shape"),
        ({"a": [torch.tensor([1.0, 2.0]).double()]}, "in dtype"),
        ({"b": [torch.tensor([1.0, 2.0])]}, "in structure"),
    ],
)
def test_assert_equal_knows_tensors(second, phrase):
    case, first = gradspec.TestCase(), {"a": [torch.tensor([1.0, 2.0])]}
    case.assertEqual(first, {"a": [torch.tensor([1.0, 2.0 + 1e-6])]})
    case.assertNotEqual(first, second)
    with pytest.raises(AssertionError, match=phrase):
        case.assertEqual(first, second)


SUITE = """
import torch, gradspec
from gradspec import ModuleInfo, randn

class Cut(torch.nn.Module):
    def forward(self, x):
        return x.detach() * 2

class Drowned(torch.nn.Module):
    def forward(self, x):
        return x.sin() + 1e14

entries = [
    ModuleInfo(torch.nn.Tanh, inputs=randn(3)),
    ModuleInfo(Drowned, inputs=randn(3)),
    ModuleInfo(Cut, inputs=randn(3)),
    ModuleInfo(Cut, name="Known", inputs=randn(3), skips=gradspec.xfail("grad", reason="on purpose")),
]
gradspec.instantiate_device_type_tests(gradspec.suite(entries), globals())
"""


@pytest.mark.slow
def test_pytest_with_two_workers_and_unittest_agree(folder):
    write("test_mine.py", SUITE)
    options = [
        "--gradspec-check",
        "grad",
        "--gradspec-device",
        "cpu",
        "--gradspec-dtype",
        "float64",
        "--gradspec-seed",
        "3",
    ]
    by_pytest = python("-m", "pytest", "-q", "-n", "2", *options).stdout
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed" in by_pytest
    assert "the skipped cases include 1 inconclusive" in by_pytest
    by_unittest = python("-m", "unittest", GRADSPEC_CHECK="grad", GRADSPEC_DEVICE="cpu", GRADSPEC_SEED="3").stderr
    assert "FAILED (failures=1, skipped=1, expected failures=1)" in by_unittest
    again = "again: gradspec run test_mine.py --case 'test_grad_Cut_cpu_float64[default]' --seed 3"
    assert again in by_pytest and again in by_unittest


@pytest.mark.slow
def test_an_empty_selection_under_pytest_is_not_green(folder):
    write("test_mine.py", SUITE + "\ndef test_other(): assert entries\n")
    done = python("-m", "pytest", "-q", "--gradspec-dtype", "float16")
    assert done.returncode != 0 and "nothing is selected by dtype float16" in done.stdout


@pytest.mark.slow
def test_the_layers_example_under_both_runners():
    only = {"GRADSPEC_DEVICE": "cpu", "GRADSPEC_CHECK": "values,grad,test_zeros_give_zeros"}
    for runner in (["unittest", "test_layers"], ["pytest", "-q", "-p", "no:cacheprovider", "test_layers.py"]):
        done = python("-m", *runner, cwd=ROOT / "examples", **only)
        assert done.returncode == 0, done.stdout + done.stderr


LOSES = """
import os, torch, gradspec
from gradspec import FunctionInfo, randn

def then_crashes(x):
    os.abort()

entries = [FunctionInfo(each, inputs=randn(3)) for each in (torch.cos, torch.sin, then_crashes)]
gradspec.instantiate_device_type_tests(gradspec.suite(entries, "grad"), globals(), only_for="cpu")
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_crash_under_pytest_leaves_an_incomplete_report_with_the_results_so_far(folder, workers):
    write("test_mine.py", LOSES)
    assert python("-m", "pytest", "-n", workers, "--max-worker-restart=0", "--gradspec-json", "report.json").returncode
    report = gradspec.Report.load("report.json")
    assert not report.complete
    assert [(each.entry, each.status) for each in report.results] == [("cos", "passed"), ("sin", "passed")]


def pytest_in_this_process(name, source, *words):
    status = pytest.main([write(name, source), "-k", "sin or cos", "--gradspec-json", "report.json", *words])
    return status, gradspec.Report.load("report.json").ok


@pytest.mark.slow
def test_a_test_that_fails_without_results_leaves_no_green_report(folder):
    source = LOSES + "TestModuleCPU.setUp = lambda self: self.assertIn('sin', self.id())"
    assert pytest_in_this_process("test_set_up.py", source) == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("required", "skipped", "status"), [("grad", "cos", 0), ("grad", "cos,sin", 1), ("vmap", "cos", 1)]
)
def test_pytest_holds_a_run_to_what_is_required(folder, required, skipped, status):
    rules = write("rules.toml", f'format = 1\n[[rule]]\naction = "skip"\nentry = "{skipped}"\nreason = "r"')
    words = ["--gradspec-require", required, "--gradspec-rules", rules]
    assert pytest_in_this_process(f"test_{required}_{status}.py", LOSES, *words) == (status, not status)
