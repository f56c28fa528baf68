"""`grad` and `gradgrad` beside torch.autograd's checkers, on our samples and PyTorch's; then cost against size.

The baseline is fast mode with batched gradients, over all inputs and parameters and then once for each
parameter alone, as PyTorch's own suite runs it. Both sides use one thread and are timed in CPU seconds.
"""

import contextlib
import time
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import gradspec
from modules_db import module_db

# PyTorch's own suite skips these.
SKIPPED_BY_PYTORCH = ("nn.CTCLoss", "nn.KLDivLoss", "nn.LPPool", "nn.LinearCrossEntropyLoss")
SKIPPED_AT_SECOND_ORDER = ("nn.MultiLabelMarginLoss", "nn.MultiMarginLoss", "nn.Transformer")


def timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def stock_check(checker, module, call):
    def outputs(*_):
        torch.default_generator.manual_seed(0)
        result = module(*[x.clone() if torch.is_tensor(x) else x for x in call.args], **call.kwargs)
        return tuple(each for each in tree_leaves(result) if torch.is_tensor(each))

    outputs()
    weights = [each for each in module.parameters() if each.requires_grad]
    tensors = [each for each in tree_leaves((call.args, call.kwargs)) if torch.is_tensor(each)] + weights
    for chosen in [weights, *([each] for each in weights)]:
        for each in weights:
            each.requires_grad_(any(each is other for other in chosen))
        checker(outputs, tensors, fast_mode=True, check_batched_grad=True)


def baseline(checker, entries):
    for entry in entries:
        for training in (True, False) if entry.train_and_eval_differ else (True,):
            for sample in entry.module_inputs_func(entry, "cpu", torch.float64, True, training):
                module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                with contextlib.suppress(Exception):  # Giving up early only makes the baseline faster.
                    stock_check(checker, module.double().train(training), sample.forward_input)


def pytorchs_entries(skipped):
    """Without PyTorch's skips and decorators, so that both sides run every sample. It needs expecttest."""
    from torch.testing._internal.common_modules import module_db as theirs

    def samples_of(info):
        def samples(_entry, device, dtype, requires_grad, training, **_):
            made = info.module_inputs_func(info, device, dtype, requires_grad, training)
            calls = [(each.constructor_input, each.forward_input) for each in made]
            return [
                gradspec.ModuleInput(*(gradspec.FunctionInput(*call.args, **call.kwargs) for call in pair))
                for pair in calls
            ]

        return samples

    return [
        gradspec.ModuleInfo(
            info.module_cls,
            module_inputs_func=samples_of(info),
            train_and_eval_differ=info.train_and_eval_differ,
            supports_gradgrad=info.supports_gradgrad and not info.name.startswith(SKIPPED_AT_SECOND_ORDER),
        )
        for info in theirs
        if torch.float64 in info.dtypes and not info.name.startswith(skipped)
    ]


def side_by_side(title, once):
    twice = [entry for entry in once if entry.supports_gradgrad]
    print(title)
    for check, checker, entries in (
        ("grad", torch.autograd.gradcheck, once),
        ("gradgrad", torch.autograd.gradgradcheck, twice),
    ):
        theirs, _ = timed(lambda checker=checker, entries=entries: baseline(checker, entries))
        ours, report = timed(
            lambda check=check, entries=entries: gradspec.run(entries, checks=check, devices="cpu", dtypes="float64")
        )
        print(
            f"{check}: {len(report.results)} samples, torch {theirs:.1f} s, gradspec {ours:.1f} s, {theirs / ours:.1f}x"
        )


def against_size(width):
    network = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(10))
    ).double()
    x = torch.randn(16, width, dtype=torch.float64)
    step = min(timed(lambda: torch.autograd.grad(network(x).sum(), list(network.parameters())))[0] for _ in range(5))
    seconds, _ = timed(lambda: gradspec.check_module(network, x, checks="grad", devices="cpu"))
    count = sum(each.numel() for each in network.parameters())
    print(f"grad on {count / 1e6:.0f} million parameters: {seconds:.2f} s, or {seconds / step:.0f} training steps")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    side_by_side("modules_db", module_db)
    side_by_side("PyTorch's module_db", pytorchs_entries(SKIPPED_BY_PYTORCH))
    against_size(316)
    against_size(1000)
