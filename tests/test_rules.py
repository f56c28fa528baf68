import re
import unittest

import pytest
import torch
from helpers import Apply, custom, expect, fails, passes, results
from torch import nn

import gradspec
from gradspec import (
    DecorateInfo,
    FunctionInput,
    ModuleInfo,
    ModuleInput,
    SkipInfo,
    UsageError,
    randn,
    skip,
    xfail,
)


def detached(x):
    return x.detach().sin()


def sample(function, name):
    return ModuleInput(FunctionInput(function), FunctionInput(randn(3)), name)


def test_a_skip_gives_its_reason():
    expect("skipped", nn.ReLU, "grad", "not today", skips=skip("gradients", reason="not today"))


def test_an_expected_failure_is_strict():
    rule = xfail("grad", reason="it is detached")
    expect("xfailed", Apply, "grad", "it is detached", init=detached, skips=rule)
    assert fails(Apply, "grad", init=torch.sin, skips=rule).kind == "unexpected_pass"


@pytest.mark.parametrize(
    ("narrowing", "status"),
    [
        ({"raises": ZeroDivisionError, "match": "division"}, "xfailed"),
        ({"raises": KeyError}, "failed"),
        ({"match": "something else"}, "failed"),
    ],
)
def test_an_expected_failure_covers_its_own_failure_only(narrowing, status):
    expect(status, Apply, "forward", init=lambda x: 1 / 0, skips=xfail("forward", reason="known", **narrowing))


def test_an_expected_failure_never_swallows_an_error():
    expect("error", nn.Linear, "forward", skips=xfail("forward", reason="known"))


def test_one_sample_never_hides_another():
    samples = [sample(detached, "known"), sample(detached, "new"), sample(torch.sin, "good")]
    found = results(Apply, "grad", samples=samples, skips=xfail("grad", sample="known", reason="known"))
    assert [result.status for result in found] == ["xfailed", "failed", "passed"]


def test_selectors_choose_dtype_mode_and_release():
    rules = [skip(dtype="float64", mode="eval", reason="chosen"), skip(torch="<2", reason="never")]
    found = results(nn.Dropout, "forward", dtypes=gradspec.floating_types(), train_and_eval_differ=True, skips=rules)
    assert [result.id for result in found if result.status == "skipped"] == [
        "test_forward_nn_Dropout_eval_mode_cpu_float64[default]"
    ]


def test_a_tolerance_allows_just_that_much():
    options = {"init": lambda x: x + 0.01, "reference_fn": lambda module, params, x: x}
    fails(Apply, "forward", **options, skips=gradspec.tolerance("forward", atol=0.005, reason="rough"))
    passes(Apply, "forward", **options, skips=gradspec.tolerance("forward", atol=0.02, reason="rough"))
    passes(Apply, "forward", **options, decorators=gradspec.toleranceOverride({torch.float32: gradspec.tol(0.02, 0)}))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (skip("gard", reason="r"), "did you mean 'grad'"),
        (SkipInfo("TestModule", "test_gard"), "did you mean 'grad'"),
        (skip(device="cpus", reason="r"), "did you mean 'cpu'"),
        (skip(sample="defualt", reason="r"), "did you mean 'default'"),
        (skip(dtype="float16", reason="r"), "dtypes lack float16"),
        (skip(mode="eval", reason="r"), "train_and_eval_differ"),
        (skip("device_parity", device="cpu", reason="r"), "never runs on cpu"),
    ],
)
def test_a_rule_that_can_match_nothing_is_refused(rule, cause):
    with pytest.raises(UsageError, match=f"entry nn_ReLU: .*{re.escape(cause)}"):
        results(nn.ReLU, "forward", skips=rule, train_and_eval_differ=False)


def test_a_rule_needs_a_reason():
    with pytest.raises(UsageError, match="reason"):
        skip("grad", reason=" ")


def test_pytorchs_spellings():
    expect("skipped", nn.ReLU, "noncontiguous", skips=SkipInfo("TestModule", "test_non_contiguous_tensors"))
    expect("skipped", nn.ReLU, "grad", "why", skips=DecorateInfo(unittest.skip("why"), "TestModule", "test_grad"))
    expect(
        "xfailed",
        Apply,
        "grad",
        init=detached,
        decorators=DecorateInfo(unittest.expectedFailure, test_name="test_grad"),
    )
    passes(nn.ReLU, "grad", skips=DecorateInfo(unittest.skip("why"), device_type="cuda"))
    entry = ModuleInfo(nn.ReLU, inputs=randn(2), skips=SkipInfo("TestModule", "test_grad", dtypes=[torch.float64]))
    assert entry.should_skip("TestModule", "test_grad", "cpu", torch.float64)
    assert not entry.should_skip("TestModule", "test_grad", "cpu", torch.float32)


def test_a_users_check_gets_the_same_expansion_and_rules(own_checks):
    @gradspec.register_check("odd")
    def is_odd(trial):
        module = trial.build()
        mirrored = trial.observe(module, run=lambda x: -module(-x))
        trial.compare(mirrored, trial.observe(module), ("mirrored", "plain"))

    assert passes(nn.Tanh, "odd").id == "test_odd_nn_Tanh_cpu_float32[default]"
    assert fails(nn.ReLU, "custom").kind == "wrong_value"
    expect("xfailed", nn.ReLU, "odd", skips=xfail("odd", reason="it is not"))
    with pytest.raises(UsageError, match="one argument"):
        gradspec.register_check("other")(lambda: None)
    with pytest.raises(UsageError, match="taken"):
        gradspec.register_check("grad")(is_odd)


def test_should_skip_knows_groups_and_eager_devices():
    entry = ModuleInfo(nn.ReLU, inputs=randn(2), skips=skip("gradients", device="eager", reason="not yet"))
    asked = [("test_grad", "cpu"), ("test_forward", "cpu"), ("test_grad", "xla")]
    assert [entry.should_skip("TestModule", *each, torch.float64) for each in asked] == [True, False, False]


def test_a_required_check_that_is_skipped_everywhere_is_not_ok():
    entry = ModuleInfo(nn.ReLU, inputs=randn(2), supports_gradgrad=False)
    options = {"checks": ["grad", "gradgrad"], "devices": "cpu"}
    assert [gradspec.run(entry, **options, require=name).ok for name in ("gradgrad", "gradients")] == [False, True]


@pytest.mark.parametrize("bound", [{"atol": 1e-9}, {"rtol": 1e-9}])
def test_a_tolerance_rule_only_widens(bound):
    nearly = custom(torch.clone, lambda g, x: g * (1 + 1e-6))
    passes(Apply, "grad", init=nearly, skips=gradspec.tolerance("grad", reason="rounded", **bound))
    point = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert not gradspec.gradcheck(nearly, point, raise_exception=False, **bound)
