"""The device protocol, and the CPU."""

from __future__ import annotations

import contextlib
import math
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from torch import Tensor, nn

from gradspec._spec.rules import Rule
from gradspec._workers.limits import memory_limit
from gradspec._workers.pool import ALTERS_WORKER

_MISSING_KERNEL = re.compile(
    r"not implemented for '(BFloat16|Half|ComplexHalf)'|[Uu]nsupported dtype (BFloat16|Half)|"
    r"Low precision dtypes not supported|could not create a primitive descriptor|does not support bf16|"
    r"unsupported ScalarType BFloat16|Expected both inputs to be Half, Float or Double tensors but got BFloat16"
)


def is_missing_half_kernel(message: str) -> bool:
    """Whether an error message is torch's way to say that an operator has no kernel for a 16-bit dtype."""
    return _MISSING_KERNEL.search(message) is not None


def has_bfloat16_kernels() -> bool:
    """Whether this CPU has fast bfloat16 kernels. Without them, a product is many times slower than in float32."""
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Device:
    """A place where modules run. Subclass it, set `name`, and override what differs from an eager accelerator.

    The defaults use the module `torch.<name>`.

    Examples:
        >>> class Npu(Device):
        ...     name = "npu"
        ...     missing_dtypes = (torch.float64, torch.complex128)
        ...     rules = [xfail("device_parity", entry="nn_ELU", reason="wrong below zero")]
    """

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
    #: Whether a failed assertion in a kernel shows only later, and leaves the device unusable for the process.
    asserts_asynchronously: ClassVar[bool] = False
    #: Whether a run that names no devices uses it wherever it is available.
    runs_by_default: ClassVar[bool] = True
    #: A `torch.compile` backend that `device_parity` tries as well.
    compile_backend: ClassVar[str | None] = None

    def _torch_function(self, name: str) -> Any:
        """Return the function of this name in the module `torch.<name>`, or None if there is none."""
        return getattr(getattr(torch, self.name, None), name, None)

    def is_available(self) -> bool:
        """Whether the device can be used here. It must be cheap, and must not start the device."""
        return bool(torch.get_device_module(self.name).is_available())

    def describe(self) -> str:
        """Return the hardware and the runtime in a few words, for the report."""
        return ""

    def has_one_owner(self) -> bool:
        """Whether a run should use one worker only. Must not start the device."""
        return True

    def is_locked(self) -> bool:
        """Whether this process has taken the device, so that no other can use it."""
        return False

    def start(self) -> None:
        """Start the device. It is called before each case, so it must do nothing the second time."""

    @contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds each case, and leaves the device's global state as it was."""
        get_state = self._torch_function("get_rng_state")
        state = get_state() if get_state else None
        try:
            yield
        finally:
            if state is not None:
                self._torch_function("set_rng_state")(state)

    def selecting(self, index: int) -> AbstractContextManager[Any]:
        """A context in which the device of this index is the current one."""
        select = self._torch_function("device")
        return select(index) if select and index else contextlib.nullcontext()

    def kernels_for(self, module: nn.Module) -> AbstractContextManager[Any]:
        """A context around forward and backward, for a module that the usual kernels cannot differentiate."""
        return contextlib.nullcontext()

    def torch_device(self, index: int = 0) -> torch.device:
        """Return the `torch.device` that modules and inputs are moved to."""
        return torch.device(self.name, index)

    def count(self) -> int:
        """Return the number of devices of this type."""
        count = self._torch_function("device_count")
        return count() if count else 1

    def seed(self, seed: int) -> None:
        """Seeds the device's generators."""
        if seed_device := self._torch_function("manual_seed_all") or self._torch_function("manual_seed"):
            seed_device(seed)

    def rng_state(self) -> Tensor:
        """Return any tensor that changes when the device draws random numbers."""
        return (self._torch_function("get_rng_state") or torch.get_rng_state)()

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return detached copies on the CPU. A lazy device should compute them all in one graph."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def sync(self) -> None:
        """Ends a step: runs whatever is pending, and raises what went wrong in it."""
        if synchronize := self._torch_function("synchronize"):
            synchronize()

    def free_memory(self) -> float:
        """Return the free memory in bytes, or infinity if that is not known."""
        if empty_cache := self._torch_function("empty_cache"):
            empty_cache()
        info = self._torch_function("mem_get_info")
        return info()[0] if info else math.inf

    def matmul_precision(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype whose rounding products and convolutions of `dtype` really have."""
        return dtype

    def compile_count(self) -> int | None:
        """Return the number of graphs that have been compiled so far, or None if that is not known."""
        return None

    def graph_text(self, tensors: Sequence[Tensor]) -> str:
        """Return the pending graph of the tensors, one operation a line, to tell whether two steps do the same."""
        return ""

    def fallbacks(self) -> Mapping[str, int]:
        """Return how often each operation has run on the CPU instead, so far."""
        return {}

    def environment_for(self, check: str) -> Mapping[str, str] | None:
        """Return environment variables if `check` needs a process of its own that starts with them, or None."""
        return None


def has_python_backends() -> bool:
    """Whether this torch lets Python define a device, as it does from 2.10 on."""
    return hasattr(torch._C, "_acc")


class Cpu(Device):
    name = "cpu"
    is_deterministic = True

    def describe(self) -> str:
        with contextlib.suppress(OSError):
            if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
                return f"{model[1]}, {torch.backends.cpu.get_cpu_capability()}"
        return platform.processor() or platform.machine()

    def has_one_owner(self) -> bool:
        return False

    def session(self) -> Any:
        return contextlib.nullcontext()

    def torch_device(self, index: int = 0) -> torch.device:
        return torch.device("cpu")

    def free_memory(self) -> float:
        """Return the machine's free memory, or what is left of the limit of a container or a batch job."""
        left_in_group = memory_limit() - psutil.Process().memory_info().rss
        return min(psutil.virtual_memory().available, left_in_group)

    def seed(self, seed: int) -> None:
        """Do nothing, since the CPU's generator is seeded in the cases of every device."""

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in tensors]

    def environment_for(self, check: str) -> Mapping[str, str] | None:
        """`device_placement` installs the simulated device, which stays for the life of the process."""
        return {ALTERS_WORKER: "1"} if check == "device_placement" and has_python_backends() else None
