import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WRONG_INPUT_GRADIENT,
    WRONG_OUTPUT,
    WRONG_X_GRADIENT,
    Apply,
    assert_facts,
    custom,
    expect,
    fails,
    line_of,
    passes,
    results,
    wrong_gradient_of,
)
from torch import nn

import gradspec
from gradspec import rand, randn
from gradspec._backends.devices import has_python_backends


class Sound(nn.Module):
    """Random and stateful, as no check may mind."""

    def __init__(self, inplace=False, device=None, dtype=None):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2, device=device, dtype=dtype)
        self.register_buffer("level", torch.zeros(3, 1, 1, device=device, dtype=dtype))
        self.act, self.drop = nn.LeakyReLU(inplace=inplace), nn.Dropout(0.3)

    def forward(self, x):
        features = self.conv(x)
        output = self.drop(self.act(features - 0.5))
        if self.training and len(x):
            self.level += features.detach().mean()
        return output


@pytest.mark.parametrize("seed", range(2))
def test_every_check_passes_on_a_sound_module(seed):
    checks = ["contract", "edge_values", "meta_load", "autocast", "checkpoint"]
    found = results(Sound, checks, inputs=randn(2, 2, 3, 3), batch_dim=0, train_and_eval_differ=True, seed=seed)
    assert len(found) == 2 * 21
    unavailable = () if has_python_backends() else ("device_placement",)
    found = [result for result in found if result.check not in unavailable]
    assert [(each.id, each.message) for each in found if each.status != "passed"] == []


def test_noncontiguous():
    def viewing(x, *_):
        return -x.view(-1).view_as(x)

    for function in (viewing, custom(torch.neg, viewing)):
        fails(Apply, "noncontiguous", init=function, kind="exception", source=line_of(viewing, 1))
    fails(Apply, "noncontiguous", init=(lambda x, w: x * w.as_strided((5,), (1,)), 5), **WRONG_OUTPUT)
    fails(Apply, "noncontiguous", init=lambda x: x * (1 + (0 in x.stride())), **WRONG_OUTPUT)


def test_a_fault_in_torchs_own_layer_with_strided_weights_is_not_its_users():
    fails(nn.BatchNorm1d, "noncontiguous", init=5, **WRONG_INPUT_GRADIENT)
    passes(lambda: nn.Sequential(nn.BatchNorm1d(5)), "noncontiguous")


def test_an_operator_may_refuse_the_strides_of_a_parameter_but_a_view_may_not():
    def picky(x, weight):
        if not weight.is_contiguous():
            raise RuntimeError("invalid strides")
        return x @ weight

    def viewing(x, weight):
        return x * weight.view(-1).sum()

    passes(Apply, "noncontiguous", "refuses transposed parameters", init=(picky, (5, 2)))
    fails(Apply, "noncontiguous", init=(viewing, (5, 2)), kind="exception", source=line_of(viewing, 1))


def test_memory_format():
    image = randn(2, 3, 2, 2)
    fails(Apply, "memory_format", init=lambda x: x.view(2, -1), inputs=image, kind="exception", raised="RuntimeError")
    flattening = (lambda x, w: F.conv2d(x, w).contiguous(), (2, 3, 1, 1))
    fails(
        Apply, "memory_format", init=flattening, inputs=image, module_memformat_affects_out=True, kind="broken_contract"
    )
    expect("skipped", nn.ReLU, "memory_format", kind="not_applicable")


class Switchable(nn.Module):
    def __init__(self, plain, writing, inplace=False):
        super().__init__()
        self.function = writing if inplace else plain

    def forward(self, x):
        return self.function(x)


def test_inplace():
    fails(Switchable, "inplace", init=(torch.relu, torch.tanh_), **WRONG_OUTPUT)
    fails(Switchable, "inplace", init=(torch.relu_, torch.relu_), kind="broken_contract", tensor="x")


def test_train_eval():
    rarely = {"init": lambda x: x * (torch.rand(()) > 0.1)}
    fails(Apply, "train_eval", suggestion="deterministic_eval=False", **rarely)
    passes(Apply, "train_eval", deterministic_eval=False, train_and_eval_differ=False, **rarely)
    fails(
        nn.Dropout, "train_eval", train_and_eval_differ=False, suggestion="train_and_eval_differ=True", **WRONG_OUTPUT
    )

    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x

    fails(Counts, "train_eval", kind="broken_contract", tensor="calls")


def test_grad_mode():
    class Caches(nn.Linear):
        scaled = None

        def forward(self, x):
            self.scaled = 2 * self.weight if self.scaled is None else self.scaled
            return x @ self.scaled.T

    fails(Apply, "grad_mode", init=lambda x: x + torch.is_grad_enabled(), **WRONG_OUTPUT)
    fails(Caches, "grad_mode", init=(5, 2), **wrong_gradient_of("weight"))


class Holds(nn.Module):
    """Multiplies by whatever `make(self)` gives it to hold in a plain attribute."""

    def __init__(self, make, use=torch.mul):
        super().__init__()
        self.use = use
        self.held = make()

    def forward(self, x):
        return self.use(x, self.held)


def test_registration():
    in_a_dict = (lambda: {"first": nn.Linear(5, 2)}, lambda x, held: held["first"](x))
    fails(Holds, "registration", "held['first']", init=in_a_dict, kind="broken_contract")
    fails(Holds, "registration", init=lambda: torch.ones(5, requires_grad=True), kind="broken_contract", tensor="held")
    fails(
        Apply,
        "registration",
        init=(lambda x, used, unused: x * used, 5, 5),
        kind="missing_gradient",
        tensor="parameter 'weights.1'",
    )
    passes(Apply, "registration", init=(lambda x, w: x * w if torch.rand(()) < 0.4 else x, 5))


def test_state_dict():
    class Stale(nn.Linear):
        doubled = None

        def forward(self, x):
            self.doubled = 2 * self.weight.detach() if self.doubled is None else self.doubled
            return x @ self.doubled.T

    fails(Holds, "state_dict", init=lambda: torch.randn(5), **WRONG_OUTPUT)
    fails(Stale, "state_dict", "used instance", "doubled", init=(5, 2), **WRONG_OUTPUT)


@pytest.mark.parametrize("check", ["pickle", "deepcopy"])
def test_copies(check):
    class Forgets(nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.bias = None

    fails(Holds, check, init=(threading.Lock, torch.sin), kind="exception", raised="TypeError")
    fails(Forgets, check, init=(5, 2), kind="wrong_structure", tensor="gradient of parameter 'bias'")


def test_a_copy_must_not_use_the_original():
    class Closes(nn.Linear):
        def __init__(self):
            super().__init__(5, 2)
            self.project = lambda x: x @ self.weight.T

        def forward(self, x):
            return self.project(x)

    fails(Closes, "deepcopy", **WRONG_OUTPUT)


def test_repr():
    class Misspelt(nn.ReLU):
        def extra_repr(self):
            return self.in_place

    fails(Misspelt, "repr", kind="exception", source=line_of(Misspelt.extra_repr, 1))


@pytest.mark.parametrize("forgotten", ["device", "dtype"])
def test_factory_kwargs(forgotten):
    class Partial(nn.Linear):
        def __init__(self, device=None, dtype=None):
            super().__init__(5, 2, device=device, dtype=dtype)
            self.register_buffer("scale", torch.ones(2, **{"device": device, "dtype": dtype, forgotten: None}))

    fails(Partial, "factory_kwargs", kind="broken_contract", tensor="scale")


def test_conversion():
    fails(Holds, "conversion", init=(lambda: torch.ones(5, 5), torch.mm), kind="exception", raised="RuntimeError")
    fails(Holds, "conversion", init=lambda: torch.ones(5), kind="exception", raised="RuntimeError")
    passes(Holds, "conversion", init=(lambda: torch.ones(5), lambda x, held: x * held.to(x)))


def test_meta():
    class Unsaved(nn.Module):
        def __init__(self, device=None):
            super().__init__()
            self.register_buffer("ramp", torch.arange(5.0, device=device), persistent=False)

        def forward(self, x):
            return x * self.ramp

    fails(Holds, "meta_init", init=lambda: torch.ones(5), kind="exception", raised="RuntimeError")
    fails(Unsaved, "meta_init", init="cpu", kind="broken_contract", tensor="ramp")
    passes(Unsaved, "meta_init")
    fails(Unsaved, "meta_load", **WRONG_OUTPUT)


def test_batch_independence():
    fails(Apply, "batch_independence", init=lambda x: x - x.detach().mean(0), batch_dim=0, **WRONG_OUTPUT)
    fails(Apply, "batch_independence", init=lambda x: x + (x - x.detach()).roll(1, 0), batch_dim=0, **WRONG_X_GRADIENT)
    fails(Apply, "batch_independence", init=torch.squeeze, batch_dim=0, kind="wrong_structure", tensor="output")
    passes(Apply, "batch_independence", init=lambda x: x.cumsum(0), batch_dim=1)
    expect("skipped", nn.ReLU, "batch_independence", kind="not_applicable")


def test_edge_values():
    def length(x):
        return x.square().sum(-1).sqrt()

    not_finite = {"kind": "not_finite", "tensor": "gradient of input 'x'"}
    fails(Apply, "edge_values", init=length, **not_finite)
    passes(Apply, "edge_values", init=length, inputs=rand(3, 5, low=1, high=2))
    fails(Apply, "edge_values", init=lambda x: x.var(-1).sqrt(), inputs=rand(3, 5, low=1, high=2), **not_finite)

    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(5))

        def forward(self, x):
            self.mean += x.detach().mean(0)
            return x

    fails(Averages, "edge_values", "an empty batch", kind="not_finite", tensor="buffer 'mean'")


def test_autocast():
    def backward(g, x, w):
        return g @ w.T, x.T @ g

    def detaching(x, w):
        return x * (w.detach() if torch.is_autocast_enabled("cpu") else w)

    fails(Apply, "autocast", init=(custom(torch.mm, backward), (5, 2)), kind="exception", source=line_of(backward, 1))
    fails(Apply, "autocast", init=(detaching, 5), kind="missing_gradient", tensor="gradient of parameter 'weights.0'")


def test_checkpoint():
    class Anneals(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return (x * self.calls).sin()

    fails(Anneals, "checkpoint", **WRONG_X_GRADIENT)


def test_eval_mode_must_not_switch_dropout_off_for_good():
    class Drops(nn.Module):
        is_active = True

        def forward(self, x):
            self.is_active = self.is_active and self.training
            return F.dropout(x, 0.5, self.is_active)

    assert_facts(results(Drops, "train_eval")[0], status="failed", kind="broken_contract")


def test_edge_values_are_tried_in_16_bits():
    def normalised(x):
        return x / (x.abs().sum(-1, keepdim=True) + 1e-10)

    found = results(Apply, "edge_values", init=normalised, dtypes=["float32", "float16"])
    assert [(each.dtype, each.status) for each in found] == [(torch.float32, "passed"), (torch.float16, "failed")]
    passes(Apply, "edge_values", init=lambda x: normalised(x.float()).to(x.dtype), dtypes="float16")


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [(0, "passed"), (0.002, "failed")])
def test_long_sums_in_another_order_are_no_fault(error, status):
    def convolutions():
        layers = [each for _ in range(6) for each in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
        by_layout = Apply(lambda x: x if x.is_contiguous() else x * (1 + error))
        return nn.Sequential(*layers, by_layout, nn.AdaptiveAvgPool2d(1))

    found = results(convolutions, "memory_format", inputs=gradspec.randn(2, 16, 48, 48))
    assert {each.status for each in found} == {status}
