import re

import pytest
from helpers import ROOT, cli, python, write
from torch import nn

import gradspec
from gradspec._checks.registry import known_checks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(folder, page):
    write("page.py", "\n".join(blocks(page, "python")))
    done = python("page.py")
    assert done.returncode == 0, done.stderr


def test_the_readme_shows_the_real_output(folder):
    write("scale.py", blocks(PAGES[0], "python")[0])
    command, *shown = blocks(PAGES[0], "console")[0].splitlines()
    printed = cli(*command.split()[2:]).stdout.splitlines()
    assert [re.sub("± .*", "", line) for line in printed] == [re.sub("± .*", "", line) for line in shown]


def test_the_expectations_file_in_the_manual_loads(folder):
    write("rules.toml", blocks(ROOT / "docs/rules.md", "toml")[0])
    entry = gradspec.ModuleInfo(nn.Tanh, inputs=gradspec.randn(2))
    assert gradspec.run(entry, checks="forward", devices="cpu", rules="rules.toml").ok


def test_the_page_of_faults_is_up_to_date():
    assert python(ROOT / "docs/make_faults_page.py").stdout == (ROOT / "docs/faults.md").read_text()


def test_a_command_from_the_page_of_faults_shows_its_fault(folder):
    (words,) = re.findall(r"`gradspec (run --no-rules --check grad --device cpu) -k '(nn_CTCLoss[^']*)'`", MANUAL)
    assert "FAILED grad  nn_CTCLoss" in cli(*words[0].split(), "-k", words[1], "-n", "0").stdout


def test_every_export_and_check_is_in_the_manual():
    names = [*gradspec.__all__, *known_checks()]
    assert [name for name in names if not re.search(rf"`(gradspec\.|@)?{name}\b", MANUAL)] == []


def test_links_lead_somewhere():
    links = [
        page.parent / link for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
