"""On the real torch_xla runtime. The faults named here are those of torch_xla 2.9.0."""

import re

import pytest
import torch
from helpers import (
    ROOT,
    WRONG_INPUT_GRADIENT,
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
    python,
    results,
    write,
)
from torch import nn

import gradspec
from gradspec import FunctionInput, randint, randn

pytestmark = pytest.mark.xla
XLA = {"device": "xla"}


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2))


def test_a_sound_network_passes_every_check():
    found = results(network, ["forward", "grad", "gradgrad", "device", "spmd"], batch_dim=0, **XLA)
    assert [(result.check, result.status) for result in found if result.status != "passed"] == []
    assert len(found) == 8


def tied():
    module = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    module[1].weight = module[0].weight
    return module


OF_ELU = WRONG_INPUT_GRADIENT | {"operator": "aten.elu_backward.default"}
OF_BATCH_NORM = {"kind": "wrong_value", "tensor": "buffer 'running_var'", "operator": "aten.native_batch_norm.default"}
IN_BACKWARD = {"kind": "exception", "operator": "aten.native_batch_norm_backward.default"}


@pytest.mark.parametrize(
    ("module_cls", "options", "facts"),
    [
        (nn.ELU, {}, OF_ELU),
        (nn.CELU, {}, OF_ELU),
        (nn.SELU, {}, OF_ELU),
        (nn.BatchNorm1d, {"init": 5}, OF_BATCH_NORM),
        (nn.InstanceNorm1d, {"init": FunctionInput(3, track_running_stats=True)}, OF_BATCH_NORM),
        (nn.BatchNorm1d, {"init": 5}, IN_BACKWARD),
        (nn.Softmax, {"init": 0, "inputs": randn()}, {"kind": "exception", "operator": "aten._softmax.default"}),
        (tied, {"inputs": randint(3, high=4)}, {"kind": "broken_contract", "tensor": "0.weight"}),
        (lambda: nn.Sequential(nn.Tanh(), nn.ELU()), {"name": "Wrapped"}, {"submodule": "1", "culprit": "nn_ELU"}),
    ],
)
def test_parity_reports_the_real_faults(module_cls, options, facts):
    found = results(module_cls, "device_parity", **options, **XLA)
    assert_facts(found[-1 if facts is IN_BACKWARD else 0], status="failed", **facts)


def test_a_lazy_module_is_also_moved_before_its_first_call():
    fails(nn.LazyLinear, "device_parity", "before its first call", init=2, kind="exception", **XLA)


@pytest.mark.parametrize("check", ["grad", "gradgrad", "replicas", "spmd", "bounded_shapes"])
def test_each_check_fails_on_xlas_elu(check):
    fails(nn.ELU, check, batch_dim=0, **XLA, **WRONG_INPUT_GRADIENT)


def test_finite_differences_need_no_compilation_each():
    from gradspec._backends.registry import device_named

    passes(nn.Tanh, "forward", **XLA)
    before = device_named("xla").compile_count()
    fails(
        Apply, "grad", init=custom(torch.sinh, lambda g, x: g * x.cos()), inputs=randn(7, 3), **XLA, **WRONG_X_GRADIENT
    )
    assert device_named("xla").compile_count() - before <= 6


def test_random_modules_are_compared_on_the_cpus_draws():
    in_training, _ = results(nn.Dropout, "device_parity", **XLA)
    assert in_training.status == "passed" and "replayed" in in_training.message
    fails(
        lambda: nn.Sequential(nn.Dropout(0.1), nn.ELU()), "device_parity", name="Random", **XLA, **WRONG_INPUT_GRADIENT
    )


def test_bfloat16_rounding_passes():
    passes(network, "device_parity", dtypes=torch.bfloat16, **XLA)


def test_fallbacks_are_listed_and_fail_where_forbidden():
    passes(Apply, "device_parity", "aten::lgamma", init=torch.lgamma, supports_compile=False, **XLA)
    fails(Apply, "device_parity", init=torch.lgamma, allow_cpu_fallback=False, kind="broken_claim", **XLA)


def test_the_openxla_back_end_is_compared_too():
    def differs_when_compiled(x):
        return x * (2 + torch.compiler.is_compiling())

    fails(Apply, "device_parity", "openxla", init=differs_when_compiled, **XLA, **WRONG_OUTPUT)


def test_the_helper_for_plain_functions():
    gradspec.assert_device_parity(torch.mm, (torch.randn(2, 3), torch.randn(3, 2)))
    with pytest.raises(AssertionError) as raised:
        gradspec.assert_device_parity(nn.functional.elu, -torch.rand(3))
    assert_facts(raised.value, kind="wrong_gradient")


class Grows(nn.Module):
    length = 0

    def forward(self, x):
        self.length += 1
        return x.repeat(self.length, 1).sum(0)


def test_compile_once_names_the_step_and_the_cause_each_time():
    for _ in range(2):  # The second time, every graph of the first is in XLA's cache.
        result = fails(Grows, "compile_once", "step 4", "length", kind="recompilation", **XLA)
        assert_facts(result, operator="aten.repeat.default", source=line_of(Grows.forward, 2))
    result = fails(Apply, "compile_once", "aten::nonzero", init=lambda x: x[x > 0].sum(), inputs=randn(9, 9), **XLA)
    assert_facts(result, kind="recompilation", operator="aten.index.Tensor")
    passes(nn.Dropout, "compile_once", **XLA)


def test_bounded_shapes_fails_with_the_feature_off(monkeypatch):
    monkeypatch.setenv("XLA_EXPERIMENTAL", "")
    fails(network, "bounded_shapes", batch_dim=0, kind="recompilation", **XLA)


def test_bounded_shapes_declines_what_xla_refuses():
    expect("unsupported", nn.LayerNorm, "bounded_shapes", init=5, batch_dim=0, kind="refusal", **XLA)


def test_a_crash_in_a_helper_process_is_an_error():
    def aborts(x):
        import os

        return os.abort() if x.is_xla else x

    expect("error", Apply, "replicas", init=aborts, kind="crash", **XLA)
    passes(nn.Tanh, "replicas", **XLA)


def test_cpu_verdicts_do_not_depend_on_xla_or_on_order():
    code = """
import torch, gradspec
def verdicts(device):
    entry = gradspec.ModuleInfo(torch.nn.GRU, init=(2, 2), inputs=gradspec.randn(2, 1, 2), dtypes="float32")
    return gradspec.run(entry, checks=["forward", "grad"], devices=device).results
before = verdicts("cpu")
import torch_xla
assert [result.status for result in verdicts("xla")] == ["passed"] * 2
assert verdicts("cpu") == before and [result.status for result in before] == ["passed"] * 2
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


def test_the_readiness_example(folder):
    cli("run", ROOT / "examples/xla_readiness.py", "--device", "xla", "-n", "0", "--json", "r.json")
    assert [result.status for result in gradspec.Report.load("r.json").results] == ["passed"] * 7


def test_linear_passes_and_elu_is_reported_under_every_runner(folder):
    write(
        "test_two.py",
        """
        import gradspec
        from torch import nn
        entries = [
            gradspec.ModuleInfo(nn.Linear, init=(3, 2), inputs=gradspec.randn(4, 3)),
            gradspec.ModuleInfo(nn.ELU, inputs=gradspec.randn(4, 3)),
        ]
        gradspec.instantiate_device_type_tests(gradspec.suite(entries), globals())
        """,
    )
    for runner in (["pytest"], ["unittest"], ["gradspec", "run", "test_two.py", "-n", "0"]):
        done = python("-m", *runner, GRADSPEC_CHECK="forward,device_parity", GRADSPEC_DTYPE="float32")
        reported = set(re.findall(r"FAILED (\w+)  (\w+)", done.stdout + done.stderr))
        assert done.returncode == 1 and reported == {("device_parity", "nn_ELU")}


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean()[None]])
        return x.sin()


def test_a_buffer_that_grows_for_ever_is_no_coincidence():
    fails(Accumulates, "compile_once", "call: seen", kind="recompilation", operator="aten.cat.default", **XLA)


def test_a_mask_varies_between_steps():
    class Selects(nn.Module):
        def forward(self, x, mask):
            return x[mask].sum()

    fails(Selects, "compile_once", inputs=(randn(6, 6), gradspec.randmask(6, 6)), device="xla", kind="recompilation")


@pytest.mark.parametrize(("factor", "status"), [(2, "passed"), (3, "failed")])
def test_a_device_without_second_order_is_compared_at_first(factor, status):
    class Refuses(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: factor * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: factor * g))

    expect(status, Apply, "device_parity", init=lambda x: 2 * x if x.is_cpu else Refuses.apply(x), device="xla")


def test_frozen_parameters_are_tried_on_the_device():
    wrong_when_frozen = (lambda x, w: x * w * (1 if x.is_cpu or w.requires_grad else 2), 5)
    fails(Apply, "device_parity", "frozen", init=wrong_when_frozen, device="xla", **WRONG_OUTPUT)
