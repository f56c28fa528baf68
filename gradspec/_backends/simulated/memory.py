"""Tensors of the simulated device, and the CPU tensors that share their memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

NAME = "simulated"
CPU = torch.device("cpu")
#: Dispatching to these keys runs a CPU kernel on any tensor. That is safe for kernels which only change metadata.
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


def place() -> torch.device:
    """Return the one simulated device. torch knows its name only once the backend is installed."""
    return torch.device(NAME, 0)


def is_simulated(value: Any) -> bool:
    """Whether the value is a tensor or a storage on the simulated device."""
    return isinstance(value, (Tensor, UntypedStorage)) and value.device.type == NAME


def device_storage(memory: UntypedStorage) -> UntypedStorage:
    """Return a storage on the device that shares the memory of a CPU storage, and keeps it alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), place(), memory.nbytes())
    vars(storage)["memory"] = memory
    return storage


def cpu_storage(storage: UntypedStorage) -> UntypedStorage:
    """Return the CPU storage behind a storage on the device."""
    memory: Any = vars(storage).get("memory")
    if memory is None:  # torch's C++ code made this alias, and its owner keeps the memory alive.
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return memory


def set_storage(tensor: Tensor, storage: UntypedStorage, offset: Any, shape: Any, strides: Any) -> Tensor:
    """Make the tensor a view of the storage, without going through a kernel of the device."""
    return _SET_STORAGE.redispatch(CPU_KEYS, tensor, storage, offset, shape, strides)


def _view_like(model: Tensor, tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """Give the tensor this storage, and the model's shape, strides and lazy conjugation or negation."""
    set_storage(tensor, storage, model.storage_offset(), model.shape, model.stride())
    if model.is_conj():
        torch._C._set_conj(tensor, True)
    if model.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def as_cpu(tensor: Tensor) -> Tensor:
    """Return a CPU tensor that shares the memory of a tensor on the device."""
    return _view_like(tensor, torch.empty(0, dtype=tensor.dtype, device=CPU), cpu_storage(tensor.untyped_storage()))


def as_simulated(tensor: Tensor) -> Tensor:
    """Return a tensor on the device that shares the memory of a CPU tensor."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotImplementedError("the simulated device has no sparse, nested or quantized tensors")
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)  # type: ignore[attr-defined, unused-ignore]
    return _view_like(tensor, blank, device_storage(tensor.untyped_storage()))


def follow_resize(tensor: Tensor, alias: Tensor) -> None:
    """Update a tensor on the device after a kernel has written to its CPU alias, which it may have resized."""
    memory = alias.untyped_storage()
    is_same_memory = memory.data_ptr() == tensor.untyped_storage().data_ptr()
    if not is_same_memory or alias.shape != tensor.shape or alias.stride() != tensor.stride():
        _view_like(alias, tensor, device_storage(memory))
