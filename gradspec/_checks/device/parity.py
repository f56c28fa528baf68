"""`device_parity`: the same weights and inputs on the CPU and on a device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradspec._backends import dynamo
from gradspec._backends.autograd import is_missing_derivative
from gradspec._checks.registry import register_check
from gradspec._checks.shared.on_device import STEPPING, with_draws_of
from gradspec._checks.shared.operator_search import name_operator
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, Observation
from gradspec._engine.variants.variant import RECORDING, Variant, changing
from gradspec._modules.attributes import is_lazy, ties

# Reading a number back with `.item()` is a transfer, not a missing kernel.
_NOT_FALLBACKS = {"aten::_local_scalar_dense"}


# Some kernels take another path where no weight needs a gradient.
_FROZEN = changing(lambda module: module.requires_grad_(False))


def _require_ties(trial: Trial) -> None:
    """Require that parameters which are shared on the CPU are still shared on the device."""
    tied = ties(trial.on_cpu.module)
    still_tied = ties(trial.build()) if tied else []
    if lost := [names for names in tied if names not in still_tied]:
        failure = CheckFailed(
            f"{' and '.join(map(repr, lost[0]))} are one parameter on the CPU, "
            f"and separate after .to({trial.device.name!r})",
            "tie them again after the move",
            tensor=lost[0][0],
        )
        failure.tensors = tuple(names[0] for names in lost)
        raise failure


def _require_like_cpu(trial: Trial, expected: Observation, *variants: Variant) -> None:
    """Compare a step on the device with the CPU's, under the CPU's random numbers."""
    trial.compare(with_draws_of(expected, trial.varied(*variants)), expected, (trial.device.name, "cpu"))


def _require_same_results(trial: Trial) -> Observation:
    """Compare the device with the CPU, to second order if both have one. Return the CPU's results."""
    stepping = STEPPING | Variant(label=f"on {trial.device.name}")
    twice = Variant(order=2)
    raised = None
    if trial.entry.supports_gradgrad and (second_order := trial.on_cpu.attempt(RECORDING, stepping, twice)):
        try:
            _require_like_cpu(trial, second_order, stepping, twice)
            return second_order
        except CheckFailed as failure:
            if not is_missing_derivative(failure.__cause__):
                raise
            raised = failure
    with within("on the CPU"):
        first_order = trial.on_cpu.step(RECORDING, stepping)
    _require_like_cpu(trial, first_order, stepping)
    if raised is not None:
        if trial.entry.claim("supports_gradgrad"):
            raise CheckFailed(f"supports_gradgrad=True, but {raised.headline}", kind=Kind.BROKEN_CLAIM)
        trial.waive("first_order_only", f"compared at first order; {raised.headline}")
    return first_order


@contextmanager
def _watching_fallbacks(trial: Trial) -> Iterator[None]:
    """A context that notes the operators which fall back to the CPU, or fails if the entry forbids that."""
    before = dict(trial.device.fallbacks())
    yield
    fallbacks = {name for name, count in trial.device.fallbacks().items() if count > before.get(name, 0)}
    if fallbacks := fallbacks - _NOT_FALLBACKS:
        text = f"ran on the CPU instead of {trial.device.name}: {', '.join(sorted(fallbacks))}"
        if trial.case.forbid_fallback or not trial.entry.allow_cpu_fallback:
            raise CheckFailed(text, kind=Kind.BROKEN_CLAIM)
        trial.note(text)


def _require_compiled(trial: Trial, expected: Observation, backend: str) -> None:
    """Compare the module, compiled with the device's own backend, with the CPU's results."""
    moved = trial.build()
    counting = dynamo.Counting(backend)
    try:
        with dynamo.fresh_compiler(backend), within(f"compiled with {backend}"), may_decline(backend):
            actual = trial.observe(moved, run=dynamo.compiled(moved, counting), keep_state=True)
            trial.compare(actual, expected.only(OUTPUT, GRADIENT, BUFFER), (backend, "cpu"))
    except Unsupported as refusal:
        if trial.entry.supports_compile:
            raise CheckFailed(str(refusal), kind=Kind.BROKEN_CLAIM) from refusal.__cause__
        trial.waive("not_compiled", str(refusal))
    else:
        if not counting.ran:
            trial.waive("not_compiled", f"{backend} compiled no graph")


def _run_operators(trial: Trial, module: nn.Module, order: int) -> Observation:
    return trial.observe(module, order=order, keep_state=True)


@register_check(
    "device_parity",
    group="device",
    devices="accelerators",
    weights="moved",
    locate=True,
    diagnose=functools.partial(name_operator, _run_operators),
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
    if not trial.entry.supported_dtypes("cpu"):
        raise NotApplicable("the entry has no dtypes on the CPU, so there is nothing to compare with; declare a twin")
    _require_ties(trial)
    with _watching_fallbacks(trial):
        expected = _require_same_results(trial)
        if any(parameter.requires_grad for parameter in trial.on_cpu.module.parameters()):
            frozen = trial.on_cpu.step(RECORDING, _FROZEN)
            with within("with the parameters frozen"):
                _require_like_cpu(trial, frozen, _FROZEN)
    if expected.draws:
        trial.note("the module draws random numbers; the CPU's draws were replayed on the device")
    # Compiling costs five times the rest, so the first sample stands for the others.
    is_first_sample = next(iter(trial.case.samples()), None) in (None, trial.case.sample_name)
    is_worth_compiling = is_first_sample and trial.dtype == torch.float32 and not expected.drew
    if trial.device.compile_backend and is_worth_compiling and trial.entry.supports_compile is not False:
        _require_compiled(trial, expected, trial.device.compile_backend)
    if is_lazy(uninitialized := trial.constructor.build(materialize=False)):
        with within(f"for a lazy module moved to {trial.device.name} before its first call"):
            trial.observe(trial.move(uninitialized), order=0, keep_state=True)
