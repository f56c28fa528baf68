import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, expect, fails, passes, results
from torch import nn

from gradspec import rand, randn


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
    assert len(found) == 2 * 19
    assert [(each.id, each.message) for each in found if each.status != "passed"] == []


def test_noncontiguous():
    fails(Apply, "noncontiguous", "inputs", init=lambda x: x.view(-1))
    fails(Apply, "noncontiguous", "strided parameters", init=(lambda x, w: x * w.as_strided((5,), (1,)), 5))
    fails(Apply, "noncontiguous", "cotangents", init=custom(torch.neg, lambda g, x: -g.view(-1).view_as(x)))
    fails(Apply, "noncontiguous", "expanded inputs", init=lambda x: x * (1 + (0 in x.stride())))


def test_a_fault_in_torchs_own_layer_with_strided_weights_is_not_its_users():
    fails(nn.BatchNorm1d, "noncontiguous", "strided parameters", init=5)
    passes(lambda: nn.Sequential(nn.BatchNorm1d(5)), "noncontiguous", "torch's own layers")


def test_an_operator_may_refuse_the_strides_of_a_parameter_but_a_view_may_not():
    def picky(x, weight):
        if not weight.is_contiguous():
            raise RuntimeError("invalid strides")
        return x @ weight

    passes(Apply, "noncontiguous", "refuses transposed parameters", init=(picky, (5, 2)))
    fails(Apply, "noncontiguous", "transposed parameters", init=(lambda x, weight: x * weight.view(-1).sum(), (5, 2)))


def test_memory_format():
    image = randn(2, 3, 2, 2)
    fails(Apply, "memory_format", "channels-last inputs", init=lambda x: x.view(2, -1), inputs=image)
    flattening = (lambda x, w: F.conv2d(x, w).contiguous(), (2, 3, 1, 1))
    fails(Apply, "memory_format", "not channels-last", init=flattening, inputs=image, module_memformat_affects_out=True)
    expect("skipped", nn.ReLU, "memory_format")


class Switchable(nn.Module):
    def __init__(self, plain, writing, inplace=False):
        super().__init__()
        self.function = writing if inplace else plain

    def forward(self, x):
        return self.function(x)


def test_inplace():
    fails(Switchable, "inplace", "with inplace=True", init=(torch.relu, torch.tanh_))
    fails(Switchable, "inplace", "with inplace=False, forward changed", init=(torch.relu_, torch.relu_))


def test_train_eval():
    rarely = {"init": lambda x: x * (torch.rand(()) > 0.1)}
    fails(Apply, "train_eval", "does not repeat", **rarely)
    passes(Apply, "train_eval", deterministic_eval=False, **rarely)
    fails(nn.Dropout, "train_eval", "train_and_eval_differ=True")

    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x

    fails(Counts, "train_eval", "changed 'calls'")


def test_grad_mode():
    class Caches(nn.Linear):
        scaled = None

        def forward(self, x):
            self.scaled = 2 * self.weight if self.scaled is None else self.scaled
            return x @ self.scaled.T

    fails(Apply, "grad_mode", "under no_grad", init=lambda x: x + torch.is_grad_enabled())
    fails(Caches, "grad_mode", "after a call under no_grad", "weight", init=(5, 2))


class Holds(nn.Module):
    """Multiplies by whatever `make(self)` gives it to hold in a plain attribute."""

    def __init__(self, make, use=torch.mul):
        super().__init__()
        self.use = use
        self.held = make()

    def forward(self, x):
        return self.use(x, self.held)


def test_registration():
    fails(
        Holds,
        "registration",
        "held['first']",
        init=(lambda: {"first": nn.Linear(5, 2)}, lambda x, held: held["first"](x)),
    )
    fails(Holds, "registration", "held requires grad", init=lambda: torch.ones(5, requires_grad=True))
    fails(Apply, "registration", "parameter 'weights.1'", init=(lambda x, used, unused: x * used, 5, 5))
    passes(Apply, "registration", init=(lambda x, w: x * w if torch.rand(()) < 0.4 else x, 5))


def test_state_dict():
    class Stale(nn.Linear):
        doubled = None

        def forward(self, x):
            self.doubled = 2 * self.weight.detach() if self.doubled is None else self.doubled
            return x @ self.doubled.T

    fails(Holds, "state_dict", "new instance", "did not restore: held", init=lambda: torch.randn(5))
    fails(Stale, "state_dict", "used instance", "doubled", init=(5, 2))


@pytest.mark.parametrize("check", ["pickle", "deepcopy"])
def test_copies(check):
    class Forgets(nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.bias = None

    fails(Holds, check, "raised TypeError", init=(threading.Lock, torch.sin))
    fails(Forgets, check, "the copy", init=(5, 2))


def test_a_copy_must_not_use_the_original():
    class Closes(nn.Linear):
        def __init__(self):
            super().__init__(5, 2)
            self.project = lambda x: x @ self.weight.T

        def forward(self, x):
            return self.project(x)

    fails(Closes, "deepcopy", "still uses the original's 'weight'")


def test_repr():
    class Misspelt(nn.ReLU):
        def extra_repr(self):
            return self.in_place

    fails(Misspelt, "repr", "in_place")


@pytest.mark.parametrize("forgotten", ["device", "dtype"])
def test_factory_kwargs(forgotten):
    class Partial(nn.Linear):
        def __init__(self, device=None, dtype=None):
            super().__init__(5, 2, device=device, dtype=dtype)
            self.register_buffer("scale", torch.ones(2, **{"device": device, "dtype": dtype, forgotten: None}))

    fails(Partial, "factory_kwargs", f"with {forgotten}=", "'scale'")


def test_conversion():
    fails(Holds, "conversion", ".double()", "held", init=(lambda: torch.ones(5, 5), torch.mm))
    fails(Holds, "conversion", ".to('meta')", "held", init=lambda: torch.ones(5))
    passes(Holds, "conversion", init=(lambda: torch.ones(5), lambda x, held: x * held.to(x)))


def test_meta():
    class Unsaved(nn.Module):
        def __init__(self, device=None):
            super().__init__()
            self.register_buffer("ramp", torch.arange(5.0, device=device), persistent=False)

        def forward(self, x):
            return x * self.ramp

    fails(Holds, "meta_init", "held", init=lambda: torch.ones(5))
    fails(Unsaved, "meta_init", "'ramp' is on cpu", init="cpu")
    passes(Unsaved, "meta_init")
    fails(Unsaved, "meta_load", "never filled: ramp")


def test_batch_independence():
    fails(Apply, "batch_independence", "other rows", init=lambda x: x - x.detach().mean(0), batch_dim=0)
    fails(Apply, "batch_independence", "in other rows", init=lambda x: x + (x - x.detach()).roll(1, 0), batch_dim=0)
    fails(Apply, "batch_independence", "batch of one", init=torch.squeeze, batch_dim=0)
    passes(Apply, "batch_independence", init=lambda x: x.cumsum(0), batch_dim=1)
    expect("skipped", nn.ReLU, "batch_independence", "no batch_dim")


def test_edge_values():
    def length(x):
        return x.square().sum(-1).sqrt()

    fails(Apply, "edge_values", "for zeros", "though the output is finite", init=length)
    passes(Apply, "edge_values", init=length, inputs=rand(3, 5, low=1, high=2))
    fails(Apply, "edge_values", "for ties", init=lambda x: x.var(-1).sqrt(), inputs=rand(3, 5, low=1, high=2))

    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(5))

        def forward(self, x):
            self.mean += x.detach().mean(0)
            return x

    fails(Averages, "edge_values", "an empty batch", "buffer 'mean'")


def test_autocast():
    product = custom(torch.mm, lambda g, x, w: (g @ w.T, x.T @ g))
    fails(Apply, "autocast", "backward raised", init=(product, (5, 2)))
    fails(
        Apply, "autocast", "is lost", init=(lambda x, w: x * (w.detach() if torch.is_autocast_enabled("cpu") else w), 5)
    )


def test_checkpoint():
    class Anneals(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return (x * self.calls).sin()

    fails(Anneals, "checkpoint", "gradient of input 'x'")
