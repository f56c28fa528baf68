"""How long a user waits: python latency.py [start] [watch] [release] [interfaces] [growth] [twin]"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import gradspec

RELEASE = "9778a48"
RUN = [sys.executable, "-m", "gradspec", "run"]
EAGER = ["values", "gradients", "contract"]
LAYER = "import torch, gradspec\nentry = gradspec.ModuleInfo(torch.nn.Linear, init=(3, 2), inputs=gradspec.randn(4, 3))"
COMPARED = [
    "Linear",
    "Conv2d",
    "LayerNorm",
    "BatchNorm1d",
    "GELU",
    "MSELoss",
    "MaxPool2d",
    "Softmax",
    "Embedding",
    "GRUCell",
    "Dropout",
    "Upsample",
]


def wall_seconds(command, **variables):
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    return time.perf_counter() - start


def cpu_seconds(work):
    """The best of three."""

    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(3))


def start():
    Path("layer.py").write_text(LAYER)
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "a first verdict": [*RUN, "layer.py", "--check", "grad", "--device", "cpu"],
        "the default checks on the CPU": [*RUN, "layer.py", "--device", "cpu"],
        "--help": [*RUN, "--help"],
    }
    for name, command in commands.items():
        print(f"{name}: {min(wall_seconds(command) for _ in range(3)):.2f} s")


def watch():
    Path("layer.py").write_text(LAYER)
    command = [*RUN, "layer.py", "--watch", "--check", ",".join(EAGER), "--device", "cpu"]
    waits = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as watcher:
        verdicts = (line for line in watcher.stdout if line.startswith("watching"))
        next(verdicts)
        for save in range(3):
            time.sleep(2)
            Path("layer.py").write_text(f"{LAYER}  # {save}")
            saved = time.perf_counter()
            next(verdicts)
            waits.append(time.perf_counter() - saved)
        watcher.kill()
    print(f"from a save to the eager verdicts: {min(waits):.2f} to {max(waits):.2f} s")


def release():
    """The checks that the release had, on twelve entries, with two workers."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    Path("released").mkdir()
    subprocess.run(["tar", "-x", "-C", "released"], input=archive.stdout, check=True)
    command = [*RUN, "-k", " or ".join(f"nn_{name}_" for name in COMPARED), "-n", "2"]
    before = wall_seconds([*command, "--json", "before.json"], PYTHONPATH=str(Path("released").resolve()))
    checks = {result.check for result in gradspec.Report.load("before.json").results}
    after = wall_seconds([*command, "--check", ",".join(checks)])
    print(f"{RELEASE}: {before:.0f} s; now: {after:.0f} s; {after / before:.2f}x")


ENCODER = """
import torch, gradspec
init = gradspec.FunctionInput({width}, 4, 4 * {width}, batch_first=True)
inputs = gradspec.randn(2, {length}, {width})
entry = gradspec.ModuleInfo(torch.nn.TransformerEncoderLayer, init=init, inputs=inputs, lenient=True)
"""
AS_TESTS = "gradspec.instantiate_device_type_tests(gradspec.suite(entry), globals())"


def interfaces():
    """The eager checks of one entry through each interface, each in a new process and on one thread."""
    checks = ",".join(EAGER)
    from_python = f"import gradspec, encoder; assert gradspec.run(encoder.entry, checks={EAGER}, devices='cpu').ok"
    pytest = [sys.executable, "-m", "pytest", "test_encoder.py"]
    commands = {
        "the command": [*RUN, "encoder.py", "--check", checks, "--device", "cpu", "-n", "1"],
        "pytest": [*pytest, "--gradspec-check", checks, "--gradspec-device", "cpu"],
        "Python": [sys.executable, "-c", from_python],
    }
    print(f"import torch: {min(wall_seconds([sys.executable, '-c', 'import torch']) for _ in range(3)):.1f} s")
    for width, length in ((16, 5), (384, 64)):
        source = ENCODER.format(width=width, length=length)
        Path("encoder.py").write_text(source)
        Path("test_encoder.py").write_text(source + AS_TESTS)
        for name, command in commands.items():
            seconds = min(wall_seconds(command, OMP_NUM_THREADS="1") for _ in range(2))
            print(f"width {width}, through {name}: {seconds:.1f} s")


class ManyParameters(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(8) for _ in range(count))

    def forward(self, x):
        return (x * torch.stack(list(self.terms))).sin().sum(0)


class ManyOutputs(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, 8))

    def forward(self, x):
        return (x * self.weight).sin().unbind()


class ManyLayers(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def vanishing_gradients(count):
    """Finite differences cannot resolve the first layers of a deep one, so `grad` ends as inconclusive."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)))


def growth():
    def seconds_for(maker, count):
        entry = gradspec.ModuleInfo(maker, init=count, inputs=gradspec.randn(8), dtypes=["float32", "float64"])
        return cpu_seconds(lambda: gradspec.run(entry, checks=EAGER, devices="cpu"))

    for maker, count in ((ManyParameters, 30), (ManyOutputs, 30), (ManyLayers, 4), (vanishing_gradients, 4)):
        small = seconds_for(maker, count)
        large = seconds_for(maker, 10 * count)
        print(f"{maker.__name__}: {count} take {small:.2f} s, {10 * count} take {large:.2f} s; {large / small:.1f}x")


def twin():
    """Beside a replay of the forward and backward passes that the check makes."""
    passes = []

    def recording(function):
        def call(x):
            output = function(x)  # It raises at the sizes that it does not take.
            passes.append((function, x.detach().clone().requires_grad_(torch.is_grad_enabled())))
            return output

        return call

    def replay():
        for function, x in passes:
            output = function(x)
            if x.requires_grad:
                torch.autograd.grad(output, x, x)

    def norm(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    def plain_norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    weight = torch.randn(1024, 1024) / 32

    def gate(x):
        return nn.functional.silu(x @ weight)

    def plain_gate(x):
        projected = x @ weight.to(x.dtype)
        return projected * projected.sigmoid()

    def check(kernel, plain, width):
        options = {"inputs": gradspec.randn(64, width), "dtypes": "float32", "batch_dim": 0}
        assert gradspec.run(gradspec.FunctionInfo(kernel, twin=plain, **options), checks="twin", devices="cpu").ok

    for kernel, plain, width in ((norm, plain_norm, 64), (norm, plain_norm, 4096), (gate, plain_gate, 1024)):
        passes.clear()
        check(recording(kernel), recording(plain), width)
        bare = cpu_seconds(replay)
        whole = cpu_seconds(functools.partial(check, kernel, plain, width))
        print(f"{kernel.__name__} of width {width}: {len(passes)} passes {bare:.3f} s, twin {whole:.3f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (start, watch, release, interfaces, growth, twin)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for name in sys.argv[1:] or parts:
            parts[name]()
