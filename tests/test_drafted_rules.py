"""A drafted rule covers the failure that it was drafted from, and no other."""

import linecache
from pathlib import Path

import attrs
import pytest
import torch
from helpers import cli, write
from torch import nn

import gradspec
from gradspec import CheckFailed, ModuleInfo, Report, UsageError, randn
from gradspec._core.faults import Kind
from gradspec._run.drafting import draft
from gradspec._run.expectations import read_rules
from gradspec._run.rule_matching import rules_for
from gradspec._spec.rules import Address, Rule

RAISES = """
import torch
class Layer(torch.nn.Module):
    def forward(self, x):
        x = x.view(3)
        return x.view(7)
"""
CRASHES = """
import ctypes, os, torch, gradspec
class Kernel(torch.nn.Module):
    def forward(self, x):
        if "WRONG" in os.environ:
            return x * x.data
        return x.sin() if "FIXED" in os.environ else ctypes.string_at(0)
entry = gradspec.ModuleInfo(Kernel, inputs=gradspec.randn(3))
"""
OLD_DRAFT = """
format = 1
[[rule]]
action = "{action}"
entry = "Kernel"
check = "grad"
device = "cpu"
dtype = "float64"
mode = "train"
sample = ["default"]
exact_case = true
reason = "looked at"
"""


@pytest.fixture
def statuses_after(folder, own_checks):
    """Drafts from the first of several findings of a check, and returns the status of each under that draft."""

    def statuses(*findings):
        current = []
        gradspec.register_check("own", dtypes="one")(lambda trial: current[-1](trial))
        entry = ModuleInfo(nn.Tanh, inputs=randn(2))
        current.append(findings[0])
        write("known.toml", draft(gradspec.run(entry, checks="own", devices="cpu")))
        found = []
        for finding in findings:
            current.append(finding)
            found.append(gradspec.run(entry, checks="own", devices="cpu", rules="known.toml").results[0].status)
        return found

    return statuses


def finding(summary, *tensors, kind="wrong_gradient", warns=False):
    def report(trial):
        failure = CheckFailed(summary, kind=Kind(kind))
        failure.tensors = tensors
        if not warns:
            raise failure
        trial.warn(failure)

    return report


def test_the_kind_and_all_wrong_tensors_count_and_the_wording_does_not(statuses_after):
    assert statuses_after(
        finding("on rank 0: wrong", "x", "weight"),
        finding("other words", "weight", "x"),
        finding("on rank 0: wrong", "x", "weight", "bias"),
        finding("on rank 0: wrong", "x"),
        finding("on rank 0: wrong", "x", "weight", kind="not_finite"),
    ) == ["xfailed", "xfailed", "failed", "failed", "failed"]


def test_a_failure_without_tensors_or_exception_is_known_by_its_whole_first_line(statuses_after):
    assert statuses_after(
        finding("on rank 0: 3 buffers (of 'bn1') are lost"),
        finding("on rank 1: 12 buffers (of 'bn1') are lost"),
        finding("on rank 0: 3 buffers (of 'bn2') are lost"),
        finding("on rank 0: it hangs"),
    ) == ["xfailed", "xfailed", "failed", "failed"]


def test_a_drafted_warning_does_not_cover_a_failure(statuses_after):
    assert statuses_after(finding("cut", "x", warns=True), finding("cut", "x")) == ["xfailed", "failed"]


def test_an_exception_is_known_by_its_statement_wherever_that_moves(folder):
    def run(source, **options):
        scope = {}
        exec(compile(source, write(folder / "layer.py", source), "exec"), scope)
        linecache.clearcache()
        return gradspec.run(ModuleInfo(scope["Layer"], inputs=randn(3)), checks="grad", devices="cpu", **options)

    write("known.toml", draft(run(RAISES)))
    moved = "# A comment.\n\n" + RAISES
    other_statement = RAISES.replace("view(3)", "view(4)")
    other_exception = RAISES.replace("x = x.view(3)", "x = None")
    reports = [run(source, rules="known.toml") for source in (moved, other_statement, other_exception)]
    assert [report.results[0].status for report in reports] == ["xfailed", "failed", "failed"]


@pytest.mark.slow
def test_a_crash_is_expected_and_not_skipped(folder):
    def status(*words, **variables):
        cli("run", "entries.py", "--check", "grad", "--device", "cpu", "--json", "report.json", *words, **variables)
        (result,) = Report.load("report.json").results
        return result.status, result.kind

    write("entries.py", CRASHES)
    assert status() == ("error", "crash")
    assert Report.load("report.json").results[0].place.line == 7
    write("known.toml", draft(Report.load("report.json")))
    assert status("--rules", "known.toml", "-n", "0") == ("xfailed", "crash")
    assert status("--rules", "known.toml", WRONG="1") == ("failed", "wrong_gradient")


def test_a_written_xfail_still_does_not_cover_an_error():
    entry = ModuleInfo(nn.Linear, inputs=randn(2), skips=gradspec.xfail("grad", reason="known"))
    assert gradspec.run(entry, checks="grad", devices="cpu").results[0].status == "error"


@pytest.mark.parametrize(("action", "exit_status"), [("xfail", 0), ("skip", 1)])
def test_an_earlier_draft_keeps_its_meaning_and_audit_asks_for_a_new_one(command, monkeypatch, action, exit_status):
    monkeypatch.setenv("WRONG", "1")
    write("entries.py", CRASHES)
    write("known.toml", OLD_DRAFT.format(action=action))
    words = ["entries.py", "--check", "grad", "--device", "cpu", "--rules", "known.toml"]
    assert command("run", *words)[0] == 0
    status, output = command("audit", *words)
    assert status == exit_status and "draft again: 1 rules in known.toml" in output
    command("run", *words, "--no-rules", "--json", "report.json")
    Path("known.toml").write_text(draft(Report.load("report.json")))
    assert "draft again" not in command("audit", *words)[1]


def test_a_report_of_an_earlier_release_can_be_drafted(folder):
    write("known.toml", draft(Report.load(Path(__file__).parent / "stored" / "report-format-1.json")))
    (rule,) = read_rules("known.toml")
    assert rule.match.startswith(r"^d\(output\)/d\(parameter '")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('kind = "wrong_gradeint"', "did you mean 'wrong_gradient'"),
        ('status = "passed"', "'warning' or 'error'"),
        ('exception = ""', "is empty"),
    ],
)
def test_a_mistyped_fact_is_rejected(folder, line, cause):
    write("known.toml", OLD_DRAFT.format(action="xfail") + line)
    with pytest.raises(UsageError, match=cause):
        read_rules("known.toml")


def test_a_case_tries_only_the_rules_that_may_select_it(monkeypatch):
    rules = [
        gradspec.skip(check, entry=f"Entry{number}", sample=sample, reason=f"{check} {number} {sample}")
        for number in range(50)
        for check in ("grad", "test_forward", "gradients")
        for sample in ("a", "a:merged", "b")
    ]
    rules += [gradspec.skip(reason="all"), attrs.evolve(rules[0], entry="ENTRY7", source="a file")]
    address = Address(entry="Entry7", check="grad", device="cpu", dtype=torch.float32, training=True)
    address = attrs.evolve(address, group="gradients", sample="a", variant="merged")
    expected = [rule for rule in rules if rule.applies(address)]
    tried = []
    selects = Rule.selects
    monkeypatch.setattr(Rule, "selects", lambda rule, address: tried.append(rule) or selects(rule, address))
    assert rules_for(address, (), rules) == tried == expected and len(expected) == 6
