"""The API that built-in checks and users' checks share, and the data in their results."""

import inspect
import os
import random

import numpy as np
import pytest
import torch
from helpers import Apply, cli, custom, expect, fails, passes, python, results, write
from torch import nn

import gradspec
from gradspec import ModuleInfo, Report, UsageError, randn, register_check, tolerance

pytestmark = pytest.mark.usefixtures("own_checks")
doubling = custom(torch.clone, lambda g, x: 2 * g)


def raising(error):
    def check(trial):
        raise error

    return check


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (gradspec.Inconclusive("why"), "inconclusive", "undecided"),
        (gradspec.Unsupported("why"), "unsupported", "refusal"),
        (gradspec.NotApplicable("why"), "skipped", "not_applicable"),
        (gradspec.CheckFailed("why"), "failed", "broken_contract"),
        (AssertionError("why"), "failed", "wrong_value"),
        (KeyError("why"), "error", "exception"),
    ],
)
def test_the_ways_to_end_a_case(error, status, kind):
    register_check("mine")(raising(error))
    expect(status, nn.Tanh, "mine", *error.args, kind=kind)


def test_a_claim_turns_a_refusal_into_a_failure():
    register_check("mine", claim="supports_vmap")(raising(gradspec.Unsupported("no")))
    fails(nn.Tanh, "mine", supports_vmap=True, kind="broken_claim")
    expect("skipped", nn.Tanh, "mine", supports_vmap=False, kind="rule")


def test_a_users_check_chooses_dtypes_and_devices_and_is_localised():
    @register_check("odd", dtypes="one", devices="cpu", locate=True)
    def is_odd(trial):
        module = trial.build()
        trial.compare(trial.observe(module, run=lambda x: -module(-x)), trial.observe(module))

    entry = ModuleInfo(lambda: nn.Sequential(nn.Tanh(), nn.ReLU()), name="net", inputs=randn(9))
    (result,) = gradspec.run(entry, checks="odd").results
    assert (result.device, result.dtype, result.place.submodule) == ("cpu", torch.float32, "1")


@pytest.mark.parametrize(("weights", "seen"), [("initial", [True]), ("moved", [False]), ("both", [True, False])])
def test_a_check_chooses_its_weights(weights, seen):
    found = []

    @register_check("mine", weights=weights)
    def looks(trial):
        found.append(bool((trial.build().weight == 1).all()))
        trial.proved()

    passes(nn.LayerNorm, "mine", init=5)
    assert found == seen


def test_a_checks_own_draws_depend_on_its_case_alone():
    drawn = []

    @register_check("draws", dtypes="one")
    def draws(trial):
        drawn.append((torch.rand(1).item(), random.random(), np.random.rand()))
        trial.proved()

    for seed in (0, 0, 1):
        passes(nn.Tanh, "draws", seed=seed)
        torch.rand(1), random.random(), np.random.rand()
    assert drawn[0] == drawn[1]
    assert not set(drawn[1]) & set(drawn[2])


def test_bad_registrations_are_refused():
    register_check("mine")(lambda trial: None)
    with pytest.raises(UsageError, match="'mine'"):
        register_check("mine")(lambda trial: None)
    with pytest.raises(UsageError, match=r"dtypes.*'each'.*'some'"):
        register_check("other", dtypes="some")(lambda trial: None)


def test_a_check_passes_only_after_an_informative_comparison():
    register_check("idle")(lambda trial: None)
    register_check("zeros")(lambda trial: trial.compare(torch.zeros(3), torch.zeros(3)))
    register_check("nan")(lambda trial: trial.compare(torch.full((3,), torch.nan), torch.full((3,), torch.nan)))
    register_check("ones")(lambda trial: trial.compare(torch.ones(3), torch.ones(3)))
    found = results(nn.Tanh, ["idle", "zeros", "nan", "ones"])
    assert [each.kind for each in found] == ["nothing_compared"] * 3 + [None]
    assert "trial.proved()" in found[0].message


@pytest.mark.slow
def test_a_package_brings_checks_and_compilers_through_an_entry_point(folder):
    write("extras.py", "import gradspec\ndef register():\n    gradspec.register_compiler('theirs', backend='eager')")
    os.mkdir("extras-1.dist-info")
    write("extras-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extras\nVersion: 1\n")
    write("extras-1.dist-info/entry_points.txt", "[gradspec.checks]\ntheirs = extras:register\n")
    selection = ["--check", "theirs", "--device", "cpu", "-k", "nn_Softsign_ and default"]
    assert cli("run", *selection, "--json", "r.json", PYTHONPATH=str(folder)).returncode == 0
    assert [each.status for each in Report.load("r.json").results] == ["passed"]


def test_a_failure_carries_its_facts_as_data(tmp_path):
    wrong = fails(lambda: nn.Sequential(nn.Tanh(), Apply(doubling)), "grad")
    assert (wrong.kind, wrong.tensor) == ("wrong_gradient", "gradient of input 'input'")
    assert (wrong.place.submodule, wrong.place.culprit, len(wrong.place.element)) == ("1", "HandwrittenBackward", 2)
    assert wrong.allowance_used > 1000
    Report([wrong]).save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json").results == [wrong]
    fails(Apply, "forward", init=torch.relu_, suggestion="inplace=True")
    fails(Apply, "forward", init=lambda x: 1 / 0, raised="ZeroDivisionError")


def test_a_pass_says_how_much_of_its_allowance_it_used():
    def off_by(share):
        return passes(nn.Tanh, "forward", reference_fn=lambda m, p, x: x.tanh() * (1 + share)).allowance_used

    assert off_by(0) == 0 and 0.2 < off_by(5e-6) < 0.5
    assert 0 < passes(nn.Tanh, "grad").allowance_used < 0.01


def test_users_words_trigger_nothing():
    def misleading(x):
        raise RuntimeError("it was expected to fail, but passed; set inplace=True")

    result = fails(Apply, "forward", init=misleading, kind="exception", suggestion="")
    assert "if intended" not in repr(Report([result]))


@pytest.mark.slow
def test_a_skip_reason_is_never_taken_for_an_expected_failure(folder):
    entry = "ModuleInfo(torch.nn.Tanh, inputs=randn(3), skips=skip(reason='expected failure: no'))"
    classes = f"instantiate_device_type_tests(suite({entry}, 'grad'), globals(), only_for='cpu')"
    write("test_it.py", f"import torch\nfrom gradspec import *\n{classes}")
    assert "1 skipped in" in python("-m", "pytest", "-q").stdout


def test_tb_shows_the_traceback(command):
    write(
        "raises.py",
        "import torch, gradspec\ne = gradspec.ModuleInfo(torch.nn.Linear, init=(2, 2), inputs=torch.ones(3))",
    )
    words = ["run", "raises.py", "--check", "forward", "--device", "cpu"]
    assert "Traceback" not in command(*words)[1] and "Traceback" in command(*words, "--tb")[1]


class SloppyTangent(torch.autograd.Function):
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: 2 * g)
    jvp = staticmethod(lambda ctx, t: 2.001 * t)


@pytest.mark.parametrize("bound", [{"atol": 0.01}, {"rtol": 0.01}])
@pytest.mark.parametrize(
    ("check", "function"),
    [("forward_ad", SloppyTangent.apply), ("batch_independence", lambda x: x + 1e-4 * x.roll(1, 0))],
)
def test_tolerance_rules_reach_every_check(check, function, bound):
    fails(Apply, check, init=function, batch_dim=0)
    passes(Apply, check, init=function, batch_dim=0, skips=tolerance(check, reason="rough", **bound))


def test_an_entrys_options_are_real_keywords():
    parameters = inspect.signature(ModuleInfo).parameters
    assert {"batch_dim", "supports_gradgrad", "init", "name"} <= parameters.keys()
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
    assert ModuleInfo(nn.Tanh, inputs=randn(1)).supports_gradgrad is True


def test_required_checks_must_prove_something(tmp_path):
    entry = ModuleInfo(Apply, init=custom(torch.sin, lambda g, x: g * x.cos()), inputs=randn(3))
    options = {"checks": ["grad", "forward_ad"], "devices": "cpu"}
    assert gradspec.run(entry, require="grad", **options).ok
    report = gradspec.run(entry, require="gradients", **options)
    assert not report.ok
    assert [(each.check, each.status) for each in report.results if not each.ok] == [("forward_ad", "unsupported")]
    report.save(tmp_path / "r.json")
    assert not Report.load(tmp_path / "r.json").ok
    with pytest.raises(UsageError, match="vmap"):
        gradspec.run(entry, require="vmap", **options)
