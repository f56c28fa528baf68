"""`gradspec run --changed`."""

import sys
from pathlib import Path

import pytest
from helpers import write

from gradspec import Report

LAYERS = """
import functools, json, os
import torch
from torch import nn
from parts import GAIN, KINDS, squash

CALLED = set()

@functools.cache
def offset():
    return 0.5

class First(nn.Module):
    def forward(self, x):
        CALLED.add("First")
        return squash(x) + offset()

class Second(nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        self.scale = KINDS[kind].scale

    def forward(self, x):
        CALLED.add("Second")
        return x.sin() * self.scale * GAIN + offset()

class Third(nn.Module):
    def forward(self, x):
        CALLED.add("Third")
        with open("factor.json") as file:
            return x * x.detach() * json.load(file) * float(os.environ.get("THIRD_FACTOR", 1))
"""
PARTS = """
def compute_gain():
    return 2.0

GAIN = compute_gain()

class Plain:
    scale = 1.0

KINDS = {"plain": Plain}

def squash(x):
    return x.tanh()

def unused():
    return 1
"""
ENTRIES = """
import torch
from gradspec import ModuleInfo, randn
from layers import First, Second, Third

entries = [
    ModuleInfo(First, inputs=randn(3), reference_fn=lambda module, params, x: module.forward(x)),
    ModuleInfo(Second, inputs=randn(4)),
    ModuleInfo(Third, inputs=torch.randn(5)),
]
"""
ALL = {"First", "Second", "Third"}


@pytest.fixture
def rerun(command, monkeypatch):
    """Runs once, and gives a function that runs again and returns the classes whose forward was called."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for path, text in {"layers.py": LAYERS, "parts.py": PARTS, "entries.py": ENTRIES, "factor.json": "3"}.items():
        write(path, text)

    def run(*words):
        for name in ("layers", "parts", "entries"):
            sys.modules.pop(name, None)
        selection = ["--check", "grad", "--device", "cpu", *words]
        assert command("run", "entries.py", *selection, "--changed", "--json", "report.json")[0] == 1
        return sys.modules["layers"].CALLED

    assert run() == ALL
    return run


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def verdicts():
    return {result.entry: str(result.status) for result in Report.load("report.json").results}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "old", "new", "called"),
    [
        ("entries.py", "entries = [", "# A comment.\nentries = [", set()),
        ("parts.py", "return 1\n", "return 2\ndef added(): pass\n", set()),
        ("layers.py", "x.sin()", "x.cos()", {"Second"}),
        ("layers.py", 'kind="plain"', 'kind="plain", more=1', {"Second"}),
        ("parts.py", "x.tanh()", "x.sigmoid()", {"First"}),
        ("layers.py", "return 0.5", "return 0.25", {"First", "Second"}),
        ("entries.py", "randn(4)", "randn(6)", {"Second"}),
        ("entries.py", "module.forward(x)", "+module.forward(x)", {"First"}),
        ("parts.py", "return 2.0", "return 3.0", ALL),
        ("parts.py", "= compute_gain()", "= 5.0", ALL),
        ("parts.py", "scale = 1.0", "scale = 4.0", ALL),
        ("layers.py", "CALLED = set()", "CALLED = set()\ndef float(x): return 1.0", ALL),
        ("factor.json", "3", "30", ALL),
    ],
)
def test_only_the_entries_that_an_edit_can_affect_run_again(rerun, path, old, new, called):
    edit(path, old, new)
    assert rerun() == called
    assert verdicts() == {"First": "passed", "Second": "passed", "Third": "failed"}


def test_a_new_failure_is_found_and_kept(rerun):
    edit("parts.py", "x.tanh()", "x * x.detach()")
    assert (rerun(), rerun()) == ({"First"}, set())
    assert verdicts()["First"] == "failed"


def test_another_seed_or_environment_variable_runs_everything(rerun, monkeypatch):
    assert rerun("--seed", "1") == ALL
    monkeypatch.setenv("THIRD_FACTOR", "2")
    assert rerun("--seed", "1") == ALL


def test_cases_that_did_not_run_last_time_run_now(rerun):
    assert rerun("--check", "forward") == ALL
    assert rerun() == set()


@pytest.mark.slow
def test_a_reused_failure_has_the_line_at_which_its_code_is_now(rerun):
    (before,) = Report.load("report.json").findings[0].results
    edit("layers.py", "class First", "# One.\n# Two.\nclass First")
    assert rerun() == set()
    (after,) = Report.load("report.json").findings[0].results
    assert (after.place.file, after.place.line) == ("layers.py", before.place.line + 2)


@pytest.mark.slow
def test_a_damaged_cache_runs_everything(rerun):
    for path in Path(".gradspec_cache").glob("changed-*"):
        path.write_text('{"outlines": 1}')
    assert rerun() == ALL
