"""The accelerators that torch itself ships."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from gradspec._backends.devices import Device
from gradspec._backends.process_state import setting_variable
from gradspec._core.dtypes import Dtypes

_TF32_OPERATIONS = ("matmul", "conv", "rnn")


def _tf32_settings() -> list[tuple[Callable[[Any], object], Any, Any]]:
    """Return each TF32 switch as its setter, its present value, and its value for off.

    torch has an older and a newer set of switches. Where the newer one has been used, reading an older one raises. The
    older cuDNN switch only makes convolutions inherit the newer global one, so it cannot turn that off.
    """
    newer: list[tuple[Callable[[Any], object], Any, Any]] = [
        (
            functools.partial(torch._C._set_fp32_precision_setter, "cuda", operation),
            torch._C._get_fp32_precision_getter("cuda", operation),
            "ieee",
        )
        for operation in _TF32_OPERATIONS
    ]
    if "tf32" in (torch._C._get_fp32_precision_getter(backend, "all") for backend in ("generic", "cuda")):
        return newer
    try:
        return [
            (torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32(), False),
            (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision(), "highest"),
        ]
    except RuntimeError:
        return newer


@contextmanager
def without_tf32() -> Iterator[None]:
    """A context with full float32 products. cuDNN and Triton's `tl.dot` round them to ten bits by default."""
    settings = _tf32_settings()
    try:
        for setter, _, off in settings:
            setter(off)
        with setting_variable("TRITON_F32_DEFAULT", "ieee"):
            yield
    finally:
        for setter, before, _ in settings:
            setter(before)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


class Cuda(Device):
    name = "cuda"
    install_hint = "it needs an NVIDIA GPU and a CUDA build of torch: https://pytorch.org/get-started"
    asserts_asynchronously = True

    def describe(self) -> str:
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{torch.cuda.get_device_name()}, {runtime}"

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session(), without_tf32():
            yield

    def kernels_for(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Turn cuDNN off for recurrent layers in eval mode, for which it has no backward."""
        needs_native = any(isinstance(layer, nn.RNNBase) and not layer.training for layer in module.modules())
        return _without_cudnn() if needs_native and torch.is_grad_enabled() else contextlib.nullcontext()


class Mps(Device):
    name = "mps"
    install_hint = "it needs macOS on Apple silicon"
    missing_dtypes = (torch.float64, torch.complex128)

    def describe(self) -> str:
        return f"Metal on macOS {platform.mac_ver()[0]}"


class Xpu(Device):
    name = "xpu"
    install_hint = "it needs an Intel GPU and an XPU build of torch: https://pytorch.org/get-started"
    asserts_asynchronously = True

    @property
    def missing_dtypes(self) -> Dtypes:  # type: ignore[override]
        return () if torch.xpu.get_device_properties().has_fp64 else (torch.float64, torch.complex128)

    def describe(self) -> str:
        return torch.xpu.get_device_name()
