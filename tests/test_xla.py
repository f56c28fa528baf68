"""On the real torch_xla runtime. The faults named here are those of torch_xla 2.9.0."""

import re

import pytest
import torch
from helpers import ROOT, Apply, cli, custom, expect, fails, passes, python, results, write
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


@pytest.mark.parametrize(
    ("module_cls", "phrase", "options"),
    [
        (nn.ELU, "gradient of input 'input' differs", {}),
        (nn.CELU, "gradient of input 'input' differs", {}),
        (nn.SELU, "gradient of input 'input' differs", {}),
        (nn.BatchNorm1d, "running_var", {"init": 5}),
        (nn.InstanceNorm1d, "running_var", {"init": FunctionInput(3, track_running_stats=True)}),
        (nn.BatchNorm1d, "backward raised", {"init": 5, "train_and_eval_differ": True}),
        (nn.Softmax, "forward raised", {"init": 0, "inputs": randn()}),
        (nn.LazyLinear, "before its first call", {"init": 2}),
        (tied, "'0.weight' and '1.weight' are one parameter", {"inputs": randint(3, high=4)}),
        (lambda: nn.Sequential(nn.Tanh(), nn.ELU()), "first wrong in submodule '1' (nn_ELU)", {"name": "Wrapped"}),
    ],
)
def test_parity_reports_the_real_faults(module_cls, phrase, options):
    fails(module_cls, "device_parity", phrase, **options, **XLA)


@pytest.mark.parametrize("check", ["grad", "gradgrad", "replicas", "spmd", "bounded_shapes"])
def test_each_check_fails_on_xlas_elu(check):
    fails(nn.ELU, check, "input", batch_dim=0, **XLA)


def test_finite_differences_need_no_compilation_each():
    from gradspec._backends.registry import device_named

    passes(nn.Tanh, "forward", **XLA)
    before = device_named("xla").compile_count()
    fails(Apply, "grad", init=custom(torch.sinh, lambda g, x: g * x.cos()), inputs=randn(7, 3), **XLA)
    assert device_named("xla").compile_count() - before <= 6


def test_random_modules_are_compared_on_the_cpus_draws():
    passes(nn.Dropout, "device_parity", "replayed", **XLA)
    fails(lambda: nn.Sequential(nn.Dropout(0.1), nn.ELU()), "device_parity", "gradient", name="Random", **XLA)


def test_bfloat16_rounding_passes():
    passes(network, "device_parity", dtypes=torch.bfloat16, **XLA)


def test_fallbacks_are_listed_and_fail_where_forbidden():
    passes(Apply, "device_parity", "aten::lgamma", init=torch.lgamma, supports_compile=False, **XLA)
    fails(Apply, "device_parity", "ran on the CPU", init=torch.lgamma, allow_cpu_fallback=False, **XLA)


def test_the_openxla_back_end_is_compared_too():
    fails(
        Apply, "device_parity", "compiled with openxla", init=lambda x: x * (2 + torch.compiler.is_compiling()), **XLA
    )


def test_the_helper_for_plain_functions():
    gradspec.assert_device_parity(torch.mm, (torch.randn(2, 3), torch.randn(3, 2)))
    with pytest.raises(AssertionError, match="gradient of input"):
        gradspec.assert_device_parity(nn.functional.elu, -torch.rand(3))


class Grows(nn.Module):
    length = 0

    def forward(self, x):
        self.length += 1
        return x.repeat(self.length, 1).sum(0)


def test_compile_once_names_the_step_and_the_cause_each_time():
    for _ in range(2):  # The second time, every graph of the first is in XLA's cache.
        fails(Grows, "compile_once", "step 4 of 10", "change with each call: length", **XLA)
    fails(Apply, "compile_once", "go to the CPU", init=lambda x: x[x > 0].sum(), inputs=randn(9, 9), **XLA)
    passes(nn.Dropout, "compile_once", **XLA)


def test_bounded_shapes_fails_with_the_feature_off(monkeypatch):
    monkeypatch.setenv("XLA_EXPERIMENTAL", "")
    fails(network, "bounded_shapes", "a new graph is compiled", batch_dim=0, **XLA)


def test_bounded_shapes_declines_what_xla_refuses():
    expect("unsupported", nn.LayerNorm, "bounded_shapes", "declined", init=5, batch_dim=0, **XLA)


def test_a_crash_in_a_helper_process_is_an_error():
    def aborts(x):
        import os

        os.abort()

    expect("error", Apply, "replicas", "crashed", init=aborts, **XLA)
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


def test_the_readiness_example():
    done = cli("run", ROOT / "examples/xla_readiness.py", "--device", "xla", "-n", "0")
    assert done.stdout.splitlines()[-1] == "7 passed"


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
    fails(Accumulates, "compile_once", "change their shape with each call: seen", device="xla")


def test_a_mask_varies_between_steps():
    class Selects(nn.Module):
        def forward(self, x, mask):
            return x[mask].sum()

    fails(Selects, "compile_once", inputs=(randn(6, 6), gradspec.randmask(6, 6)), device="xla")


@pytest.mark.parametrize(("factor", "status"), [(2, "passed"), (3, "failed")])
def test_a_device_without_second_order_is_compared_at_first(factor, status):
    class Refuses(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: factor * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: factor * g))

    expect(status, Apply, "device_parity", init=lambda x: 2 * x if x.is_cpu else Refuses.apply(x), device="xla")


def test_frozen_parameters_are_tried_on_the_device():
    wrong_when_frozen = (lambda x, w: x * w * (1 if x.is_cpu or w.requires_grad else 2), 5)
    fails(Apply, "device_parity", "with the parameters frozen", init=wrong_when_frozen, device="xla")
