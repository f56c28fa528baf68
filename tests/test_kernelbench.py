"""The example that checks a KernelBench solution."""

import pytest
from helpers import ROOT, python, write

pytestmark = pytest.mark.slow

PROBLEM = """
import torch

Model = torch.nn.Linear
get_init_inputs = lambda: [16, 8]
get_inputs = lambda: [torch.randn(32, 16)]
"""


SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(outputs, width))
        self.b = torch.nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return {}
"""


@pytest.mark.parametrize(("output", "status"), [("x @ self.w.T + self.b", 0), ("x @ self.w.T", 1)])
def test_the_kernelbench_example(folder, output, status):
    write("problem.py", PROBLEM)
    write("solution.py", SOLUTION.format(output))
    done = python(ROOT / "examples/kernelbench.py", "problem.py", "solution.py")
    assert (done.returncode, "FAILED twin" in done.stdout) == (status, bool(status))
