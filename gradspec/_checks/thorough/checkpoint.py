"""`checkpoint`: activation checkpointing, which runs forward a second time during backward."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_backward
from gradspec._checks.shared.inputs import is_inplace
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, with_tensors
from gradspec._core.errors import NotApplicable
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT
from gradspec._engine.variants.variant import Variant


def _checkpointed(module: nn.Module, call: FunctionInput) -> Any:
    return checkpoint(functools.partial(module, **call.kwargs), *call.args, use_reentrant=False)


def _checkpointed_reentrant(module: nn.Module, call: FunctionInput) -> Any:
    """The reentrant form sees only tensors that are its own arguments and results, so containers are flattened."""
    results = []

    def flat_forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        results.append(invoke(module, with_tensors(call, tensors)))
        return tuple(trees.tensors(results[-1]))

    outputs = checkpoint(flat_forward, *call_tensors(call), use_reentrant=True)
    with_graph = dict(zip(map(id, trees.tensors(results[0])), outputs, strict=True))
    return trees.map_tensors(lambda tensor: with_graph[id(tensor)], results[0])


@register_check(
    "checkpoint", group="thorough", devices="eager", dtypes="one", weights="moved", locate=True, lacks=lacks_backward
)
def check_checkpoint(trial: Trial) -> None:
    """Activation checkpointing changes no output and no gradient.

    Both forms are tried. The reentrant one needs an input that requires grad. It is tried in train mode only,
    since its first forward runs without gradients, where a module in eval mode may take a path for inference.

    Catches: a counter that forward advances, so that the recomputation differs.

    Message:

        under activation checkpointing: gradient of input 'x' differs: worst at [0, 2], checkpointed -0.6669, plain 0.75

    Fix: Advance such state outside forward.
    """
    if is_inplace(trial):
        raise NotApplicable("an in-place module overwrites the input that checkpointing must keep")
    plain = trial.varied(Variant(side="plain"))
    variants = [Variant(run=_checkpointed, label="under activation checkpointing", side="checkpointed")]
    has_gradient = any(output.requires_grad for output in plain.plain.raw_outputs())
    if trial.training and has_gradient and any(tensor.requires_grad for tensor in call_tensors(trial.call)):
        label = "under reentrant activation checkpointing"
        variants.append(Variant(run=_checkpointed_reentrant, label=label, side="checkpointed"))
    plain.invariant_under(*variants, only=(OUTPUT, GRADIENT))
