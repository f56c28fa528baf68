"""From Python 3.14, annotations may name what is imported only for type checking, without any quotes."""

import sys

import pytest
from commands import ending
from helpers import write

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="Python evaluates annotations at once")

LAYERS = """
import torch
from gradspec import FunctionInfo, FunctionInput, ModuleInfo, ModuleInput, randn

class Layer(torch.nn.Linear):
    def __init__(self, width: Width, device: Device = None, dtype: Dtype = None):
        super().__init__(width, width, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

def swish(x: Tensor) -> Tensor:
    return x * x.sigmoid()

def samples(info: Entry, device, dtype, requires_grad, training):
    return [ModuleInput(FunctionInput(3), FunctionInput(torch.randn(2, 3, dtype=dtype)))]

entries = [ModuleInfo(Layer, module_inputs_func=samples), FunctionInfo(swish, inputs=randn(3))]
example = Layer(3), (torch.randn(2, 3),)
"""


def test_annotations_that_cannot_be_evaluated_change_no_verdict(command):
    words = ["--check", "values,gradients,contract", "--device", "cpu"]
    status, found = ending(command, "run", write("layers.py", LAYERS), *words)
    assert (status, found.keys() - {"skipped"}) == (0, {"passed"})
    assert command("record", "layers.py", "-o", "recorded.py")[0] == 0
    assert command("run", "recorded.py", *words)[0] == 0
