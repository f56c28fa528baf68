"""The devices that gradspec knows: its own, those of the `gradspec.devices` entry points, and registered ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from gradspec._backends.devices import Cpu, Cuda, Device, Mps, Xpu
from gradspec._backends.process_state import restoring_process_state
from gradspec._backends.xla import Xla, without_patches
from gradspec._core.errors import UsageError, entry_code, unknown
from gradspec._core.plugins import entry_points
from gradspec._core.rng import freeze_rng_state

CPU = Cpu()
_DEVICES: dict[str, Device] = {device.name: device for device in (CPU, Xla(), Cuda(), Mps(), Xpu())}
DeviceClass = TypeVar("DeviceClass", bound=type[Device])


def register_device(device_class: DeviceClass) -> DeviceClass:
    """Adds a `Device` subclass under its name. Works as a class decorator."""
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
    _load_entry_points()
    return _DEVICES


def available_devices() -> list[Device]:
    return [device for device in known_devices().values() if device.is_available()]


def device_named(name: str) -> Device:
    if name not in known_devices():
        raise UsageError(unknown("device", name, known_devices()))
    return _DEVICES[name]


def require_device(name: str) -> Device:
    device = device_named(name)
    if not device.is_available():
        raise UsageError(f"device {name!r} is not available here; {device.install_hint}")
    return device


@contextmanager
def running_on(device: Device) -> Iterator[None]:
    """Surrounds one case or test. Global settings and random state are as before when it ends."""
    try:
        device.start()
    except Exception as error:
        raise UsageError(f"device {device.name!r} did not start ({error}); {device.install_hint}") from error
    with restoring_process_state(), freeze_rng_state(), without_patches(), device.session():
        yield
