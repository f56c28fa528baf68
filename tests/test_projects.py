"""The layouts and the habits of real projects."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from commands import ending
from helpers import Apply, clean_environment, cli, passes, python, results, write

from gradspec import Report

LAYER = """
import torch
class Layer(torch.nn.Module):
    def forward(self, x):
        return x * x{}
"""
ENTRY = """
from gradspec import ModuleInfo, randn
from {} import Layer
entry = ModuleInfo(Layer, name="{}", inputs=randn(3))
"""
GRAD = ["--check", "grad", "--device", "cpu"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or sends Linux's signals")


def tree(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write(path, text)


def statuses(*words, cwd=None):
    report = Path("report.json").absolute()
    done = cli("run", *words, "--json", report, cwd=cwd)
    assert report.exists(), done.stderr
    return {each.entry: each.status for each in Report.load(report).results}


@pytest.mark.slow
def test_sibling_modules_and_packages_of_one_name_are_kept_apart(folder):
    for name, fault in (("sound", ""), ("broken", ".detach()")):
        tree({f"{name}/layers.py": LAYER.format(fault), f"{name}/entries.py": ENTRY.format("layers", name)})
        tests = {"__init__": "", "own": LAYER.format(fault), "test_own": ENTRY.format(".own", f"{name}_tests")}
        tree({f"{name}/tests/{stem}.py": text for stem, text in tests.items()})
    found = statuses("sound", "broken", "--check", "grad,pickle", "--device", "cpu", "-k", "pickle or grad")
    assert found.keys() == {"sound", "broken", "sound_tests", "broken_tests"}
    failing = {(each.entry, each.check) for each in Report.load("report.json").results if each.status != "passed"}
    assert failing == {("broken", "grad"), ("broken_tests", "grad")}


@pytest.mark.slow
def test_a_namespace_package_on_pytests_pythonpath_from_a_subfolder(folder):
    settings = '[tool.gradspec]\ntargets = ["tests"]\n[tool.pytest.ini_options]\npythonpath = ["src"]'
    tree({"src/company/layers.py": LAYER.format(""), "tests/entries.py": ENTRY.format("company.layers", "mine")})
    write("pyproject.toml", settings)
    assert statuses(*GRAD, cwd="tests") == {"mine": "passed"}


def test_a_case_puts_back_all_that_it_changed(folder):
    def meddle(x):
        torch.use_deterministic_algorithms(True)
        torch.set_anomaly_enabled(True)
        torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)
        os.chdir(folder.parent)
        sys.stdout = sys.stderr = None
        return x.sin()

    streams = sys.stdout, sys.stderr
    results(lambda: Apply(meddle), "forward")
    assert (sys.stdout, sys.stderr) == streams
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_anomaly_enabled()
    assert (torch.empty(0).device.type, torch.empty(0).dtype) == ("cpu", torch.float32)
    assert Path.cwd() == folder
    # On torch 2.9, `get_default_device` raises once the default device has been reset.
    passes(Apply, "forward", init=torch.sin)


TROUBLE = """
import ctypes, os, pathlib, signal, subprocess, threading, time, torch
from gradspec import FunctionInfo, ModuleInfo, randn

def leaves_a_child(x):
    pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
    time.sleep(300)

def is_killed(x):
    os.kill(os.getpid(), signal.SIGKILL)

def read_address_zero():
    ctypes.string_at(0)

def crashes_in_a_thread(x):
    threading.Thread(target=read_address_zero).start()
    time.sleep(300)

entries = [FunctionInfo(each, inputs=randn(2)) for each in (leaves_a_child, is_killed, crashes_in_a_thread, torch.sin)]
entries.append(ModuleInfo(torch.nn.ReLU, module_inputs_func=lambda *_, **__: os.abort()))
entries.append(ModuleInfo(torch.nn.Tanh, module_inputs_func=lambda *_, **__: time.sleep(300)))
"""


@pytest.mark.slow
@on_linux
def test_each_kind_of_trouble_costs_its_own_entry_and_is_named(folder):
    found = statuses(write("trouble.py", TROUBLE), *GRAD, "--timeout", "3")
    assert [entry for entry, status in found.items() if status != "error"] == ["sin"]
    messages = {each.entry: each.message for each in Report.load("report.json").results}
    assert "SIGKILL" in messages["is_killed"]
    assert "read_address_zero" in messages["crashes_in_a_thread"]
    timed_out = {each.entry for each in Report.load("report.json").results if each.kind == "timeout"}
    assert timed_out == {"leaves_a_child", "nn_Tanh"}
    child = Path(f"/proc/{Path('child').read_text()}/status")
    assert not child.exists() or "zombie" in child.read_text()


def test_one_failed_write_keeps_the_other_reports(command):
    spoiling = "* (__import__('shutil').rmtree('gone', ignore_errors=True) or 1)"
    tree({"layers.py": LAYER.format(spoiling) + ENTRY.format("layers", "mine"), "gone/keep": ""})
    assert command("run", "layers.py", *GRAD, "--json", "gone/report.json", "--html", "report.html")[0] == 2
    assert Path("report.html").exists()


def test_drafted_rules_tell_names_apart_that_differ_only_in_case(command):
    write(
        "layers.py",
        """
        from gradspec import FunctionInfo, FunctionInput, ModuleInput, randn
        def scale(x, cut):
            return x * (x.detach() if cut else x)
        names = ["N\\xa01", "n\\xa01"]
        samples = [ModuleInput(FunctionInput(), FunctionInput(randn(3), name == names[0]), name) for name in names]
        entry = FunctionInfo(scale, samples=samples)
        """,
    )
    assert command("run", "layers.py", *GRAD, "--json", "report.json")[0] == 1
    write("rules.toml", command("draft", "report.json")[1])
    assert ending(command, "run", "layers.py", *GRAD, "--rules", "rules.toml") == (0, {"xfailed": 1, "passed": 1})


def test_the_device_variable_leaves_another_projects_pytest_run_alone(folder):
    write("test_other.py", "def test_sum():\n    assert sum([1, 2]) == 3")
    assert python("-m", "pytest", GRADSPEC_DEVICE="cpu").returncode == 0


@pytest.mark.slow
def test_under_pytest_a_skipped_sample_hides_no_pass_and_reports_are_written(folder):
    write(
        "test_layers.py",
        """
        import torch
        from gradspec import *
        samples = [ModuleInput(FunctionInput(), FunctionInput(randn(3)), name) for name in ("kept", "left")]
        entry = ModuleInfo(torch.nn.Tanh, samples=samples, skips=[skip(sample="left", reason="too slow")])
        instantiate_device_type_tests(suite(entry, "grad"), globals(), only_for="cpu")
        """,
    )
    done = python("-m", "pytest", "-q", "--gradspec-json", "report.json", "--gradspec-html", "report.html")
    assert done.stdout.splitlines()[-1].startswith("1 passed in")
    assert [each.status for each in Report.load("report.json").results] == ["passed", "skipped"]
    assert "nn_Tanh" in Path("report.html").read_text()


def is_listening(port):
    return f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


@pytest.mark.slow
@on_linux
def test_workers_behind_a_socket_gateway(folder):
    tree({"layers.py": LAYER.format(".detach()") + ENTRY.format("layers", "mine")})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = f"""
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
socketserver.startserver(socketserver.bind_and_listen("127.0.0.1:{port}", socketserver.execmodel))
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=clean_environment(), stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.05)
            assert statuses("layers.py", *GRAD, "--tx", f"socket=127.0.0.1:{port}") == {"mine": "failed"}
        finally:
            server.kill()


MAKER = "from gradspec import ModuleInfo as Entry, randn\ndef entry_for(cls): return Entry(cls, inputs=randn(3))"
BY_HELPER = {
    "a name": "from kit import entry_for\nentry = entry_for(Layer)",
    "a module": "import kit as tools\nentry = tools.entry_for(Layer)",
    "a star": "from kit import *\nentry = entry_for(Layer)",
    "a helper's helper": "from wrappers import (\n    make as new,\n)\nentry = new(Layer)",
    "deep containers": "from kit import entry_for\nall = [[[[[{entry_for(Layer)}]]]]]\nall.append(all)",
}


@pytest.mark.parametrize("making", BY_HELPER.values(), ids=BY_HELPER)
def test_a_folders_run_finds_entries_that_a_helper_made_and_runs_no_script(command, making):
    tree({"kit/__init__.py": "from .making import entry_for", "kit/making.py": MAKER})
    tree({"checks/wrappers.py": "import kit\nSIZE = 3\ndef make(cls): return kit.entry_for(cls)"})
    tree({"checks/train.py": "from wrappers import SIZE\nopen('trained', 'w')"})
    tree({"checks/sound.py": LAYER.format("") + ENTRY.format("sound", "sound")})
    tree({"checks/wrong.py": LAYER.format(".detach()") + making})
    assert ending(command, "run", "checks", *GRAD) == (1, {"passed": 1, "failed": 1})
    assert not Path("trained").exists()


def test_an_entry_that_a_package_exports_hides_no_other(command):
    tree({"package/__init__.py": LAYER.format("") + ENTRY.format("package", "sound")})
    tree({"package/wrong.py": LAYER.format(".detach()") + ENTRY.format(".wrong", "wrong")})
    assert ending(command, "run", "package", *GRAD) == (1, {"passed": 1, "failed": 1})


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["FunctionInfo(each,", "ModuleInfo(Calls, init=each, name=each.__name__,"])
def test_a_worker_that_cannot_be_replaced_keeps_the_results_so_far(folder, entry):
    source = f"""
    import os, torch
    from gradspec import FunctionInfo, ModuleInfo, randn
    class Calls(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.forward = function
    assert not os.path.exists("lock")
    def locks(x):
        open("lock", "w")
        os._exit(9)
    entries = [{entry} inputs=randn(2)) for each in (torch.sin, locks, torch.cos, torch.tanh)]
    """
    done = cli("run", write("entries.py", source), *GRAD, "-n", "1", "--json", "report.json")
    report = Report.load("report.json")
    assert (done.returncode, report.complete) == (1, False)
    assert [each.status for each in report.results] == ["passed", "error", "error"]
