"""The simulated device as gradspec sees it: CUDA, with the CPU's memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from gradspec._backends.accelerators import Cuda
from gradspec._backends.devices import Cpu, has_python_backends
from gradspec._backends.simulated import installation, memory
from gradspec._backends.simulated.kernels import STATE


@functools.cache
def _has_backward_thread() -> bool:
    """Whether autograd has a thread for the device. It starts its threads once, at the process's first backward."""
    try:
        with torch.enable_grad():
            torch.ones((), device=memory.place(), requires_grad=True).clone().backward()
    except RuntimeError:
        return False
    return True


@contextmanager
def recovering() -> Iterator[None]:
    """A context after which the device works again, whatever assertion failed in it. A real GPU has nothing like it."""
    try:
        yield
    finally:
        STATE.failed_assertion = ""


class Simulated(Cuda):
    name = memory.NAME
    install_hint = "it needs torch 2.10 or later, and no other PrivateUse1 backend in the process"
    runs_by_default = False

    def is_available(self) -> bool:
        is_slot_free = torch._C._get_privateuse1_backend_name() in ("privateuseone", self.name)
        return has_python_backends() and is_slot_free

    def describe(self) -> str:
        return "CPU kernels under CUDA's rules"

    def has_one_owner(self) -> bool:
        return False

    def start(self) -> None:
        installation.install()

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session(), torch.autograd.set_multithreading_enabled(_has_backward_thread()):
            yield

    def torch_device(self, index: int = 0) -> torch.device:
        self.start()  # Until then torch does not know the name.
        return super().torch_device(index)

    def free_memory(self) -> float:
        return Cpu().free_memory()

    def environment_for(self, check: str) -> Mapping[str, str]:
        """torch cannot forget a backend, so all cases run in workers of their own."""
        return {"GRADSPEC_SIMULATED": "1"}
