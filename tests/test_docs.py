import re
import shlex
import sys

import pytest
from helpers import ROOT, cli, python, write
from manual import PAGES, blocks, follow
from torch import nn

import gradspec
from gradspec._run.settings import load_settings

WITH_CODE = [page for page in PAGES if {"python", "console"} & {language for language, _ in blocks(page)}]


def toml_of(name):
    return next(text for language, text in blocks(ROOT / "docs" / name) if language == "toml")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the commands are written for a POSIX shell")
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page_runs_and_prints_what_it_shows(folder, page):
    follow(page)


def test_a_page_that_shows_other_output_fails(folder):
    write("page.md", "```console\n$ echo 2 passed\n1 failed\n```")
    with pytest.raises(AssertionError, match="does not print '1 failed'"):
        follow(folder / "page.md")


def test_the_files_in_the_manual_load(folder):
    entry = gradspec.ModuleInfo(nn.Tanh, inputs=gradspec.randn(2))
    assert gradspec.run(entry, checks="forward", devices="cpu", rules=write("rules.toml", toml_of("rules.md"))).ok
    write("pyproject.toml", toml_of("cli.md"))
    assert load_settings().require == ["grad"]


@pytest.mark.slow
def test_the_generated_pages_are_up_to_date(folder):
    assert python(ROOT / "docs/generate.py", folder).returncode == 0
    generated = {path.name: path.read_text() for path in folder.iterdir()}
    assert generated == {name: (ROOT / "docs" / name).read_text() for name in ("checks.md", "faults.md")}


@pytest.mark.slow
def test_the_options_beside_a_fault_show_it(folder):
    options = re.search(r"`(--check .*nn_CTCLoss_.*)`", (ROOT / "docs/faults.md").read_text())[1]
    assert "FAILED grad  nn_CTCLoss" in cli("run", "--no-rules", *shlex.split(options), "-n", "0").stdout


def test_the_reference_lists_every_export_once():
    listed = re.findall(r"auto\w+:: gradspec\.(\w+)", (ROOT / "docs/api.md").read_text())
    assert sorted(listed) == sorted(gradspec.__all__)


def test_links_lead_somewhere():
    pattern = r"\]\(([\w./-]+)(?:#[\w-]+)?\)"
    links = [page.parent / link for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    pattern = r"\]\(([\w./-]+\.md)#([\w-]+)\)"
    links = [(page.parent / link, anchor) for page in PAGES for link, anchor in re.findall(pattern, page.read_text())]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []
