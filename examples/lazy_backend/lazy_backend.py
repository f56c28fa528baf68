"""An out-of-tree backend: the lazy tensors that torch ships, run by its TorchScript executor.

    gradspec run examples/lazy_backend/lazy_backend.py --device lazy --rules examples/lazy_backend/expectations.toml

A package would declare the class as an entry point, and could then run `gradspec run --device lazy`:

    [project.entry-points."gradspec.devices"]
    lazy = "lazy_backend:Lazy"
"""

import functools
import importlib.util

import torch._lazy
import torch._lazy.metrics
import torch._lazy.ts_backend

import gradspec
import modules_db


@gradspec.register_device
class Lazy(gradspec.Device):
    name = "lazy"
    lazy = True
    install_hint = "it cannot share a process with torch_xla; use an environment without it"

    def is_available(self):
        return importlib.util.find_spec("torch_xla") is None

    def start(self):
        _initialize_once()

    def sync(self):
        torch._lazy.mark_step(wait=True)

    def compile_count(self):
        return torch._lazy.metrics.counter_value("UncachedCompile") or 0

    def fallbacks(self):
        names = [name for name in torch._lazy.metrics.counter_names() if name.startswith("aten::")]
        return {name: torch._lazy.metrics.counter_value(name) or 0 for name in names}


_initialize_once = functools.cache(torch._lazy.ts_backend.init)

entries = [entry for entry in modules_db.module_db if entry.name in ("nn_Linear", "nn_ReLU", "nn_Softmax", "nn_L1Loss")]
