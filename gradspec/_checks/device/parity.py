"""`device_parity`: the same weights and inputs on the CPU and on a device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradspec._backends import dynamo
from gradspec._backends.autograd import is_missing_derivative
from gradspec._checks.registry import register_check
from gradspec._checks.shared.on_device import stepping, with_draws_of
from gradspec._checks.shared.operator_search import name_operator, run_on_device
from gradspec._core.errors import CheckFailed, Unsupported, may_decline, within
from gradspec._core.faults import Kind
from gradspec._harness.observation import BUFFER, GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial
from gradspec._modules.attributes import is_lazy, ties
from gradspec._modules.cloning import clone_module

# Reading a number back with `.item()` is a transfer, not a missing kernel.
_NOT_FALLBACKS = {"aten::_local_scalar_dense"}


def _moved_with_its_ties(trial: Trial, module: nn.Module) -> nn.Module:
    moved = trial.move(clone_module(module))
    if lost := [names for names in ties(module) if names not in ties(moved)]:
        raise CheckFailed(
            f"{' and '.join(map(repr, lost[0]))} are one parameter on the CPU, "
            f"and separate after .to({trial.device.name!r})",
            "tie them again after the move",
            tensor=lost[0][0],
        )
    return moved


def _require_order(trial: Trial, module: nn.Module, expected: Observation, order: int) -> None:
    def on_device(trial: Trial) -> Observation:
        moved = _moved_with_its_ties(trial, module)
        with within(f"on {trial.device.name}"):
            return stepping(trial, moved).observe(moved, order=order, keep_state=True)

    trial.compare(with_draws_of(expected, trial, on_device), expected, (trial.device.name, "cpu"))


def _require_same_results(trial: Trial, module: nn.Module) -> Observation:
    """To second order, if both sides have one."""
    on_cpu = stepping(trial.on_cpu.recording_draws(), module)
    second_order = None
    raised = None
    if trial.entry.supports_gradgrad:
        with contextlib.suppress(CheckFailed):
            second_order = on_cpu.observe(module, order=2)
    if second_order is not None:
        try:
            _require_order(trial, module, second_order, 2)
            return second_order
        except CheckFailed as failure:
            if not is_missing_derivative(failure.__cause__):
                raise
            raised = failure
    with within("on the CPU"):
        first_order = on_cpu.observe(module)
    _require_order(trial, module, first_order, 1)
    if raised is not None:
        if trial.entry.claim("supports_gradgrad"):
            raise CheckFailed(f"supports_gradgrad=True, but {raised.headline}", kind=Kind.BROKEN_CLAIM)
        trial.note(f"compared at first order; {raised.headline}")
    return first_order


def _require_frozen(trial: Trial, module: nn.Module) -> None:
    """Some kernels take another path where no weight needs a gradient."""
    frozen = clone_module(module).requires_grad_(False)
    expected = trial.on_cpu.recording_draws().observe(frozen)

    def on_device(trial: Trial) -> Observation:
        return trial.observe(trial.move(clone_module(frozen)), keep_state=True)

    with within("with the parameters frozen"):
        trial.compare(with_draws_of(expected, trial, on_device), expected, (trial.device.name, "cpu"))


@contextmanager
def _watching_fallbacks(trial: Trial) -> Iterator[None]:
    before = dict(trial.device.fallbacks())
    yield
    fallbacks = {name for name, count in trial.device.fallbacks().items() if count > before.get(name, 0)}
    if fallbacks := fallbacks - _NOT_FALLBACKS:
        text = f"ran on the CPU instead of {trial.device.name}: {', '.join(sorted(fallbacks))}"
        if trial.context.forbid_fallback or not trial.entry.allow_cpu_fallback:
            raise CheckFailed(text, kind=Kind.BROKEN_CLAIM)
        trial.note(text)


def _require_compiled(trial: Trial, module: nn.Module, expected: Observation, backend: str) -> None:
    moved = trial.move(clone_module(module))
    counting = dynamo.Counting(backend)
    try:
        with dynamo.fresh_compiler(backend), within(f"compiled with {backend}"), may_decline(backend):
            actual = trial.observe(moved, run=dynamo.compiled(moved, counting), keep_state=True)
            trial.compare(actual, expected.only(OUTPUT, GRADIENT, BUFFER), (backend, "cpu"))
    except Unsupported as refusal:
        if trial.entry.supports_compile:
            raise CheckFailed(str(refusal), kind=Kind.BROKEN_CLAIM) from refusal.__cause__
        trial.note(str(refusal))
    else:
        if not counting.ran:
            trial.note(f"{backend} compiled no graph")


@register_check(
    "device_parity",
    group="device",
    devices="accelerators",
    weights="moved",
    locate=True,
    diagnose=functools.partial(name_operator, run_on_device),
    slow=True,
)
def check_device_parity(trial: Trial) -> None:
    """A device gives the CPU's outputs, gradients to second order, buffers and optimizer step.

    Shared parameters must stay shared, frozen parameters must change nothing, and a lazy module can be moved before its
    first call. On XLA, the first sample is also compiled with `openxla`. Operations that fall back to the CPU are
    listed, and fail with `allow_cpu_fallback=False`.

    Catches: torch_xla's gradient of ELU, which is wrong below zero.

    Message:

        gradient of input 'input' differs: worst at [2, 0], xla 0.2562, cpu -0.1553 (allowed 1.3e-05; 5 of 20 elements)

    Fix: Avoid the operator that the message names, or report it with `gradspec repro` and expect the failure on that
    device.
    """
    module = trial.on_cpu.build()
    with _watching_fallbacks(trial):
        expected = _require_same_results(trial, module)
        if any(parameter.requires_grad for parameter in module.parameters()):
            _require_frozen(trial, module)
    if expected.draws:
        trial.note("the module draws random numbers; the CPU's draws were replayed on the device")
    # Compiling costs five times the rest, so the first sample stands for the others.
    is_worth_compiling = trial.context.position == 0 and trial.dtype == torch.float32 and not expected.drew
    if trial.device.compile_backend and is_worth_compiling and trial.entry.supports_compile is not False:
        _require_compiled(trial, module, expected, trial.device.compile_backend)
    if is_lazy(uninitialized := trial.builder.build(materialize=False)):
        with within(f"for a lazy module moved to {trial.device.name} before its first call"):
            trial.observe(trial.move(uninitialized), order=0, keep_state=True)
