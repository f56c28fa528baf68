import importlib.util
import re

import pytest
from faulty import FAULTY
from helpers import ROOT, write

import gradspec
from gradspec._backends.devices import has_python_backends
from gradspec._checks.registry import known_checks

ON_XLA = ("device_parity", "compile_once", "replicas", "bounded_shapes", "spmd")


def first_message(name):
    device = "xla" if name in ON_XLA else "cpu"
    snapshots = ROOT / "tests/stored/snapshot-format-1"
    result = gradspec.run(FAULTY[name], checks=name, devices=device, against=snapshots).results[0]
    assert result.status == ("warning" if name == "unused" else "failed"), result.message
    return result.message


def words_of(message):
    """Up to what torch says, which its releases word differently."""
    return re.findall(r"[a-z_]{2,}", message.split("Error")[0].replace("nan", ""))


def marks_of(name):
    if name in ON_XLA:
        return [pytest.mark.xla]
    if name == "device_placement":
        return [pytest.mark.skipif(not has_python_backends(), reason="needs torch 2.10 or later")]
    if name == "onnx":
        return [pytest.mark.skipif(importlib.util.find_spec("onnxruntime") is None, reason="the onnx extra is missing")]
    return [pytest.mark.torchscript] if name.startswith("jit_") else []


def test_every_built_in_check_has_a_fault_here():
    assert FAULTY.keys() == {name for name, check in known_checks().items() if check.group != "custom"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in FAULTY])
def test_an_explanation_shows_the_real_message_of_its_fault(name):
    parts = re.fullmatch(
        r"(.+)\n\nCatches: (.+)\n\nMessage:\n\n(.+)\n\nFix: (.+)", known_checks()[name].explanation, re.S
    )
    shown = words_of(parts[3])
    assert len(shown) > 1
    assert shown == words_of(first_message(name))[: len(shown)]


def test_explain_prints_a_check_or_lists_a_group(command):
    assert command("explain", "grad")[1].endswith(known_checks()["grad"].explanation + "\n")
    assert [line.split()[0] for line in command("explain", "laws")[1].splitlines()[1:]] == [
        "causality",
        "padding",
        "incremental",
        "law",
    ]
    assert command("explain", "gard") == (2, "gradspec: unknown check 'gard'; did you mean 'grad'?\n")


def test_a_failure_points_to_the_explanation_and_a_plugins_check_has_its_own(command, own_checks):
    assert "about: gradspec explain grad" in repr(gradspec.run(FAULTY["grad"], checks="grad", devices="cpu"))
    write("mine.py", "import gradspec\n@gradspec.register_check('mine')\ndef check(trial):\n    'Holds in spring.'")
    assert "Holds in spring." in command("explain", "mine", "--plugin", "mine.py")[1]


def test_the_command_that_explains_a_failure_loads_the_plugins_of_the_run(command, own_checks):
    check = (
        "@gradspec.register_check('mine', group='ours')\ndef check(trial):\n    'Holds in spring.'\n    assert False"
    )
    write("my checks.py", f"import gradspec\n{check}")
    write("one.py", "import gradspec, torch\nentry = gradspec.ModuleInfo(torch.nn.ReLU, inputs=gradspec.randn(3))")
    printed = command("run", "one.py", "--plugin", "my checks.py", "--check", "mine", "--device", "cpu", "-n", "0")[1]
    assert "about: gradspec explain mine --plugin 'my checks.py'\n" in printed
