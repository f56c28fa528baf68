"""Each waiver of a check is recorded on its trigger, and a bug beside that trigger still fails."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import WRONG_OUTPUT, WRONG_X_GRADIENT, Apply, assert_facts, custom, expect, fails, passes, results
from torch import nn
from torch.distributed.nn.functional import all_reduce

from gradspec import Causal, CustomGradient, Incremental, Padding, randn, register_compiler, tolerance


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask):
        return self.function(x, mask)


def sine(bug):
    return custom(torch.sin, lambda grad, x: (0.9 if bug else 1) * grad * x.cos())


def inplace_layer(bug):
    first = Apply(lambda x: x.mul_(0.5) if bug else x)
    return (lambda: nn.Sequential(first, nn.ReLU(inplace=True))), {}


def input_not_finite(bug):
    def function(x, other):
        return other - other, (-x.square()).sqrt() if bug else x

    return Pair, {"init": function, "inputs": (randn(3), torch.tensor([1.0, math.inf]))}


def output_not_finite(bug):
    return Apply, {"init": lambda x: sine(bug)(x).masked_fill(torch.eye(3, 5, dtype=torch.bool), -math.inf)}


def kink(bug):
    return Apply, {"init": lambda x: sine(bug)(x.relu()), "inputs": torch.tensor([0.0, 1.0], requires_grad=True)}


def declared_gradient(bug):
    declared = CustomGradient(wrt="x", reason="a target")
    return Apply, {"init": (lambda x, weight: x.detach() * sine(bug)(weight), 5), "custom_gradients": declared}


def no_float64(bug):
    def only_float32(x):
        return torch.from_numpy(np.frombuffer(x.numpy().tobytes(), np.float32).reshape(x.shape).copy()).sin()

    kernel = custom(lambda x: only_float32(x.detach()), lambda grad, x: (0.9 if bug else 1) * grad * x.cos())
    return Apply, {"init": kernel}


def layers_in_eval_mode(bug):
    return (lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Softmax(0 if bug else 1))), {"batch_dim": 0}


def large_rows_not_tried(bug):
    rule = tolerance(atol=1e-5, reason="an approximation")
    return nn.Softmax, {"init": 0 if bug else 1, "batch_dim": 0, "decorators": rule}


def data_dependent_randomness(bug):
    def function(x):
        torch.rand(int(x.detach().abs().sum() * 10) % 97)
        return x.softmax(0 if bug else 1)

    return Apply, {"init": function, "batch_dim": 0}


def strides_rejected(bug):
    def function(x, strict, other):
        if not strict.is_contiguous():
            raise RuntimeError("this kernel takes dense strides only")
        return x * strict * (other.as_strided((5,), (1,)) if bug else other)

    return Apply, {"init": (function, 5, 5)}


def torch_layer_strides(bug):
    scale = Apply(lambda x, weight: x * (weight.as_strided((5,), (1,)) if bug else weight), 5)
    return (lambda: nn.Sequential(nn.BatchNorm1d(5), scale)), {}


def torch_forward_twice(bug):
    def function(x):
        y = F.layer_norm(x, (5,)).sin()
        return y.sin() if bug and torch._C._are_functorch_transforms_active() else y

    return Apply, {"init": function}


def first_order_only(bug):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

        @staticmethod
        def jvp(ctx, tangent):
            return (2 if bug else 1) * tangent * ctx.saved_tensors[0].cos()

    return Apply, {"init": Sine.apply}


def export_drops_backward(bug):
    return Apply, {"init": lambda x: sine(False)(x) + (bug and torch.compiler.is_compiling())}


def fixed_length(bug):
    return Apply, {"init": lambda x: x @ torch.ones(5, 5).to(x).triu(-1 if bug else 0), "laws": Causal(dim=1)}


def random_in_eval_mode(bug):
    return Apply, {"init": lambda x: (x.flip(1) if bug else x) + torch.randn_like(x), "laws": Causal(dim=1)}


def dtype_rejected(bug):
    class Layer(nn.Module):
        def __init__(self, device=None, dtype=None):
            super().__init__()
            if dtype is not None:
                raise ValueError("only the default dtype")
            self.first = nn.Linear(5, 5, device=device)
            self.second = nn.Linear(5, 5, device=None if bug else device)

        def forward(self, x):
            return self.second(self.first(x))

    return Layer, {}


def no_meta_device(bug):
    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(5, 5)
            self.table = torch.eye(5) if bug else None

        def _apply(self, function, recurse=True):
            super()._apply(function, recurse)
            self.largest = self.weight.max().item()
            return self

        def forward(self, x):
            return super().forward(x @ self.table if bug else x)

    return Layer, {}


def vmap_axis_rejected(bug):
    def function(x, weight):
        y = x.clone().mul_(weight)  # Under vmap, an input without a batch axis cannot take stacked weights.
        return y + (bug and torch._C._are_functorch_transforms_active())

    return Apply, {"init": (function, 5)}


def size_not_tried(bug):
    def function(x):
        if len(x) > 100:
            raise ValueError("too long")
        return x.sin() + (bug and x.dtype == torch.bfloat16)

    return Apply, {"init": function, "dtypes": torch.bfloat16, "dynamic_axes": {"x": [0]}}


def constant_input(bug):
    def embedding():
        return nn.Sequential(nn.Embedding(3, 2), Apply(lambda x: x * x.shape[1] if bug else x))

    return embedding, {"inputs": torch.ones(2, 5, dtype=torch.long), "laws": Causal(dim=1)}


def single_steps_only(bug):
    def step(module, total, x):
        if x.shape[1] > 1:
            raise NotImplementedError("one position at a time")
        total = x if total is None or bug else total + x
        return total, total

    return Apply, {"init": lambda x: x.cumsum(1), "laws": Incremental(step=step, dim=1)}


def some_rows(bug):
    def function(x, mask):
        return (x * mask).sum(1) / (x.shape[1] if bug else mask.sum(1))

    mask = torch.arange(4) <= torch.arange(9)[:, None] % 4
    return Pair, {"init": function, "inputs": (randn(9, 4), mask), "laws": Padding(mask="mask", dim=1)}


def eager_fails(bug):
    def function(x):
        if not torch.is_grad_enabled():
            raise RuntimeError("it needs gradients")
        return x.sin() + (bug and torch.compiler.is_compiling())

    return Apply, {"init": function}


def export_unties(bug):
    def tied():
        module = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        module[1].weight = module[0].weight
        return module.append(Apply(lambda x: x + (bug and torch.compiler.is_compiling())))

    return tied, {}


def gradient_of_reference(bug):
    # The offset drowns every finite difference.
    options = {"reference_fn": lambda module, parameters, x: 1e14 + x.sin(), "dtypes": torch.float64}
    return Apply, {"init": lambda x: 1e14 + sine(bug)(x), **options}


def unusual_layout(bug):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.adjacency = nn.Parameter(torch.eye(3).to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.adjacency, sine(bug)(x))

    return Layer, {}


def not_compiled(bug):
    def function(x):
        if not torch.is_grad_enabled():
            return x  # Nothing to compile.
        return x.clone() + (bug and torch.compiler.is_compiling())

    return Apply, {"init": function}


#: Each function is named for a waiver, and returns a module that triggers it, with or without a bug.
TRIGGERS = {
    inplace_layer: "forward",
    input_not_finite: "forward",
    output_not_finite: "grad",
    kink: "grad",
    declared_gradient: "grad",
    no_float64: "grad",
    layers_in_eval_mode: "batch_independence",
    large_rows_not_tried: "batch_independence",
    data_dependent_randomness: "batch_independence",
    strides_rejected: "noncontiguous",
    torch_layer_strides: "noncontiguous",
    dtype_rejected: "factory_kwargs",
    torch_forward_twice: "forward_ad",
    first_order_only: "forward_ad",
    export_drops_backward: "export",
    export_unties: "export",
    eager_fails: "export",
    no_meta_device: "conversion",
    vmap_axis_rejected: "vmap",
    size_not_tried: "precision",
    constant_input: "causality",
    single_steps_only: "incremental",
    some_rows: "padding",
    fixed_length: "causality",
    random_in_eval_mode: "causality",
    gradient_of_reference: "grad",
    unusual_layout: "grad",
    not_compiled: "compile",
}


def assert_waived(result, rule):
    assert result.status == "passed", result.message
    assert rule in [waiver.rule for waiver in result.waivers]


@pytest.mark.slow
@pytest.mark.parametrize("trigger", TRIGGERS, ids=lambda trigger: trigger.__name__)
def test_a_bug_beside_a_waiver_still_fails(trigger):
    module, options = trigger(bug=False)
    assert_waived(results(module, TRIGGERS[trigger], **options)[0], trigger.__name__)
    module, options = trigger(bug=True)
    fails(module, TRIGGERS[trigger], **options)


def test_a_leak_fails_although_only_some_positions_are_cut(monkeypatch):
    monkeypatch.setattr("gradspec._checks.laws.causality._MOST_WORK", 0)
    options = {"inputs": randn(1, 70, 2), "laws": Causal(dim=1)}
    assert_waived(passes(Apply, "causality", init=lambda x: x.cumsum(1), **options), "some_positions")
    fails(Apply, "causality", init=lambda x: x.cumsum(1) + x.roll(-1, 1), **options)


def test_a_wrong_gradient_fails_under_other_random_numbers(own_checks):
    def noisy(x):
        return F.dropout(x.sin(), 0.5) + F.dropout(x[:1], 0.25)

    def reordering(bug):
        return lambda module, args, kwargs: lambda x: F.dropout(x[:1], 0.25) + F.dropout(sine(bug)(x), 0.5)

    register_compiler("reorders", capture=reordering(bug=False))
    register_compiler("reorders_with_a_bug", capture=reordering(bug=True))
    assert_waived(results(Apply, "reorders", init=noisy)[0], "other_random_numbers")
    assert_facts(results(Apply, "reorders_with_a_bug", init=noisy)[0], status="failed", **WRONG_X_GRADIENT)


@pytest.mark.torchscript
def test_a_trace_that_cannot_be_saved_is_still_compared():
    python_sine = sine(bug=False)  # TorchScript cannot save a call of a Python Function.
    assert_waived(passes(Apply, "jit_trace", init=python_sine), "not_saved")
    fails(Apply, "jit_trace", init=lambda x: python_sine(x) * x.max().item(), **WRONG_OUTPUT)


@pytest.mark.torchscript
def test_a_wrong_symbolic_derivative_fails_in_a_partly_symbolic_graph():
    def function(x):
        return x.tanh().cumsum(1)  # TorchScript has no derivative of cumsum, and that of a complex tanh is wrong.

    assert_waived(passes(Apply, "jit_autodiff", init=function), "partly_symbolic")
    fails(Apply, "jit_autodiff", init=function, dtypes=torch.complex64, **WRONG_X_GRADIENT)


@pytest.mark.torchscript
def test_a_bug_fails_beside_one_of_the_forced_fusion():
    if torch._C._llvm_enabled():
        pytest.skip("this build of torch fuses on the CPU by default")

    def function(x):
        return (3 * x).frac() * x  # The fuser's frac is wrong for negative numbers.

    assert_waived(passes(Apply, "jit_autodiff", init=function), "forced_fusion")
    fails(Apply, "jit_autodiff", init=lambda x: function(x) + float(torch.jit.is_tracing()), **WRONG_OUTPUT)


def mean_over_ranks(x, weight):
    """Weights each rank's mean alike, which is right for equal shards only."""
    return all_reduce((x * weight).mean(0)) / dist.get_world_size()


def counts_rows_in_vain(x, weight):
    dist.all_reduce(torch.tensor(len(x)))
    return mean_over_ranks(x, weight)


@pytest.mark.slow
def test_unequal_shards_are_waived_unless_the_module_counts_its_rows():
    options = {"inputs": randn(4, 5), "batch_dim": 0, "dtypes": torch.float64}
    result = passes(Apply, "ddp", init=(mean_over_ranks, 5), **options)
    assert [waiver.rule for waiver in result.waivers] == ["equal_shards_only"]
    fails(Apply, "ddp", "different sizes", init=(counts_rows_in_vain, 5), **options)


def test_a_mask_of_minus_infinity_excuses_only_a_row_that_is_masked_whole():
    def entropy(scores, mask):
        weights = (scores + mask).softmax(-1)
        return (weights * weights.log()).sum(-1)

    causal = torch.full((4, 4), -math.inf).triu(1)
    fails(Pair, "forward", "mask", init=entropy, inputs=(randn(4, 4), causal), kind="not_finite")
    whole_row = torch.full((4, 4), -math.inf).triu()
    passes(Pair, "forward", init=lambda scores, mask: (scores + mask).softmax(-1), inputs=(randn(4, 4), whole_row))


@pytest.mark.parametrize(("axes", "status"), [((0, 1), "failed"), ((1,), "passed")])
def test_a_softmax_must_subtract_the_maximum_of_its_own_row(axes, status):
    def softmax(x):
        weights = (x - x.amax(axes, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    expect(status, Apply, "batch_independence", init=softmax, batch_dim=0)


def wrong_shape(x):
    return x @ x if torch.compiler.is_compiling() else x.sin()


def misspelt(x):
    return x.sinn() if torch.compiler.is_compiling() else x.sin()


def declines(x):
    if torch.compiler.is_compiling():
        raise RuntimeError("do not compile this")
    return x.sin()


@pytest.mark.parametrize(
    ("function", "status"), [(wrong_shape, "failed"), (misspelt, "failed"), (declines, "unsupported")]
)
def test_a_bug_in_the_modules_own_compiled_branch_is_no_lack_of_support(function, status):
    expect(status, Apply, "export", init=function)
    if status == "failed":
        fails(Apply, "compile", "is_compiling()", init=function, kind="exception")


def test_vmap_does_not_support_an_assignment_to_data():
    class Centres(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(5))

        def forward(self, x):
            self.centre.data = x.detach().mean(0)
            return x.sin()

    expect("unsupported", Centres, "vmap", ".data")


REBUILT = {
    "list": lambda x: x * torch.tensor(x.tolist()),
    "array": lambda x: x * torch.from_numpy(x.detach().numpy().astype("float32")),
    "cast": lambda x: x * x.float().detach(),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("function", REBUILT.values(), ids=REBUILT)
def test_a_factor_that_is_rebuilt_in_float32_does_not_pass_for_a_constant(function, seed):
    fails(Apply, "grad", init=function, inputs=randn(3), dtypes=torch.float64, seed=seed)
