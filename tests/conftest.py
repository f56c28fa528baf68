import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import gradspec
from gradspec._backends import registry as devices
from gradspec._checks import registry
from gradspec._cli.main import main

os.environ.setdefault("PJRT_DEVICE", "CPU")
torch.set_num_threads(1)

MISSING = {
    "xla": importlib.util.find_spec("torch_xla") is None and "torch_xla is not installed",
    "torchscript": not hasattr(torch.jit, "script") and "this torch has no TorchScript",
}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by markers.
def pytest_collection_modifyitems(items):
    """Mark the XLA tests as slow, since XLA compiles every graph."""
    for item in items:
        if item.get_closest_marker("xla"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for marker, reason in MISSING.items():
        if reason and item.get_closest_marker(marker):
            if marker == "xla" and os.environ.get("GRADSPEC_TESTS_NEED_XLA"):
                pytest.fail(f"XLA tests must run here, but {reason}")
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def own_checks(monkeypatch):
    """Forgets the checks that a test registers."""
    monkeypatch.setattr(registry, "_CHECKS", dict(registry.known_checks()))


@pytest.fixture
def command(folder, capsys, monkeypatch):
    """Runs the command line in this process, and returns its status and output."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def run(*words):
        status = main([*words, *(["-n", "0"] if words[0] in ("run", "audit") else [])])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    yield run
    for name in set(sys.modules) - before:
        if (
            Path(str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))).is_relative_to(folder)
            or name == "layers"
        ):
            del sys.modules[name]


class Accelerator(gradspec.Device):
    """CPU kernels under the policy for an accelerator."""

    name = "accelerator"

    def is_available(self):
        return True

    def torch_device(self, index=0):
        return torch.device("cpu")


@pytest.fixture
def accelerator(monkeypatch):
    """Registers an accelerator with these traits, for this test only."""
    monkeypatch.setattr(devices, "_DEVICES", dict(devices._DEVICES))

    def register(**traits):
        gradspec.register_device(type("WithTraits", (Accelerator,), traits))
        return "accelerator"

    yield register
    devices.SPOILED.clear()
