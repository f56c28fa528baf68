"""What a call of the module touches: its inputs, its buffers and the random generators."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call, sent_to
from gradspec._core.errors import explaining, within
from gradspec._core.rng import fingerprint, seed_globals
from gradspec._core.tensors import is_plain, overlaps, same_values
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, OUTPUT, Observation
from gradspec._engine.variants.values import redrawn
from gradspec._engine.variants.variant import FORWARD_ONLY, NO_GRAD, Variant


def _inplace_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if getattr(layer, "inplace", False) is True]


def is_inplace(trial: Trial) -> bool:
    """Whether forward may write to an input: the entry says so, or the module has an in-place layer and does write."""
    if trial.entry.inplace:
        return True
    probing = trial.probing
    if not _inplace_layers(probing.module):
        return False
    seen = probing.attempt(FORWARD_ONLY)
    return seen is None or bool(changed_inputs(probing, seen))


def written_outside_inplace_layers(trial: Trial, names: list[str]) -> list[str]:
    """Of these changed inputs, returns those that are changed by anything but a layer with `inplace=True`."""
    trial = trial.probing
    if not _inplace_layers(trial.module):
        return names
    written: set[str] = set()

    def run(module: nn.Module, call: FunctionInput) -> Any:
        inputs = {name: tensor.detach() for name, tensor in trial.inputs(call).items() if name in names}
        allowed = {name: tensor.clone() for name, tensor in inputs.items()}
        depth = 0

        def look() -> None:
            written.update(name for name, tensor in inputs.items() if not same_values(tensor, allowed[name]))

        def before_layer(*_: object) -> None:
            nonlocal depth
            if depth == 0:
                look()
            depth += 1

        def after_layer(*_: object) -> None:
            nonlocal depth
            depth -= 1
            allowed.update((name, tensor.clone()) for name, tensor in inputs.items())

        with contextlib.ExitStack() as hooks:
            for layer in _inplace_layers(module):
                hooks.enter_context(layer.register_forward_pre_hook(before_layer))
                hooks.enter_context(layer.register_forward_hook(after_layer))
            result = invoke(module, call)
        look()
        return result

    trial.step(FORWARD_ONLY, Variant(run=run))
    return [name for name in names if name in written]


def changed_inputs(trial: Trial, seen: Observation) -> list[str]:
    """Returns the inputs that the step changed. Tensors in an object, such as a cache, are its own state."""
    before = trial.inputs()
    after = trial.inputs(seen.arguments)
    names = [name for name in before if name in after and "." not in name.removesuffix(".data")]
    fetched = trial.device.fetch([after[name] for name in names])
    return [name for name, value in zip(names, fetched, strict=True) if not same_values(value, before[name].detach())]


def written_buffers(module: nn.Module, seen: Observation) -> list[str]:
    """Returns the buffers that the step changed. The module must be as it was before the step."""
    before = dict(module.named_buffers(remove_duplicate=False))
    after = {key[1]: part.value for key, part in seen.of_kind(BUFFER).items() if key[1] in before}
    return [name for name, value in after.items() if not same_values(value, before[name])]


def draws_numbers(trial: Trial) -> bool:
    """Whether forward draws random numbers from torch's generator, or from Python's or NumPy's."""
    drew = trial.step(FORWARD_ONLY).drew
    afterwards = fingerprint()
    seed_globals(trial.seed)
    return drew or fingerprint() != afterwards


def require_new_values_noticed(trial: Trial) -> None:
    """Fails if new values in the same tensors give an old result. Serving loops refill tensors for CUDA graphs."""
    earlier = redrawn(trial.case, 1, varies_all=True)

    def second_call(module: nn.Module, call: FunctionInput, refills: bool) -> Any:
        first = sent_to(trial.case.place, earlier)
        with torch.no_grad():
            invoke(module, first)
            pairs = [pair for pair in zip(call_tensors(first), call_tensors(call), strict=True) if is_plain(pair[0])]
            reused = {
                id(new): old.copy_(new)
                for old, new in pairs
                if refills and old.shape == new.shape and not overlaps(old)
            }
            return invoke(module, map_call(lambda tensor: reused.get(id(tensor), tensor), call))

    expected = trial.attempt(NO_GRAD, Variant(run=functools.partial(second_call, refills=False)))
    if expected and expected.outputs:
        with within("with new values in the same tensors"), explaining("is a result cached by identity or address?"):
            actual = trial.step(NO_GRAD, Variant(run=functools.partial(second_call, refills=True)))
            trial.compare(actual, expected.only(OUTPUT), ("then", "in new tensors"))
