"""Kernels that have no backward."""

import pytest
import torch
from helpers import (
    KERNEL_GROUPS,
    kernel_status,
    run_kernel,
)


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.exp())


@pytest.mark.parametrize("kernel", [ForwardOnly.apply, lambda x: x.detach().exp()], ids=["raises", "has no graph"])
def test_a_kernel_with_no_backward_is_one_finding_until_it_says_so(kernel):
    (finding,) = run_kernel(kernel, KERNEL_GROUPS, twin=torch.exp).findings
    assert {each.suggestion for each in finding.results} == {"differentiable=False"}
    report = run_kernel(
        kernel, [*KERNEL_GROUPS, "compile", "export"], twin=torch.exp, differentiable=False, batch_dim=0
    )
    assert report.ok
    assert {"twin", "noncontiguous", "batch_independence"} <= {e.check for e in report.results if e.status == "passed"}
    assert kernel_status(kernel, twin=torch.expm1, differentiable=False) == "failed"


@pytest.mark.parametrize(("factor", "expected"), [(2, "passed"), (3, "failed"), (1, "failed")])
def test_a_result_that_is_left_in_an_argument_is_judged(factor, expected):
    def scaling(by):
        return lambda x: x.mul_(by).size(0) * 0

    assert kernel_status(scaling(factor), twin=scaling(2), differentiable=False, inplace=True) == expected
