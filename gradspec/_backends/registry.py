"""The devices that gradspec knows: its own, those of the `gradspec.devices` entry points, and registered ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from gradspec._backends.accelerators import Cuda, Mps, Xpu
from gradspec._backends.devices import Cpu, Device
from gradspec._backends.process_state import restoring_process_state
from gradspec._backends.simulated.device import Simulated
from gradspec._backends.xla import Xla, without_patches
from gradspec._core.errors import UsageError, entry_code, summarize, unknown
from gradspec._core.plugins import entry_points
from gradspec._core.rng import freeze_python_generators, freeze_torch_generators

CPU = Cpu()
SIMULATED = Simulated()
_DEVICES: dict[str, Device] = {device.name: device for device in (CPU, Xla(), Cuda(), Mps(), Xpu(), SIMULATED)}
DeviceClass = TypeVar("DeviceClass", bound=type[Device])


def register_device(device_class: DeviceClass) -> DeviceClass:
    """Adds a `Device` subclass under its name. It works as a class decorator.

    Args:
        device_class: The subclass. To replace a known device, subclass its class.

    Examples:
        >>> @register_device
        ... class Npu(Device):
        ...     name = "npu"
        ...     def is_available(self):
        ...         return hasattr(torch, "npu")
    """
    if not (isinstance(device_class, type) and issubclass(device_class, Device)):
        raise UsageError(f"register_device takes a subclass of gradspec.Device, not {device_class!r}")
    name = getattr(device_class, "name", None)
    if not (isinstance(name, str) and name.isidentifier() and name.islower()):
        raise UsageError(f"{device_class.__name__}.name must be a lower-case identifier, not {name!r}")
    if name in _DEVICES and not issubclass(device_class, type(_DEVICES[name])):
        raise UsageError(f"device {name!r} is already registered; subclass its class to extend it")
    _DEVICES[name] = device_class()
    return device_class


@functools.cache
def _load_entry_points() -> None:
    for point in entry_points("gradspec.devices"):
        with entry_code(f"loading the device entry point {point.name!r}"):
            register_device(point.load())


def known_devices() -> dict[str, Device]:
    """Return all devices by name, available or not."""
    _load_entry_points()
    return _DEVICES


def available_devices() -> list[Device]:
    """Return the devices of a run that names none."""
    return [device for device in known_devices().values() if device.runs_by_default and device.is_available()]


def device_named(name: str) -> Device:
    """Return the device of this name, available or not."""
    if name not in known_devices():
        raise UsageError(unknown("device", name, known_devices()))
    return _DEVICES[name]


def require_device(name: str) -> Device:
    """Return the device of this name, or raise a UsageError that says how to get it."""
    device = device_named(name)
    if not device.is_available():
        raise UsageError(f"device {name!r} is not available here; {device.install_hint}")
    return device


#: The devices that a failed kernel has made unusable for the rest of this process, each with the error.
SPOILED: dict[str, str] = {}


def is_spoiled(device: Device) -> bool:
    """Whether a failed kernel has left the device in a sticky error state. It runs a small kernel to find out."""
    if device.asserts_asynchronously and device.name not in SPOILED:
        try:
            device.sync()
            device.fetch([torch.ones(1).to(device.torch_device()) + 1])
        except Exception as error:
            SPOILED[device.name] = summarize(error)
    return device.name in SPOILED


def split_index(name: Any) -> tuple[Any, int]:
    """Split a device name into its type and its index: `cuda:1` is ("cuda", 1)."""
    if not isinstance(name, (str, torch.device)):
        return name, 0
    kind, _, index = str(name).partition(":")
    return (kind, int(index)) if index.isdecimal() else (str(name), 0)


@contextmanager
def using_device(device: Device, index: int = 0) -> Iterator[None]:
    """A context for one case on the device. Global settings and torch's generators are as before when it ends."""
    try:
        device.start()
    except Exception as error:
        raise UsageError(f"device {device.name!r} did not start ({error}); {device.install_hint}") from error
    if device.name in SPOILED:
        raise UsageError(
            f"an earlier case has spoiled {device.name} for this process ({SPOILED[device.name]}); "
            "`gradspec run` goes on in a new one"
        )
    if index and index >= device.count():
        raise UsageError(f"there is no {device.name}:{index}, only {device.count()} such devices")
    with (
        restoring_process_state(),
        freeze_torch_generators(),
        without_patches(),
        device.selecting(index),
        device.session(),
    ):
        try:
            yield
        finally:
            is_spoiled(device)  # However the case ends, a worker whose device is unusable must know it.


@contextmanager
def running_on(device: Device, index: int = 0) -> Iterator[None]:
    """A context for one test or assertion of the user's. It also puts back Python's and NumPy's generators."""
    with freeze_python_generators(), using_device(device, index):
        yield
