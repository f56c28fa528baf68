import html
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers import Apply, write

import gradspec
from gradspec import FunctionInput, ModuleInfo, ModuleInput, Report, UsageError, randn
from gradspec._report import page, wording
from gradspec._report.junit import junit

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
    content = page.page(report.results, report.environment, True, ())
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


def holds(whole, part):
    """Whether JSON data has everything that other data has, and perhaps further keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part
