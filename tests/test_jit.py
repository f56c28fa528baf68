import pytest
import torch
import torch.nn.functional as F
from helpers import (
    LEFT_PADDED,
    WRONG_INPUT_GRADIENT,
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    Apply,
    LeftPadded,
    assert_facts,
    expect,
    fails,
    passes,
    results,
)
from torch import nn

import gradspec
from gradspec import Autodiff, randn

torchscript = pytest.mark.torchscript


def stateful():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        *(pytest.param(name, marks=torchscript) for name in ("jit_script", "jit_trace", "jit_autodiff")),
        *("compile", "aot_autograd", "export", "dynamic_shapes", "inductor"),
    ],
)
def test_a_random_stateful_module_passes(check):
    passes(stateful, check, batch_dim=0)


class DetachedInScript(nn.Module):
    def forward(self, x):
        return x * (x.detach() if torch.jit.is_scripting() else x)


@torchscript
def test_script_names_the_first_submodule_that_diverges():
    fails(lambda: nn.Sequential(nn.Tanh(), DetachedInScript()), "jit_script", submodule="1", **WRONG_INPUT_GRADIENT)


@torchscript
def test_a_refusal_is_one_line_and_the_same_each_time():
    class Variadic(nn.Module):
        def forward(self, *inputs):
            return inputs[0].sin()

    first, second = (
        expect("unsupported", Variadic, "jit_script", "NotSupportedError", kind="refusal") for _ in range(2)
    )
    assert first.message == second.message and "\n" not in first.message
    fails(Variadic, "jit_script", supports_script=True, kind="broken_claim")


@torchscript
def test_declared_output_types_must_fit():
    from gradspec._backends import torchscript

    declared = torchscript.output_type(torchscript.trace(nn.Tanh(), [torch.ones(2)]))
    assert torchscript.misfit(declared, torch.ones(2)) is None
    assert "[3]" in torchscript.misfit(declared, torch.ones(3))
    assert "tuple" in torchscript.misfit(declared, (torch.ones(2),))


@torchscript
def test_a_trace_must_not_freeze_data():
    fails(Apply, "jit_trace", init=lambda x: x.sin() if x[0, 0] > 0.5 else x.cos(), **WRONG_OUTPUT)
    fails(Apply, "jit_trace", init=lambda x: x * x.max().item(), inputs=torch.randn(3, 5), **WRONG_OUTPUT)


class LosesStateOnSaving(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 2.0

    def forward(self, x):
        return x * self.scale

    @getattr(torch.jit, "export", lambda function: function)
    def __getstate__(self):
        return self.scale, self.training

    @getattr(torch.jit, "export", lambda function: function)
    def __setstate__(self, state: tuple[float, bool]):
        self.scale, self.training = 3.0, state[1]


@torchscript
def test_a_saved_script_is_compared_again(monkeypatch):
    monkeypatch.setattr(LosesStateOnSaving, "__deepcopy__", lambda self, memo: LosesStateOnSaving(), raising=False)
    fails(LosesStateOnSaving, "jit_script", "saved to a buffer and loaded", **WRONG_OUTPUT)


class Gate(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias).sigmoid() * x


@torchscript
def test_a_real_differentiable_subgraph_and_fusion_group():
    declared = Autodiff(nonfusible="aten::linear", fusible=("aten::sigmoid", "aten::mul"))
    assert passes(Gate, "jit_autodiff", init=(5, 5), autodiff=declared).message == ""
    assert not torch._C._jit_can_fuse_on_cpu()


@torchscript
def test_each_misplaced_node_is_listed():
    declared = Autodiff(nonfusible=("aten::sigmoid", "aten::relu"), fusible="aten::linear")
    phrases = ("wrongly fused: aten::sigmoid", "missing: aten::relu", "missing: aten::linear must be fused")
    fails(Gate, "jit_autodiff", *phrases, init=(5, 5), autodiff=declared, kind="broken_claim")
    fails(Gate, "jit_autodiff", "unexpected: aten::linear", init=(5, 5), autodiff=Autodiff(False), kind="broken_claim")


@torchscript
def test_a_wrong_symbolic_derivative_fails():
    fails(nn.Tanh, "jit_autodiff", dtypes=torch.complex64, **WRONG_INPUT_GRADIENT)
    expect("unsupported", nn.ELU, "jit_autodiff", "no part of it", kind="refusal")


@torchscript
def test_the_assertions_for_users_own_tests():
    case, x = gradspec.TestCase(), torch.randn(3, 5, requires_grad=True)
    module = Gate(5, 5)
    graph = case.autodiff_graph(torch.jit.script(module), x)
    case.assertAutodiffNode(graph, True, ["aten::linear"], ["aten::sigmoid"])
    with pytest.raises(AssertionError, match="aten::linear"):
        case.assertAutodiffNode(graph, False)
    case.assertExportImport(torch.jit.trace(nn.Tanh(), x), (x,))
    case.check_against_reference(case.getExportImportCopy(torch.jit.script(module)), module, (x,))
    with pytest.raises(AssertionError) as raised:
        case.check_against_reference(torch.jit.script(DetachedInScript()), torch.square, (x,))
    assert_facts(raised.value, kind="wrong_gradient", tensor="gradient of input 'args[0]'")


@pytest.mark.skipif(hasattr(torch.jit, "script"), reason="this torch has TorchScript")
def test_without_torchscript_its_checks_are_unsupported_whatever_is_claimed():
    found = results(nn.Tanh, ["jit_script", "jit_trace", "jit_autodiff"], supports_script=True)
    assert [result.status for result in found] == ["unsupported"] * 3


def differs_when_compiled(x):
    return x * (x.detach() if torch.compiler.is_compiling() else x)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["compile", "inductor", "export"])
def test_a_gradient_that_differs_under_capture_fails(check):
    fails(Apply, check, init=differs_when_compiled, **WRONG_X_GRADIENT)


def test_graph_breaks_are_reported_and_fail_a_full_graph():
    def breaks(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    passes(Apply, "compile", "the graph breaks", init=breaks)
    fails(Apply, "compile", init=breaks, fullgraph=True, kind="broken_claim")


def test_compile_proves_nothing_if_no_graph_ran():
    never_compiled = torch.compiler.disable(lambda x: x.sin())
    expect("unsupported", Apply, "compile", "no compiled graph ran", init=never_compiled, kind="refusal")


def test_aot_autograd_finds_a_wrong_decomposition():
    with_dropout = gradspec.FunctionInput(5, 4, num_layers=2, dropout=0.5)
    in_training, in_eval_mode = results(nn.RNN, "aot_autograd", init=with_dropout, inputs=randn(3, 2, 5))
    assert_facts(in_training, status="failed", kind="wrong_value", tensor="output[0]")
    assert_facts(in_eval_mode, status="passed")


def test_dynamic_shapes():
    fails(Apply, "dynamic_shapes", init=lambda x: sum(row for row in x), batch_dim=0, kind="recompilation")
    passes(Apply, "dynamic_shapes", init=lambda x: x.cumsum(1), dynamic_axes={"x": (0, 1)})
    expect("error", nn.Tanh, "dynamic_shapes", "'input'", dynamic_axes={"inputs": 0}, kind="bad_entry")


def test_a_module_that_compiles_only_at_a_fixed_size_fails_dynamic_shapes():
    @torch.library.custom_op("gradspec_tests::rowwise", mutates_args=())
    def rowwise(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    @rowwise.register_fake
    def for_whole_numbers_only(x):
        if not isinstance(x.shape[0], int):
            raise RuntimeError("a symbolic size")
        return torch.empty_like(x)

    options = {"init": rowwise, "inputs": gradspec.randn(3, 5, requires_grad=False), "batch_dim": 0}
    passes(Apply, "compile", **options)
    fails(Apply, "dynamic_shapes", "size 11", kind="exception", **options)


def test_a_user_can_add_a_compiler(own_checks):
    def doubling(graph, example_inputs):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    gradspec.register_compiler("eager")
    gradspec.register_compiler("doubling", backend=doubling)
    gradspec.register_compiler("fx", capture=lambda module, args, kwargs: torch.fx.symbolic_trace(module))
    options = {"init": (5, 2), "inputs": randn(3, 5)}
    assert [each.status for each in results(nn.Linear, ["eager", "doubling", "fx"], **options)] == [
        "passed",
        "failed",
        "passed",
    ]
    with pytest.raises(gradspec.UsageError, match="'inductor'"):
        gradspec.register_compiler("inductr")


@pytest.mark.torchscript
def test_a_convolution_before_layer_norm_passes_jit_autodiff():
    passes(nn.Sequential, "jit_autodiff", init=(nn.Conv2d(4, 4, 1), nn.LayerNorm(4)), inputs=randn(2, 4, 4, 4))


def test_a_capture_may_draw_in_another_order_but_must_draw(own_checks):
    def noisy(x):
        return F.dropout(x, 0.5) + F.dropout(x[:1], 0.25)

    def reordered(x):
        return F.dropout(x[:1], 0.25) + F.dropout(x, 0.5)

    forms = {"reorders": reordered, "forgets": lambda x: 2 * x + x[:1], "doubles": lambda x: 2 * reordered(x)}
    for name, function in forms.items():
        gradspec.register_compiler(name, capture=lambda module, args, kwargs, function=function: function)
    assert [each.status for each in results(Apply, list(forms), init=noisy)] == ["passed", "failed", "failed"]


@pytest.mark.torchscript
def test_masks_and_lengths_vary_or_are_named():
    class Counts(nn.Module):
        def forward(self, x, given):
            return x / int(given.sum())

    for given in (torch.ones(2, 6, dtype=torch.bool), torch.eye(4), torch.tensor([9, 4, 2])):
        fails(Counts, "jit_trace", inputs=(randn(3), given), **WRONG_OUTPUT)
    causal = torch.ones(4, 4, dtype=torch.bool).tril()
    passes(Counts, "jit_trace", "'given'", inputs=(randn(3), causal))


@pytest.mark.torchscript
def test_a_trace_may_make_a_tensor_of_a_returned_size():
    passes(LeftPadded, "jit_trace", **LEFT_PADDED)


def test_aot_autograd_takes_tied_weights():
    def tied():
        layers = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        layers[1].weight = layers[0].weight
        return layers

    passes(tied, "aot_autograd")
