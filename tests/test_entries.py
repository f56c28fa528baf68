import random
import re

import numpy as np
import pytest
import torch
from helpers import WRONG_OUTPUT, Apply, assert_facts, expect, fails, passes, python, results
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, UsageError, rand, randint, randmask, randn


def made(entry, dtype=torch.float64):
    return entry.module_inputs_func(entry, "cpu", dtype, True, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"support_gradgrad": False}, "'supports_gradgrad'"),
        ({"dtypes": ["flaot32"]}, "'float32'"),
        ({"dtypes": []}, "dtypes"),
        ({"supports_script": "no"}, "supports_script"),
        ({"batch_dim": -1}, "batch_dim"),
        ({"skips": ["grad"]}, "'grad'"),
        ({"inputs": None}, "inputs="),
        ({"inputs": None, "samples": []}, "samples"),
    ],
)
def test_a_wrong_field_names_the_entry_and_the_cause(options, cause):
    with pytest.raises(UsageError, match=f"entry nn_ReLU: .*{re.escape(cause)}"):
        ModuleInfo(nn.ReLU, **{"inputs": randn(2), **options})


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"checks": "gard"}, "'grad'"),
        ({"devices": "xal"}, "'xla'"),
        ({"dtypes": "float16"}, r"nn_ReLU.*float16"),
        ({"checks": "device_parity", "devices": "cpu"}, r"device_parity.*cpu"),
        ({"checks": []}, "no check"),
        ({"devices": "mps" if not torch.backends.mps.is_available() else "xpu"}, r"'(mps|xpu)'.*needs"),
    ],
)
def test_a_wrong_or_empty_selection_is_refused(selection, cause):
    with pytest.raises(UsageError, match=cause):
        gradspec.run(ModuleInfo(nn.ReLU, inputs=randn(2)), **selection)


def test_two_entries_with_one_name_are_refused():
    with pytest.raises(UsageError, match=r"2 .*nn_ReLU"):
        gradspec.run([ModuleInfo(nn.ReLU, inputs=randn(2)), ModuleInfo(nn.ReLU, inputs=randn(3))])


def test_a_sample_function_that_gives_nothing_is_refused():
    with pytest.raises(UsageError, match=r"nn_ReLU.*samples"):
        results(nn.ReLU, "forward", module_inputs_func=lambda *args, **kwargs: [])


def test_a_sample_function_that_raises_is_an_error_of_that_entry_alone():
    broken = ModuleInfo(nn.ReLU, module_inputs_func=lambda *args, **kwargs: 1 / 0)
    report = gradspec.run([broken, ModuleInfo(nn.Tanh, inputs=randn(2))], checks="grad", devices="cpu")
    assert [result.status for result in report.results] == ["error", "passed"]
    assert_facts(report.results[0], kind="bad_entry", raised="ZeroDivisionError")
    assert not report.ok


def test_a_constructor_that_raises_is_an_error_and_a_forward_that_raises_a_failure():
    expect("error", nn.Linear, "forward", kind="bad_entry", raised="TypeError")
    fails(nn.Linear, "forward", init=(2, 2), kind="exception", raised="RuntimeError")


def test_an_older_sample_function_takes_no_training():
    def samples(module_info, device, dtype, requires_grad):
        x = gradspec.make_tensor(shape=(2, 3), device=device, dtype=dtype, requires_grad=requires_grad)
        return [ModuleInput(FunctionInput(3, 1), FunctionInput(x))]

    assert passes(nn.Linear, "grad", module_inputs_func=samples).id == "test_grad_nn_Linear_cpu_float32[default]"


def test_samples_get_distinct_stable_names():
    samples = [ModuleInput(FunctionInput(), FunctionInput(randn(2)), desc) for desc in ("", "a", "", "a")]
    assert [result.sample for result in results(nn.ReLU, "forward", samples=samples)] == [
        "default",
        "a",
        "default#2",
        "a#2",
    ]


def test_specs_make_what_they_describe():
    twice = randn(2)
    entry = ModuleInfo(
        nn.Identity, inputs=(rand(50, low=2, high=3), randint(50, high=4), randmask(9, 3), twice, [twice])
    )
    uniform, indices, mask, first, (second,) = made(entry)[0].forward_input.args
    assert uniform.dtype == torch.float64 and uniform.requires_grad and 2 <= uniform.min() < uniform.max() < 3
    assert set(indices.tolist()) == {0, 1, 2, 3}
    assert mask.any(-1).all() and not mask.all(-1).any()
    assert first is second


def test_a_reference_attribute_is_called_without_params_and_on_copies():
    sample = ModuleInput(FunctionInput(), reference_fn=lambda module, params, x: x.mul_(len(params)))
    x = torch.ones(2)
    assert sample.reference_fn(nn.Linear(1, 1), x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_the_no_batch_reference_compares_with_a_batch_of_one():
    reference = gradspec.no_batch_dim_reference_fn
    passes(nn.Linear, "forward", init=(5, 2), inputs=randn(5), reference_fn=reference)
    fails(Apply, "forward", init=lambda x: x.cumsum(0), inputs=randn(5), reference_fn=reference, **WRONG_OUTPUT)


@pytest.mark.parametrize("depth", [None, 60])
def test_cyclic_and_absurdly_nested_inputs_are_refused(depth):
    nested = [torch.ones(1)]
    for _ in range(depth or 0):
        nested = [nested, nested]
    if depth is None:
        nested.append(nested)
    with pytest.raises(UsageError, match=r"cyclic|nested more than"):
        gradspec.check_module(nn.Identity(), (nested,))


def test_a_verdict_is_the_same_alone_and_among_others():
    wrong = ModuleInfo(Apply, init=lambda x: x.sin().detach() + x, inputs=randn(4))
    (alone,) = gradspec.run(wrong, checks="grad", devices="cpu").results
    among = gradspec.run([ModuleInfo(nn.Tanh, inputs=randn(2)), wrong], checks=["forward", "grad"], devices="cpu")
    (reseeded,) = gradspec.run(wrong, checks="grad", devices="cpu", seed=1).results
    assert alone == among.results[-1]
    assert reseeded.allowance_used != alone.allowance_used


def test_a_run_leaves_the_generators_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    with gradspec.freeze_rng_state():
        expected = draws()
    results(nn.Dropout, ["forward", "grad"])
    assert draws() == expected


def test_check_module_leaves_the_instance_and_its_inputs_as_they_were():
    module, x = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(inplace=True)), torch.randn(4, 3)
    state, given = {name: each.clone() for name, each in module.state_dict().items()}, x.clone()
    report = gradspec.check_module(module, (x,), checks=["values", "gradients", "contract"], devices="cpu")
    assert report.ok and all(result.training for result in report.results)
    assert all(torch.equal(each, state[name]) for name, each in module.state_dict().items())
    assert torch.equal(x, given) and not x.requires_grad and module[0].weight.grad is None


@pytest.mark.torchscript
def test_check_module_takes_a_scripted_module():
    assert gradspec.check_module(torch.jit.script(nn.Linear(3, 2)), torch.randn(3), checks="grad", devices="cpu").ok


def test_check_module_keeps_the_mode_and_raises_with_the_report():
    class WrongInEval(nn.Module):
        def forward(self, x):
            return x.sin() if self.training else x.sin().detach() + x

    assert gradspec.check_module(WrongInEval(), torch.randn(3), checks="grad", devices="cpu").ok
    with pytest.raises(AssertionError) as raised:
        gradspec.check_module(WrongInEval().eval(), torch.randn(3), checks="grad", devices="cpu")
    (result,) = raised.value.report.results
    assert (result.entry, result.status, result.training) == ("WrongInEval", "failed", False)
    assert repr(raised.value.report) in str(raised.value)


@pytest.mark.slow
def test_importing_loads_no_back_end_and_changes_no_state():
    code = """
import sys, torch
before, by_torch = torch.get_rng_state(), set(sys.modules)
import gradspec, modules_db
assert torch.equal(before, torch.get_rng_state())
heavy = ("torch_xla", "torch.testing._internal", "torch._dynamo", "hypothesis")
loaded = [name for name in sys.modules.keys() - by_torch if name.startswith(heavy)]
assert not loaded, loaded
"""
    assert python("-c", code).stderr == ""
    assert python("-c", "import sys, _gradspec_pytest; print('torch' in sys.modules)").stdout == "False\n"
