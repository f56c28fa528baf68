"""Correct modules that must not be blamed."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, expect, fails, passes, results
from torch import nn

import gradspec
from gradspec import Causal, Incremental, Padding, randn

EAGER = ["values", "gradients", "contract", "kernels", "laws"]


def red(found):
    return [each for each in found if not each.ok]


def statuses(found, check):
    return {each.status for each in found if each.check == check}


def test_dropout_and_batch_norm_need_no_flag():
    found = results(lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()), EAGER, batch_dim=0)
    assert not red(found)
    assert [each.training for each in found if each.check == "grad" and each.status == "passed"] == [True, False]


def only_single_in_backward(cotangent, x):
    return cotangent @ torch.eye(5, device=cotangent.device)


@pytest.mark.parametrize(
    "mix",
    [lambda x: x @ torch.eye(5, device=x.device), custom(torch.clone, only_single_in_backward)],
    ids=["forward", "backward"],
)
def test_a_lack_of_float64_is_one_finding_and_hides_no_gradient(mix):
    options = {"dtypes": gradspec.floating_types(), "supports_gradgrad": False}
    found = results(Apply, EAGER, init=(lambda x, w: mix(x * w), (5,)), **options)
    (failure,) = red(each for each in found if each.check != "pickle")  # It holds a lambda.
    assert (failure.check, failure.dtype, failure.suggestion) == ("forward", torch.float64, 'dtypes="float32"')
    assert statuses(found, "grad") == {"passed"}
    halving = custom(torch.clone, lambda g, x: g / 2)
    fails(Apply, "grad", init=lambda x: mix(halving(x)), kind="wrong_gradient", **options)
    fails(Apply, "grad", init=mix, dtypes="float64", kind="exception")


class Settings(dict):
    def clear(self):
        raise TypeError("read-only")


def test_a_read_only_mapping_in_a_module_is_left_alone():
    class Configured(nn.Tanh):
        def __init__(self):
            super().__init__()
            self.settings = Settings(width=5)

    assert not red(results(Configured, EAGER))


def test_an_exception_of_ours_is_not_shown_as_the_modules():
    class Sneaks(nn.Tanh):
        def __init__(self):
            super().__init__()
            self.settings = Settings()

        def forward(self, x):
            self.settings["seen"] = True
            return super().forward(x)

    result = expect("error", Sneaks, "forward", kind="internal")
    assert __file__ not in result.message


class Cache:
    def __init__(self, states):
        self.window = states[:, :2]
        self.length = states.shape[1]


class LeftPadded(nn.Module):
    """A padded position attends to everything, the future too."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(3, 3)

    def attend(self, x, states, real):
        visible = torch.ones(x.shape[1], states.shape[1]).tril(states.shape[1] - x.shape[1]).bool() & real[:, None]
        penalty = torch.zeros((), dtype=x.dtype).where(visible, torch.finfo(x.dtype).min)
        return (self.query(x) @ states.mT + penalty).softmax(-1) @ states

    def forward(self, x, real):
        return self.attend(x, x, real), Cache(x.sin())

    def step(self, past, x, real):
        past = (x, real) if past is None else (torch.cat([past[0], x], 1), torch.cat([past[1], real], 1))
        return self.attend(x, *past), past


LEFT_PADDED = {"inputs": (randn(2, 6, 3), torch.arange(6) >= torch.tensor([[3], [0]])), "batch_dim": 0}
SEQUENCE_LAWS = [Causal(dim=1), Incremental(LeftPadded.step, dim=1)]


def test_every_check_honours_the_padding_law():
    found = results(LeftPadded, EAGER, laws=[*SEQUENCE_LAWS, Padding("real", dim=1)], **LEFT_PADDED)
    assert not red(found)
    assert all(statuses(found, check) == {"passed"} for check in ("grad", "causality", "incremental", "padding"))
    without = results(LeftPadded, ["grad", "laws"], laws=SEQUENCE_LAWS, **LEFT_PADDED)
    assert {each.check for each in red(without)} == {"grad", "causality", "incremental"}


def test_the_padding_law_frees_no_real_position():
    class Peeks(LeftPadded):
        def forward(self, x, real):
            return self.attend(x, x, real) + x[:, -1:]

    fails(Peeks, "causality", laws=[Causal(dim=1), Padding("real", dim=1)], **LEFT_PADDED)


@pytest.mark.torchscript
def test_a_trace_may_make_a_tensor_of_a_returned_size():
    passes(LeftPadded, "jit_trace", **LEFT_PADDED)


def test_aot_autograd_takes_tied_weights():
    def tied():
        layers = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        layers[1].weight = layers[0].weight
        return layers

    passes(tied, "aot_autograd")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("layers", "inputs", "dtype"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), gradspec.rand(2, 6, low=2, high=4), "float32"),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), randn(8, 6), "bfloat16"),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), randn(2, 3, 8, 8), "bfloat16"),
    ],
)
def test_precision_does_not_blame_a_stock_batch_norm(layers, inputs, dtype, seed):
    assert not red(results(layers, "precision", inputs=inputs, dtypes=dtype, seed=seed))


def test_precision_holds_autocast_inside_a_module_to_its_dtype():
    def product(x, weight, error=0.0):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ weight).to(x.dtype) * (1 + error * (x.dtype == torch.float32))

    passes(Apply, "precision", init=(product, (5, 4)))
    fails(Apply, "precision", init=(lambda x, weight: product(x, weight, 0.5), (5, 4)), tensor="output")


def test_torch_cond_is_checked():
    def branches(x, weight):
        return torch.cond(x[0, 0] > 0, lambda x: x * weight, lambda x: x + weight, (x,))

    found = results(Apply, ["grad", "forward_ad", "vmap", "noncontiguous"], init=(branches, (5,)))
    assert not red(found)
    assert statuses(found, "grad") == statuses(found, "noncontiguous") == {"passed"}


def test_no_check_switches_off_a_modules_own_compilation():
    def off_by_one(graph, _inputs):
        return lambda *args: [each + 1 for each in graph(*args)]

    kernel = torch.compile(lambda x: x.exp(), backend=off_by_one, fullgraph=True, dynamic=False)
    entry = gradspec.FunctionInfo(kernel, name="exp", inputs=randn(3, 5), twin=torch.exp, dtypes="float32")
    report = gradspec.run(entry, checks=["gradients", "noncontiguous", "kernels"], devices="cpu")
    assert statuses(report.results, "twin") == {"failed"}
    assert kernel(torch.zeros(7)).tolist() == [2.0] * 7


def test_grad_proves_the_compiled_backward():
    def with_wrong_gradient(graph, _inputs):
        return lambda *args: [custom(torch.clone, lambda g, x: 2 * g)(each) for each in graph(*args)]

    fails(Apply, "grad", init=torch.compile(lambda x: F.silu(x), backend=with_wrong_gradient), kind="wrong_gradient")


def test_the_batch_is_found_among_many_inputs_of_its_size():
    def weighted(x, table, *rows):
        return (x * table + sum(rows)).tanh()

    inputs = (gradspec.randn(4, 4), gradspec.randn(4), *[gradspec.randn(4, 1)] * 6)
    entry = gradspec.FunctionInfo(weighted, inputs=inputs, batch_dim=0, dtypes="float64")
    assert gradspec.run(entry, checks="batch_independence", devices="cpu", require="batch_independence").ok


def test_a_decorator_is_not_taken_for_a_rule_by_its_name():
    def wrapped_func(x):
        return x.sin() if x.sum() > 0 else x.cos()

    expect("unsupported", Apply, "aot_autograd", init=wrapped_func, kind="refusal")


def test_nan_in_float64_alone_is_no_loss_of_precision():
    def masked_softmax(x):
        hidden = torch.zeros_like(x).index_fill(0, torch.tensor([0]), torch.finfo(x.dtype).min)
        return (x + hidden).softmax(-1, dtype=torch.float32).to(x.dtype)

    passes(Apply, "precision", "lifted", init=masked_softmax)


def test_a_long_sum_may_be_taken_term_by_term():
    def in_order(x):
        return torch.from_numpy(x.float().numpy().cumsum(0)[-1])

    options = {"inputs": randn(50_000, 8), "twin": lambda x: x.sum(0), "dtypes": "float32", "differentiable": False}
    for kernel, status in ((in_order, "passed"), (lambda x: in_order(x.half()), "failed")):
        entry = gradspec.FunctionInfo(kernel, name="sum", **options)
        assert gradspec.run(entry, checks="twin", devices="cpu").results[0].status == status


def test_a_kernel_that_refuses_a_second_derivative_aloud_is_not_blamed():
    def refuse(*_):
        raise RuntimeError("double backwards on this kernel not supported")

    backward = custom(lambda cotangent, x: cotangent * x.cos(), refuse)
    expect("unsupported", Apply, "gradgrad", init=custom(torch.sin, backward), kind="refusal")
    fails(Apply, "gradgrad", init=custom(torch.sin, backward), supports_gradgrad=True, kind="broken_claim")


class Bounded(nn.Module):
    """It checks its bounds whenever they are loaded or moved."""

    def __init__(self, inner=None):
        super().__init__()
        self.register_buffer("bounds", torch.zeros(8))

    def _validate(self):
        if (self.bounds.diff() < 0).any().item():
            raise ValueError("the bounds must be sorted")

    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self._validate()

    def _apply(self, function):
        if function(self.bounds).is_meta:
            function(self.bounds).sum().item()
        return super()._apply(function)

    def forward(self, x):
        return x + self.bounds.sum()


def test_a_module_that_reads_its_buffers_when_loaded_or_moved_is_not_blamed():
    passes(Bounded, "state_dict", "initial weights")
    passes(Bounded, "conversion", "no other device")
    expect("unsupported", Bounded, "meta_init", init=(Bounded(),), kind="refusal")
