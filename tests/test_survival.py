"""Real crashes, hangs and interrupts, against the real command."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import counts
from helpers import clean_environment, cli, python, write

from gradspec import Report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the ways to die here are those of Linux"),
]

DYING = """
import ctypes, os, pathlib, torch
from gradspec import FunctionInput, ModuleInfo, ModuleInput, randn

def hang():
    pathlib.Path("hanging").write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(600)  # Native code that holds the interpreter lock.

def leave():
    raise SystemExit(0)

WAYS = {
    "first": lambda: print("noise"),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(0),
    "system_exit": leave,
    "hang": hang,
    "last": lambda: None,
}

class Dies(torch.nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x):
        WAYS[self.way]()
        return x

samples = [ModuleInput(FunctionInput(way), FunctionInput(randn(2)), way) for way in WAYS]
entry = ModuleInfo(Dies, dtypes="float32", samples=samples)
"""
FORWARD = ["run", "dying.py", "--check", "forward", "--device", "cpu", "--json", "r.json"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    status = Path(f"/proc/{pid}/status")
    return not status.exists() or "zombie" in status.read_text()


def test_each_death_is_an_error_and_every_other_case_runs(folder):
    write("dying.py", DYING)
    done = cli(*FORWARD, "--timeout", "5", "-n", "2")
    assert done.returncode == 1 and "noise" not in done.stdout and "\x1b" not in done.stdout + done.stderr
    found = {result.sample: result for result in Report.load("r.json").results}
    assert [result.status for result in found.values()] == ["passed", *["error"] * 5, "passed"]
    assert [result.kind for result in found.values()][1:-1] == ["crash", "crash", "crash", "exception", "timeout"]
    assert "Segmentation" in found["segfault"].message
    assert "dying.py:7 in hang" in found["hang"].message


@pytest.mark.parametrize(("send", "number"), [("killpg", "SIGINT"), ("kill", "SIGTERM")])
def test_an_interrupt_leaves_a_partial_report_and_no_process(folder, send, number):
    # With the modes declared, the first to hang is a case, and not the probe that detects them.
    write("dying.py", DYING.replace("samples=samples", "samples=samples, train_and_eval_differ=False"))
    words = [sys.executable, "-m", "gradspec", *FORWARD, "-k", "first or hang or last", "-n", "1"]
    # A shell starts background jobs with interrupts ignored, and children inherit that.
    as_in_a_terminal = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, env=clean_environment(), **as_in_a_terminal
    ) as running:
        wait_for(lambda: Path("hanging").exists() and Path("hanging").read_text())
        time.sleep(0.5)  # For the first result to arrive.
        getattr(os, send)(running.pid, signal.Signals[number])
        output = running.communicate(timeout=60)[0]
    assert running.returncode == 130 and "incomplete" in output
    report = Report.load("r.json")
    assert [result.sample for result in report.results] == ["first"] and not report.ok
    wait_for(lambda: is_gone(Path("hanging").read_text()))


MANY = """
import torch
from gradspec import ModuleInfo, randn
class Cut(torch.nn.Module):
    def forward(self, x):
        return x.detach().sin() + x
entries = [ModuleInfo(Cut if at % 7 == 0 else torch.nn.Dropout, name=f"e{at}", inputs=randn(3)) for at in range(40)]
"""
SOME = ["run", "many.py", "--check", "forward,grad", "--device", "cpu"]


def test_results_do_not_depend_on_where_they_run(folder):
    write("many.py", MANY)
    ways = {"here": ["-n", "0"], "two": ["-n", "2"], "gateway": ["--tx", f"popen//python={sys.executable}"]}
    for name, words in ways.items():
        assert cli(*SOME, *words, "--json", f"{name}.json").returncode == 1
    here, two, gateway = (Report.load(f"{name}.json").results for name in ways)
    assert here == two == gateway and len(here) == 222


def test_a_worker_that_grows_too_large_is_replaced_without_a_loss(folder):
    hoards = """
import os, pathlib
hoard = []
class Hoards(torch.nn.Module):
    def forward(self, x):
        pathlib.Path(f"pid{os.getpid()}").touch()
        hoard.append(torch.ones(2_500_000))
        return x
entries = [ModuleInfo(Hoards, name=f"e{at}", inputs=randn(1), dtypes="float32") for at in range(180)]
"""
    write("many.py", MANY + hoards)
    done = cli("run", "many.py", "--check", "forward", "--device", "cpu", "-n", "1", "--json", "report.json")
    assert (done.returncode, counts()) == (0, {"passed": 180})
    assert len(list(Path().glob("pid*"))) > 1


def test_a_terminal_gets_a_progress_bar(folder):
    write("many.py", MANY)
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "gradspec", *SOME, "-n", "0", "--json", "r.json"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=terminal, env=clean_environment(TERM="xterm")):
        os.close(terminal)
        shown = b""
        with open(reader, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(4096)
    assert "━".encode() in shown and b"/222" in shown
    assert json.loads(Path("r.json").read_text())["complete"]


def test_a_gateway_that_cannot_start_is_bad_usage(folder):
    write("many.py", MANY)
    done = python("-m", "gradspec", *SOME, "--tx", "popen//python=/no/such/python")
    assert done.returncode == 2 and "the workers did not start" in done.stderr


def test_a_crash_outside_the_users_code_is_not_placed_in_the_commands_launcher(folder):
    write("launcher.py", "from gradspec._cli.main import main\nmain()")
    write(
        "dying.py",
        "import functools, os, gradspec\ne = gradspec.ModuleInfo(functools.partial(os.abort), name='M', inputs=1)",
    )
    printed = python("launcher.py", *FORWARD).stdout
    assert "the process crashed: Aborted" in printed and "launcher.py" not in printed
