"""Process groups, the data-parallel wrappers, DTensor and distributed checkpoints."""

from __future__ import annotations

import datetime
import gc
import importlib
import os
import re
import socket
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradspec._core.errors import causes, failure_from, must_work

RANKS = 2
_LOOPBACK_INDEX = 1
_REFUSAL = re.compile(
    r"fully_shard doesn't support|FSDP (does not support|expects uniform)|SyncBatchNorm .*GPU|"
    r"(Backend gloo|ProcessGroupGloo\S*) does not support|"
    r"from the 'Sparse\w+' backend|not implemented for sparse tensors"
)
_BROKEN_WAIT = re.compile(r"Timed out waiting|Connection (closed|reset) by peer")
#: The groups and meshes since the last `release_groups`.
_HELD: list[Any] = []


def backend_for(device: str) -> str | None:
    """Return the name of torch.distributed's default backend for the device, or None if it has none."""
    return dist.Backend.default_device_backend_map.get(device) if dist.is_available() else None


def leave_group() -> None:
    """Destroy the default process group, and keep its groups alive until `release_groups`."""
    if dist.is_initialized():
        _HELD.extend(dist.distributed_c10d._world.pg_map)
        dist.destroy_process_group()


def release_groups() -> None:
    """Drop the groups and meshes that were kept alive, which closes their ports.

    They must outlive the wrappers: if DDP's reducer drops the last reference to a group, it can deadlock on the GIL.
    """
    gc.collect()
    for held in _HELD:
        getattr(held, "_pg_registry", {}).clear()  # DTensor's caches keep a mesh for good.
    _HELD.clear()


def join_group(device: str, store: Path, rank: int, size: int, seconds: float) -> None:
    """Join a new process group in place of the present one.

    The ranks meet through a file, and listen on the loopback interface alone.
    """
    # Its default arguments would keep the group that exists when it is first imported.
    importlib.import_module("torch.distributed.nn")
    leave_group()
    os.environ.update(
        dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(_LOOPBACK_INDEX))
    )
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(
        backend_for(device), store=dist.FileStore(str(store), size), rank=rank, world_size=size, timeout=timeout
    )


def is_refusal(error: BaseException) -> bool:
    """Whether the failure was caused by a known "not supported" error of FSDP, gloo or sparse tensors."""
    return any(_REFUSAL.search(str(cause)) for cause in causes(error.__cause__))


def is_broken_wait(error: BaseException) -> bool:
    """Whether the backend gave up waiting for another rank."""
    return any(_BROKEN_WAIT.search(str(cause)) for cause in causes(error))


def gathered(value: Any) -> list[Any]:
    """Return each rank's value, in the order of the ranks."""
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


def mesh_on(device: str) -> Any:
    """Return a device mesh with one axis over all ranks."""
    _HELD.append(mesh := dist.init_device_mesh(device, (RANKS,)))
    return mesh


def whole(tensor: Any) -> Tensor:
    """Return the full tensor of a DTensor, differentiably, and any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(parameter: Any, gradient: Any) -> Tensor:
    """Return the gradient, redistributed like its parameter if it is a DTensor."""
    return gradient.redistribute(placements=parameter.placements) if hasattr(gradient, "placements") else gradient


def with_ddp(module: nn.Module, keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Wrap the module in DistributedDataParallel.

    DDP rejects a module with nothing to train. Inside a larger model it would still broadcast rank 0's buffers, so such
    a module gets a wrapper that does only that.
    """
    if any(parameter.requires_grad for parameter in module.parameters()):
        with must_work("DistributedDataParallel"):
            return nn.parallel.DistributedDataParallel(module, **keywords)

    def call(*args: Any, **kwargs: Any) -> Any:
        for buffer in module.buffers() if keywords.get("broadcast_buffers", True) else ():
            dist.broadcast(buffer, 0)
        return module(*args, **kwargs)

    return call


def with_fsdp(module: nn.Module, units: Collection[str], device: str) -> nn.Module:
    """Apply `fully_shard` in place to the submodules named in `units`, and to the module itself."""
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_on(device)
    with must_work("fully_shard"):
        for name, layer in reversed(list(module.named_modules())):
            if name in units or layer is module:
                fully_shard(layer, mesh=mesh)
    return module


def reshard(module: Any) -> None:
    """Shard the parameters of FSDP's root again. It keeps them whole until a backward pass."""
    if hasattr(module, "_get_fsdp_state"):
        module.reshard()


def copy_through_checkpoint(source: nn.Module, target: nn.Module, folder: Path) -> None:
    """Save the source with `torch.distributed.checkpoint`, and load that into the target."""
    import torch.distributed.checkpoint as checkpoint

    action = "saving and loading a distributed checkpoint"
    try:
        with must_work(action), torch.no_grad():
            checkpoint.save(source.state_dict(), checkpoint_id=folder)
            state = target.state_dict()
            checkpoint.load(state, checkpoint_id=folder)
            target.load_state_dict(state)
    except checkpoint.CheckpointException as error:  # It is no Exception, and holds those of the ranks.
        cause, _ = next(iter(error.failures.values()))
        raise failure_from(cause, f"{action} raised") from cause
