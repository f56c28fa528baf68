"""The built-in checks, in folders by what they share. Importing a file registers its checks."""

import importlib

_MODULES = {
    "values": ("forward", "precision", "errors"),
    "gradients": ("finite_differences", "forward_ad", "vmap"),
    "contract": (
        *("layouts", "modes", "state", "copies", "placement", "device_placement", "autocast", "meta", "batches"),
        *("training_loop", "unused"),
    ),
    "kernels": ("twin", "uninitialized", "bounds", "custom_ops"),
    "laws": ("causality", "padding", "incremental", "law"),
    "jit": ("torchscript", "compilers", "export", "runtimes"),
    "device": ("parity", "compile_once", "replicas", "bounded_shapes"),
    "thorough": ("edge_values", "checkpoint", "large_offsets", "spmd"),
    "distributed": ("data_parallel", "tensor_parallel"),
    "stored": ("snapshot",),
}

for _group, _names in _MODULES.items():
    for _name in _names:
        importlib.import_module(f"{__name__}.{_group}.{_name}")
