"""The status `warning` and waivers, from the check to every form of the report."""

import json
import re
import unittest
import warnings
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import gradspec
from gradspec import CheckFailed, ModuleInfo, Report, randn, xfail
from gradspec._core.errors import NoResult, must_work
from gradspec._report import diff
from gradspec._report.junit import junit
from gradspec._report.merging import merged
from gradspec._report.report import as_html


class Odd(nn.Module):
    def forward(self, x):
        return -x


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Tanh(), Odd())

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(autouse=True)
def _checks(own_checks):
    @gradspec.register_check("no_odd", dtypes="one", locate=True)
    def no_odd(trial):
        if any(isinstance(module, Odd) for module in trial.build().modules()):
            trial.fail_unless_lenient(CheckFailed("it flips the sign", "a second line"))
        trial.proved()

    @gradspec.register_check("twice", dtypes="one")
    def twice(trial):
        trial.warn(CheckFailed("the option 'eps' is unused"))
        trial.warn(CheckFailed("the input 'mask' is unused", tensor="mask"))


def run(module_cls=Odd, check="no_odd", skips=(), **options):
    entry = ModuleInfo(module_cls, name="entry", inputs=randn(2), lenient=True, skips=skips)
    return gradspec.run(entry, checks=check, devices="cpu", **options)


def run_check(function, **options):
    gradspec.register_check("own", dtypes="one")(function)
    return run(check="own", **options)


def test_a_warning_fails_only_a_strict_run_or_a_required_check():
    assert [run(**options).ok for options in ({}, {"strict": True}, {"require": "no_odd"})] == [True, False, False]
    assert [len(found) for found in (run().findings, run().warnings)] == [0, 1]
    assert [len(found) for found in (run(strict=True).findings, run(strict=True).warnings)] == [1, 0]


def test_a_strict_report_stays_red_when_stored_and_merged(tmp_path):
    report = run(check="twice", strict=True)
    report.save(tmp_path / "report.json")
    loaded = Report.load(tmp_path / "report.json")
    assert loaded == report
    assert not merged({"report.json": loaded}).ok


def test_a_warning_is_located_and_one_layer_takes_one_line():
    entries = [ModuleInfo(cls, inputs=randn(2), lenient=True) for cls in (Holder, Odd)]
    report = gradspec.run(entries, checks="no_odd", devices="cpu")
    place = report.results[0].place
    assert (place.submodule, place.line) == ("layers.1", Odd.forward.__code__.co_firstlineno - 1)
    assert repr(report).count("it flips the sign") == 1
    assert "a second line" not in repr(report)


def test_each_warning_of_a_case_has_its_own_line():
    report = run(check="twice")
    assert [warning.results[0].message for warning in report.warnings] == [
        "the option 'eps' is unused",
        "the input 'mask' is unused",
    ]
    assert len(re.findall(r"test_warnings.py:\d+: twice \(entry\): .* is unused", repr(report))) == 2


def test_a_rule_covers_only_the_warning_that_it_matches():
    eps, mask = (xfail("twice", match=word, reason="known") for word in ("eps", "mask"))
    (partly,) = run(check="twice", skips=eps).results
    assert (partly.status, partly.message) == ("warning", "the input 'mask' is unused")
    assert run(check="twice", skips=[eps, mask], strict=True).results[0].status == "xfailed"


def test_a_rule_for_another_failure_is_stale_when_the_case_only_warns():
    (result,) = run(skips=xfail("no_odd", match="crashes", reason="known")).results
    assert (result.status, result.kind) == ("failed", "unexpected_pass")


def test_a_warning_keeps_its_traceback_and_line():
    def check(trial):
        try:
            with must_work("view"):
                torch.ones(2, 2).T.view(4)
        except CheckFailed as failure:
            trial.warn(failure)

    (result,) = run_check(check).results
    assert result.status == "warning" and "RuntimeError" in result.traceback
    assert result.place.line == check.__code__.co_firstlineno + 3


@pytest.mark.parametrize(
    ("ending", "status"),
    [(CheckFailed("wrong"), "failed"), (gradspec.Inconclusive("unclear"), "warning")],
)
def test_neither_a_warning_nor_what_follows_it_is_lost(ending, status):
    def check(trial):
        trial.warn(CheckFailed("odd"))
        raise ending

    (result,) = run_check(check).results
    assert result.status == status and "odd" in result.message and str(ending) in result.message


def test_junit_passes_a_warning_unless_the_run_is_strict():
    (case,) = ElementTree.fromstring(junit(run())).iter("testcase")
    assert [child.tag for child in case] == ["system-out"] and "it flips the sign" in case[0].text
    (case,) = ElementTree.fromstring(junit(run(strict=True))).iter("testcase")
    assert [child.tag for child in case] == ["failure"]


def test_the_page_knows_every_status_and_lists_warnings():
    content = as_html(run())
    marks = re.search(r"const MARKS = {(.*?)};", content)[1]
    assert re.findall(r"(\w+): ", marks) == list(gradspec.Status)
    assert json.loads(re.search(r'id="data">(.*?)</script>', content)[1])["warnings"] == [[0]]


def test_diff_shows_a_new_warning_and_fails_only_if_the_run_was_strict():
    def titles(old, new):
        return [title for title, results in diff.changes(old, new).items() if results]

    clean, warned, strict = run(nn.Tanh), run(), run(strict=True)
    assert titles(clean, warned) == ["newly warned"]
    assert "it flips the sign" in diff.describe_changes(clean, warned, diff.changes(clean, warned))
    assert titles(clean, strict) == ["broke"]
    assert titles(warned, clean) == ["fixed"]
    assert titles(warned, strict) == titles(warned, warned) == []


@pytest.mark.parametrize(("strict", "failures", "shown"), [("", 0, 1), ("1", 1, 0)])
def test_unittest_shows_a_warning_and_fails_only_if_strict(monkeypatch, strict, failures, shown):
    monkeypatch.setenv("GRADSPEC_STRICT", strict)
    scope = {}
    entry = ModuleInfo(Odd, inputs=randn(2), lenient=True)
    gradspec.instantiate_device_type_tests(gradspec.suite(entry, "no_odd"), scope, only_for="cpu")
    outcome = unittest.TestResult()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        unittest.defaultTestLoader.loadTestsFromTestCase(scope["TestModuleCPU"]).run(outcome)
    assert (outcome.testsRun, len(outcome.failures), outcome.errors, outcome.skipped) == (1, failures, [], [])
    assert len(caught) == shown


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (None, "passed"),
        (CheckFailed("wrong"), "failed"),
        (gradspec.Inconclusive("unclear"), "inconclusive"),
        (gradspec.Unsupported("no"), "unsupported"),
        (NoResult("stuck"), "error"),
    ],
)
def test_a_waiver_is_kept_and_counted_whatever_the_status(ending, status):
    def check(trial):
        trial.waive("rounding", "it is zero but for rounding", tensors=["output"])
        trial.proved()
        if ending:
            raise ending

    report = run_check(check)
    assert (report.results[0].status, report.results[0].waivers[0].tensors) == (status, ("output",))
    assert "rounding in 1 case" in repr(report) and repr(report).endswith("1 with waivers")


def test_a_partial_pass_is_shown_and_does_not_meet_a_requirement():
    def check(trial):
        trial.waive("by_parts", "the residual connections were not checked", leaves_unchecked=True)
        trial.proved()

    report = run_check(check)
    assert report.ok and "1 partly checked in own (entry): the residual connections" in repr(report)
    required = run(check="own", require="own")
    assert not required.ok and "PARTLY CHECKED, BUT REQUIRED" in repr(required)
