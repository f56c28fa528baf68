"""`list` changes no file, SIGTERM ends a run in order, and the pre-commit hooks are valid commands."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, clean_environment, write

from gradspec import Report
from gradspec._cli.arguments import parse

DELETING = """
import os, torch, gradspec

class Tidy(torch.nn.Tanh):
    def __init__(self):
        super().__init__()
        os.remove("data.txt")

entry = gradspec.ModuleInfo(Tidy, inputs=gradspec.randn(3))
"""
HANGING = """
import pathlib, time, torch, gradspec

class Slow(torch.nn.Module):
    def forward(self, x):
        pathlib.Path("started").touch()
        time.sleep(600)

entry = gradspec.ModuleInfo(Slow, inputs=gradspec.randn(3), train_and_eval_differ=False)
"""


def test_list_leaves_the_users_files_alone(command):
    write("layers.py", DELETING)
    write("pyproject.toml", "[tool.gradspec]\nworkers = 0")
    write("data.txt", "mine")
    assert command("list", "layers.py", "--check", "grad", "--device", "cpu")[0] == 0
    assert Path("data.txt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sends Linux's signals")
def test_sigterm_to_the_process_group_ends_a_run_with_a_report(folder):
    write("layers.py", HANGING)
    words = ["run", "layers.py", "--check", "forward", "--device", "cpu", "--json", "report.json"]
    options = {"env": clean_environment(), "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "gradspec", *words], **options) as process:
        try:
            while not Path("started").exists():
                assert process.poll() is None
                time.sleep(0.05)
            # `timeout` signals the process and then its group.
            process.send_signal(signal.SIGTERM)
            os.killpg(process.pid, signal.SIGTERM)
            errors = process.communicate()[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert not Report.load("report.json").complete


def test_the_pre_commit_hooks_are_valid_commands():
    entries = re.findall(r"entry: gradspec (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text())
    comparing, running = (parse([*shlex.split(entry), "target"]) for entry in entries)
    assert (comparing.subject, comparing.against) == ("target", "HEAD")
    assert (running.targets, running.changed) == (["target"], True)
