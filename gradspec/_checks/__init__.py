"""The built-in checks, a folder for each group. Importing one registers its checks, in the order of the reports."""

import importlib

_MODULES = {
    "values": ("forward", "precision", "errors"),
    "gradients": ("finite_differences", "forward_ad", "vmap"),
    "contract": ("layouts", "modes", "state", "copies", "placement", "batches", "training_loop"),
    "kernels": ("twin", "uninitialized", "custom_ops"),
    "laws": ("causality", "padding", "incremental", "law"),
    "jit": ("torchscript", "compilers", "export"),
    "device": ("parity", "compile_once", "replicas", "bounded_shapes"),
    "thorough": ("edge_values", "meta_load", "training_tricks", "inductor", "spmd"),
    "deploy": ("runtimes",),
    "stored": ("snapshot",),
}

for _group, _names in _MODULES.items():
    for _name in _names:
        importlib.import_module(f"{__name__}.{_group}.{_name}")
