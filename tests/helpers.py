import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import gradspec
from gradspec import FunctionInfo, randn

ROOT = Path(__file__).parents[1]
WRONG_OUTPUT = {"kind": "wrong_value", "tensor": "output"}
WRONG_X_GRADIENT = {"kind": "wrong_gradient", "tensor": "gradient of input 'x'"}
WRONG_INPUT_GRADIENT = {"kind": "wrong_gradient", "tensor": "gradient of input 'input'"}


class Apply(nn.Module):
    """A module made of a function, with a random weight for each shape."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.parameters())


def custom(forward, backward):
    """An autograd Function from `forward(*inputs)` and `backward(cotangent, *inputs)`."""

    class Handwritten(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, cotangent):
            return backward(cotangent, *ctx.saved_tensors)

    return Handwritten.apply


def results(module_cls, check, *, device="cpu", seed=0, **options):
    if not options.keys() & {"samples", "module_inputs_func"}:
        options.setdefault("inputs", randn(3, 5))
    options.setdefault("dtypes", torch.float32)
    return gradspec.run([gradspec.ModuleInfo(module_cls, **options)], checks=check, devices=device, seed=seed).results


def wrong_gradient_of(parameter):
    return {"kind": "wrong_gradient", "tensor": f"gradient of parameter {parameter!r}"}


def line_of(function, below=0):
    """A line of the function, as a `source`."""
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + below}"


def _in_place(field, default=""):
    return lambda result: getattr(result.place, field, default)


def _last_exception(result):
    names = re.findall(r"^(?:\w+\.)*(\w+): ", result.traceback, re.MULTILINE)
    return names[-1] if names else ""


#: How each fact is read from a result or a CheckFailed.
FACTS = {
    "status": lambda result: result.status,
    "kind": lambda result: result.kind,
    "tensor": lambda result: result.tensor.removeprefix("the "),
    "suggestion": lambda result: result.suggestion,
    "element": _in_place("element", None),
    "submodule": _in_place("submodule"),
    "culprit": _in_place("culprit"),
    "operator": lambda result: _in_place("operator")(result).partition("(")[0],  # Without its arguments.
    "source": lambda result: _in_place("source")(result).partition(", in ")[0],  # Without the function's name.
    "raised": _last_exception,
}


def assert_facts(result, **facts):
    """The keywords are those of FACTS."""
    found = {name: FACTS[name](result) for name in facts}
    assert found == facts, f"{found} are not {facts}:\n{getattr(result, 'message', result)}"


def expect(status, module_cls, check, *phrases, **options):
    """The last case, which is eval mode where both run, has this status and the FACTS among the options.

    Its message holds the phrases. Give one only for what no fact can tell; wording belongs in test_messages.py.
    """
    facts = {name: options.pop(name) for name in FACTS if name in options}
    result = results(module_cls, check, **options)[-1]
    assert result.status == status, result.message
    assert_facts(result, **facts)
    for phrase in phrases:
        assert phrase in result.message, result.message
    return result


def passes(module_cls, check, *phrases, **options):
    return expect("passed", module_cls, check, *phrases, **options)


def fails(module_cls, check, *phrases, **options):
    return expect("failed", module_cls, check, *phrases, **options)


def write(path, text):
    Path(path).write_text(textwrap.dedent(text))
    return str(path)


def clean_environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GRADSPEC_"))} | more


def python(*words, cwd=None, **variables):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=clean_environment(**variables), timeout=500
    )


def cli(*words, **how):
    return python("-m", "gradspec", *words, **how)


#: Identities whose gradients are wrong by a factor.
doubling = custom(torch.clone, lambda g, x: 2 * g)
tripling = custom(torch.clone, lambda g, x: 3 * g)


def narrow_sine(factors, refuses_forward=True):
    """Return a sine whose backward supports the dtypes in `factors`, and is off by their values."""

    def forward(x):
        if refuses_forward and x.dtype not in factors:
            raise TypeError("no such kernel")
        return x.sin()

    return custom(forward, lambda g, x: factors[g.dtype] * g * x.cos())


EAGER_GROUPS = ["values", "gradients", "contract", "kernels", "laws"]


def not_ok(found):
    """Return the results that would fail a run."""
    return [result for result in found if not result.ok]


def statuses(found, check):
    """Return the statuses of one check among the results."""
    return {result.status for result in found if result.check == check}


class Cache:
    def __init__(self, states):
        self.window = states[:, :2]
        self.length = states.shape[1]


class LeftPadded(nn.Module):
    """A padded position attends to everything, the future too."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(3, 3)

    def attend(self, x, states, real):
        visible = x.new_ones(x.shape[1], states.shape[1]).tril(states.shape[1] - x.shape[1]).bool() & real[:, None]
        penalty = x.new_zeros(()).where(visible, torch.finfo(x.dtype).min)
        return (self.query(x) @ states.mT + penalty).softmax(-1) @ states

    def forward(self, x, real):
        return self.attend(x, x, real), Cache(x.sin())

    def step(self, past, x, real):
        past = (x, real) if past is None else (torch.cat([past[0], x], 1), torch.cat([past[1], real], 1))
        return self.attend(x, *past), past


LEFT_PADDED = {"inputs": (randn(2, 6, 3), torch.arange(6) >= torch.tensor([[3], [0]])), "batch_dim": 0}


KERNEL_GROUPS = ["values", "gradients", "contract", "kernels"]


def run_kernel(function, checks="twin", **options):
    """Run checks on a function, and return the report."""
    options = {"name": "kernel", "inputs": randn(3, 16), "dtypes": "float32"} | options
    return gradspec.run(FunctionInfo(function, **options), checks=checks, devices="cpu")


def kernel_status(function, checks="twin", **options):
    """Return the status of a function's only case."""
    (result,) = run_kernel(function, checks, **options).results
    return result.status
