"""What explains a data-parallel run: each shard alone, or the whole batch. Both run in one process.

A rank's loss is its outputs under its cotangents. The wrappers give the gradient of the mean of these losses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradspec._backends.distributed import RANKS
from gradspec._checks.distributed.splits import Split
from gradspec._checks.distributed.training import Step
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT, Key, Observation, Part, Parts, derived, gradient_key
from gradspec._engine.variants.variant import Variant
from gradspec._modules.attributes import registered_tensors

#: For each step, what each rank did.
Run = Sequence[Sequence[Step]]


class Comparison(NamedTuple):
    """What one rank computed in one step, beside what a reference expects of it."""

    step: int
    rank: int
    actual: Observation
    expected: Observation


def _load(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Puts these values into the module's parameters and buffers."""
    for name, tensor in registered_tensors(module).items():
        if name not in state or same_values(tensor.detach().cpu(), state[name]):
            continue
        if tensor.shape == state[name].shape:
            tensor.data.copy_(state[name])
        else:
            tensor.data = state[name].to(tensor.device, copy=True)


def _parameter_keys(module: nn.Module) -> set[Key]:
    return {gradient_key("parameter", name) for name, _ in module.named_parameters()}


def _with_mean_gradients(keys: set[Key], rank: int, *shards: Observation) -> Parts:
    """Returns one shard's results, with its parameters' gradients averaged over all shards."""
    parts = dict(shards[rank].parts)
    for key in keys & parts.keys():
        parts[key] = Part(parts[key].label, sum(shard.parts[key].value for shard in shards) / RANKS)
    return parts


def _each_shard_alone(trial: Trial, split: Split, run: Run) -> Iterator[Comparison]:
    """Yields the comparisons with a module that sees each shard by itself."""
    copies = [trial.build() for _ in split.shards]  # One for both would advance its attributes twice in a step.
    for number, steps in enumerate(run):
        alone = []
        for rank, (module, shard) in enumerate(zip(copies, split.shards, strict=True)):
            _load(module, steps[0].before)
            alone.append(trial.observe(module, shard, keep_state=True, seed=split.seed_of(number, rank)))
        for rank, step in enumerate(steps):
            expected = derived(functools.partial(_with_mean_gradients, _parameter_keys(copies[0]), rank), *alone)
            yield Comparison(number, rank, step.seen, expected)


def _pieces(steps: Sequence[Step], key: Key) -> list[Tensor]:
    return [step.seen.parts[key].value for step in steps if key in step.seen.parts]


def _joining_axis(pieces: list[Tensor], whole: Tensor) -> int | None:
    """Returns the axis along which the pieces make up the whole, if there is one."""
    for axis in range(whole.dim()):
        others = {(piece.dim(), piece.shape[:axis], piece.shape[axis + 1 :]) for piece in (*pieces, whole)}
        if len(others) == 1 and sum(piece.shape[axis] for piece in pieces) == whole.shape[axis] > 0:
            return axis
    return None


def _share_of(steps: Sequence[Step], keys: set[Key], rank: int, whole: Observation) -> Parts:
    """Returns the part of the whole batch's results that this rank should have."""
    parts = dict(whole.parts)
    for key, (label, value) in whole.of_kind(OUTPUT, GRADIENT).items():
        pieces = _pieces(steps, key)
        if key in keys:
            parts[key] = Part(label, value / RANKS)
        elif len(pieces) == RANKS and (axis := _joining_axis(pieces, value)) is not None:
            parts[key] = Part(label, value.split([piece.shape[axis] for piece in pieces], axis)[rank])
    return parts


def _pooled(split: Split, steps: Sequence[Step], number: int, whole: Parts) -> tuple[Parts, dict[Key, Tensor]]:
    """Returns the results that are a mean or a sum over the ranks, and cotangents for the whole batch.

    Under those cotangents, the whole batch's loss is the sum of the ranks' losses.
    """
    parts: Parts = {}
    cotangents = {}
    for key, (label, value) in whole.items():
        if len(pieces := _pieces(steps, key)) < RANKS:
            continue
        own = [split.cotangent(key, piece, number, rank) for rank, piece in enumerate(pieces)]
        if (axis := _joining_axis(pieces, value)) is not None:
            cotangents[key] = torch.cat(own, axis)
        elif all(piece.shape == value.shape for piece in pieces):
            total = torch.stack(pieces).sum(0)
            as_sum, as_mean = ((total / count - 1.0 * value.cpu()).nan_to_num().norm() for count in (1, RANKS))
            is_sum = key[0] == GRADIENT or as_sum < as_mean
            parts[key] = Part(label, (total if is_sum else total / RANKS).to(pieces[0].dtype))
            cotangents[key] = torch.stack(own).sum(0) / (RANKS if is_sum else 1)
    return parts, cotangents


def _the_whole_batch(trial: Trial, split: Split, run: Run) -> Iterator[Comparison]:
    """Yields the comparisons with a module that sees all rows at once."""
    module = trial.build()
    keys = _parameter_keys(module)
    for number, steps in enumerate(run):
        _load(module, steps[0].before)
        first_look = trial.observe(module, split.whole).where(lambda key: key not in keys)
        pooled, cotangents = _pooled(split, steps, number, first_look.of_kind(OUTPUT, GRADIENT))
        whole = trial.varied(Variant(cotangents=cotangents)).observe(module, split.whole, keep_state=True)
        for rank, step in enumerate(steps):
            expected = derived(functools.partial(_share_of, steps, keys, rank), whole)
            yield Comparison(number, rank, Observation(step.seen.parts | pooled), expected)


class Reference(NamedTuple):
    name: str
    #: Each step starts from rank 0's parameters and buffers.
    comparisons: Callable[[Trial, Split, Run], Iterator[Comparison]]


SHARDS = Reference("each shard alone", _each_shard_alone)
WHOLE = Reference("the whole batch", _the_whole_batch)
