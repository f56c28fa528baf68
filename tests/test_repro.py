from pathlib import Path

import pytest
import torch
from helpers import python, write

from gradspec._authoring.repro.templates import START_XLA

LAYERS = """
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        return 3 * cotangent * {square}

class Layer(torch.nn.Linear):
    def forward(self, x):
        return {output}
"""
SOUND = {"square": "x * x", "output": "Cube.apply(super().forward(x))"}
ENTRY = """
from gradspec import ModuleInfo, randn
entry = ModuleInfo(Layer, init=(3, 2), inputs=randn(4, 3), batch_dim=0)
"""
ALONE = "import runpy, sys; sys.modules['gradspec'] = None; runpy.run_path('repro.py', run_name='__main__')"


def script_status():
    return python("-B", "-c", ALONE).returncode


def repro(command, case):
    return command("repro", "layers.py", "--case", f"test_{case}[default]", "-o", "repro.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("grad_Layer_cpu_float64", {"square": "x"}),
        ("gradgrad_Layer_cpu_float64", {"square": "x * x.detach()"}),
        ("compile_Layer_cpu_float32", {"output": "super().forward(x) + torch.compiler.is_compiling()"}),
        ("dynamic_shapes_Layer_cpu_float32", {"output": "torch.stack([row.sin() for row in x.unbind()])"}),
        ("compile_Layer_cpu_float32", {"output": "x + (torch.compiler.is_compiling() > torch.is_grad_enabled())"}),
        pytest.param(
            "jit_trace_Layer_cpu_float32", {"output": "x * x.detach().sum().item()"}, marks=pytest.mark.torchscript
        ),
    ],
)
def test_a_script_fails_while_the_fault_shows_and_not_afterwards(command, case, fault):
    write("layers.py", LAYERS.format(**SOUND | fault) + ENTRY)
    assert repro(command, case) == (0, "")
    assert script_status() == 1
    mended = SOUND if "square" in fault else SOUND | {"output": "super().forward(x).sin()"}
    write("layers.py", LAYERS.format(**mended) + ENTRY)
    assert script_status() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "declared", "fault", "phrase"),
    [
        pytest.param(
            "forward_ad_Layer_cpu_float64",
            "inputs=randn(4, 3), supports_forward_ad=True",
            "torch.nn.functional.layer_norm(x, (3,), *self.weight)",
            "jacfwd",
            marks=pytest.mark.skipif(not torch.__version__.startswith("2.9."), reason="the fault is torch's"),
        ),
        pytest.param(
            "jit_trace_Layer_cpu_float32",
            "inputs={'x': randn(4, 3)}",
            "x * x.detach().sum().item()",
            "example_kwarg_inputs",
            marks=pytest.mark.torchscript,
        ),
        pytest.param(
            "device_parity_Layer_xla_float32",
            "inputs=randn(4, 3)",
            "super().forward(x) + torch.compiler.is_compiling()",
            "openxla",
            marks=pytest.mark.xla,
        ),
    ],
)
def test_a_script_of_a_rarer_kind_passes_once_the_module_is_mended(command, case, declared, fault, phrase):
    entry = ENTRY.replace("inputs=randn(4, 3)", declared)
    write("layers.py", LAYERS.format(**SOUND | {"output": fault}) + entry)
    assert repro(command, case) == (0, "")
    assert phrase in Path("repro.py").read_text()
    assert script_status() == 1
    write("layers.py", LAYERS.format(**SOUND | {"output": "super().forward(x).sin()"}) + entry)
    assert script_status() == 0


@pytest.mark.slow
def test_a_file_that_sorts_its_entries_gets_a_script(command):
    others = """
from gradspec import FunctionInfo
others = [FunctionInfo(torch.sin, inputs=randn(3)), ModuleInfo(torch.nn.Tanh, inputs=randn(3))]
others.sort(key=lambda other: other.name)
"""
    write("layers.py", LAYERS.format(**SOUND | {"square": "x"}) + ENTRY + others)
    assert repro(command, "grad_Layer_cpu_float64") == (0, "")
    assert script_status() == 1
    write("layers.py", LAYERS.format(**SOUND) + ENTRY + others)
    assert script_status() == 0


@pytest.mark.slow
def test_a_failed_import_is_named_and_not_taken_for_the_fault(command):
    write("layers.py", LAYERS.format(**SOUND | {"square": "x"}) + ENTRY + "assert entry.batch_dim == 0")
    status, message = repro(command, "grad_Layer_cpu_float64")
    assert status == 2
    assert "`from layers import Layer` fails without gradspec" in message
    assert "AssertionError" in message
    assert not Path("repro.py").exists()


@pytest.mark.xla
def test_the_script_of_a_device_holds_the_operator_alone(command):
    write("layers.py", LAYERS.format(**SOUND | {"output": "torch.selu(super().forward(x))"}) + ENTRY)
    assert repro(command, "device_parity_Layer_xla_float32") == (0, "")
    source = Path("repro.py").read_text()
    assert "aten.elu_backward" in source
    assert "Layer" not in source


@pytest.mark.xla
def test_an_operator_whose_wrong_shape_makes_backward_raise_gets_a_script(command):
    pooled = "torch.nn.functional.avg_pool2d(x[None, :1, :1], 2, ceil_mode=True).abs().sqrt()"
    write("layers.py", LAYERS.format(**SOUND | {"output": pooled}) + ENTRY)
    assert repro(command, "device_parity_Layer_xla_float32") == (0, "")
    source = Path("repro.py").read_text()
    assert "backward raised" in source
    assert "aten.avg_pool2d" in source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        ("gradgrad_weight_norm_cpu_float64[default]", "gradgradcheck"),
        pytest.param("grad_nn_CELU_xla_float32[default]", "torch_xla.device()", marks=pytest.mark.xla),
        pytest.param(
            "jit_trace_nn_TransformerEncoder_eval_mode_cpu_float32[padded]", "order=0", marks=pytest.mark.torchscript
        ),
    ],
)
@pytest.mark.skipif(not torch.__version__.startswith("2.9."), reason="other releases have other faults")
def test_a_fault_of_the_database_gets_a_script(command, case, phrase):
    status, script = command("repro", "--case", f"test_{case}")
    assert status == 0
    assert phrase in script


@pytest.mark.xla
def test_a_script_for_xla_runs_backward_on_its_main_thread():
    """Autograd's own thread aborts the process if a busy machine keeps it waiting until the interpreter exits."""
    probe = """
x = torch.ones(2, device="xla", requires_grad=True)
x.register_hook(lambda _: print(threading.current_thread() is threading.main_thread()))
x.sum().backward()
"""
    assert python("-c", f"import threading, torch, torch_xla\n{START_XLA}{probe}").stdout == "True\n"


@pytest.mark.xla
def test_the_script_of_a_recompilation_counts_the_graphs(command):
    write("layers.py", LAYERS.format(**SOUND | {"output": "x.repeat(1, 1 + int(x.abs().sum() * 9) % 17)"}) + ENTRY)
    assert repro(command, "compile_once_Layer_xla_float32") == (0, "")
    assert "graphs compiled" in python("-B", "-c", ALONE).stderr


@pytest.mark.slow
def test_a_variant_is_written_out_in_plain_torch(command):
    write("layers.py", LAYERS.format(**SOUND | {"output": "x.view(-1).sin()"}) + ENTRY)
    assert repro(command, "noncontiguous_Layer_cpu_float32") == (0, "")
    assert script_status() == 1
    write("layers.py", LAYERS.format(**SOUND | {"output": "x.reshape(-1).sin()"}) + ENTRY)
    assert script_status() == 0


@pytest.mark.slow
def test_any_other_check_gets_a_script_that_uses_gradspec(command):
    write("layers.py", LAYERS.format(**SOUND | {"output": "x - x.mean(0)"}) + ENTRY)
    status, message = repro(command, "batch_independence_Layer_cpu_float64")
    assert status == 0 and "needs gradspec" in message
    assert python("-B", "repro.py").returncode == 1
    write("layers.py", LAYERS.format(**SOUND) + ENTRY)
    assert python("-B", "repro.py").returncode == 0


@pytest.mark.slow
def test_a_warning_gets_a_script_too(command):
    layer = "import torch\nclass Layer(torch.nn.Tanh):\n    def __init__(self, gain=1): super().__init__()\n"
    write("layers.py", layer + ENTRY.replace("(3, 2)", "2"))
    assert repro(command, "unused_Layer_cpu_float32")[0] == 0
    assert "the option 'gain' has no effect" in Path("repro.py").read_text()


def test_no_script_is_written_without_a_fault(command):
    write("layers.py", LAYERS.format(**SOUND) + ENTRY)
    status, output = repro(command, "grad_Layer_cpu_float64")
    assert status == 2
    assert "passes" in output
    assert not Path("repro.py").exists()
