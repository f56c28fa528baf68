"""Kernels with no backward, in float8, compiled, at other sizes, and near the edges of their buffers."""

import faulty
import pytest
import torch
from helpers import ROOT, Apply, custom, expect, fails, passes, python, results, write
from torch import nn

import gradspec
from gradspec import FunctionInfo, Incremental, randn

EAGER = ["values", "gradients", "contract", "kernels"]


def run(function, checks="twin", **options):
    options = {"name": "kernel", "inputs": randn(3, 16), "dtypes": "float32"} | options
    return gradspec.run(FunctionInfo(function, **options), checks=checks, devices="cpu")


def status(function, checks="twin", **options):
    (result,) = run(function, checks, **options).results
    return result.status


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.exp())


@pytest.mark.parametrize("kernel", [ForwardOnly.apply, lambda x: x.detach().exp()], ids=["raises", "has no graph"])
def test_a_kernel_with_no_backward_is_one_finding_until_it_says_so(kernel):
    (finding,) = run(kernel, EAGER, twin=torch.exp).findings
    assert {each.suggestion for each in finding.results} == {"differentiable=False"}
    report = run(kernel, [*EAGER, "compile", "export"], twin=torch.exp, differentiable=False, batch_dim=0)
    assert report.ok
    assert {"twin", "noncontiguous", "batch_independence"} <= {e.check for e in report.results if e.status == "passed"}
    assert status(kernel, twin=torch.expm1, differentiable=False) == "failed"


@pytest.mark.parametrize(("factor", "expected"), [(2, "passed"), (3, "failed"), (1, "failed")])
def test_a_result_that_is_left_in_an_argument_is_judged(factor, expected):
    def scaling(by):
        return lambda x: x.mul_(by).size(0) * 0

    assert status(scaling(factor), twin=scaling(2), differentiable=False, inplace=True) == expected


def quantised(x, dtype=torch.float8_e4m3fn, headroom=1.0, work=None):
    x = x.to(work or x.dtype).tanh()
    scale = x.abs().amax(-1, keepdim=True) / 100
    return ((x / (headroom * scale)).round() if dtype == torch.int8 else x / (headroom * scale)).to(dtype), scale


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_quantised_outputs_are_held_to_the_twins_rounding(stored, dtype):
    options = {"twin": lambda x: quantised(x, stored), "differentiable": False, "dtypes": dtype}
    assert run(lambda x: quantised(x, stored, work=torch.float32), EAGER, **options).ok
    assert status(lambda x: quantised(x, stored, headroom=1.5), **options) == "failed"


def test_an_exact_tie_of_a_quantiser_may_go_either_way():
    def fake_quantised(x, rounded):
        scale = x.abs().amax(-1, keepdim=True) / 6.5
        return rounded(x / scale) * scale

    options = {"twin": lambda x: fake_quantised(x, torch.round), "differentiable": False}
    assert status(lambda x: fake_quantised(x, lambda y: (y + 0.5).floor()), **options) == "passed"
    assert status(lambda x: fake_quantised(x, torch.floor), **options) == "failed"


def test_float8_inputs_and_buffers_keep_their_dtype():
    class Dequantises(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(5, 2).to(torch.float8_e4m3fn))

        def forward(self, values, scale):
            assert values.dtype == self.weight.dtype == torch.float8_e4m3fn
            return (values.to(scale.dtype) * scale) @ self.weight.to(scale.dtype)

    inputs = (torch.randn(3, 5).to(torch.float8_e4m3fn), randn(3, 1))
    checks = ["values", "gradients", "noncontiguous", "pickle", "state_dict", "batch_independence", "twin"]
    found = results(Dequantises, checks, inputs=inputs, twin=Dequantises, batch_dim=0, dtypes=["float32", "float64"])
    assert {each.status for each in found} <= {"passed", "skipped"}


def test_a_buffer_of_torchs_quantised_dtypes_works():
    class Dequantises(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.quantize_per_tensor(torch.randn(5, 2), 0.1, 0, torch.qint8))

        def forward(self, x):
            return x @ self.weight.dequantize().to(x.dtype)

    found = results(Dequantises, ["values", "grad", "noncontiguous", "state_dict"])
    assert {each.status for each in found} <= {"passed", "skipped"}


def wrong_from(size, axis):
    return lambda x: x.exp() * (1 + (x.shape[axis] >= size))


@pytest.mark.parametrize("size", [20, 1025, 4097])
def test_the_twin_says_which_axes_vary_and_sizes_pass_the_limits_of_blocks(size):
    (result,) = run(wrong_from(size, 1), twin=torch.exp).results
    assert f"shows it: {size}, along axis 1" in result.message


def test_a_refused_size_is_a_fault_only_along_a_declared_axis():
    def in_eights(x):
        return x.unflatten(1, (-1, 8)).exp().flatten(1)

    assert status(in_eights, twin=torch.exp) == "passed"
    assert status(in_eights, twin=torch.exp, dynamic_axes={"x": 1}) == "failed"


def test_an_axis_that_a_number_describes_is_not_varied():
    assert (
        status(lambda x, width: x.sum(1) / width, twin=lambda x, width: x.mean(1), inputs=(randn(3, 16), 16))
        == "passed"
    )


def test_rows_of_an_input_without_a_gradient_do_not_repeat():
    def largest_of_the_first_rows(x, table):
        return x * table[:32].amax(0)

    inputs = (randn(4), torch.randn(8, 4))
    assert status(largest_of_the_first_rows, twin=lambda x, table: x * table.amax(0), inputs=inputs) == "failed"


def test_an_input_without_a_gradient_is_scaled():
    inputs = (randn(3), randn(3, 9, requires_grad=False))
    plain = {"twin": lambda x, logits: x * logits.logsumexp(1), "inputs": inputs}
    assert status(lambda x, logits: x * logits.exp().sum(1).log(), **plain) == "failed"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_small_inputs_may_keep_the_rounding_of_the_sample(dtype):
    def by_exp(x, floor=0.0):
        wide = x.float()
        return torch.where(wide.abs() < floor, 0, 1 - 2 / ((2 * wide).exp() + 1)).to(x.dtype)

    options = {"twin": torch.tanh, "dtypes": dtype, "differentiable": False}
    assert status(by_exp, **options) == "passed"
    assert status(lambda x: by_exp(x, floor=1e-3), **options) == "failed"


def test_the_path_without_gradients_is_swept():
    assert status(lambda x: x.exp() if torch.is_grad_enabled() else wrong_from(40, 0)(x), twin=torch.exp) == "failed"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_indices_are_judged_at_every_size_but_not_at_ties(dtype):
    options = {"twin": lambda x: x.argmax(1), "dtypes": dtype}
    assert status(lambda x: x.shape[1] - 1 - x.flip(1).argmax(1), **options) == "passed"
    assert status(lambda x: x.argmax(1) % 32, **options) == "failed"


def test_a_compiled_kernel_stays_compiled_through_the_sweep():
    def backend(graph, inputs):
        return graph if len(inputs[0]) < 33 else lambda x: [2 * each for each in graph(x)]

    kernel = torch.compile(lambda x: x.exp(), backend=backend, dynamic=False)
    assert status(kernel, twin=torch.exp, batch_dim=0) == "failed"


@pytest.mark.parametrize("check", ["twin", "training_loop"])
def test_a_result_that_is_cached_by_address_fails(check):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.known = {}

        def forward(self, x):
            if torch.is_grad_enabled():
                return x.tanh()
            return self.known.setdefault(x.data_ptr(), (x, x.tanh()))[1]

    fails(Remembers, check, "same tensors", twin=nn.Tanh)


@pytest.mark.parametrize(("stored", "expected"), [(torch.bfloat16, "failed"), (torch.float32, "passed")])
def test_a_cache_must_be_as_wide_as_forward(stored, expected):
    def step(module, total, x):
        sums = x.cumsum(0) + (0 if total is None else total.to(x.dtype))
        return sums, sums[-1].to(stored)

    expect(expected, Apply, "incremental", init=lambda x: x.cumsum(0), laws=Incremental(step, dim=0))


def test_a_forward_that_rounds_to_16_bits_may_cache_in_them():
    def step(module, past, x):
        rows = torch.cat([x.bfloat16()] if past is None else [past, x.bfloat16()])
        return rows.to(x.dtype).cumsum(0)[-len(x) :], rows

    passes(Apply, "incremental", init=lambda x: x.bfloat16().to(x.dtype).cumsum(0), laws=Incremental(step, dim=0))


def test_strides_and_new_memory_are_tried_in_16_bits():
    def dense_in_half(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2 if x.dtype == torch.float16 else x * 2

    def unwritten_in_half(x):
        return x + 0 * torch.empty_like(x) if x.dtype == torch.float16 else x + torch.empty_like(x).zero_()

    for check, function in (("noncontiguous", dense_in_half), ("uninitialized", unwritten_in_half)):
        found = run(function, check, dtypes=["float32", "float16"]).results
        assert [each.status for each in found] == ["passed", "failed"]


def past(tensor, distance):
    """The element that lies so far from the tensor's edge, or its own first one if the storage ends before."""
    at = tensor.numel() + distance - 1 if distance > 0 else distance
    is_stored = 0 <= tensor.storage_offset() + at < tensor.untyped_storage().nbytes() // tensor.element_size()
    return faulty.raw_memory(tensor, at, 1) if is_stored else torch.zeros(1)


def clearing(tensor, distance):
    past(tensor, distance).zero_()
    return tensor


@pytest.mark.parametrize(
    ("forward", "backward", "tensor"),
    [
        (lambda x, w: clearing(x, -2) * w, None, "input 'x'"),
        (lambda x, w: x * clearing(w, 300), None, "'weights.0'"),
        (torch.mul, lambda g, x, w: (clearing(g, 1) * w, (g * x).sum(0)), "a cotangent"),
        (lambda x, w: x * w + 0 * past(x, 1), None, "output"),
        (lambda x, w: torch.fmax(x * w, past(2 * x, 1) - 100), None, "output"),
    ],
)
def test_bounds(forward, backward, tensor):
    function = custom(forward, backward or (lambda g, x, w: (g * w, (g * x).sum(0))))
    fails(Apply, "bounds", init=(function, (5,)), tensor=tensor)


def test_bounds_passes_a_kernel_that_stays_inside_and_skips_plain_torch():
    def fills_in_two_parts(x):
        out = x.new_empty(x.shape)
        out[:2], out[2:] = x[:2].sin(), x[2:].cos()
        return out

    passes(Apply, "bounds", init=fills_in_two_parts)
    expect("skipped", nn.Tanh, "bounds")


def test_large_offsets():
    fails(Apply, "large_offsets", init=custom(faulty.with_narrow_offsets, lambda g, x: g), tensor="output")
    passes(nn.Linear, "large_offsets", init=(5, 2), inputs=randn(3, 4, 5))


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


def test_a_million_quantised_elements_all_lie_within_the_twins_rounding():
    def scaled(factor):
        return lambda x: (x * factor).to(torch.float8_e4m3fn)

    options = {"twin": scaled(3), "differentiable": False, "dtypes": "bfloat16", "inputs": gradspec.rand(2**20, high=1)}
    assert status(scaled(3.04), **options) == "passed"
    assert status(scaled(3.3), **options) == "failed"
