import html
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest
import torch
from helpers import Apply, custom, write
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, Report, UsageError, randn
from gradspec._core.faults import Place
from gradspec._report import wording
from gradspec._report.junit import junit
from gradspec._report.report import as_html

STORED = Path(__file__).parent / "stored"
AWKWARD = "</script><img src=x onerror=a()> [red]'\"$(b) \x1b[2J\x00\né{{data}}"


@pytest.fixture(scope="module")
def report():
    def raises(x):
        raise ValueError(AWKWARD)

    samples = [ModuleInput(FunctionInput(each), FunctionInput(randn(2, 3)), AWKWARD) for each in (raises, torch.detach)]
    return gradspec.run(ModuleInfo(Apply, samples=samples), checks="grad", devices="cpu")


def test_json_keeps_everything(report, tmp_path):
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report
    assert report.results[1].error_map.rows


def test_a_failed_write_leaves_the_old_file(report, tmp_path, monkeypatch):
    def full_disk(self, content):
        self.touch()
        raise OSError(28, "No space left on device")

    write(tmp_path / "r.json", "old")
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(UsageError, match="No space left"):
        report.save(tmp_path / "r.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_users_text_stays_text_in_the_terminal(report):
    assert "[red]" in repr(report) and r"\x1b[2J\x00" in repr(report)
    assert not re.search("[\x00-\x09\x0b-\x1f]", repr(report))


def test_users_text_stays_text_in_xml(report):
    (first, _) = ElementTree.fromstring(junit(report)).iter("testcase")
    assert "</script><img" in first.get("name") and "[red]" in first.find("failure").text


def test_users_text_stays_text_in_html(report):
    content = as_html(report)
    assert "<img" not in content and content.count("</script>") == 2 and "http" not in content.replace("http-equiv", "")
    data = json.loads(re.search(r'id="data">(.*?)</script>', content)[1])
    assert "</script><img" in data["results"][0]["text"]
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1]) == content


@pytest.mark.parametrize("word", [AWKWARD.replace("\x00", ""), "it's $(a) `b`", "plain"])
def test_users_text_stays_text_in_commands(word):
    assert subprocess.check_output(["bash", "-c", wording.command(["printf", "%s", word])], text=True) == word


def test_an_empty_or_partial_report_is_not_ok():
    passed = gradspec.run(ModuleInfo(torch.nn.Tanh, inputs=randn(2)), checks="grad", devices="cpu")
    assert passed.ok and not Report([]).ok and not Report(passed.results, complete=False).ok
    assert 'errors="1"' in junit(Report(passed.results, complete=False))


def test_a_stored_report_of_format_1_opens_whole(tmp_path):
    stored = STORED / "report-format-1.json"
    Report.load(stored).save(tmp_path / "again.json")
    before, after = (json.loads(path.read_text()) for path in (stored, tmp_path / "again.json"))
    assert holds(after, before)
    assert [len(finding.results) for finding in Report.load(stored).findings] == [1]


def holds(whole, part):
    """Whether JSON data has everything that other data has, and perhaps further keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


class Halved(nn.Module):
    def forward(self, x):
        return custom(torch.clone, lambda g, x: g / 2)(x)


class Cut(nn.Module):
    def forward(self, x):
        return x.sin() + x.detach()


class Reshapes(nn.Module):
    def forward(self, x):
        return x.view(-1).sin()


class Selects(nn.Module):
    def forward(self, x):
        return x[9] if x.dim() == 1 else x.no_such_method()


def behind_tanh(layer, name, shape=(2, 3, 2, 2), **options):
    return ModuleInfo(lambda: nn.Sequential(nn.Tanh(), layer()), name=name, inputs=randn(*shape), **options)


@pytest.fixture(scope="module")
def mixed():
    entries = [
        ModuleInfo(Reshapes, inputs=randn(2, 3, 2, 2)),
        behind_tanh(Reshapes, "reshaping"),
        behind_tanh(Selects, "three", (3,)),
        behind_tanh(Selects, "four", (4,)),
        behind_tanh(Selects, "matrix"),
        ModuleInfo(Halved, inputs=randn(3), twin=nn.Identity, dtypes="float64"),
        behind_tanh(Halved, "halving"),
        ModuleInfo(Cut, inputs=randn(3)),
        behind_tanh(Cut, "cutting"),
    ]
    return gradspec.run(entries, checks=["forward", "grad", "noncontiguous", "memory_format", "twin"], devices="cpu")


def test_each_cause_is_one_finding_and_the_most_harmful_is_first(mixed):
    assert [{result.entry for result in finding.results} for finding in mixed.findings] == [
        {"Halved", "halving"},
        {"Cut", "cutting"},
        {"three", "four"},
        {"matrix"},
        {"Reshapes", "reshaping"},
    ]
    assert {result.check for result in mixed.findings[0].results} == {"grad", "twin"}
    listed = [result.id for finding in mixed.findings for result in finding.results]
    assert sorted(listed) == sorted(result.id for result in mixed.results if not result.ok)


def test_functions_of_one_name_at_two_lines_are_two_findings(mixed):
    wrong = mixed.findings[0].results[0]
    places = [Place(culprit="ScaleBackward", source=f"kernels.py:{line}") for line in (3, 3, 9)]
    results = [attrs.evolve(wrong, entry=entry, place=place) for entry, place in zip("abc", places, strict=True)]
    assert [len(finding.results) for finding in Report(results).findings] == [2, 1]


def test_a_stored_report_the_terminal_and_the_page_have_the_same_findings(mixed, tmp_path):
    mixed.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json").findings == mixed.findings
    assert repr(mixed).count("FAILED") == 5
    data = json.loads(re.search(r'id="data">(.*?)</script>', as_html(mixed))[1])
    assert [[mixed.results[at] for at in each] for each in data["findings"]] == [
        each.results for each in mixed.findings
    ]


def test_a_shared_lambda_that_cannot_be_pickled_is_one_finding():
    def holding():
        module = torch.nn.Tanh()
        module.resample = lambda x: x
        return module

    entries = [gradspec.ModuleInfo(holding, name=name, inputs=gradspec.randn(2)) for name in ("first", "second")]
    assert [len(each.results) for each in gradspec.run(entries, checks="pickle", devices="cpu").findings] == [2]
