import importlib.util
import re

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from helpers import WRONG_OUTPUT, WRONG_X_GRADIENT, Apply, expect, fails, line_of, passes, results, write
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import gradspec
from gradspec import FunctionInfo, Report, UsageError, randn
from gradspec._core.user_code import users_frames

pytestmark = pytest.mark.usefixtures("own_checks")
aten = torch.ops.aten
needs_onnx = pytest.mark.skipif(importlib.util.find_spec("onnxruntime") is None, reason="the onnx extra is missing")


def gated(x, weight):
    hidden = x @ weight
    return F.silu(hidden) * hidden.tanh()


LAST_LINE = line_of(gated, 2)


def layer():
    return Apply(gated, (5, 4))


def register_decomposition(operator, replacement):
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), decompositions={operator: replacement})
    gradspec.register_compiler("mine", backend=backend)


@pytest.mark.slow
def test_a_wrong_forward_operator_is_named_with_its_shapes_and_line():
    register_decomposition(aten.silu.default, lambda x: x * (x / 6 + 0.5).clamp(0, 1))
    result = fails(layer, "mine", source=LAST_LINE, **WRONG_OUTPUT)
    assert result.place.operator == "aten.silu.default(float32[3, 4])"


def test_a_wrong_backward_operator_gets_the_line_of_its_forward():
    register_decomposition(aten.tanh_backward.default, lambda cotangent, output: cotangent * (1 - output.abs()))
    fails(layer, "mine", operator="aten.tanh_backward.default", source=LAST_LINE, **WRONG_X_GRADIENT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wrong_value", "exception"])
def test_operators_that_fail_only_together_are_named_together(kind):
    def fusing(graph, _):
        for node in graph.graph.nodes:
            if node.target is aten.exp.default and node.args[0].target is aten.neg.default:
                node.args = node.args[0].args if kind == "wrong_value" else ()
        graph.recompile()
        return make_boxed_func(graph)

    gradspec.register_compiler("mine", backend=aot_autograd(fw_compiler=fusing), declines=NotImplementedError)
    result = fails(lambda: Apply(lambda x: x.tanh().neg().exp().sin()), "mine", kind=kind)
    assert re.findall(r"aten\.(\w+)", result.place.operator) == ["neg", "exp"]


@pytest.mark.xla
def test_the_wrong_operator_of_a_device_is_named():
    fails(lambda: Apply(lambda x: F.selu(x.sin())), "device_parity", device="xla", operator="aten.elu_backward.default")


@pytest.mark.parametrize(("offset", "status"), [(0, "passed"), (1e-3, "failed")])
def test_an_inference_runtime_is_judged_on_its_outputs_in_eval_mode(offset, status):
    def capture(module, args, kwargs):
        assert not module.training
        return lambda x: module(x).detach() + offset

    gradspec.register_compiler("mine", capture=capture, gradients=False)
    found = results(lambda: nn.Sequential(nn.Linear(5, 3), nn.Dropout()), "mine")
    assert [each.status for each in found] == [status, "skipped"]


@pytest.mark.parametrize(
    ("error", "status", "kind"), [(NotImplementedError, "unsupported", "refusal"), (KeyError, "failed", "exception")]
)
def test_only_declared_exceptions_are_refusals(error, status, kind):
    cause = "no such operator"

    def capture(module, args, kwargs):
        raise error(cause)

    gradspec.register_compiler("mine", capture=capture, declines=NotImplementedError)
    expect(status, layer, "mine", cause, kind=kind)


def test_declines_must_be_exception_classes():
    with pytest.raises(UsageError, match=r"declines.*'oops'"):
        gradspec.register_compiler("mine", backend="eager", declines="oops")


def test_a_plugin_registers_a_check_for_the_database(command):
    write("mine.py", "import gradspec\ngradspec.register_compiler('mine', backend='eager')")
    selection = ["--check", "mine", "--device", "cpu", "-k", "nn_Softsign_"]
    assert command("run", "--plugin", "mine.py", *selection, "--json", "r.json")[0] == 0
    assert ("mine", "passed") in {(each.check, each.status) for each in Report.load("r.json").results}


class Baked(nn.Module):
    """An export sees the batch size as a symbol, and takes the branch of a size that it does not know."""

    def forward(self, x):
        return x.sum(0) if isinstance(x.shape[0], int) else x[:3].sum(0)


@pytest.mark.slow
@needs_onnx
def test_onnx_runtime_is_compared_also_at_other_sizes():
    passes(layer, "onnx", batch_dim=0)
    passes(Baked, "onnx")
    fails(Baked, "onnx", dynamic_axes={"x": (0,)}, **WRONG_OUTPUT)


@pytest.mark.slow
@needs_onnx
def test_onnx_takes_an_input_that_is_unused_or_returned_as_it_is():
    assert gradspec.run(FunctionInfo(lambda x, y: y, inputs=(randn(2), randn(3))), checks="onnx", devices="cpu").ok


@needs_onnx
def test_onnx_declines_what_it_cannot_export():
    expect("unsupported", lambda: Apply(lambda x: x * x.sum().item() if x.sum() > 0 else -x), "onnx", kind="refusal")


def doubled_in_export(x):
    return torch.cat([x[:1], 2 * x[1:]]) if torch.compiler.is_compiling() else x


@pytest.mark.slow
@needs_onnx
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64])
def test_onnx_is_compared_in_dtypes_that_it_does_not_share_with_numpy(dtype):
    def narrowed(x):
        return torch.complex(x, x.sin()) if dtype.is_complex else x.to(dtype)

    def widened(x):
        return x.imag if dtype.is_complex else x.float()

    def both_ways(given, x):
        return widened(given).t(), narrowed(x)

    def status_and_tensor(function):
        entry = FunctionInfo(function, inputs=(narrowed(torch.randn(5, 3)).t(), randn(3, 2)), dtypes="float32")
        (result,) = gradspec.run(entry, checks="onnx", devices="cpu").results
        return result.status, result.tensor

    assert status_and_tensor(both_ways) == ("passed", "")
    assert status_and_tensor(lambda given, x: both_ways(given, doubled_in_export(x))) == ("failed", "output[1]")


@pytest.mark.slow
@needs_onnx
@pytest.mark.parametrize(
    ("function", "dtype"), [(torch.relu, "bfloat16"), (torch.sin, "bfloat16"), (torch.erf, "float64")]
)
def test_a_kernel_that_onnx_runtime_lacks_is_no_fault(function, dtype):
    expect("unsupported", Apply, "onnx", init=function, dtypes=dtype, kind="refusal")


@pytest.mark.slow
@needs_onnx
def test_a_complex_operator_that_onnx_lacks_is_no_fault():
    expect("unsupported", nn.Conv1d, "onnx", init=(3, 2, 2), dtypes="complex64", kind="refusal")


@pytest.mark.slow
def test_aot_inductor_is_compared():
    class Different(nn.Module):
        def forward(self, x):
            return x.sin() if torch.compiler.is_compiling() else x.cos()

    passes(layer, "aot_inductor", inputs=randn(3, 5), batch_dim=0)
    fails(Different, "aot_inductor", **WRONG_OUTPUT)


@pytest.mark.slow
def test_inductor_fails_if_it_raises_for_a_module_that_its_front_end_accepts():
    def with_crashing_pass(graph):
        raise AssertionError("a fault of a pass")

    with torch._inductor.config.patch(post_grad_custom_post_pass=with_crashing_pass):
        expect("unsupported", Apply, "inductor", "Inductor does not work here", init=torch.sin, kind="refusal")

    def crashing_for_sines(graph):
        assert "aten.sin" not in str(graph), "a fault of a pass"

    with torch._inductor.config.patch(post_grad_custom_post_pass=crashing_for_sines):
        result = fails(Apply, "inductor", init=torch.sin, kind="exception", operator="aten.sin.default")
    assert "AssertionError: a fault of a pass" in result.traceback


def test_code_that_inductor_generates_is_not_taken_for_the_users():
    @torch.library.custom_op("gradspec_tests::column_major", mutates_args=())
    def column_major(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    column_major.register_fake(torch.empty_like)
    with pytest.raises(AssertionError, match="stride") as raised:
        torch.compile(lambda x: column_major(x))(torch.randn(3, 5))
    assert {frame.filename for frame in users_frames(raised.value)} == {__file__}


@pytest.mark.parametrize("check", ["inductor", "aot_inductor"])
def test_a_missing_cxx_compiler_is_no_fault_of_the_module(check):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        expect("unsupported", Apply, check, "Inductor does not work here", init=torch.cosh, supports_compile=True)
