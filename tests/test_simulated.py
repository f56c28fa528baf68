"""The device `simulated` keeps CUDA's rules, and gradspec's own checks work on an accelerator."""

import threading

import pytest
import torch
from helpers import Apply, custom, expect, fails, passes, results
from torch import nn

import gradspec
from gradspec._backends.devices import has_python_backends
from gradspec._backends.registry import SIMULATED, available_devices

pytestmark = pytest.mark.skipif(not has_python_backends(), reason="needs torch 2.10 or later")
EAGER = ["values", "gradients", "contract", "kernels"]


def assert_clean(found, *passed):
    assert [(result.id, result.message) for result in found if result.status in ("failed", "error")] == []
    assert {result.check for result in found if result.status == "passed"} >= set(passed)


def test_it_is_used_only_when_named_and_stays_out_of_this_process():
    assert SIMULATED not in available_devices()
    fails(Apply, "forward", "same device", init=lambda x: x + torch.ones(5), device="simulated")
    assert not hasattr(torch, "simulated")


def test_backward_runs_on_another_thread():
    def backward(cotangent, x):
        assert threading.current_thread() is not threading.main_thread()
        return cotangent

    passes(lambda: Apply(custom(torch.clone, backward)), "grad", device="simulated")


def test_it_has_a_generator_of_its_own():
    def draws(x):
        before = torch.get_rng_state()
        noise = torch.rand_like(x)
        assert x.is_cpu or torch.equal(before, torch.get_rng_state())
        return x * noise

    passes(Apply, "grad", init=draws, device="simulated")


def test_an_assert_is_sticky_and_costs_only_its_own_case():
    def swallows_the_error(x):
        try:
            return x[torch.tensor([7])]
        except (IndexError, RuntimeError):
            return 2 * x

    fails(Apply, "forward", "device-side assert", init=swallows_the_error, device="simulated")
    passes(nn.Tanh, "forward", device="simulated")


def test_what_it_lacks_is_unsupported():
    expect("unsupported", Apply, "forward", init=lambda x: x.to_sparse().to_dense(), device="simulated")


class NeedsTheDevice(nn.Linear):
    def forward(self, x):
        assert not x.is_cpu
        return super().forward(x)


def test_a_module_without_a_cpu_path_gets_the_contracts_on_the_device():
    entry = gradspec.ModuleInfo(
        NeedsTheDevice, init=(5, 2), inputs=gradspec.randn(3, 5), dtypes="float32", device_dtypes={"cpu": ()}
    )
    found = gradspec.run(entry, checks=[*EAGER, "device_parity"], devices=["cpu", "simulated"]).results
    assert_clean(found, "grad", "state_dict", "registration", "pickle", "meta_init")


def test_recurrent_layers_have_gradients_in_eval_mode():
    options = {"init": (5, 2), "train_and_eval_differ": True}
    assert_clean(results(nn.LSTM, "device_parity", device="simulated", **options), "device_parity")


def test_recurrent_layers_have_dropout_between_their_layers():
    init = gradspec.FunctionInput(5, 2, num_layers=2, dropout=0.5)
    found = results(nn.GRU, ["device_parity", "grad_mode"], device="simulated", init=init)
    assert_clean(found, "device_parity", "grad_mode")


def test_the_draws_of_a_probe_are_recorded_once():
    passes(nn.AlphaDropout, "noncontiguous", device="simulated")


class Cell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x[0])[0]


class WholeLayer(nn.Module):
    """The twin of `Cell`."""

    def __init__(self, *sizes):
        super().__init__()
        self.layer = nn.LSTM(*sizes)

    def forward(self, x):
        return self.layer(x[:1])[0][0]


def as_whole_layer(state):
    return {f"layer.{name}_l0": tensor for name, tensor in state.items()}


def test_a_recurrent_twin_has_gradients_in_eval_mode():
    twin = gradspec.Twin(WholeLayer, weights=as_whole_layer)
    options = {"init": (5, 2), "inputs": gradspec.randn(1, 5), "twin": twin, "train_and_eval_differ": True}
    passes(Cell, "twin", device="simulated", **options)


def test_dynamic_shapes_passes_a_linear_layer():
    passes(nn.Linear, "dynamic_shapes", init=(5, 2), batch_dim=0, device="simulated")
