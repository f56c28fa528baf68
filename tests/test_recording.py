"""A recording wraps parts of torch for good, so each program runs in a process of its own."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import cli, python, write
from torch import nn

import gradspec

LIBRARY = """
import dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Config:
    width: int
    ratio: float = 2.0

class Settings:
    bias = False

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.detach() ** 2
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope

cube = Cube.apply

operators = torch.library.Library("recorded", "FRAGMENT")
operators.define("twice(Tensor x) -> Tensor")
operators.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")

def twice(x):
    return torch.ops.recorded.twice(x)

class Mixer(nn.Module):
    def __init__(self, config, sizes, settings):
        hidden = int(config.width * config.ratio) + sizes.pop()
        super().__init__()
        self.up, self.down = nn.Linear(config.width, hidden, settings.bias), nn.Linear(hidden, config.width)

    def forward(self, x):
        return self.down(self.up(x).tanh())

class Gain(nn.Module):
    def __init__(self, decibels):
        super().__init__()
        self.factor = 10 ** (decibels / 20)

    def forward(self, x):
        return x * self.factor

class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)

class Pool(nn.Module):
    def forward(self, x, mask):
        return x.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)

class Atanh(nn.Module):
    def forward(self, x):
        return x.atanh()

class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0) - x.mean(1, keepdim=True)

class Raises(nn.Module):
    def forward(self, x):
        raise KeyError

class Logs(nn.Module):
    def forward(self, x):
        print("call", file=open("log.txt", "a"))
        return x.sin()
"""
SCRIPT = """
import contextlib, copy, gc, os, pickle, random, signal, sys, weakref
from recorded_layers import *

class Net(nn.Module):
    def __init__(self, gain):
        super().__init__()
        settings = Settings()
        settings.unused = 1
        self.mixer = Mixer(Config(6, 1.5), [3], settings)
        self.residual = Residual(nn.Sequential(nn.Linear(6, 6, bias=False), copy.deepcopy(Gain(gain))))

    def forward(self, x):
        return self.residual(self.mixer(x))

if __name__ == "__main__":
    torch.manual_seed(0), random.seed(0)
    net = Net(float(sys.argv[2]))
    for step in range(50):
        net(torch.randn(2 + step, 5, 6)).sum().backward()
        if step == 10:
            objects = gc.collect(), len(gc.get_objects())
    grown = gc.collect(), len(gc.get_objects()) - objects[1]
    x = torch.randn(40, 90, 3)
    Pool()(x, torch.arange(90) < torch.randint(20, 70, (40, 1)))
    Centre()(Logs()(Atanh()(twice(cube(x[:4, :5])).tanh() * 0.9)))
    Residual(lambda x: x)(x)
    with contextlib.suppress(KeyError):
        Raises()(x)
    stored, alive = pickle.dumps(Gain(1)), [weakref.ref(net), weakref.ref(x)]
    print(net.mixer.up.weight.grad.sum().item(), torch.rand(1).item(), random.random(), stored, sys.argv)
    del net, x
    print(grown[1] < 10, [each() for each in alive])
    os.chdir("project")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)
"""


def entries_of(path):
    return {entry.name: entry for entry in runpy.run_path(str(path))["entries"]}


def only_sample(entry):
    (sample,) = entry.module_inputs_func(entry, "cpu", torch.float32, True, True)
    return sample


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    (folder / "project").mkdir()
    write(folder / "project/recorded_layers.py", LIBRARY)
    write(folder / "project/recorded_script.py", SCRIPT)
    words = ["project/recorded_script.py", "-o", "3"]
    plain = python(*words, cwd=folder)
    recorded = cli("record", "-o", "entries.py", "--", *words, cwd=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        yield plain, recorded, folder, entries_of(folder / "entries.py")


@pytest.mark.slow
def test_the_program_runs_as_it_would_and_is_stopped_by_an_interrupt(recording):
    plain, recorded, folder, _ = recording
    assert recorded.returncode == 130
    assert recorded.stdout == plain.stdout and plain.stdout.endswith("True [None, None]\n")
    assert (folder / "log.txt").read_text() == "call\n" * 2


@pytest.mark.slow
def test_constructor_arguments_are_exact(recording):
    entries = recording[-1]
    config, sizes, settings = entries["Mixer"].init.args
    assert (config.width, config.ratio, sizes, settings.bias) == (6, 1.5, [3], False)
    assert entries["Net"].init.args == entries["Gain"].init.args == (3.0,)
    ((linear, gain),) = entries["Residual"].init.args
    assert isinstance(linear, nn.Linear) and linear.bias is None and gain.factor == 10**0.15


@pytest.mark.slow
def test_samples_are_small_and_keep_their_ranges_and_masks(recording):
    entries = recording[-1]
    x, mask = only_sample(entries["Pool"]).forward_input.args
    assert x.numel() < 100 and x.shape[:2] == mask.shape
    assert mask[:, 0].all() and not mask[:, -1].any() and (mask.int().diff() <= 0).all()
    assert only_sample(entries["Atanh"]).forward_input.args[0].abs().max() <= 0.9
    assert (entries["Pool"].batch_dim, entries["Centre"].batch_dim) == (0, None)


@pytest.mark.slow
def test_functions_and_operators_are_entries_and_only_the_wrong_one_is_red(recording, folder):
    entries = recording[-1]
    assert {name for name, each in entries.items() if isinstance(each, gradspec.FunctionInfo)} == {"Cube", "twice"}
    assert "Raises" not in entries
    results = gradspec.run(list(entries.values()), checks="grad", devices="cpu").results
    assert {result.entry for result in results if result.status != "passed"} == {"Cube"}


@pytest.mark.slow
def test_pytest_joins_what_the_workers_of_xdist_saw(command):
    write("small_layers.py", LIBRARY.replace("recorded", "small"))
    write("conftest.py", "import small_layers\nEARLY = small_layers.Gain(7)")
    write(
        "test_small.py",
        """
        import os, pytest, torch
        from conftest import EARLY
        from small_layers import Gain, cube

        def test_gain():
            Gain(int(os.environ["PYTEST_XDIST_WORKER"][2:]) + 1)(torch.randn(3, 4))
            cube(EARLY(torch.randn(3, 4)))

        def test_local():
            class Local(Gain): ...
            Local(1)(torch.randn(3))
            assert False
        """,
    )
    done = python("-m", "pytest", "-n", "2", "--dist", "each", "--gradspec-record", "entries.py")
    assert done.returncode == 1 and "2 failed, 2 passed" in done.stdout and "Local" in done.stdout
    sys.path.append(".")
    entries = entries_of("entries.py")
    assert sorted(entries) == ["Cube", "Gain"]
    assert sorted(sample.constructor_input.args for sample in entries["Gain"].samples) == [(1,), (2,), (7,)]


ATTENTION = """
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self, length, dropout=0.0):
        super().__init__()
        self.dropout, self.project = dropout, nn.Linear(4, 4)
        self.register_buffer("future", torch.ones(length, length).triu(1).bool())

    def forward(self, x):
        weights = (x @ self.project(x).mT).masked_fill(self.future, -torch.inf).softmax(-1)
        return nn.functional.dropout(weights, self.dropout) @ x
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--", "uses.py"], ["uses.py"]])
def test_a_recording_gets_laws_and_does_not_hide_dropout_in_eval_mode(command, words):
    write("recorded_attention.py", ATTENTION)
    example = "example = Attention(14, dropout=0.0), torch.randn(3, 14, 4)"
    write("uses.py", f"from recorded_attention import *\n{example}\nexample[0](example[1])")
    done = cli("record", "-o", "entries.py", *words)
    sys.path.append(str(Path.cwd()))
    entry = entries_of("entries.py")["Attention"]
    assert [type(law) for law in entry.laws] == [gradspec.Causal], done.stderr
    results = gradspec.run(entry, checks="train_eval", devices="cpu").results
    assert any("dropout=" in result.id and result.status in ("failed", "warning") for result in results)


@pytest.mark.slow
def test_compilers_and_transforms_work_as_they_would(folder):
    write("layers.py", LIBRARY)
    write(
        "kernels.py",
        """
        import torch

        @torch.library.custom_op("kernels::thrice", mutates_args=())
        def thrice(x: torch.Tensor) -> torch.Tensor:
            return x * 3
        """,
    )
    write(
        "compiled.py",
        """
        import inspect
        from kernels import thrice
        from layers import *

        class Builds(Gain):
            def forward(self, x):
                return Gain(2)(cube(x))

        thrice(torch.ones(2))
        graphs, x, gain = [], torch.ones(3), Gain(20)
        compiled = torch.compile(Builds(1), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        assert torch.equal(compiled(x), Gain(2)(x)) and len(graphs) == 1
        assert torch.vmap(gain)(x).sum() == torch.fx.symbolic_trace(gain)(x).sum() == 30
        assert list(inspect.signature(Builds).parameters) == ["decibels"]
        Builds(1)(x)
        raise SystemExit(7)
        """,
    )
    done = cli("record", "-o", "entries.py", "--", "compiled.py")
    assert done.returncode == 7, done.stderr
    source = Path("entries.py").read_text()
    assert re.search(r"ModuleInfo\(\s*Gain", source) and "import Builds" not in source
    assert "import kernels\n" in source
    assert re.search(r"FunctionInfo\(\s*torch.ops.kernels.thrice.*differentiable=False", source, re.DOTALL)


@pytest.mark.parametrize(
    "words",
    [
        ["record", "-o", "mine.py", "--", "script.py"],
        ["record", "-o", "new.py", "--", "python", "script.py"],
        ["record", "-o", "new.py", "script.py", "--", "script.py"],
        ["record", "--", "script.py"],
        ["record"],
        ["scan", "script", "-o", "mine.py"],
        ["scan", "src/script"],
    ],
)
def test_misuse_runs_nothing_and_loses_nothing(command, words):
    write("mine.py", "mine")
    write("script.py", "open('mine.py', 'w')")
    assert command(*words)[0] == 2
    assert Path("mine.py").read_text() == "mine" and not Path("new.py").exists()
