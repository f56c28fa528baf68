"""`parallel`: each rank gets the whole batch, and a part of the module."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends import distributed
from gradspec._checks.distributed import training
from gradspec._checks.distributed.launch import on_ranks
from gradspec._checks.distributed.rank import Rank
from gradspec._checks.registry import register_check
from gradspec._core import trees
from gradspec._core.errors import CheckFailed, Inconclusive, UsageError, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.rng import derive_seed
from gradspec._core.tensors import as_real_vector, from_real_vector, same_values
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, Key, Observation, Part, Parts, derived, gradient_key
from gradspec._engine.variants.values import perturbed
from gradspec._engine.variants.variant import Variant, changing
from gradspec._spec.entry import ModuleInfo

# Weights that were drawn in float32 repeat. This much noise makes each its own in float64.
_SPREAD = 1e-6
# Of a shard whose values were changed, a few are found by chance.
_LEAST_FOUND = 0.5
_HINTS = {
    Kind.WRONG_VALUE: "is a partial result not summed, a bias added on every rank, or a packed weight cut as one?",
    Kind.WRONG_GRADIENT: "has each rank only its own part of it? What all ranks use needs its gradient summed",
    Kind.WRONG_STRUCTURE: "each rank must return the whole output, or a DTensor",
}


def _spread(seed: int, module: nn.Module) -> None:
    """Adds a little noise to each trainable parameter, so that no two elements are equal."""
    source = np.random.default_rng(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(perturbed(parameter, _SPREAD, source).detach())


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    """Returns all elements in one float64 vector, with a zero at the end for the index -1."""
    return torch.cat(
        [as_real_vector(tensor.detach().cpu()) for tensor in (*tensors, torch.zeros(1, dtype=torch.float64))]
    )


def _places(shard: Tensor, values: Tensor, order: Tensor) -> Tensor:
    """Returns where each element of the shard lies in the unsharded parameters, judged by its value.

    `values` holds their elements sorted, and `order` the original index of each. Padding and repeated values get -1.
    """
    vector = as_real_vector(shard).contiguous()
    left, right = (torch.searchsorted(values, vector, side=side) for side in ("left", "right"))
    return torch.where((right - left == 1) & (vector != 0), order[right - 1], -1)


class _Origins:
    """Where each element of a rank's parameters lies in the unsharded ones. Its value tells, under any name or cut."""

    def __init__(self, trial: Trial, first: training.Step) -> None:
        state = training.whole_state(trial.module)
        trained = [name for name, parameter in trial.module.named_parameters() if parameter.requires_grad]
        self._keys = [gradient_key("parameter", name) for name in trained]
        self._places: dict[Key, Tensor] = {}
        #: The gradients and buffers that the rank has whole, and under their own names.
        self._kept: set[Key] = set()
        values, order = _flat(state[name] for name in trained).sort()
        for name, tensor in first.before.items():
            key = gradient_key("parameter", name)
            if name in state and same_values(tensor, state[name]):
                self._kept |= {key, (BUFFER, name)} & first.seen.parts.keys()
            elif key in first.seen.parts and tensor.numel():
                places = _places(tensor, values, order)
                if (places >= 0).double().mean() > _LEAST_FOUND:
                    self._places[key] = places
                else:
                    reason = f"{name!r} is no part of a parameter, so only later outputs show its gradient"
                    trial.waive("unmatched_shard", reason, tensors=[f"gradient of parameter {name!r}"])

    def as_on_rank(self, actual: Observation, whole: Observation) -> Parts:
        """Returns the unsharded results, with each gradient cut as this rank's parameter is."""
        left_out = {*self._keys, *whole.of_kind(BUFFER)} - self._kept
        parts = {key: part for key, part in whole.parts.items() if key not in left_out}
        gradients = _flat(whole.parts[key].value for key in self._keys if key in whole.parts)
        for key, places in self._places.items():
            label, own = actual.parts[key]
            expected = torch.where(places >= 0, gradients[places], as_real_vector(own))
            parts[key] = Part(label, from_real_vector(expected, own))
        return parts


def _sharded(trial: Trial) -> nn.Module:
    """Builds the module and applies the entry's `parallel` function to it."""
    assert trial.entry.parallel is not None
    with must_work("parallel="):
        sharded = trial.entry.parallel(trial.build(), distributed.mesh_on(trial.device.name))
    if not isinstance(sharded, nn.Module):
        raise UsageError(f"parallel= must return the sharded module, not {sharded!r:.80}")
    return sharded


def _require_unsharded_results(trial: Trial, rank: Rank, steps: list[training.Step], seeds: list[int]) -> None:
    """Repeats the steps with the unsharded module, and fails where the rank's results differ."""
    origins = _Origins(trial, steps[0])
    module = trial.build()
    for number, (step, seed) in enumerate(zip(steps, seeds, strict=True), 1):
        whole = trial.observe(module, keep_state=True, seed=seed)
        training.descend(module)
        expected = derived(functools.partial(origins.as_on_rank, step.seen), whole)
        with within(f"on rank {rank.number}, in step {number}"):
            training.compare(trial, step.seen, expected, ("sharded", "unsharded"), _HINTS)


def _on_rank(trial: Trial, rank: Rank) -> None:
    """Runs on each rank: trains the sharded module, and compares it with the unsharded one."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return trees.map_tensors(distributed.whole, sharded(*args, **kwargs))

    trial = trial.varied(Variant(accumulates=True), changing(functools.partial(_spread, trial.seed)))
    is_random = trial.step().drew
    seeds = [derive_seed(trial.seed, step) for step in range(training.STEPS)]
    with rank.together():
        sharded = _sharded(trial)
        rank.has_sent = False
        steps = training.train(trial, rank, sharded, run, trial.call, seeds)
    try:
        _require_unsharded_results(trial, rank, steps, seeds)
    except CheckFailed as failure:
        if not is_random or failure.kind is not Kind.WRONG_VALUE:
            raise
        if names := training.names_of(trial.module, training.DROPOUTS):
            raise training.LocalLayers(listed(names)) from None
        raise Inconclusive(f"{failure.headline}\nbut it is random, and a shard draws other numbers") from None
    if not rank.has_sent:
        raise CheckFailed("the plan shards nothing and sends nothing: is a name misspelt?", kind=Kind.BROKEN_CLAIM)


def _lacks_plan(entry: ModuleInfo) -> str | None:
    return "the entry declares no parallel" if entry.parallel is None else None


@register_check(
    "parallel", group="distributed", devices="eager", dtypes="widest_of_each_kind", weights="moved", lacks=_lacks_plan
)
def check_parallel(trial: Trial) -> None:
    """The module that `parallel` returns equals the unsharded one on each of two ranks, over three optimizer steps.

    Each rank gets the whole sample, and must give the whole outputs and input gradients. Its parameters may be
    DTensors or plain shards under any name, and their gradients must be complete when backward ends. A plan that
    shards nothing and sends nothing fails.

    Catches: a packed gate and value, cut so that one rank gets the gates and the other the values.

    Message:

        on rank 0, in step 1: output differs: worst at [3, 1], sharded 0.1159, unsharded 0.4457

    Fix: Cut each packed part alone. Add a bias after the all-reduce, and sum the gradient of what every rank uses.
    """
    try:
        on_ranks(trial, _on_rank)
    except training.LocalLayers as layers:
        trial.waive("layers_in_eval_mode", f"put into eval mode, since a shard draws other numbers: {layers}")
        on_ranks(trial.varied(training.in_eval_mode(training.DROPOUTS)), _on_rank)
