"""`twin` varies the sizes and the scales of the inputs."""

import pytest
import torch
from helpers import kernel_status, run_kernel

from gradspec import randn


def wrong_from(size, axis):
    return lambda x: x.exp() * (1 + (x.shape[axis] >= size))


@pytest.mark.parametrize("size", [20, 1025, 4097])
def test_the_twin_says_which_axes_vary_and_sizes_pass_the_limits_of_blocks(size):
    (result,) = run_kernel(wrong_from(size, 1), twin=torch.exp).results
    assert f"shows it: {size}, along axis 1" in result.message


def test_a_refused_size_is_a_fault_only_along_a_declared_axis():
    def in_eights(x):
        return x.unflatten(1, (-1, 8)).exp().flatten(1)

    assert kernel_status(in_eights, twin=torch.exp) == "passed"
    assert kernel_status(in_eights, twin=torch.exp, dynamic_axes={"x": 1}) == "failed"


def test_an_axis_that_a_number_describes_is_not_varied():
    assert (
        kernel_status(lambda x, width: x.sum(1) / width, twin=lambda x, width: x.mean(1), inputs=(randn(3, 16), 16))
        == "passed"
    )


def test_rows_of_an_input_without_a_gradient_do_not_repeat():
    def largest_of_the_first_rows(x, table):
        return x * table[:32].amax(0)

    inputs = (randn(4), torch.randn(8, 4))
    assert kernel_status(largest_of_the_first_rows, twin=lambda x, table: x * table.amax(0), inputs=inputs) == "failed"


def test_an_input_without_a_gradient_is_scaled():
    inputs = (randn(3), randn(3, 9, requires_grad=False))
    plain = {"twin": lambda x, logits: x * logits.logsumexp(1), "inputs": inputs}
    assert kernel_status(lambda x, logits: x * logits.exp().sum(1).log(), **plain) == "failed"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_small_inputs_may_keep_the_rounding_of_the_sample(dtype):
    def by_exp(x, floor=0.0):
        wide = x.float()
        return torch.where(wide.abs() < floor, 0, 1 - 2 / ((2 * wide).exp() + 1)).to(x.dtype)

    options = {"twin": torch.tanh, "dtypes": dtype, "differentiable": False}
    assert kernel_status(by_exp, **options) == "passed"
    assert kernel_status(lambda x: by_exp(x, floor=1e-3), **options) == "failed"


def test_the_path_without_gradients_is_swept():
    assert (
        kernel_status(lambda x: x.exp() if torch.is_grad_enabled() else wrong_from(40, 0)(x), twin=torch.exp)
        == "failed"
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_indices_are_judged_at_every_size_but_not_at_ties(dtype):
    options = {"twin": lambda x: x.argmax(1), "dtypes": dtype}
    assert kernel_status(lambda x: x.shape[1] - 1 - x.flip(1).argmax(1), **options) == "passed"
    assert kernel_status(lambda x: x.argmax(1) % 32, **options) == "failed"


def test_a_compiled_kernel_stays_compiled_through_the_sweep():
    def backend(graph, inputs):
        return graph if len(inputs[0]) < 33 else lambda x: [2 * each for each in graph(x)]

    kernel = torch.compile(lambda x: x.exp(), backend=backend, dynamic=False)
    assert kernel_status(kernel, twin=torch.exp, batch_dim=0) == "failed"
