"""Runs a module and records what `snapshot` compares."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

import attrs
from torch import Tensor, nn

from gradspec._checks.shared.layer_trace import LayerCall, tracing_layers
from gradspec._checks.stored.checkpoints import saved_tensors
from gradspec._checks.stored.initial_weights import Distribution, digest, distributions
from gradspec._checks.stored.interface import interface_of
from gradspec._checks.stored.snapshot_files import Details, Snapshot
from gradspec._core.calls import FunctionInput, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.layouts import has_stored_values, stored_values
from gradspec._core.rng import cotangent_for
from gradspec._core.tensors import as_comparable
from gradspec._core.user_code import is_users_file
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, OUTPUT, Observation, Part, Parts, replaying
from gradspec._engine.variants.variant import FORWARD_ONLY, MOVED_WEIGHTS, NO_GRAD, RECORDING


def storable_inputs(module: nn.Module, call: FunctionInput) -> dict[str, Tensor]:
    """Return the tensors of a call whose values a snapshot can hold, by name."""
    tensors = named_tensors(module.forward, call)
    return {name: tensor for name, tensor in tensors.items() if has_stored_values(tensor)}


def numeric(seen: Observation) -> Observation:
    """Return the observation with numbers and arrays as tensors, and without the parts that are neither."""
    parts = {key: Part(label, as_comparable(value)) for key, (label, value) in seen.parts.items()}
    return attrs.evolve(seen, parts={key: part for key, part in parts.items() if isinstance(part.value, Tensor)})


def trainable_names(module: nn.Module) -> list[str]:
    """Return every name under which the module holds a parameter that requires a gradient."""
    return [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad]


def initial_state(trial: Trial, number: int = 0) -> dict[str, Tensor]:
    """Return the state of a newly constructed module. Each `number` gives other random weights."""
    return saved_tensors(trial.on_cpu.constructor.build(number))


def initial_distributions(trial: Trial) -> dict[str, Distribution]:
    return distributions(lambda number: initial_state(trial, number))


def layer_calls(trial: Trial) -> list[LayerCall]:
    """Trace the layers in one step. The list is empty if the module does not work with hooks."""
    module = trial.build()
    with contextlib.suppress(CheckFailed, NoVerdict), tracing_layers(module) as calls:
        trial.observe(module)
        return calls
    return []


def functions_that_run(trial: Trial) -> set[CodeType]:
    """Return the user's functions that run while the module is constructed and called, as far as that gets."""
    functions = set()

    def record(frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call":
            functions.add(frame.f_code)

    trial = Trial.of(trial.on_cpu.case)
    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        with contextlib.suppress(CheckFailed, NoVerdict, UsageError):
            trial.attempt() or trial.attempt(FORWARD_ONLY)
    finally:
        sys.setprofile(previous if callable(previous) else None)
    return {code for code in functions if is_users_file(code.co_filename)}


def _versions(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Return the metadata that torch saves with a state_dict, as far as JSON can hold it."""
    metadata: Mapping[str, Mapping[str, Any]] = getattr(module.state_dict(), "_metadata", {})
    return {
        path: {name: value for name, value in facts.items() if isinstance(value, (int, float, str))}
        for path, facts in metadata.items()
    }


def _inference_outputs(trial: Trial, seen: Observation) -> Parts:
    """Return the outputs of eval mode without gradients, where many modules take a fast path of their own."""
    if trial.training or not trial.entry.differentiable or not seen.parts:
        return {}
    inferred = trial.attempt(NO_GRAD, replaying(seen))
    return {} if inferred is None else numeric(inferred).of_kind(OUTPUT)


def take_snapshot(trial: Trial, run_seed: int, is_complete: bool = True) -> Snapshot:
    """Run one step at perturbed weights, and record it.

    Without `is_complete`, the two costly parts that only a difference needs are left out: the trace of the layers,
    and the distributions of the initial weights.
    """
    perturbed = trial.varied(MOVED_WEIGHTS)
    module = perturbed.module
    is_called = trial.sample.forward_input is not None  # Otherwise there is only the constructor's work to record.
    seen = numeric(perturbed.step(RECORDING)) if is_called else Observation({})
    inputs = storable_inputs(module, trial.call) if is_called else {}
    weights = saved_tensors(module)
    outputs = {key: part.value for key, part in seen.of_kind(OUTPUT).items() if is_inexact(part.value.dtype)}
    inference = _inference_outputs(perturbed, seen)
    details = Details(
        weights_seed=trial.case.weights_seed,
        versions=_versions(module),
        trainable=trainable_names(module),
        without_gradient=sorted(seen.missing),
        interface=interface_of(trial.entry.module_cls, trial.sample, module),
        initial_digests={name: digest(tensor) for name, tensor in initial_state(trial).items()},
        initial_distributions=initial_distributions(trial) if is_complete else {},
        layers=layer_calls(perturbed.probing) if is_complete else [],
        inference_layers=layer_calls(perturbed.probing.varied(NO_GRAD)) if is_complete and inference else [],
    )
    return Snapshot(
        run_seed=run_seed,
        seed=trial.seed,
        weights=weights,
        inputs={name: stored_values(tensor) for name, tensor in inputs.items()},
        cotangents={key: cotangent_for(output, trial.seed, key) for key, output in outputs.items()},
        # Buffers outside the state_dict are the module's own business, and a refactoring may rename them.
        results=seen.where(lambda key: key[0] != BUFFER or key[1] in weights).parts,
        draws=seen.draws,
        inference=inference,
        details=details,
    )
