"""The engine's own probes and constructions on an accelerator, shown on the device `simulated`."""

import pytest
import torch
from torch import nn

import gradspec
from gradspec import ModuleInfo, randn
from gradspec._backends.registry import device_named

pytestmark = pytest.mark.skipif(not device_named("simulated").is_available(), reason="it needs torch 2.10")


class Positions(nn.Embedding):
    def forward(self, x):
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


class ReadsACursor(nn.Embedding):
    """Any perturbation away from zero takes the cursor out of the table."""

    def __init__(self):
        super().__init__(1, 4)
        self.cursor = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return x + super().forward((100 * self.cursor.relu()).long())


class OffByOne(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1)


def made_on_the_device():
    return nn.Linear(4, 4, device="simulated")


def statuses(entry, checks):
    return {(result.check, result.status) for result in gradspec.run(entry, checks=checks, devices="simulated").results}


def test_a_longer_input_triggers_no_assert():
    entry = ModuleInfo(Positions, init=(64, 4), inputs=randn(2, 6, 4), dynamic_axes={"x": (1,)}, dtypes="bfloat16")
    assert statuses(entry, "precision") == {("precision", "passed")}


def test_perturbed_weights_trigger_no_assert():
    entry = ModuleInfo(ReadsACursor, inputs=randn(3, 4), dtypes="float32")
    assert statuses(entry, "noncontiguous") == {("noncontiguous", "passed")}


def test_the_modules_own_assert_is_its_failure():
    entry = ModuleInfo(OffByOne, init=(5, 3), inputs=torch.tensor([0, 4, 2]), dtypes="float32")
    assert statuses(entry, ["forward", "grad"]) == {("forward", "failed"), ("grad", "failed")}


def test_weights_that_are_made_on_the_device_repeat():
    entry = ModuleInfo(made_on_the_device, inputs=randn(3, 4), dtypes="float32")
    checks = ["noncontiguous", "device_parity"]
    assert statuses(entry, checks) == {(check, "passed") for check in checks}


def test_another_default_device_changes_no_verdict():
    torch.set_default_device("meta")
    try:
        entry = ModuleInfo(nn.LayerNorm, init=4, inputs=randn(3, 4), batch_dim=0)
        report = gradspec.run(entry, checks=["grad", "batch_independence", "training_loop"], devices="cpu")
        assert torch.get_default_device().type == "meta"
    finally:
        torch.set_default_device(None)
    assert {result.status for result in report.results} == {"passed"}
