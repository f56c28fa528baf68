"""`gradspec coverage`."""

from pathlib import Path

import pytest
from helpers import cli, write

from gradspec._authoring.coverage import line_ranges

BLOCKS = """\
import dataclasses, os, pathlib
from torch import nn

@dataclasses.dataclass
class Config:
    width: int
    gated: bool = False
    causal: bool = False
    learning_rate: float = 0.1

class Tested(nn.Module):
    def __init__(self, config, bias=True, eps=0.1, device=None):
        super().__init__()
        self.causal = config.causal
        if config.gated:
            self.gate = nn.Sigmoid()

    def forward(self, x):
        if self.causal:
            x = x.cumsum(0)
            x = x / 2
        return x if self.training else -x

class Untested(Tested): ...
class Base(nn.Module): ...

class Aborts(nn.Module):
    def forward(self, x):
        os.abort()

class Deletes(nn.Module):
    def forward(self, x):
        pathlib.Path(__file__).with_name("train.bin").unlink()
"""
ENTRIES = """
from gradspec import ModuleInfo, randn
from library.models.blocks import Aborts, Config, Deletes, Tested

entries = [
    ModuleInfo(Aborts, inputs=randn(3)),
    ModuleInfo(Deletes, inputs=randn(3)),
    ModuleInfo(Tested, init=(Config(4, gated=True), False, 0.1), inputs=randn(3)),
]
"""


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coverage")
    (folder / "library/models").mkdir(parents=True)
    write(folder / "library/__init__.py", "")
    write(folder / "library/needs_more.py", "import not_installed")
    write(folder / "library/models/blocks.py", BLOCKS)
    write(folder / "library/models/train.bin", "mine")
    write(folder / "entries.py", ENTRIES)
    return folder, cli("coverage", "library", "entries.py", "--fail-under", "76", cwd=folder)


@pytest.mark.slow
def test_classes_in_a_folder_without_init_count(measured):
    done = measured[1]
    assert done.returncode == 1 and "3 of 4 classes have an entry (75.0%)" in done.stdout
    assert "no entry:\n  library.models.blocks.Untested\n" in done.stdout
    assert "library.needs_more could not be imported: ModuleNotFoundError" in done.stdout


@pytest.mark.slow
def test_the_fields_of_a_config_that_the_class_reads_are_options(measured):
    assert "  Tested: eps, config.causal\n" in measured[1].stdout and "50.0% of their options" in measured[1].stdout


@pytest.mark.slow
def test_branches_and_lines_that_no_sample_ran(measured):
    assert "run 2 of the 4 branches" in measured[1].stdout
    assert f"  {Path('library/models/blocks.py')}: 20-21, 29\n" in measured[1].stdout


@pytest.mark.slow
def test_a_sample_can_neither_end_the_command_nor_delete_a_file(measured):
    folder, done = measured
    assert "the entry Aborts were not measured" in done.stdout
    assert (folder / "library/models/train.bin").read_text() == "mine"


def test_line_ranges():
    assert line_ranges([3, 5, 6, 7, 10, 11]) == "3, 5-7, 10-11"
