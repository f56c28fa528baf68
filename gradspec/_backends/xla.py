"""torch_xla as a device. Nothing imports it before the first XLA case."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.devices import Device
from gradspec._core.dtypes import Dtypes
from gradspec._core.tensors import is_plain

# They cut compile time to a fifth. XLA aborts on a flag that it does not know, hence the release check.
_QUICK_FLAGS = {
    "--xla_backend_optimization_level": "0",
    "--xla_cpu_use_fusion_emitters": "false",
    "--xla_llvm_disable_expensive_passes": "true",
    "--xla_cpu_parallel_codegen_split_count": "1",
}
_QUICK_FLAGS_RELEASE = "2.9."
# A test run seldom meets a graph twice, and the default of 2,048 holds a gigabyte.
_GRAPHS_KEPT = "256"
_REPLICAS = "4"
_PATCHED = ((torch.nn, "GRU"), (torch.nn.utils, "clip_grad_norm_"))


def unpatched(thing: Any) -> Any:
    """Return the original of a class or function that importing torch_xla replaced, and anything else as it is."""
    is_stand_in = str(getattr(thing, "__module__", "")).startswith("torch_xla.")
    return getattr(thing, "_orig", thing) if is_stand_in else thing


@contextmanager
def without_patches() -> Iterator[None]:
    """A context that undoes the patches from a user's own import of torch_xla, whose GRU fails on the CPU."""
    found = [(owner, name, getattr(owner, name)) for owner, name in _PATCHED]
    for owner, name, value in found:
        setattr(owner, name, unpatched(value))
    try:
        yield
    finally:
        for owner, name, value in found:
            setattr(owner, name, value)


def _runtime() -> str:
    """Return the PJRT runtime: the user's choice, or else TPU if its library is installed, or else CPU."""
    has_tpu_library = "TPU_LIBRARY_PATH" in os.environ or importlib.util.find_spec("libtpu") is not None
    return os.environ.get("PJRT_DEVICE") or ("TPU" if has_tpu_library else "CPU")


def _choose_runtime() -> None:
    """Set the environment variables that torch_xla reads when it starts."""
    os.environ["PJRT_DEVICE"] = _runtime()  # Left to itself, torch_xla falls back to the CPU in silence.
    if _runtime() != "CPU" or os.environ.get("GRADSPEC_XLA_OPTIMIZE", "0") != "0":
        return
    os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", _GRAPHS_KEPT)
    if importlib.metadata.version("torch_xla").startswith(_QUICK_FLAGS_RELEASE):
        own = os.environ.get("XLA_FLAGS", "")
        added = [f"{flag}={value}" for flag, value in _QUICK_FLAGS.items() if flag not in own]
        os.environ["XLA_FLAGS"] = " ".join([own, *added]).strip()


def _import_without_side_effects() -> None:
    """Import torch_xla, and undo its changes to torch.nn, the compilers' settings and logging."""
    import torch._dynamo.config as dynamo
    import torch._functorch.config as functorch

    changed = [
        *_PATCHED,
        (dynamo, "automatic_dynamic_shapes"),
        (dynamo, "specialize_float"),
        (functorch, "view_replay_for_aliased_outputs"),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name in changed]
    handlers = list(logging.root.handlers)
    try:
        importlib.import_module("torch_xla")
    finally:
        logging.root.handlers[:] = handlers
        for owner, name, value in before:
            setattr(owner, name, value)


class Xla(Device):
    name = "xla"
    install_hint = "install the extra: pip install '.[xla]' in a checkout (Linux x86-64, Python 3.10 to 3.13)"
    lazy = True
    compile_backend = "openxla"

    def __init__(self) -> None:
        self._started = False
        self._last_graph: dict[bytes, str] = {}

    @property
    def _xla(self) -> Any:
        return sys.modules["torch_xla"]

    def is_available(self) -> bool:
        return importlib.util.find_spec("torch_xla") is not None

    def has_one_owner(self) -> bool:
        return _runtime() != "CPU"

    def is_locked(self) -> bool:
        return self._started and self.has_one_owner()

    @property
    def missing_dtypes(self) -> Dtypes:  # type: ignore[override]
        return (torch.complex128,) if _runtime() == "TPU" else ()

    def describe(self) -> str:
        return f"PJRT's {_runtime()} runtime"

    @contextmanager
    def selecting(self, index: int) -> Iterator[None]:
        before = self._xla._XLAC._xla_set_default_device(f"xla:{index}")
        try:
            yield
        finally:
            self._xla._XLAC._xla_set_default_device(before)

    def start(self) -> None:
        if self._started:
            return
        _choose_runtime()
        if "torch_xla" not in sys.modules:
            _import_without_side_effects()
        importlib.import_module("torch_xla.debug.metrics")
        if os.environ.get("GRADSPEC_XLA_SPMD") == "1":  # It must precede all other XLA work.
            self._xla.runtime.use_spmd()
        self._xla.device()
        self._started = True

    @contextmanager
    def session(self) -> Iterator[None]:
        state = self._xla.core.xla_model.get_rng_state()
        try:
            # If any backward ran before XLA started, autograd has no thread for it and would hit an assert.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.seed(state)

    def count(self) -> int:
        return len(self._xla.devices())

    def seed(self, seed: int) -> None:
        self._xla.core.xla_model.set_rng_state(seed)

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        pending = [tensor.detach() for tensor in tensors if tensor.device.type == "xla" and is_plain(tensor)]
        if len({tensor.device for tensor in pending}) != 1:
            return super().fetch(tensors)
        for tensor in pending:
            if torch._is_functional_tensor(tensor):
                torch._sync(tensor)  # A view learns of writes to its base only here.
        done = iter(self._xla._XLAC._xla_get_cpu_tensors(pending))
        copies: list[Tensor] = []
        for tensor in tensors:
            was_pending = tensor.device.type == "xla" and is_plain(tensor)
            copies += [next(done).clone()] if was_pending else super().fetch([tensor])
        return copies

    def sync(self) -> None:
        self._xla.sync(wait=True)

    def matmul_precision(self, dtype: torch.dtype) -> torch.dtype:
        if dtype != torch.float32 or self._xla.runtime.device_type() == "CPU":
            return dtype
        by_setting = {"default": torch.bfloat16, "high": torch.float16}
        return by_setting.get(self._xla._XLAC._xla_get_mat_mul_precision(), dtype)

    def compile_count(self) -> int:
        recorded = self._xla.debug.metrics.metric_data("CompileTime")
        return recorded[0] if recorded else 0

    def graph_text(self, tensors: Sequence[Tensor]) -> str:
        pending = [tensor for tensor in tensors if tensor.device.type == "xla"]
        key = self._xla._XLAC._get_graph_hash(pending)
        if key not in self._last_graph:  # Printing a graph takes longer than running it.
            self._last_graph = {key: self._xla._XLAC._get_xla_tensors_text(pending)}
        return self._last_graph[key]

    def fallbacks(self) -> Mapping[str, int]:
        metrics = self._xla.debug.metrics
        return {name: metrics.counter_value(name) or 0 for name in metrics.counter_names() if name.startswith("aten::")}

    def environment_for(self, check: str) -> Mapping[str, str] | None:
        on_cpu = _runtime() == "CPU"
        several = {"CPU_NUM_DEVICES": os.environ.get("CPU_NUM_DEVICES", _REPLICAS)}
        return {
            "replicas": several if on_cpu else None,  # A TPU has its replicas already.
            "spmd": {**several, "GRADSPEC_XLA_SPMD": "1"},
            "bounded_shapes": {"XLA_EXPERIMENTAL": os.environ.get("XLA_EXPERIMENTAL", "nonzero:masked_select")},
        }.get(check)


def symbolic_sizes() -> Any:
    """Return the context that backward needs for tensors of bounded dynamic size."""
    return torch._C._EnablePythonDispatcher()


def shard_count() -> int:
    """Return the number of devices that SPMD shards over."""
    return sys.modules["torch_xla"].runtime.global_runtime_device_count()


def shard(tensor: Tensor, axis: int) -> Tensor:
    """Splits one axis of an XLA tensor over all devices."""
    import torch_xla.distributed.spmd as spmd

    mesh = spmd.Mesh(list(range(shard_count())), (shard_count(),), ("batch",))
    spmd.mark_sharding(tensor, mesh, tuple("batch" if dim == axis else None for dim in range(tensor.dim())))
    return tensor
