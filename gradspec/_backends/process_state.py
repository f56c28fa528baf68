"""The process-wide settings that a module could change, and that a case must leave as it found them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _private(name: str) -> _Setting:
    """Return the setting behind `torch._C._get_<name>`. The public flags of `torch.backends` can be frozen."""
    return _Setting(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}"))


def _default_device() -> torch.device | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _global_hooks(name: str) -> _Setting:
    """Return one of nn.Module's tables of global hooks as a setting."""
    table = getattr(torch.nn.modules.module, f"_global_{name}")
    return _Setting(table.copy, lambda hooks: (table.clear(), table.update(hooks)))


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Once `fp32_precision` is set, the old getter raises.
        return None


_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    _Setting(_default_device, torch.set_default_device),
    _Setting(_determinism, lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])),
    _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda modes: torch.set_anomaly_enabled(*modes),
    ),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(_matmul_precision, lambda precision: torch.set_float32_matmul_precision(precision or "highest")),
    _Setting(functools.partial(torch.is_autocast_enabled, "cpu"), functools.partial(torch.set_autocast_enabled, "cpu")),
    *map(_private, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")),
    *map(_global_hooks, ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")),
    # A capture that fails leaves its own behind, at which every later compilation would break.
    *(_global_hooks(f"{kind}_registration_hooks") for kind in ("buffer", "parameter", "module")),
    _Setting(os.getcwd, os.chdir),
    *(_attribute(sys, stream) for stream in ("stdin", "stdout", "stderr")),
)


@contextmanager
def setting_variable(name: str, value: str) -> Iterator[None]:
    """A context in which an environment variable has this value."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """A context that puts back each process-wide setting that is changed inside it."""
    before = [setting.get() for setting in _SETTINGS]
    try:
        yield
    finally:
        for setting, value in zip(_SETTINGS, before, strict=True):
            if setting.get() != value:
                setting.set(value)
