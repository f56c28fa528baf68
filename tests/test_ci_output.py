"""Annotations and the job summary on GitHub Actions."""

import html
import re
from pathlib import Path

import pytest
from helpers import python, write

ENTRIES = r"""
import torch, gradspec
class Raises(torch.nn.Module):
    def forward(self, x):
        raise ValueError("100% <img src=x> [a](b) </pre> ##[error]forged")
class Plain(torch.nn.Tanh): ...
@gradspec.register_check("remarks", dtypes="one")
def remarks(trial):
    trial.warn(gradspec.CheckFailed("odd\n::error::forged"))
    if trial.entry.name == "Raises":
        raise gradspec.CheckFailed("wrong", "  ::error::forged")
samples = [gradspec.ModuleInput(gradspec.FunctionInput(), gradspec.FunctionInput(gradspec.randn(2)), "a,b::c")]
entries = [gradspec.ModuleInfo(cls, samples=samples) for cls in (Raises, Plain)]
"""
SELECTION = ["--check", "forward,remarks", "--device", "cpu"]


@pytest.fixture
def on_github(folder, monkeypatch, own_checks):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", write(folder / "summary.md", "earlier\n"))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(folder.parent))
    write("entries.py", ENTRIES)


def commands_in(output):
    """The level, file and line of each line that the runner would obey."""
    assert "##[" not in output
    lines = [line.strip() for line in output.splitlines() if line.strip().startswith("::")]
    return [re.match(r"::(\w+) file=([^,]*),line=(\d+),title=[^,:]*::", line).groups() for line in lines]


def expected_commands():
    file = f"{Path.cwd().name}/entries.py"
    return [("error", file, "5"), ("error", file, "3"), ("warning", file, "6")]


def test_each_finding_is_one_annotation_and_users_text_is_no_command(on_github, command):
    status, output = command("run", "entries.py", *SELECTION)
    assert status == 1 and commands_in(output) == expected_commands()
    assert "100%25 <img" in output


def test_the_summary_is_appended_and_users_text_is_no_markup(on_github, command):
    command("run", "entries.py", *SELECTION)
    summary = Path("summary.md").read_text()
    assert summary.startswith("earlier\n## gradspec failed")
    assert set(re.findall(r"</?(\w+)", summary)) == {"pre"} and summary.count("</pre>") == summary.count("<pre>")
    assert "[a](b)" not in summary and "<img src=x> [a](b)" in html.unescape(summary)


def test_a_summary_that_cannot_be_written_does_not_change_the_verdict(on_github, command, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "no/such/folder")
    status, output = command("run", "entries.py", "--check", "repr", "--device", "cpu", "-k", "Plain")
    assert status == 0 and "cannot write the job summary" in output


def test_there_are_no_annotations_elsewhere(on_github, command, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert "::error file" not in command("run", "entries.py", *SELECTION)[1]


@pytest.mark.slow
def test_pytest_gives_the_same_annotations_and_a_line_for_each_warning(on_github):
    suite = "gradspec.suite(entries, ['forward', 'remarks'])"
    write("entries.py", f"{ENTRIES}gradspec.instantiate_device_type_tests({suite}, globals(), only_for='cpu')\n")
    done = python("-m", "pytest", "entries.py")
    assert done.returncode == 1 and commands_in(done.stdout) == expected_commands()
    assert done.stdout.count("gradspec: warning: entries.py:6") == 1
    assert "2 findings" in Path("summary.md").read_text()
