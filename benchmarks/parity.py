"""`device_parity` beside a plain loop at XLA's default settings, over the same samples.

The loop copies a module to XLA, runs forward and backward on both devices, and compares each tensor. It
does less than the check: no second order, optimizer step or openxla. Each side has a process of its own.
"""

import contextlib
import copy
import os
import subprocess
import sys
import time
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import gradspec
from modules_db import module_db

# Every fourth entry, less those with a sample that crashes XLA.
ENTRIES = [
    entry for entry in module_db[::4] if not any(rule.action == "skip" and "xla" in rule.device for rule in entry.rules)
]


def results_on(device, module, call):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), (call.args, call.kwargs)
    )
    module = copy.deepcopy(module).to(device)
    outputs = [
        each
        for each in tree_leaves(module(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs))
        if torch.is_tensor(each)
    ]
    leaves = [
        each
        for each in [*tree_leaves((args, kwargs)), *module.parameters()]
        if torch.is_tensor(each) and each.requires_grad
    ]
    gradients = torch.autograd.grad(sum(each.sum() for each in outputs if each.requires_grad), leaves)
    return [each.cpu() for each in (*outputs, *gradients, *module.buffers())]


def plain_loop():
    import torch_xla

    device, start, count = torch_xla.device(), time.perf_counter(), 0
    for entry in ENTRIES:
        for training in (True, False) if entry.train_and_eval_differ else (True,):
            for sample in entry.module_inputs_func(entry, "cpu", torch.float32, True, training):
                count += 1
                module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(
                    training
                )
                with contextlib.suppress(Exception):  # Giving up early only makes the baseline faster.
                    expected = results_on("cpu", module, sample.forward_input)
                    torch.testing.assert_close(results_on(device, module, sample.forward_input), expected)
    return count, time.perf_counter() - start


def check():
    warm_up = gradspec.ModuleInfo(torch.nn.Linear, init=(1, 1), inputs=gradspec.randn(1), dtypes="float32")
    gradspec.run(warm_up, checks="device_parity", devices="xla")  # Imports are left out on both sides.
    start = time.perf_counter()
    report = gradspec.run(ENTRIES, checks="device_parity", devices="xla")
    return len(report.results), time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    if sys.argv[1:]:
        print(*{"plain": plain_loop, "check": check}[sys.argv[1]]())
    else:
        seconds = {}
        for side in ("plain", "check"):
            count, taken = subprocess.check_output([sys.executable, __file__, side], text=True).split()[-2:]
            seconds[side] = float(taken)
            print(f"{side}: {count} samples, {seconds[side]:.1f} s, {1000 * seconds[side] / int(count):.0f} ms each")
        print(f"device_parity costs {seconds['check'] / seconds['plain']:.2f} of the plain loop")
