import sys

import attrs
import pytest
import torch
from helpers import python, results
from torch import nn

import gradspec
from gradspec._authoring.coverage import Exercised, classes_of, coverage_of, exercised_by
from gradspec._authoring.packages import is_callable_module
from gradspec._backends.xla import unpatched
from gradspec._checks.gradients.helpers.first_order import agrees_with_reference
from gradspec._core import trees
from gradspec._run.cases import cases_of
from gradspec._run.plan import Options, plan
from gradspec._run.runner import run_case
from modules_db import module_db
from modules_db.faults._kit import cannot_run, processor_may_have, processor_may_lack

# They need several devices or processes, or have one valid value.
OPTIONS_LEFT_ALONE = {"device_ids", "output_device", "process_group", "ConvTranspose.padding_mode"}
REPRESENTATIVE = ["nn_AvgPool1d", "nn_BatchNorm2d", "nn_ELU", "nn_Embedding", "nn_L1Loss", "nn_Linear", "nn_LSTMCell"]


def assert_green(report):
    assert report.ok and not any(result.kind == "undecided" for result in report.results), report


def test_every_class_of_torch_nn_that_can_be_called_has_an_entry():
    classes = {unpatched(value) for value in vars(nn).values() if is_callable_module(value)}
    assert len(classes) > 150
    assert classes - {entry.module_cls for entry in module_db} == set()


def test_every_constructor_option_is_varied():
    exercised = Exercised()
    for entry in module_db:
        exercised.update(exercised_by(entry, traced_class=None))
    unvaried = set()
    for full_name, options in coverage_of(classes_of(nn), exercised).options.items():
        kind = full_name.rpartition(".")[2]
        for name, is_varied in options.items():
            if is_varied or (name == "proj_size" and kind != "LSTM"):
                continue
            if "ConvTranspose" in kind:
                unvaried.add(f"ConvTranspose.{name}")
            else:
                unvaried.add(name if name in OPTIONS_LEFT_ALONE else f"{kind}.{name}")
    assert unvaried == OPTIONS_LEFT_ALONE


@pytest.mark.slow
def test_values_and_gradients_of_the_whole_database():
    assert_green(gradspec.run(module_db, checks=["forward", "errors", "grad", "gradgrad"], devices="cpu"))


@pytest.mark.slow
def test_every_default_check_on_a_representative_part():
    assert_green(gradspec.run([entry for entry in module_db if entry.name in REPRESENTATIVE], dtypes=["float32"]))


@pytest.mark.slow
@pytest.mark.parametrize("entry", module_db, ids=lambda entry: entry.name)
def test_the_reference_bites(entry):
    def perturbed(*args, **kwargs):
        module = entry.module_cls(*args, **kwargs)
        module.register_forward_hook(
            lambda _, given, result: trees.map_tensors(lambda x: x * 1.001 if x.is_floating_point() else x, result)
        )
        return module

    changed = gradspec.ModuleInfo(perturbed, module_inputs_func=entry.module_inputs_func, dtypes=torch.float64)
    results = gradspec.run(changed, checks="forward", devices="cpu").results
    with_reference = [result for result in results if "has no reference" not in result.message]
    assert any(result.status == "failed" for result in with_reference)
    assert all(result.status != "error" for result in with_reference)


@pytest.mark.slow
def test_the_references_give_the_same_gradients_as_the_modules():
    agreed = set()

    def second_opinion(trial):
        if agrees_with_reference(trial):
            agreed.add(trial.entry.name)

    options = Options(checks="grad", devices="cpu")
    tests = [
        attrs.evolve(test, check=attrs.evolve(test.check, function=second_opinion, locate=False, diagnose=None))
        for test in plan(module_db, options)
    ]
    results = [run_case(case, options) for test in tests for case in cases_of(test, 0)]
    # Hardsigmoid's backward takes 1/6 in float32, which finite differences let pass.
    assert {result.entry for result in results if result.status in ("failed", "error")} == {
        "nn_Hardsigmoid",
        "nn_CTCLoss",
        "nn_CrossMapLRN2d",
    }
    assert {entry.name for entry in module_db} - agreed == {"nn_CTCLoss", "nn_CrossMapLRN2d", "nn_Hardsigmoid"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a processor's flags")
def test_a_fault_of_some_processors_is_skipped_on_those_alone():
    def status_where(applies):
        rule = cannot_run("forward", ["nn_Tanh"], active_if=applies)(reason="a wrong kernel")
        return results(nn.Tanh, "forward", skips=rule)[0].status

    listed = "processor"  # A word of every listing.
    assert status_where(processor_may_have(listed)) == "skipped"
    assert status_where(processor_may_lack(listed)) == "passed"
    assert status_where(processor_may_have("no_such_flag")) == "passed"
    assert status_where(processor_may_lack("no_such_flag")) == "skipped"


@pytest.mark.slow
def test_collection_makes_no_tensor():
    code = """
import gc, torch, gradspec, modules_db
gradspec.instantiate_device_type_tests(gradspec.suite(modules_db.module_db), scope := {})
tensors = sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects())
print(tensors, len(vars(scope["TestModuleCPU"])) > 5000)
"""
    assert python("-c", code).stdout == "0 True\n"


@pytest.mark.parametrize(
    ("module_cls", "option"), [(nn.LayerNorm, "eps"), (nn.InstanceNorm2d, "momentum"), (nn.LeakyReLU, "negative_slope")]
)
def test_a_constructor_that_ignores_an_option_fails_its_reference(module_cls, option):
    (entry,) = (each for each in module_db if each.module_cls is module_cls)

    def forgetful(*args, **kwargs):
        return module_cls(*args, **{name: value for name, value in kwargs.items() if name != option})

    changed = gradspec.ModuleInfo(forgetful, module_inputs_func=entry.module_inputs_func, dtypes=torch.float64)
    assert not gradspec.run(changed, checks="forward", devices="cpu").ok


def test_ctc_loss_has_the_right_gradient_behind_a_log_softmax():
    """So the rule that expects its gradient to be wrong hides no other fault."""
    (ctc,) = (entry for entry in module_db if entry.name == "nn_CTCLoss")

    def behind_log_softmax(*args, **kwargs):
        loss = nn.CTCLoss(*args, **kwargs)
        loss.register_forward_pre_hook(lambda _, inputs: (inputs[0].log_softmax(-1), *inputs[1:]))
        return loss

    entry = gradspec.ModuleInfo(behind_log_softmax, module_inputs_func=ctc.module_inputs_func)
    assert {result.status for result in gradspec.run(entry, checks="grad", devices="cpu").results} == {"passed"}
