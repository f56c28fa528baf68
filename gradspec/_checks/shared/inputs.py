"""What a call of the module touches: its inputs, its buffers and the random generators."""

from __future__ import annotations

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


def is_inplace(trial: Trial) -> bool:
    layers = trial.probing.module.modules()
    return trial.entry.inplace or any(getattr(each, "inplace", False) is True for each in layers)


def changed_inputs(trial: Trial, seen: Observation) -> list[str]:
    """Tensors held by an object, such as a cache, are that object's own state."""
    before = trial.inputs()
    after = trial.inputs(seen.arguments)
    names = [name for name in before if name in after and "." not in name.removesuffix(".data")]
    fetched = trial.device.fetch([after[name] for name in names])
    return [name for name, value in zip(names, fetched, strict=True) if not same_values(value, before[name].detach())]


def written_buffers(module: nn.Module, seen: Observation) -> list[str]:
    before = dict(module.named_buffers(remove_duplicate=False))
    after = {key[1]: part.value for key, part in seen.of_kind(BUFFER).items() if key[1] in before}
    return [name for name, value in after.items() if not same_values(value, before[name])]


def draws_numbers(trial: Trial) -> bool:
    """From torch's generator, or from Python's or NumPy's."""
    drew = trial.step(FORWARD_ONLY).drew
    afterwards = fingerprint()
    seed_globals(trial.seed)
    return drew or fingerprint() != afterwards


def require_new_values_noticed(trial: Trial) -> None:
    """A serving loop refills the same tensors, as CUDA graphs and static buffers need."""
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
