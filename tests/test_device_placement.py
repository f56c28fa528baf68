"""`device_placement` finds tensors that stay on the CPU, and blames nothing that CUDA accepts."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, custom, expect, fails, line_of, passes, results
from torch import nn

import gradspec
from gradspec._backends.devices import has_python_backends

CHECK = "device_placement"
needs_simulated = pytest.mark.skipif(not has_python_backends(), reason="needs torch 2.10 or later")


@pytest.mark.skipif(has_python_backends(), reason="needs torch 2.9")
def test_an_older_torch_says_what_it_needs():
    expect("unsupported", nn.Tanh, CHECK, "torch 2.10")


def masked_later(x):
    mask = torch.ones(3, 5).triu(1)
    mask = mask.bool()
    return x.masked_fill(mask, 0)


@needs_simulated
def test_the_failure_names_the_line_that_made_the_tensor():
    fails(Apply, CHECK, init=masked_later, source=line_of(masked_later, 1), lenient=True)
    assert not hasattr(torch, "simulated")


@needs_simulated
def test_a_gradient_that_is_returned_on_the_cpu_is_traced_too():
    def backward(cotangent, x):
        return torch.full(x.shape, 2.0)

    fails(Apply, CHECK, init=custom(lambda x: 2 * x, backward), source=line_of(backward, 1))


def hooked(x):
    y = 2 * x
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * torch.ones(5))
    return y


def summed_into_a_cpu_scalar(x):
    total = torch.zeros(())
    total += x.sum()
    return total


@functools.cache
def table():
    return torch.arange(5.0)


def only_for_inference(x):
    return x if torch.is_grad_enabled() else x + torch.zeros(5)


BUGS = {
    "random": lambda x: x + torch.randn(x.shape),
    "cat": lambda x: torch.cat([torch.zeros(1, 5), x]),
    "gather": lambda x: x.gather(1, torch.zeros(3, 1, dtype=torch.long)),
    "cpu_indexed_by_device": lambda x: x * torch.ones(5)[x.argmax(0)].to(x.device),
    "convolution": lambda x: F.conv1d(x[:, None], torch.ones(1, 1, 2)),
    "numpy": lambda x: x * float(x.detach().numpy().max()),
    "generator": lambda x: x + torch.rand(5, device=x.device, generator=torch.Generator()),
    "in_place_scalar": summed_into_a_cpu_scalar,
    "global_cache": lambda x: x * table(),
    "hook": hooked,
    "inference": only_for_inference,
    "output": lambda x: torch.ones(x.shape),
    "lengths": lambda x: nn.utils.rnn.pack_padded_sequence(x, x.new_ones(5, dtype=torch.long)).data,
}
CORRECT = {
    "scalar": lambda x: torch.where(x > 0, x, torch.tensor(0.5)) * torch.tensor(2.0),
    "indices": lambda x: x[torch.arange(3), [0, 1, 2]] + x[torch.tensor([True, False, True])].sum(),
    "copy": lambda x: x * torch.empty_like(x).copy_(torch.ones(5)),
    "moved": lambda x: x + torch.arange(5).to(x.device, non_blocking=True) + torch.ones(5).type(x.type()),
    "numpy": lambda x: x * x.new_tensor(x.detach().cpu().numpy()),
    "returns_a_copy": lambda x: x.cpu(),
    "dropout": lambda x: F.dropout(x, 0.1),
}


@needs_simulated
@pytest.mark.parametrize("name", BUGS)
def test_bugs_fail(name):
    fails(lambda: Apply(BUGS[name]), CHECK)


@needs_simulated
@pytest.mark.parametrize("name", CORRECT)
def test_what_cuda_accepts_passes(name):
    passes(lambda: Apply(CORRECT[name]), CHECK)


class Caches(nn.Module):
    ramp = None

    def __init__(self, by_device):
        super().__init__()
        self.by_device = by_device

    def forward(self, x):
        if self.ramp is None or (self.by_device and self.ramp.device != x.device):
            self.ramp = torch.arange(5, device=x.device)
        return x + self.ramp


class RegistersOnTheCpu(nn.Module):
    def forward(self, x):
        if not hasattr(self, "ramp"):
            self.register_buffer("ramp", torch.arange(5))
        return x + self.ramp


@needs_simulated
def test_caches_are_tried_new_and_after_a_call_on_the_cpu():
    fails(Caches, CHECK, "after a call on the CPU", "'ramp'", init={"by_device": False})
    passes(Caches, CHECK, init={"by_device": True})
    fails(RegistersOnTheCpu, CHECK, source=line_of(RegistersOnTheCpu.forward, 2))


class KeepsParameterInList(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        self.weights = [self.weight]

    def forward(self, x, layer):
        return layer(x) @ self.weights[0].T


@needs_simulated
def test_parameters_keep_their_identity_and_layers_in_arguments_move():
    passes(KeepsParameterInList, CHECK, inputs=(gradspec.randn(3, 5), nn.Linear(5, 5)))


class RemembersItsDevice(nn.Module):
    def __init__(self, device=None, scale=1.0):
        super().__init__()
        self.place = device
        self.scale = scale

    def forward(self, x):
        return self.scale * x + torch.ones(5, device=self.place)


class Packs(nn.Module):
    def forward(self, x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths).data


@needs_simulated
def test_conventions_are_warnings_for_a_lenient_entry():
    fails(RemembersItsDevice, CHECK, "device=")
    expect("warning", RemembersItsDevice, CHECK, lenient=True)
    expect("warning", RemembersItsDevice, CHECK, "register_buffer", init={"scale": torch.rand(5)}, lenient=True)
    packed = {"inputs": (gradspec.randn(3, 2), torch.tensor([3, 2]))}
    fails(Packs, CHECK, suggestion="cpu_inputs=('lengths',)", **packed)
    passes(Packs, CHECK, cpu_inputs="lengths", **packed)


def moved_for_cuda(x):
    ramp = torch.arange(5)
    if x.is_cuda:
        ramp = ramp.cuda()
    return x + ramp


@needs_simulated
def test_limits_of_the_simulated_device_are_not_failures():
    expect("unsupported", Apply, CHECK, "CUDA by name", init=moved_for_cuda)
    expect("unsupported", Apply, CHECK, "sparse", init=lambda x: x.to_sparse().to_dense())
    lock = threading.Lock()
    expect("unsupported", lambda: lock and nn.Tanh(), CHECK, "pickl")


class TrainsOnly(nn.Module):
    def __init__(self, has_bug):
        super().__init__()
        self.has_bug = has_bug

    def forward(self, x):
        assert self.training
        return x + torch.ones(5, device=None if self.has_bug else x.device)


@needs_simulated
def test_a_mode_that_raises_on_the_cpu_excuses_no_other():
    in_train_mode = results(TrainsOnly, CHECK, init={"has_bug": False})[0]
    assert [waiver.rule for waiver in in_train_mode.waivers] == ["mode_raises_on_cpu"]
    assert results(TrainsOnly, CHECK, init={"has_bug": True})[0].status == "failed"
