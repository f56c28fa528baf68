"""A few optimizer steps on a rank, and their comparison with a reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradspec._backends import distributed
from gradspec._checks.distributed.rank import Rank
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, Inconclusive, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_real_vector, dense, has_information
from gradspec._engine import Sides, Trial
from gradspec._engine.observation import Observation, Part
from gradspec._engine.variants.variant import Variant, changing
from gradspec._modules.attributes import registered_tensors
from gradspec._modules.updates import update_weights

STEPS = 3
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_LARGEST_UPDATE = 0.02
_FACTORS = {
    1 / distributed.RANKS: "half the true {}: averaged where it should be summed?",
    distributed.RANKS: "twice the true {}: summed where it should be averaged, or where each rank has all of it?",
}
_ROUND_FACTOR = 1e-3


class Step(NamedTuple):
    """One training step of one rank, with whole tensors on the CPU."""

    #: The parameters and buffers that it started from.
    before: dict[str, Tensor]
    seen: Observation


class LocalLayers(Inconclusive):
    """Stock layers that work on each rank's own values may be why nothing fits."""


def names_of(module: nn.Module, kinds: Sequence[type]) -> list[str]:
    """Returns the layers in train mode of exactly these types. A subclass may talk to other ranks."""
    return [name for name, layer in module.named_modules() if name and layer.training and type(layer) in kinds]


def in_eval_mode(kinds: Sequence[type]) -> Variant:
    return changing(lambda module: [module.get_submodule(name).eval() for name in names_of(module, kinds)])


def _fetched(tensor: Tensor) -> Tensor:
    return dense(distributed.whole(tensor.detach())).to("cpu", copy=True)


def whole_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: _fetched(tensor) for name, tensor in registered_tensors(module).items()}


def descend(module: nn.Module) -> None:
    """Takes a step of gradient descent.

    It works element by element, so that shards move as the whole would, and is bounded, so that a huge gradient cannot
    make later steps overflow.
    """

    def change_of(parameter: nn.Parameter) -> Tensor | None:
        if parameter.grad is None:
            return None
        gradient = dense(distributed.placed_like(parameter, parameter.grad)).nan_to_num(0.0, 0.0, 0.0)
        parameter.grad = None
        return -_LARGEST_UPDATE * gradient / (1 + gradient.abs())

    update_weights(module, change_of)


def train(
    trial: Trial, rank: Rank, module: nn.Module, run: Callable[..., Any], call: FunctionInput, seeds: Sequence[int]
) -> list[Step]:
    """Takes one training step for each seed, in step with the other rank, and returns what each gave."""
    steps = []
    for number, seed in enumerate(seeds, 1):
        with within(f"on rank {rank.number}, in step {number}"):
            before = whole_state(module)
            seen = trial.observe(module, call, run=run, keep_state=True, seed=seed)
            distributed.reshard(module)
            rank.end_step()
            tensors = {key: part for key, part in seen.parts.items() if isinstance(part.value, Tensor)}
            parts = {key: Part(label, _fetched(value)) for key, (label, value) in tensors.items()}
            steps.append(Step(before, Observation(parts, drew=seen.drew)))
            descend(module)
    return steps


def _factor_hint(actual: Observation, expected: Observation, failure: CheckFailed) -> str | None:
    """Returns a hint if the wrong tensor is off by the number of ranks."""
    key = next(key for key, part in expected.parts.items() if part.label == failure.tensor)
    got, wanted = (as_real_vector(side.parts[key].value.cpu()) for side in (actual, expected))
    for factor, hint in _FACTORS.items():
        if has_information(wanted) and (got - factor * wanted).norm() <= _ROUND_FACTOR * wanted.norm():
            return hint.format("gradient" if failure.kind is Kind.WRONG_GRADIENT else "value")
    return None


def compare(trial: Trial, actual: Observation, expected: Observation, sides: Sides, hints: dict[Kind, str]) -> None:
    """Compares two observations, and adds the likely cause to a failure: a round factor, or the hint for its kind."""
    expected = expected.where(lambda key: isinstance(expected.parts[key].value, Tensor))
    try:
        if expected.parts:
            trial.compare(actual, expected, sides)
    except CheckFailed as failure:
        is_numeric = failure.kind in (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT)
        if hint := (is_numeric and _factor_hint(actual, expected, failure)) or hints.get(failure.kind):
            failure.details.append(hint)
        raise
