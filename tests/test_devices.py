import importlib.util
import shutil

import pytest
import torch
from helpers import ROOT, cli, write

import gradspec
from gradspec import Report, UsageError

EXAMPLE = ROOT / "examples/lazy_backend"
needs_lazy = pytest.mark.skipif(
    importlib.util.find_spec("torch_xla") is not None, reason="lazy and xla exclude each other"
)


@needs_lazy
def test_a_second_device_runs_the_checks_with_its_own_expectations(folder):
    words = [EXAMPLE / "lazy_backend.py", "--device", "lazy", "--rules", EXAMPLE / "expectations.toml"]
    assert cli("run", *words, "--json", "r.json").returncode == 0
    results = Report.load("r.json").results
    assert {"forward", "grad", "gradgrad", "device_parity", "compile_once"} <= {
        each.check for each in results if each.status == "passed"
    }
    assert "xfailed" in {each.status for each in results}


@needs_lazy
def test_a_device_comes_from_an_entry_point_with_rules_of_its_own(folder):
    shutil.copy(EXAMPLE / "lazy_backend.py", folder)
    write(
        "packaged.py",
        """
        import gradspec, lazy_backend
        class Packaged(lazy_backend.Lazy):
            rules = [gradspec.skip(entry="nn_Tanh", sample="scalar_no_batch", reason="from the device")]
        """,
    )
    (folder / "packaged-1.dist-info").mkdir()
    write("packaged-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: packaged\nVersion: 1\n")
    write("packaged-1.dist-info/entry_points.txt", "[gradspec.devices]\nlazy = packaged:Packaged\n")
    done = cli(
        "run", "--device", "lazy", "--check", "device_parity", "-k", "nn_Tanh_ and float32", PYTHONPATH=str(folder)
    )
    assert done.stdout.splitlines()[-1] == "1 passed, 1 skipped"


@needs_lazy
def test_asking_for_xla_where_it_is_missing_gives_the_install_command():
    with pytest.raises(UsageError, match=r"pip install '\.\[xla\]'"):
        gradspec.check_module(torch.nn.Tanh(), torch.ones(1), devices="xla")


def test_a_device_needs_a_name_of_its_own():
    class Impostor(gradspec.Device):
        name = "cpu"

    with pytest.raises(UsageError, match="already registered"):
        gradspec.register_device(Impostor)
