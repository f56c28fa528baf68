"""`device_parity`: the same weights and inputs on the CPU and on a device."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends import dynamo
from gradspec._backends.registry import CPU
from gradspec._checks.registry import built_in
from gradspec._core.errors import CheckFailed, Inconclusive, Unsupported, may_decline, within
from gradspec._harness.attributes import ties
from gradspec._harness.builder import is_lazy, move
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import BUFFER, GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial

# Reading a number back with `.item()` is a transfer, not a missing kernel.
_NOT_FALLBACKS = {"aten::_local_scalar_dense"}


def optimizer_step(module: nn.Module, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """SGD, since Adam's first step is the sign of the gradient, which rounding can flip."""
    stepped = {name: each.detach().clone() for name, each in module.named_parameters() if name in gradients}
    for name, parameter in stepped.items():
        parameter.grad = gradients[name].to_dense()
    if stepped:
        torch.optim.SGD(stepped.values(), lr=0.125, momentum=0.5, weight_decay=0.125).step()
    return {f"parameter '{name}' after an optimizer step": each for name, each in stepped.items()}


def _on_cpu(trial: Trial, module: nn.Module, **how: Any) -> tuple[Observation, int]:
    step = functools.partial(optimizer_step, module)
    if trial.entry.supports_gradgrad:
        with contextlib.suppress(CheckFailed):
            return trial.observe(module, device=CPU, order=2, afterwards=step, **how), 2
    with within("on the CPU"):
        return trial.observe(module, device=CPU, afterwards=step, **how), 1


def _without_values(seen: Observation) -> Observation:
    parts = {
        key: part._replace(value=torch.zeros_like(part.value) if isinstance(part.value, Tensor) else None)
        for key, part in seen.parts.items()
    }
    return attrs.evolve(seen, parts=parts, shaken=None)


def _require_same_results(trial: Trial, module: nn.Module) -> Observation:
    name = trial.device.name
    expected, order = _on_cpu(trial, module, replayable=True)

    def on_device(order: int, draws_of: Observation | None) -> Observation:
        moved = move(clone_module(module), trial.device)
        if lost := [names for names in ties(module) if names not in ties(moved)]:
            raise CheckFailed(
                f"{' and '.join(map(repr, lost[0]))} are one parameter on the CPU, "
                f"and separate after .to({name!r})\ntie them again after the move"
            )
        step = functools.partial(optimizer_step, moved)
        with within(f"on {name}"):
            return trial.observe(moved, order=order, afterwards=step, keep_state=True, draws_of=draws_of)

    try:
        actual = on_device(order, expected)
        trial.compare(_without_values(actual), _without_values(expected), (name, "cpu"))
    except (Inconclusive, CheckFailed):
        if not expected.draws:
            raise
        # Replaying can itself upset a device, so the module must fail without it too.
        trial.compare(_without_values(on_device(order, None)), _without_values(expected), (name, "cpu"))
        raise Inconclusive(
            f"shapes and dtypes agree, but the CPU's random draws cannot be replayed on {name}, so values cannot "
            "be compared; test eval mode too, or pass the noise in as an input"
        ) from None
    trial.compare(actual, expected, (name, "cpu"))
    if expected.draws:
        trial.note("the module draws random numbers; the CPU's draws were replayed on the device")
    return expected


def _require_compiled(trial: Trial, module: nn.Module, expected: Observation, backend: str) -> None:
    moved, counting = move(clone_module(module), trial.device), dynamo.Counting(backend)
    try:
        with dynamo.fresh_compiler(backend), within(f"compiled with {backend}"), may_decline(backend):
            actual = trial.observe(moved, keep_state=True, run=dynamo.compiled(moved, counting))
            trial.compare(actual, expected.only(OUTPUT, GRADIENT, BUFFER), (backend, "cpu"))
    except Unsupported as refusal:
        if trial.entry.supports_compile:
            raise CheckFailed(str(refusal)) from refusal.__cause__
        trial.note(str(refusal))
    else:
        if not counting.ran:
            trial.note(f"{backend} compiled no graph")


@built_in(where="accelerators", locates=True)
def check_device_parity(trial: Trial) -> None:
    module, device = trial.build(device=CPU), trial.device
    before = dict(device.fallbacks())
    expected = _require_same_results(trial, module)
    fallbacks = [
        name for name, count in device.fallbacks().items() if count > before.get(name, 0) and name not in _NOT_FALLBACKS
    ]
    if fallbacks:
        listed = f"ran on the CPU instead of {device.name}: {', '.join(sorted(fallbacks))}"
        if trial.surroundings.forbid_fallback or not trial.entry.allow_cpu_fallback:
            raise CheckFailed(listed)
        trial.note(listed)
    # Compiling costs five times the rest, so the first sample stands for the others.
    compiles = trial.surroundings.position == 0 and trial.dtype == torch.float32 and not expected.drew
    if device.compile_backend and compiles and trial.entry.supports_compile is not False:
        _require_compiled(trial, module, expected, device.compile_backend)
    if is_lazy(unborn := trial.builder.build(materialize=False)):
        with within(f"for a lazy module moved to {device.name} before its first call"):
            trial.observe(move(unborn, device), order=0, keep_state=True)
