"""`check_module` works on copies, and never runs or changes the user's own model."""

import functools
import threading
import types
import weakref

import pytest
import torch
from helpers import (
    Apply,
    custom,
    passes,
)
from torch import nn

import gradspec
from gradspec._modules.cloning import clone_module

CHECKS = ["forward", "grad", "noncontiguous", "training_loop"]
GLOBAL = None


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Caller:
    def __init__(self, function):
        self.functions = {"forward": [function]}
        self.lock = threading.Lock()

    def __call__(self, x):
        return self.functions["forward"][0](x)


def through_a_global(layer):
    global GLOBAL
    GLOBAL = layer.forward
    return lambda x: GLOBAL(x)


def through_a_weak_reference(layer):
    reference = weakref.ref(layer)
    return lambda x: type(reference()).forward(reference(), x)


def through_a_proxy(layer):
    return functools.partial(type(layer).forward, weakref.proxy(layer))


def through_a_method(layer):
    original = layer.forward
    return types.MethodType(lambda self, x: original(x), layer)


def through_an_object(layer):
    caller = Caller(layer.forward)
    return lambda x: caller(x)


WRAPPERS = {
    "autocast": lambda layer: torch.autocast("cpu", enabled=False)(layer.forward),
    "compile": lambda layer: torch.compile(layer.forward, backend="eager"),
    "decorators": lambda layer: decorated(decorated(layer.forward)),
    "partial": lambda layer: functools.partial(decorated(layer.forward)),
    "default": lambda layer: lambda x, forward=layer.forward: forward(x),
    "held": lambda layer: Caller(decorated(layer.forward)),
    "object": through_an_object,
    "global": through_a_global,
    "weak": through_a_weak_reference,
    "proxy": through_a_proxy,
    "method": through_a_method,
}


def network(last=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), last())


def check_untouched(model, checks=CHECKS):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = gradspec.check_module(model, torch.randn(5, 4), checks=checks, devices="cpu", raise_exception=False)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name]), name
    assert all(parameter.grad is None for parameter in model.parameters())
    return report


@pytest.mark.parametrize("path", ["", "1"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_copy_of_a_wrapped_forward_runs_the_copy(kind, path):
    model = network()
    layer = model.get_submodule(path)
    layer.forward = WRAPPERS[kind](layer)
    clone = clone_module(model)
    clone(torch.randn(5, 4)).square().sum().backward()
    assert (model[1].num_batches_tracked, clone[1].num_batches_tracked) == (0, 1)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(parameter.grad is not None for parameter in clone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["autocast", "method"])
def test_a_wrapped_model_gets_its_own_verdict(kind):
    doubled = custom(torch.sin, lambda grad, x: 2 * grad * x.cos())
    for last, status in ((nn.Tanh, "passed"), (lambda: Apply(doubled), "failed")):
        model = network(last)
        model.forward = WRAPPERS[kind](model)
        assert [result.status for result in check_untouched(model, "grad").results] == [status]
        check_untouched(model)


def test_hooks_refer_to_the_copy():
    model = network()
    model.seen = []
    model[0].register_forward_hook(lambda module, args, output: model[1](output))
    model[2].register_forward_pre_hook(functools.partial(lambda log, module, args: log(1), model.seen.append))
    model[0].weight.register_hook(lambda grad: model.seen.append(2))
    clone = clone_module(model)
    clone(torch.randn(5, 4)).sum().backward()
    assert (model.seen, clone.seen) == ([], [1, 2])
    assert (model[1].num_batches_tracked, clone[1].num_batches_tracked) == (0, 2)


def test_a_module_that_only_a_closure_holds_is_copied_too():
    model, head = network(), nn.BatchNorm1d(4)
    model.register_forward_hook(lambda module, args, output: head(output))
    clone_module(model)(torch.randn(5, 4)).sum().backward()
    assert head.num_batches_tracked == 0
    assert head.weight.grad is None


def test_functions_that_hold_no_state_are_shared():
    model = Apply(decorated(torch.tanh))
    assert clone_module(model).function is model.function


def test_a_class_that_refers_to_its_instance_is_rejected_before_it_runs():
    class Singleton(nn.BatchNorm1d):
        calls = 0

        def forward(self, x):
            model.calls += 1
            return nn.BatchNorm1d.forward(model, x)

    model = Singleton(4)
    results = check_untouched(model).results
    assert {(result.status, result.kind) for result in results} == {("error", "bad_entry")}
    assert "would change your model" in results[0].message
    assert model.calls == 0


def test_a_deep_copy_that_shares_weights_is_rejected():
    class Shared(nn.LayerNorm):
        def __deepcopy__(self, memo):
            return self

    model = nn.Sequential(Shared(4))
    (result,) = check_untouched(model, "grad").results
    assert result.kind == "bad_entry"
    assert model[0].weight.dtype == torch.float32


def test_a_hook_from_the_first_call_does_not_pile_up():
    seen = []

    class Installs(nn.Sequential):
        is_installed = False

        def forward(self, x):
            if not self.is_installed:
                self[0].register_forward_hook(lambda module, args, output: seen.append(output))
                self.is_installed = True
            seen.clear()
            return super().forward(x), tuple(seen)

    for check in ("grad", "noncontiguous", "aot_autograd"):
        passes(Installs, check, init=nn.Linear(5, 2))
