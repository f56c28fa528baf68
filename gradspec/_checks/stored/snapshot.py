"""`snapshot`: the module still gives the outputs and gradients that `gradspec snapshot` stored."""

from __future__ import annotations

import functools

import attrs
from torch import Tensor, nn

from gradspec._backends.registry import CPU
from gradspec._checks.registry import STORED_GROUP, register_check
from gradspec._checks.stored.snapshot_files import Snapshot, read_snapshot, snapshot_name
from gradspec._core.calls import FunctionInput, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, UsageError, listed, must_work
from gradspec._core.faults import Kind
from gradspec._core.layouts import has_stored_values, stored_values, with_stored_values
from gradspec._core.rng import cotangent_for
from gradspec._core.tensors import as_comparable, is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, Observation, Part, Parts, derived, replaying
from gradspec._engine.variants.variant import MOVED_WEIGHTS, RECORDING, Variant, changing

_SIDES = ("now", "the snapshot")


def _saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor) and is_plain(each)}


def _storable_inputs(module: nn.Module, call: FunctionInput) -> dict[str, Tensor]:
    return {name: each for name, each in named_tensors(module.forward, call).items() if has_stored_values(each)}


def _numeric(seen: Observation) -> Observation:
    """With numbers and arrays as tensors, and without what is neither."""
    parts = {key: Part(label, as_comparable(value)) for key, (label, value) in seen.parts.items()}
    return attrs.evolve(seen, parts={key: part for key, part in parts.items() if isinstance(part.value, Tensor)})


def _with_stored_outputs(trial: Trial, seen: Observation, stored: Parts) -> Observation:
    """A snapshot may be from a release that stored no numbers."""
    numbers = [key for key, part in seen.of_kind(OUTPUT).items() if not isinstance(part.value, Tensor)]
    if absent := [seen.parts[key].label for key in numbers if key not in stored and seen.parts[key].value is not None]:
        trial.note(f"not in the snapshot, so not compared: {listed(absent)}")
    return _numeric(seen).where(lambda key: key in stored or key not in numbers)


def take_snapshot(trial: Trial, run_seed: int) -> Snapshot:
    trial = trial.varied(MOVED_WEIGHTS)
    module = trial.module
    seen = _numeric(trial.step(RECORDING))
    weights = _saved_tensors(module)
    outputs = {key: part.value for key, part in seen.of_kind(OUTPUT).items() if is_inexact(part.value.dtype)}
    return Snapshot(
        run_seed=run_seed,
        seed=trial.seed,
        weights=weights,
        inputs={name: stored_values(each) for name, each in _storable_inputs(module, trial.call).items()},
        cotangents={key: cotangent_for(each, trial.seed, key) for key, each in outputs.items()},
        # Buffers outside the state_dict are the module's own business, and a refactoring may rename them.
        results=seen.where(lambda key: key[0] != BUFFER or key[1] in weights).parts,
        draws=seen.draws,
    )


def _stored_call(module: nn.Module, call: FunctionInput, stored: dict[str, Tensor]) -> FunctionInput:
    inputs = _storable_inputs(module, call)
    forms = [{name: tuple(stored_values(each).shape) for name, each in side.items()} for side in (inputs, stored)]
    if forms[0] != forms[1]:
        raise UsageError(f"the sample has changed: its inputs are {forms[0]}, and the snapshot's {forms[1]}")
    values = {id(each): with_stored_values(each, stored[name]).detach() for name, each in inputs.items()}
    return map_call(lambda each: values.get(id(each), each).requires_grad_(each.requires_grad), call)


def _load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    storable = _saved_tensors(module)
    rest = {name: value for name, value in module.state_dict().items() if name not in storable}
    with must_work("loading the snapshot's weights"):
        module.load_state_dict(rest | weights)


def _with_rounding_of(current: Observation, stored: Parts) -> Observation:
    """The stored results cannot be run again, so they borrow the movement that rounding gives the current ones."""

    def shifted(moved: Observation) -> Parts:
        parts = dict(stored)
        for key in stored.keys() & current.parts.keys():
            label, value = stored[key]
            now = current.parts[key].value
            if (
                moved is not current
                and is_inexact(value.dtype)
                and getattr(moved.parts[key].value, "shape", None) == value.shape == now.shape
            ):
                parts[key] = Part(label, value + (moved.parts[key].value - now).cpu())
        return parts

    return derived(shifted, current)


@register_check("snapshot", group=STORED_GROUP)
def check_snapshot(trial: Trial) -> None:
    """The module still gives the outputs, gradients and buffers that `gradspec snapshot` stored.

    It replays the stored weights, inputs, cotangents and draws, on any device and torch release and under any seed. It
    runs with `--against DIR`.

    Catches: a refactoring that swaps GELU for its approximation.

    Message:

        output differs: worst at [4, 3], now 2.7504, the snapshot 2.7499 (allowed 5.8e-05; 8 of 20 elements)

    Fix: If the change is meant, take new snapshots with `gradspec snapshot --replace`.
    """
    case = trial.case
    if case.snapshots is None:
        raise UsageError("it needs a folder of snapshots: pass --against DIR")
    stored = read_snapshot(case.snapshots, snapshot_name(case.entry.name, case.sample_name, case.dtype, case.training))
    case = attrs.evolve(case, sample=case.samples(seed=stored.run_seed)[case.sample_name], seed=stored.seed)
    draws = replaying(Observation({}, drew=bool(stored.draws) and case.device is not CPU, draws=stored.draws))
    weights = changing(functools.partial(_load_weights, weights=stored.weights))
    trial = Trial.of(case, draws | weights | Variant(cotangents=stored.cotangents), trial.evidence)
    trial = trial.varied(Variant(call=_stored_call(trial.probing.module, trial.call, stored.inputs)))
    current = _with_stored_outputs(trial, trial.probing.step(), stored.results)
    if lost := [part.label for key, part in current.of_kind(OUTPUT, GRADIENT).items() if key not in stored.results]:
        raise CheckFailed(f"the snapshot has no {listed(lost)}", kind=Kind.WRONG_STRUCTURE, tensor=lost[0])
    actual = current
    if trial.device.lazy:
        actual = _with_stored_outputs(trial, trial.observe(trial.build(), keep_state=True), stored.results)
    trial.compare(actual, _with_rounding_of(current, stored.results), _SIDES)
