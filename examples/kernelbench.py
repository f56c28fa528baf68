"""Judges a solution of a KernelBench problem: python kernelbench.py PROBLEM.py SOLUTION.py

The problem defines `Model`, `get_inputs` and `get_init_inputs`, and the solution `ModelNew`.
"""

import runpy
import sys

import torch

import gradspec

problem = runpy.run_path(sys.argv[1])
solution = runpy.run_path(sys.argv[2])
init = tuple(problem["get_init_inputs"]())
names = list(problem["Model"](*init).state_dict())


def by_position(state):
    """A solution may rename the weights, but makes them in the problem's order."""
    return dict(zip(names, state.values(), strict=True))


entry = gradspec.ModuleInfo(
    solution["ModelNew"],
    init=init,
    inputs=tuple(problem["get_inputs"]()),
    twin=gradspec.Twin(problem["Model"], weights=by_position),
    dtypes="float32",
    differentiable=False,
)
report = gradspec.run(entry, checks="kernels", devices="cuda" if torch.cuda.is_available() else "cpu", require="twin")
print(report)
sys.exit(not report.ok)
