import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import gradspec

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
        options.setdefault("inputs", gradspec.randn(3, 5))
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
