import functools
import runpy
import select
import socket
import sys

import attrs
import pytest
import torch
from helpers import python, write
from torch import nn

import gradspec
from gradspec._authoring.rehearsal import rehearsed
from gradspec._authoring.scan import scanning
from gradspec._authoring.scan.discovery import Contents, first_draft
from gradspec._backends.devices import has_python_backends
from gradspec._cli.scanning import _Steps

LAYERS = '''
import os, urllib.request
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self, dim: int, num_heads: int = 12, hidden_dim: int = 3072):
        super().__init__()
        self.attend, self.head = nn.MultiheadAttention(dim, num_heads, batch_first=True), nn.Linear(dim, hidden_dim)

    def forward(self, x):
        return self.head(self.attend(x, x, x)[0])

class Logarithm(nn.Module):
    def forward(self, x):
        return x.log() - x.mean(0)

class Loss(nn.Module):
    def forward(self, logits, target):
        return nn.functional.nll_loss(logits.log_softmax(1), target)

class Picky(nn.Module):
    def __init__(self, mode: str):
        super().__init__()
        if mode != "rows":
            raise ValueError("mode must be 'rows'")

    def forward(self, x):
        assert x.shape[-1] == 17, f"expected 17 features, got {x.shape[-1]}"
        return x.sin()

class Documented(nn.Module):
    """
    >>> layer = Documented("secret")
    >>> layer(torch.rand(1, 3, 5, 5) + 100)
    """

    def __init__(self, key):
        super().__init__()
        assert key == "secret"

    def forward(self, x):
        open("log.txt", "w").close()
        return (x - 99).log()

class NeverFinite(nn.Module):
    def forward(self, x):
        return x / 0

class Aborts(nn.Module):
    def forward(self, x):
        os.abort()

class Greedy(nn.Module):
    def forward(self, x):
        return x + len(torch.empty(2**33, dtype=torch.int8))

class Downloads(nn.Tanh):
    def __init__(self):
        super().__init__()
        assert os.environ["HF_HUB_OFFLINE"] == "1"
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:" + os.environ["PORT"])
'''
# The second part stands for a class that hangs, which the scan itself would wait long for.
SCAN_AND_HANG = """
import sys, time
from gradspec._cli.main import main

status = main(["scan", "scanned", "-o", "entries.py"])
from gradspec._authoring.sandbox import Sandbox

with Sandbox(sys.path, seconds=0.2) as sandbox:
    print(*(answer.kind.value for _, answer in sandbox.answers(time.sleep, [1000])))
sys.exit(status)
"""


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    (folder / "scanned").mkdir()
    write(folder / "scanned/__init__.py", "")
    write(folder / "scanned/layers.py", LAYERS)
    write(folder / "scanned/fatal.py", "import os; os.abort()")
    write(folder / "log.txt", "mine")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        done = python("-c", SCAN_AND_HANG, cwd=folder, PORT=str(server.getsockname()[1]))
        assert done.returncode == 0, done.stderr
        patch.setattr(sys, "path", [str(folder), *sys.path])
        entries = {entry.name: entry for entry in runpy.run_path(str(folder / "entries.py"))["entries"]}
        yield folder, done, server, entries


@pytest.mark.slow
def test_guesses_come_from_names_examples_and_errors(scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # One of the classes writes a log.
    entries = scan[-1]
    assert sorted(entries) == ["Attention", "Documented", "Logarithm", "Loss", "Picky"]
    assert max(entries["Attention"].init.kwargs.values()) < 20
    assert entries["Documented"].inputs.args[0].low >= 100 and entries["Logarithm"].inputs.args[0].low > 0
    assert (entries["Attention"].batch_dim, entries["Logarithm"].batch_dim) == (0, None)
    assert all(len(set(spec.shape)) == len(spec.shape) for entry in entries.values() for spec in entry.inputs.args)
    results = gradspec.run(list(entries.values()), checks="grad", devices="cpu").results
    assert {result.status for result in results} == {"passed"}


@pytest.mark.slow
def test_the_classes_run_offline_and_in_a_folder_of_their_own(scan):
    folder, done, server, _ = scan
    assert (folder / "log.txt").read_text() == "mine"
    assert "downloads off" in done.stderr and not select.select([server], [], [], 0)[0]


@pytest.mark.slow
def test_what_is_left_out_is_named_and_can_be_finished(scan):
    folder, done, _, _ = scan
    left_out = ["Aborts", "Downloads", "Greedy", "NeverFinite"]
    assert all(name in done.stderr for name in [*left_out, "scanned.fatal"])
    assert done.stdout.split() == ["timeout"]
    lines = (folder / "entries.py").read_text().splitlines()
    names = {}
    exec("\n".join(line.removeprefix("# ") for line in lines if not line.startswith("# scanned.")), names)
    assert [entry.name for entry in names["entries"][5:]] == left_out


class Zeta(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x.abs() + 2, 1)


class Detaches(nn.Module):
    def forward(self, x):
        return x.detach()


def test_only_what_torch_cannot_differentiate_is_declared_so():
    scanned = [scanning.with_first_sample(scanning.Scanned(first_draft(kind))) for kind in (Zeta, Detaches)]
    declared = [scanning.with_all_samples(each).draft.options.get("differentiable") for each in scanned]
    assert declared == [False, None]


def test_an_interrupt_keeps_what_is_done():
    class Interrupted:
        def answers(self, step, items, seconds):
            yield items[0], step(items[0])
            raise KeyboardInterrupt

    steps = _Steps()
    contents = Contents([first_draft(Zeta), first_draft(Detaches)])
    drafts = scanning.scanned_drafts(contents, functools.partial(steps.run, Interrupted()))
    assert [(draft.name, bool(draft.problem)) for draft in drafts] == [("Zeta", False), ("Detaches", True)]
    assert steps.was_interrupted


class NeedsAnAccelerator(nn.Module):
    def forward(self, x):
        assert not x.is_cpu, "the kernel needs an accelerator"
        return x.tanh()


@pytest.mark.parametrize(("seen_on", "device_dtypes"), [("cuda", {"cpu": ()}), ("cpu", None)])
def test_a_call_that_worked_only_on_an_accelerator_gets_no_cases_on_the_cpu(seen_on, device_dtypes):
    draft = first_draft(NeedsAnAccelerator)
    finished = rehearsed(attrs.evolve(draft, samples=[attrs.evolve(draft.samples[0], device=seen_on)]))
    assert finished.options.get("device_dtypes") == device_dtypes
    assert bool(finished.problem) == (seen_on == "cpu")


KERNELS = """
import torch
from torch import nn

class Anywhere(nn.Module):
    def forward(self, x):
        return x.tanh()

class Asserting(nn.Module):
    def __init__(self, shifted: bool = False):
        super().__init__()
        self.shifted = shifted

    def forward(self, x):
        assert not x.is_cpu, "the kernel needs an accelerator"
        rows = torch.arange(len(x), device=x.device) + (100 if self.shifted else 0)
        return x.index_select(0, rows)

class Fused(nn.Module):
    def __init__(self, dim: int, gated: bool = False):
        super().__init__()
        self.linear = nn.Linear(dim, dim)
        self.gated = gated

    def forward(self, x):
        assert not x.is_cpu, "the kernel needs an accelerator"
        y = self.linear(x)
        return y * torch.ones(y.shape[-1]) if self.gated else y
"""


@pytest.mark.slow
@pytest.mark.skipif(not has_python_backends(), reason="needs torch 2.10 or later")
def test_a_class_without_a_cpu_path_is_searched_on_the_accelerator(tmp_path, monkeypatch):
    write(tmp_path / "device_kernels.py", KERNELS)
    done = python("-m", "gradspec", "scan", "device_kernels", "--device", "simulated", "-o", "found.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Fused: it works on simulated, and has no cases on the CPU" in done.stderr
    assert "Asserting: its options were not varied, since that ended with: a kernel failed" in done.stderr

    monkeypatch.syspath_prepend(tmp_path)
    entries = {entry.name: entry for entry in runpy.run_path(str(tmp_path / "found.py"))["entries"]}
    assert [name for name, entry in entries.items() if not entry.supported_dtypes("cpu")] == ["Asserting", "Fused"]
    assert entries["Fused"].batch_dim == 0
    results = gradspec.run(entries["Fused"], checks="forward", devices="simulated", dtypes="float32").results
    assert {result.sample for result in results if not result.ok} == {"gated=True"}
    assert any(result.status == "passed" for result in results)
