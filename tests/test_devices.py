import importlib.util
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    Apply,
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
from gradspec import Report, UsageError
from gradspec._backends.accelerators import Cuda
from gradspec._workers import limits

EXAMPLE = ROOT / "examples/lazy_backend"
needs_lazy = pytest.mark.skipif(
    importlib.util.find_spec("torch_xla") is not None, reason="lazy and xla exclude each other"
)


@needs_lazy
def test_a_second_device_runs_the_checks_with_its_own_expectations(folder):
    words = [EXAMPLE / "lazy_backend.py", "--device", "lazy", "--rules", EXAMPLE / "expectations.toml"]
    assert cli("run", *words, "--json", "r.json").returncode == 0
    results = Report.load("r.json").results
    assert {"forward", "grad", "gradgrad", "device_parity", "compile_once"} <= {
        each.check for each in results if each.status == "passed"
    }
    assert "xfailed" in {each.status for each in results}


@needs_lazy
def test_a_device_comes_from_an_entry_point_with_rules_of_its_own(folder):
    shutil.copy(EXAMPLE / "lazy_backend.py", folder)
    write(
        "packaged.py",
        """
        import gradspec, lazy_backend
        class Packaged(lazy_backend.Lazy):
            rules = [gradspec.skip(entry="nn_Tanh", sample="scalar_no_batch", reason="from the device")]
        """,
    )
    (folder / "packaged-1.dist-info").mkdir()
    write("packaged-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: packaged\nVersion: 1\n")
    write("packaged-1.dist-info/entry_points.txt", "[gradspec.devices]\nlazy = packaged:Packaged\n")
    selection = ["--device", "lazy", "--check", "device_parity", "-k", "nn_Tanh_ and float32"]
    assert cli("run", *selection, "--json", "r.json", PYTHONPATH=str(folder)).returncode == 0
    assert sorted(each.status for each in Report.load("r.json").results) == ["passed", "skipped"]


@needs_lazy
def test_asking_for_xla_where_it_is_missing_gives_the_install_command():
    with pytest.raises(UsageError, match=r"pip install '\.\[xla\]'"):
        gradspec.check_module(torch.nn.Tanh(), torch.ones(1), devices="xla")


def test_a_device_needs_a_name_of_its_own():
    class Impostor(gradspec.Device):
        name = "cpu"

    with pytest.raises(UsageError, match="'cpu'"):
        gradspec.register_device(Impostor)


def test_without_float64_both_orders_are_compared_with_the_proved_gradients_of_the_cpu(accelerator):
    device = accelerator(missing_dtypes=(torch.float64, torch.complex128))
    for check in ("grad", "gradgrad"):
        passes(lambda: nn.Sequential(nn.Linear(5, 4), nn.Dropout(), nn.Tanh()), check, "no float64", device=device)
    wrong = custom(torch.sin, lambda g, x: g * x.sin())
    fails(Apply, "grad", "on the CPU", init=wrong, device=device, **WRONG_X_GRADIENT)


def test_repeated_calls_may_round_differently_unless_the_device_is_deterministic(accelerator):
    def in_any_order(x):
        return x.repeat(1, 40)[:, np.random.default_rng().permutation(200)].cumsum(1)[:, -1]

    passes(lambda: Apply(in_any_order), "train_eval", device=accelerator())
    fails(
        Apply, "train_eval", init=lambda x: x + np.random.default_rng().random(), device="accelerator", **WRONG_OUTPUT
    )


def test_an_assertion_that_shows_late_fails_its_own_case_and_spoils_the_device(accelerator):
    pending = []
    cause = "device-side assert triggered"

    def sync(self):
        if pending:
            raise RuntimeError(cause)

    def asserting(x):
        pending.append(True)
        return 2 * x

    device = accelerator(asserts_asynchronously=True, sync=sync)
    passes(nn.Tanh, "grad", device=device)
    fails(lambda: Apply(asserting), "grad", cause, device=device, kind="exception", train_and_eval_differ=False)
    assert results(nn.Tanh, "grad", device=device)[0].status not in ("passed", "failed")


def test_a_rule_for_eager_holds_on_every_eager_device(accelerator):
    rule = gradspec.xfail("grad", device="eager", reason="it detaches")
    for device in ("cpu", accelerator()):
        expect("xfailed", lambda: Apply(lambda x: x * x.detach()), "grad", device=device, skips=[rule])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allow", "read", "off"),
    [
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32", "False"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "torch.backends.cuda.matmul.fp32_precision", "ieee"),
    ],
)
def test_tf32_is_off_during_a_case_under_either_api(allow, read, off):
    program = f"""
import torch
from gradspec._backends.accelerators import without_tf32
{allow}
before = {read}
with without_tf32():
    print({read})
print(before == {read})
"""
    assert python("-c", program).stdout.split() == [off, "True"]


def test_cudnn_is_off_only_for_a_recurrent_layer_in_eval_mode():
    for training in (True, False):
        with Cuda().kernels_for(nn.Sequential(nn.LSTM(2, 2)).train(training)):
            assert torch.backends.cudnn.enabled is training
    assert torch.backends.cudnn.enabled


@pytest.mark.xla
def test_an_argument_can_stay_on_the_cpu():
    class Lengths(nn.Module):
        def forward(self, x, lengths):
            assert lengths.device.type == "cpu"
            return x * lengths.sum().item()

    options = {"inputs": (gradspec.randn(3), torch.tensor([2, 1])), "device": "xla"}
    fails(Lengths, "device_parity", kind="exception", source=line_of(Lengths.forward, 1), **options)
    passes(Lengths, "device_parity", cpu_inputs="lengths", **options)


@pytest.mark.xla
def test_the_index_of_a_device_is_honoured_and_the_runtime_is_named(folder):
    write(
        "layers.py",
        """
        import torch, gradspec
        class OnSecond(torch.nn.Module):
            def forward(self, x):
                assert x.device.type == "cpu" or x.device.index == 1
                return x.sin()
        entry = gradspec.ModuleInfo(OnSecond, inputs=gradspec.randn(3), dtypes="float32")
        """,
    )
    words = ["run", "layers.py", "--check", "device_parity,grad", "--json", "r.json", "--device"]
    assert cli(*words, "xla:1", CPU_NUM_DEVICES="2").returncode == 0
    assert "xla: PJRT's CPU runtime" in Report.load("r.json").environment["hardware"]
    assert cli(*words, "xla:0", CPU_NUM_DEVICES="2").returncode == 1


def test_a_missing_kernel_fails_where_the_entry_claims_the_device(accelerator):
    def lacks_kernel(x):
        raise NotImplementedError("no kernel")

    device = accelerator()
    expect("unsupported", Apply, "forward", init=lacks_kernel, device=device)
    fails(Apply, "forward", init=lacks_kernel, device=device, device_dtypes={device: "float32"}, kind="broken_claim")
    fails(Apply, "vmap", init=lacks_kernel, device=device, supports_vmap=True, kind="broken_claim")


@pytest.mark.parametrize(("free", "status"), [(1e9, "failed"), (10, "passed")])
def test_with_the_memory_the_last_rows_of_a_dense_input_are_compared(accelerator, monkeypatch, free, status):
    def counts_in_16_bits(x):
        flat = x.contiguous().flatten()
        return flat[torch.arange(len(flat)).short().long()].view(x.shape)

    monkeypatch.setattr("gradspec._checks.thorough.large_offsets._LIMIT", 2**16)
    device = accelerator(free_memory=lambda self: free)
    expect(status, Apply, "large_offsets", init=counts_in_16_bits, batch_dim=0, device=device)


@pytest.mark.slow
@pytest.mark.skipif(
    torch.version.cuda is None or sys.platform != "linux", reason="needs a CUDA build of torch, and fork"
)
def test_a_fork_can_use_cuda_after_the_compilers_are_imported():
    program = """
import os, torch
from gradspec._backends.dynamo import preload
preload()
if not os.fork():
    os._exit(torch.cuda._is_in_bad_fork())
print(os.wait()[1])
"""
    assert python("-c", program).stdout == "0\n"


@pytest.mark.slow
def test_tf32_is_off_for_triton_and_under_torchs_global_switch():
    program = """
import os, torch
from gradspec._backends.accelerators import without_tf32
torch.backends.fp32_precision = "tf32"
with without_tf32():
    print(torch.backends.cudnn.conv.fp32_precision, os.environ["TRITON_F32_DEFAULT"])
print(torch.backends.cudnn.conv.fp32_precision, os.environ.get("TRITON_F32_DEFAULT"))
"""
    assert python("-c", program).stdout.split() == ["ieee", "ieee", "tf32", "None"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": "4096", "jobs/cpu.max": "50000 100000"}),
        (
            "4:memory:/jobs/7\n3:cpu,cpuacct:/jobs",
            {
                "memory/jobs/7/memory.limit_in_bytes": "4096",
                "cpu/jobs/cpu.cfs_quota_us": "50000",
                "cpu/jobs/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_nested_limits_of_both_cgroup_versions_are_read(membership, files, tmp_path, monkeypatch):
    for name, text in {"memberships": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_HIERARCHY", tmp_path)
    assert (limits.memory_limit(), limits.usable_cores()) == (4096, 1)
