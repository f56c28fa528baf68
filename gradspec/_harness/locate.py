"""Finds the first submodule that fails a check on its own, given the inputs that it really receives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import attrs
from torch import nn

from gradspec._backends.registry import CPU
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed
from gradspec._harness.instances import instance_entry, recording_calls_of
from gradspec._harness.trial import Surroundings, Trial, declarations
from gradspec._spec.declarations import CustomGradient

_MOST_TRIED = 48


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children, and in place of a container that is never called, its own."""
    for name, child in module.named_children():
        if type(child).forward is nn.Module.forward:
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def trial_of(trial: Trial, module: nn.Module, call: FunctionInput, path: str = "") -> Trial:
    """The same case for a part of the module."""
    whole, declared = trial.entry, declarations(trial)
    own = [
        name
        for name, _ in module.named_parameters()
        if any(each.covers_variable(f"{path}.{name}", []) for each in declared)
    ]
    entry = instance_entry(
        module,
        call,
        supports_gradgrad=whole.supports_gradgrad,
        gradcheck_nondet_tol=whole.gradcheck_nondet_tol,
        deterministic_eval=whole.deterministic_eval,
        fullgraph=whole.fullgraph,
        supports_forward_ad=whole.supports_forward_ad,
        custom_gradients=[CustomGradient(wrt=name, reason="declared for the whole") for name in own],
        allow_cpu_fallback=whole.allow_cpu_fallback,
    )
    dtype = entry.dtypes[0]
    (sample,) = entry.module_inputs_func(entry, dtype=dtype)
    surroundings = Surroundings(trial.surroundings.tolerance, forbid_fallback=trial.surroundings.forbid_fallback)
    return attrs.evolve(trial, entry=entry, sample=sample, dtype=dtype, surroundings=surroundings)


def declares_more_than_parameters(trial: Trial) -> bool:
    declared = declarations(trial)
    names = [name for name, _ in trial.build(device=CPU).named_parameters()] if declared else []
    return any(each.wrt is None or not any(each.covers_variable(name, []) for name in names) for each in declared)


def fails(trial: Trial, check: Callable[[Trial], None]) -> bool:
    try:
        check(trial)
    except CheckFailed:
        return True
    except Exception:  # A part that cannot be checked alone is not to blame.
        return False
    return False


def first_failing_part(trial: Trial, check: Callable[[Trial], None]) -> tuple[str, Trial]:
    """The path of the innermost such submodule and its trial; an empty path if there is none."""
    module = trial.build(device=CPU)
    layers = dict(_layers(module))
    if not layers:
        return "", trial
    with recording_calls_of(layers) as calls, contextlib.suppress(CheckFailed):
        trial.observe(module, device=CPU, backward=False)
    for name, call in calls[:_MOST_TRIED]:
        part = trial_of(trial, layers[name], call, name)
        if fails(part, check):
            inner, part = first_failing_part(part, check)
            return f"{name}.{inner}".rstrip("."), part
    return "", trial
