import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import counts, ending
from helpers import clean_environment, write

from gradspec import Report

LAYERS = """
import torch

class Block(torch.nn.Module):
    def __init__(self, width, activation="tanh", dropout=0.0):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.activation = getattr(torch, activation)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x, mask=None):
        return self.dropout(self.activation(self.linear(x))) * x{}

def swish(x):
    return x * x.sigmoid()
"""
SOUND = LAYERS.format(".clone( )")
BROKEN = LAYERS.format(".detach()")
ENTRIES = """
from gradspec import ModuleInfo, randn
from layers import Block
from torch import nn
entries = [ModuleInfo(Block, init=3, inputs=randn(2, 3)), ModuleInfo(nn.Tanh, inputs=randn(2))]
"""
RUN = ["run", "entries.py", "--check", "grad,repr", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _project(folder):
    write("layers.py", BROKEN)
    write("entries.py", ENTRIES)


def test_the_first_failure_ends_a_run_with_x(command):
    assert ending(command, *RUN, "-x") == (1, {"failed": 1})
    assert not Report.load("report.json").complete


def test_last_failed_runs_those_cases_until_they_pass(command):
    assert ending(command, *RUN) == (1, {"failed": 1, "passed": 3})
    assert ending(command, *RUN, "--last-failed") == (1, {"failed": 1})
    write("layers.py", SOUND + "# Another size.")
    del sys.modules["layers"], sys.modules["entries"]
    assert ending(command, *RUN, "--last-failed") == (0, {"passed": 1})
    assert ending(command, *RUN, "--last-failed") == (0, {"passed": 4})


def test_durations_lists_the_slowest_checks_and_cases(command):
    lines = command(*RUN, "--durations", "1")[1].splitlines()
    assert [lines[0], lines[2]] == ["slowest checks:", "slowest cases:"]
    assert " s  test_" in lines[3]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sends Linux's signals")
def test_watch_runs_fresh_code_after_each_save(tmp_path_factory):
    def next_verdict():
        """None if the run left no report."""
        for line in watcher.stdout:
            if line.startswith("watching"):
                return counts() if Path("report.json").exists() else None
        pytest.fail("the watcher has ended")

    def save_within_the_same_second(path, text):
        Path("report.json").unlink(missing_ok=True)
        before = path.stat().st_mtime_ns
        draft = Path(write(path.with_suffix(".draft"), text))
        os.utime(draft, ns=(before + 1, before + 1))
        draft.replace(path)

    def heed_interrupts():  # A shell's background jobs, and so their children, start with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # A library outside the working folder, with a kernel that only forward imports.
    library = tmp_path_factory.mktemp("library")
    kernel = library / "late_kernels" / "last.py"
    kernel.parent.mkdir()
    write(kernel, "def factor(x): return x.detach()")
    write(library / "blocks.py", LAYERS.format(".add(__import__('late_kernels.last').last.factor(x))"))
    write("layers.py", f"import sys; sys.path.append({str(library)!r}); from blocks import Block")
    words = [sys.executable, "-m", "gradspec", *RUN, "--watch", "--json", "report.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = clean_environment(PYTHONDONTWRITEBYTECODE="")
    with subprocess.Popen(words, env=environment, preexec_fn=heed_interrupts, **pipes) as watcher:
        try:
            assert next_verdict() == {"failed": 1, "passed": 3}
            time.sleep(0.5)  # For the watcher to learn of the library.
            save_within_the_same_second(kernel, "def factor(x): return x.clone( )")
            assert next_verdict() == {"passed": 4}
            save_within_the_same_second(Path("layers.py"), "class (")
            assert next_verdict() is None
            save_within_the_same_second(Path("layers.py"), BROKEN)
            assert next_verdict() == {"failed": 1, "passed": 3}
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(60) == 130
        finally:
            watcher.kill()


EAGER = ["--check", "gradients,contract", "--device", "cpu", "-n", "0"]


def test_check_gives_a_verdict_and_an_entry_that_runs(command):
    words = ["--init", "4,activation=sin", "--init", "dropout=0.5", "--input", "2,4", "--input", "mask=randmask(2, 4)"]
    status, output = command("check", "layers.py:Block", *words, *EAGER, "-o", "kept.py", "--json", "report.json")
    # The entry is lenient, so a detach() is a warning that fails only a strict run.
    assert status == 0
    of_grad = [result for result in Report.load("report.json").results if result.check == "grad"]
    assert {(result.status, result.kind) for result in of_grad} == {("warning", "wrong_gradient")}
    assert command("run", "kept.py", "--check", "grad", "--device", "cpu", "--strict")[0] == 1
    assert 'init=FunctionInput(4, activation="sin", dropout=0.5)' in output
    assert "train_and_eval_differ" not in Path("kept.py").read_text()
    assert command("run", "kept.py", "--check", "train_eval,batch_independence", "--device", "cpu")[0] == 0


def test_check_takes_a_function_and_a_twin(command):
    status, output = command("check", "layers:swish", "--input", "3x5", "--twin", "torch.nn.functional:silu", *EAGER)
    assert status == 0
    assert "FunctionInfo(" in output
    assert "twin=nn.functional.silu" in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["layers", "--input", "3"], "must be MODULE:NAME"),
        (["layers:block", "--input", "3"], "did you mean 'Block'"),
        (["layers:Block", "--input", "3"], "with these --init arguments, the constructor raised TypeError"),
        (["layers:Block", "--init", "4", "--input", "3"], "with these --input arguments, forward raised"),
        (["layers:Block", "--init", "print(1)", "--input", "3"], "not a list of literal arguments"),
        (["layers:Block", "--init", "4", "--input", "randint(3)"], "high"),
        (["layers:Block", "--init", "4", "--input", "4", "-o", "entries.py"], "exists"),
    ],
)
def test_a_bad_check_command_gets_one_line(command, words, cause):
    status, output = command("check", *words)
    assert (status, len(output.splitlines())) == (2, 1)
    assert cause in output
