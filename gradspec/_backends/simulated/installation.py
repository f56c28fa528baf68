"""Makes the simulated device known to torch. That cannot be undone, so it happens in worker processes."""

from __future__ import annotations

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradspec._backends.simulated import kernels, memory, recurrent
from gradspec._backends.simulated.kernels import STATE
from gradspec._backends.simulated.unwinding import guard_that_survives_errors

# It must come before torch's own rule for PrivateUse1, which has 23 and needs an allocator.
_DESERIALIZER_PRIORITY = 19
#: torch removes a library's kernels when the library is freed.
_LIBRARIES: list[torch.library.Library] = []


class _DeviceModule:
    """`torch.simulated`, with the functions of `torch.cuda` that torch's own code asks of every backend."""

    def is_available(self) -> bool:
        """Code that looks for an accelerator, as DataParallel does, must behave as in any other worker."""
        return False

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def device(self, _device: object) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self, _device: object = None) -> None:
        STATE.raise_if_failed()

    def manual_seed_all(self, seed: int) -> None:
        # One seed gives other numbers on CUDA than on the CPU, whose generator reads only the low 32 bits.
        STATE.generator.manual_seed(seed ^ 0x5EED)

    def get_rng_state(self, _device: object = None) -> Tensor:
        return STATE.generator.get_state()

    def set_rng_state(self, state: Tensor, _device: object = None) -> None:
        STATE.generator.set_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _register_kernels() -> None:
    fallbacks = torch.library.Library("_", "IMPL")
    aten = torch.library.Library("aten", "IMPL")
    _LIBRARIES.extend([fallbacks, aten])
    fallbacks.fallback(kernels.run_on_cpu, "PrivateUse1")
    # A module may enter autocast for its own device, which then casts nothing.
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, kernel in kernels.aten_kernels():
        aten.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", recurrent.lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", recurrent.gru_cell, key)
        # This lets `module.to()` keep each Parameter object, as on CUDA. Ties and lazy parameters depend on that.
        aten.impl("_has_compatible_shallow_copy_type", _are_both_dense, key)
    for layer in (torch.ops.aten.lstm, torch.ops.aten.gru, torch.ops.aten.rnn_tanh, torch.ops.aten.rnn_relu):
        for operator in (layer.input, layer.data):
            aten.impl(operator, functools.partial(recurrent.with_cudnns_limit, operator), "AutogradPrivateUse1")


def _are_both_dense(first: Tensor, second: Tensor) -> bool:
    """Whether one tensor can take over the other's memory, as in `first.data = second`."""
    with kernels.as_a_kernel():
        return all(tensor.layout is torch.strided and not tensor.is_meta for tensor in (first, second))


def _let_storages_be_copied() -> None:
    """`deepcopy`, `pickle` and `torch.save` allocate storages directly, and a backend in Python has no allocator."""
    original_clone = UntypedStorage.clone
    original_cpu = UntypedStorage.cpu

    def cpu(storage: UntypedStorage) -> Any:
        return original_clone(memory.cpu_storage(storage)) if memory.is_simulated(storage) else original_cpu(storage)

    def clone(storage: UntypedStorage) -> Any:
        return memory.device_storage(cpu(storage)) if memory.is_simulated(storage) else original_clone(storage)

    def restore(storage: Any, location: str) -> Any:
        return memory.device_storage(storage) if location.startswith(memory.NAME) else None

    UntypedStorage.cpu = cpu  # type: ignore[method-assign, assignment]
    UntypedStorage.clone = clone  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda _storage: None, restore)


def is_installed() -> bool:
    return bool(_LIBRARIES)


def install() -> None:
    """Take this process's PrivateUse1 slot. A second call does nothing."""
    if is_installed():
        return
    setup = torch.utils.backend_registration._setup_privateuseone_for_python_backend  # type: ignore[attr-defined, unused-ignore]
    setup(memory.NAME, _DeviceModule(), device_guard=guard_that_survives_errors())
    _register_kernels()
    _let_storages_be_copied()
