import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    Apply,
    assert_facts,
    cli,
    custom,
    expect,
    fails,
    line_of,
    passes,
    results,
)
from torch import nn

import gradspec
from gradspec import FunctionInfo, Report, Twin, UsageError, rand, randn


def verdicts(function, check, **options):
    options.setdefault("dtypes", "float32")
    return gradspec.run(FunctionInfo(function, **options), checks=check, devices="cpu").results


def against(twin, function, **options):
    options.setdefault("inputs", randn(4, 300))
    (result,) = verdicts(function, "twin", twin=twin, **options)
    return result


def row_sums(x):
    return x.sum(-1)


def running_sum(x):
    total = torch.zeros_like(x[:, 0])
    for column in x.unbind(-1):
        total = total + column
    return total


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: x.float().flip(-1).view(4, 30, 10).sum(-1).sum(-1).to(x.dtype),
        lambda x: x.double().sum(-1).to(x.dtype),
    ],
    ids=["another order", "more accurate"],
)
def test_rounding_is_no_fault(kernel, dtype):
    assert against(row_sums, kernel, dtypes=dtype).status == "passed"


def test_a_sum_kept_in_bfloat16_fails():
    assert_facts(against(row_sums, running_sum, dtypes="bfloat16"), status="failed", **WRONG_OUTPUT)


def test_half_precision_inside_a_float32_kernel_fails():
    assert_facts(against(row_sums, lambda x: x.half().float().sum(-1)), status="failed", **WRONG_OUTPUT)


def test_a_fault_is_shown_at_its_smallest_size():
    def whole_blocks_only(x):
        kept = max(8, len(x) // 8 * 8)
        return torch.cat([x[:kept].tanh(), 0 * x[kept:]])

    result = against(torch.tanh, whole_blocks_only, inputs=randn(8, 6), batch_dim=0)
    assert_facts(result, status="failed", **WRONG_OUTPUT)
    assert result.error_map.shape == (9, 6)
    assert [int(row) > 0 for row in result.error_map.rows] == [False] * 8 + [True]


def test_large_inputs_are_tried_unless_the_sample_has_a_range():
    def softplus(x):
        return x.exp().log1p()

    assert_facts(against(F.softplus, softplus), status="failed", kind="not_finite", tensor="output")
    assert against(F.softplus, softplus, inputs=rand(4, 6, low=-3, high=3)).status == "passed"


def test_a_result_must_survive_the_next_call():
    workspace = torch.empty(4, 300)
    result = against(torch.neg, custom(lambda x: torch.neg(x, out=workspace).view_as(x), lambda g, x: -g))
    assert_facts(result, status="failed", kind="broken_contract", tensor="output")


def test_the_error_map_of_a_large_tensor_is_downsampled():
    result = against(torch.tanh, lambda x: x.tanh() * (torch.arange(700) < 650), inputs=randn(300, 700))
    assert result.status == "failed"
    assert result.error_map and len(str(result.error_map)) < 100_000


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * self.weight


class Offset(nn.Module):
    """It stores the weight less one, as Gemma's norms do."""

    def __init__(self, width):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * (1 + self.offset)


def test_weights_and_their_gradients_go_through_a_mapping():
    passes(Offset, "twin", init=5, twin=Twin(Scale, lambda state: {"weight": state["offset"] + 1}))
    fails(Offset, "twin", init=5, twin=Twin(Scale, lambda state: {"weight": 2 * state["offset"] + 1}), **WRONG_OUTPUT)


def test_weights_that_do_not_fit_are_a_bad_entry_with_the_keys_named():
    expect("error", Offset, "twin", "'offset'", "'weight'", init=5, twin=Scale, kind="bad_entry")


def test_a_backward_that_assumes_the_initial_weight_fails():
    class Forgetful(Scale):
        def forward(self, x):
            return custom(torch.mul, lambda g, x, w: (g, (g * x).sum(0)))(x, self.weight)

    fails(Forgetful, "twin", init=5, twin=Scale, **WRONG_X_GRADIENT)


def test_buffers_are_compared():
    result, _ = results(lambda n: nn.BatchNorm1d(n, momentum=0.2), "twin", init=5, twin=nn.BatchNorm1d)
    assert result.kind == "wrong_value"
    assert result.tensor in ("buffer 'running_mean'", "buffer 'running_var'")


def test_check_module_takes_an_instance_as_the_twin():
    gradspec.check_module(Scale(3), torch.randn(2, 3), twin=Scale(3), checks="twin", devices="cpu")


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_grad_is_carried_over_from_the_twin_to_a_kernel_without_float64(factor, status):
    def only_half(x):
        assert x.dtype == torch.float16
        return x.sin()

    kernel = custom(only_half, lambda g, x: factor * g * x.cos())
    (result,) = verdicts(kernel, "grad", inputs=randn(4, 6), twin=torch.sin, dtypes="float16")
    assert result.status == status, result.message


def test_memory_that_nothing_writes_is_traced_to_its_line():
    def padded(x):
        out = torch.empty(4, 5)
        out[:3] = x
        return out * (torch.arange(4) < 3)[:, None]

    result = fails(lambda: Apply(padded), "uninitialized", source=line_of(padded, 1), **WRONG_OUTPUT)
    assert result.place.element[0] == 3


def test_memory_left_unwritten_in_backward_fails_and_written_memory_passes():
    def backward(rows):
        def gradient(cotangent, x):
            out = torch.empty_like(x)
            out[:rows] = cotangent[:rows]
            return out

        return lambda: Apply(custom(torch.clone, gradient))

    fails(backward(2), "uninitialized", source=line_of(backward, 2), **WRONG_X_GRADIENT)
    passes(backward(3), "uninitialized")


def operator(name, kernel, fake):
    def typed(x: torch.Tensor) -> torch.Tensor:
        return kernel(x)

    made = torch.library.custom_op(f"gradspec_tests::{name}", typed, mutates_args=())
    made.register_fake(fake)
    made.register_autograd(lambda ctx, cotangent: 2 * cotangent)
    return made


def contiguous_like(x):
    return x.new_empty(x.shape)


@pytest.mark.parametrize(
    ("name", "kernel", "fake", "phrase"),
    [
        ("writes", lambda x: x.mul_(2).clone(), torch.empty_like, "its schema"),
        ("wrong_shape", lambda x: 2 * x, lambda x: x.new_empty(len(x)), "its fake"),
        ("wrong_dtype", lambda x: 2 * x, lambda x: torch.empty_like(x).double(), "its fake"),
        ("wrong_strides", lambda x: 2 * x, contiguous_like, "transposed"),
    ],
)
def test_an_operator_that_breaks_its_registration_is_named(name, kernel, fake, phrase):
    (result,) = verdicts(operator(name, kernel, fake), "custom_ops", inputs=randn(3, 5))
    assert_facts(result, status="failed", kind="broken_contract", operator=f"gradspec_tests::{name}")
    assert phrase in result.message


def test_an_operator_that_returns_an_alias_is_named():
    aliases = operator("aliases", lambda x: x.view_as(x), torch.empty_like)
    fails(Apply, "custom_ops", "gradspec_tests::aliases", init=aliases, kind="exception")


def test_a_sound_operator_passes_and_one_that_backward_calls_is_found():
    sound = operator("sound", lambda x: (2 * x).contiguous(), contiguous_like)
    passes(lambda: Apply(sound), "custom_ops", "gradspec_tests::sound")
    hidden = operator("in_backward", lambda x: 2 * x, lambda x: x.new_empty(1))
    calling = custom(lambda x: 2 * x, lambda g, x: hidden(g))
    fails(Apply, "custom_ops", init=calling, kind="broken_contract", operator="gradspec_tests::in_backward")


def test_every_form_of_a_call_of_an_operator_is_judged():
    late = operator("late", lambda x: 2 * x, lambda x: x.new_empty(1) if len(x) == 1 else torch.empty_like(x))

    def shrinking(x):
        return [late(x[:rows]) for rows in (5, 4, 3, 2, 1)]

    fails(Apply, "custom_ops", init=shrinking, inputs=randn(5, 2), operator="gradspec_tests::late")


def test_a_function_keeps_its_name_and_those_of_its_arguments():
    def blend(first, second):
        return first + second.detach()

    (result,) = verdicts(blend, "grad", inputs=(randn(3), randn(3)))
    assert result.id == "test_grad_blend_cpu_float32[default]"
    assert_facts(result, kind="missing_gradient", tensor="gradient of input 'second'")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: FunctionInfo(nn.Tanh, inputs=randn(3)), "ModuleInfo"),
        (lambda: FunctionInfo(torch.tanh, inputs=randn(3), init=3), "init"),
        (lambda: FunctionInfo(torch.tanh, inputs=randn(3), twin=3), "twin"),
    ],
)
def test_a_bad_function_entry_says_why(make, named):
    with pytest.raises(UsageError, match=named):
        make()


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is not installed")
def test_the_triton_example_has_a_right_kernel_and_a_wrong_tail(folder):
    words = ["--check", "twin,uninitialized,grad", "--device", "cpu", "--json", "report.json"]
    assert cli("run", ROOT / "examples/triton_kernel.py", *words, TRITON_INTERPRET="1").returncode == 1
    results = Report.load("report.json").results
    assert {each.status for each in results if each.entry == "swiglu"} == {"passed"}
    wrong = [each for each in results if each.entry == "swiglu_without_tail" and each.check == "twin"]
    assert len(wrong) == 2
    assert all(each.status == "failed" and 9 in each.error_map.shape for each in wrong)


@pytest.mark.slow
def test_a_long_sum_may_be_taken_term_by_term():
    def in_order(x):
        return torch.from_numpy(x.float().numpy().cumsum(0)[-1])

    options = {"inputs": randn(50_000, 8), "twin": lambda x: x.sum(0), "dtypes": "float32", "differentiable": False}
    for kernel, status in ((in_order, "passed"), (lambda x: in_order(x.half()), "failed")):
        entry = gradspec.FunctionInfo(kernel, name="sum", **options)
        assert gradspec.run(entry, checks="twin", devices="cpu").results[0].status == status
