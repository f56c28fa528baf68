import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import gradspec

ROOT = Path(__file__).parents[1]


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


def expect(status, module_cls, check, *phrases, **options):
    """The last case, which is eval mode where both run, has this status, and its message holds the phrases."""
    result = results(module_cls, check, **options)[-1]
    assert result.status == status, result.message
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
