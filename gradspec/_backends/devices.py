"""The device protocol, and the devices that torch itself ships."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from gradspec._spec.rules import Rule


class Device:
    """A place where modules run. Subclass it, set `name`, and override what differs from an eager accelerator."""

    name: ClassVar[str]
    #: What to tell a user who asks for the device where it is missing.
    install_hint: ClassVar[str] = "install a build of torch that supports it"
    #: Dtypes that the device cannot hold; their cases are left out.
    missing_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()
    #: Skips, expected failures and tolerances for this device. Select entries with `entry=`.
    rules: ClassVar[Sequence[Rule]] = ()
    #: Whether it builds and compiles graphs. It then gets `compile_once`, and no check of strides or compilers.
    lazy: ClassVar[bool] = False
    #: Whether a kernel gives the same bits each time. If not, repeated calls are compared up to rounding.
    is_deterministic: ClassVar[bool] = False
    #: A `torch.compile` back end that `device_parity` tries as well.
    compile_backend: ClassVar[str | None] = None

    def is_available(self) -> bool:
        """Must be cheap, and must not start the device."""
        return bool(torch.get_device_module(self.name).is_available())

    def has_one_owner(self) -> bool:
        """Whether only one worker at a time should use it. Must not start the device."""
        return True

    def start(self) -> None:
        """Called before each case, so it must do nothing the second time."""

    @contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds each case, and leaves the device's global state as it was."""
        module = getattr(torch, self.name, None)
        state = module.get_rng_state() if module is not None and hasattr(module, "get_rng_state") else None
        try:
            yield
        finally:
            if module is not None and state is not None:
                module.set_rng_state(state)

    def torch_device(self, index: int = 0) -> torch.device:
        return torch.device(self.name, index)

    def count(self) -> int:
        """How many such devices `replicas` can use."""
        module = getattr(torch, self.name, None)
        return module.device_count() if module is not None and hasattr(module, "device_count") else 1

    def seed(self, seed: int) -> None:
        module = getattr(torch, self.name, None)
        if module is not None and hasattr(module, "manual_seed"):
            module.manual_seed(seed)

    def rng_state(self) -> Tensor:
        """Anything that changes when the device draws random numbers."""
        module = getattr(torch, self.name, None)
        return (
            module.get_rng_state() if module is not None and hasattr(module, "get_rng_state") else torch.get_rng_state()
        )

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Detached copies on the CPU. A lazy device should compute them all in one graph."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def sync(self) -> None:
        """Ends a step: runs whatever is pending."""

    def matmul_precision(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype whose rounding products and convolutions of `dtype` really have."""
        return dtype

    def compile_count(self) -> int | None:
        """How many graphs have been compiled so far, or None if that is not known."""
        return None

    def graph_text(self, tensors: Sequence[Tensor]) -> str:
        """The pending graph of the tensors, an operation a line, to explain a recompilation."""
        return ""

    def fallbacks(self) -> Mapping[str, int]:
        """How often each operation has run on the CPU instead, so far."""
        return {}

    def environment_for(self, check: str) -> Mapping[str, str] | None:
        """Environment variables, if `check` needs a process of its own that starts with them."""
        return None


class Cpu(Device):
    name = "cpu"
    is_deterministic = True

    def has_one_owner(self) -> bool:
        return False

    def torch_device(self, index: int = 0) -> torch.device:
        return torch.device("cpu")

    def seed(self, seed: int) -> None:
        """The CPU's generator is seeded for every device."""

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in tensors]


class Cuda(Device):
    name = "cuda"
    install_hint = "it needs an NVIDIA GPU and a CUDA build of torch: https://pytorch.org/get-started"

    def matmul_precision(self, dtype: torch.dtype) -> torch.dtype:
        # TF32, which cuDNN uses by default, has the ten fraction bits of float16.
        reduced = torch.backends.cudnn.allow_tf32 or torch.get_float32_matmul_precision() != "highest"
        return torch.float16 if reduced and dtype == torch.float32 else dtype


class Mps(Device):
    name = "mps"
    install_hint = "it needs macOS on Apple silicon"
    missing_dtypes = (torch.float64, torch.complex128)


class Xpu(Device):
    name = "xpu"
    install_hint = "it needs an Intel GPU and an XPU build of torch: https://pytorch.org/get-started"
