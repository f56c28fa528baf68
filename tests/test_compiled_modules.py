"""Modules that call `torch.compile` or `torch.cond` themselves."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, fails, not_ok, results, statuses

import gradspec
from gradspec import randn


@pytest.mark.slow
def test_torch_cond_is_checked():
    def branches(x, weight):
        return torch.cond(x[0, 0] > 0, lambda x: x * weight, lambda x: x + weight, (x,))

    found = results(Apply, ["grad", "forward_ad", "vmap", "noncontiguous"], init=(branches, (5,)))
    assert not not_ok(found)
    assert statuses(found, "grad") == statuses(found, "noncontiguous") == {"passed"}


def test_no_check_switches_off_a_modules_own_compilation():
    def off_by_one(graph, _inputs):
        return lambda *args: [each + 1 for each in graph(*args)]

    kernel = torch.compile(lambda x: x.exp(), backend=off_by_one, fullgraph=True, dynamic=False)
    entry = gradspec.FunctionInfo(kernel, name="exp", inputs=randn(3, 5), twin=torch.exp, dtypes="float32")
    report = gradspec.run(entry, checks=["gradients", "noncontiguous", "kernels"], devices="cpu")
    assert statuses(report.results, "twin") == {"failed"}
    assert kernel(torch.zeros(7)).tolist() == [2.0] * 7


def test_grad_proves_the_compiled_backward():
    def with_wrong_gradient(graph, _inputs):
        return lambda *args: [custom(torch.clone, lambda g, x: 2 * g)(each) for each in graph(*args)]

    fails(Apply, "grad", init=torch.compile(lambda x: F.silu(x), backend=with_wrong_gradient), kind="wrong_gradient")
