import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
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
    status, output = command(*RUN, "-x", "--json", "report.json")
    assert status == 1
    assert "stopped at the first failure, after 1 of 4 cases" in output
    assert not Report.load("report.json").complete


def test_the_values_of_every_entry_are_checked_before_any_gradient(command):
    command("run", "entries.py", "--check", "grad,forward", "--device", "cpu", "-x", "--json", "report.json")
    ran = {(result.entry, result.check) for result in Report.load("report.json").results}
    assert ran == {("Block", "forward"), ("nn_Tanh", "forward"), ("Block", "grad")}


def test_last_failed_runs_those_cases_until_they_pass(command):
    assert command(*RUN)[1].splitlines()[-1] == "1 failed, 3 passed"
    assert command(*RUN, "--last-failed")[1].splitlines()[-1] == "1 failed"
    write("layers.py", SOUND + "# Another size.")
    del sys.modules["layers"], sys.modules["entries"]
    assert command(*RUN, "--last-failed")[1].splitlines()[-1] == "1 passed"
    assert command(*RUN, "--last-failed")[1].splitlines()[-2:] == [
        "none of these cases failed last time, so all ran",
        "4 passed",
    ]


def test_durations_lists_the_slowest_checks_and_cases(command):
    lines = command(*RUN, "--durations", "1")[1].splitlines()
    assert [lines[0], lines[2]] == ["slowest checks:", "slowest cases:"]
    assert " s  test_" in lines[3]


@pytest.mark.skipif(sys.platform != "linux", reason="it sends Linux's signals")
def test_watch_runs_fresh_code_after_each_save():
    def next_verdict():
        lines = [*iter(watcher.stdout.readline, "watching for changes; Ctrl-C ends it\n")]
        return lines[-1].strip()

    def save_within_the_same_second(text):
        before = Path("layers.py").stat().st_mtime_ns
        write("draft", text)
        os.utime("draft", ns=(before + 1, before + 1))
        Path("draft").replace("layers.py")

    words = [sys.executable, "-m", "gradspec", *RUN, "--watch"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = clean_environment(PYTHONDONTWRITEBYTECODE="")

    def heed_interrupts():  # A shell's background jobs, and so their children, start with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(words, env=environment, preexec_fn=heed_interrupts, **pipes) as watcher:
        try:
            assert next_verdict() == "1 failed, 3 passed"
            save_within_the_same_second(SOUND)
            assert next_verdict() == "4 passed"
            save_within_the_same_second("class (")
            assert "SyntaxError" in next_verdict()
            save_within_the_same_second(BROKEN)
            assert next_verdict() == "1 failed, 3 passed"
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(60) == 130
        finally:
            watcher.kill()


EAGER = ["--check", "gradients,contract", "--device", "cpu", "-n", "0"]


def test_check_gives_a_verdict_and_an_entry_that_runs(command):
    words = ["--init", "4,activation=sin", "--init", "dropout=0.5", "--input", "2,4", "--input", "mask=randmask(2, 4)"]
    status, output = command("check", "layers.py:Block", *words, *EAGER, "-o", "kept.py")
    assert status == 1
    assert "d(output)/d(input 'x') is wrong" in output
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
