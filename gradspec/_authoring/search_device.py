"""The device on which this process tries samples. It is the CPU, except in a sandbox for an accelerator."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._backends.devices import Device
from gradspec._backends.registry import CPU
from gradspec._core.calls import FunctionInput
from gradspec._core.rng import seed_globals
from gradspec._spec.short_form import materialize

_device: Device = CPU


def search_device() -> Device:
    """Return the device on which samples are tried."""
    return _device


def search_on(device: Device) -> None:
    """Try samples on this device for the rest of this process's life. This is for workers."""
    global _device
    device.start()
    _device = device


def reseed() -> None:
    """Seed all generators, so that each attempt draws the same numbers."""
    seed_globals(0)
    _device.seed(0)


def random_state() -> Tensor:
    """Return a tensor that changes when the CPU or the device draws random numbers."""
    if _device is CPU:
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), _device.rng_state().flatten()])


def drawn(call: FunctionInput, dtype: torch.dtype, requires_grad: bool = True) -> FunctionInput:
    """Return the call with its specs drawn, on the device."""
    return materialize(call, _device.torch_device(), dtype, requires_grad)


def placed(module: nn.Module) -> nn.Module:
    """Move a newly built module to the device, and return it."""
    return module if _device is CPU else module.to(_device.torch_device())
