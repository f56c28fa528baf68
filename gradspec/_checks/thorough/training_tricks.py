"""`autocast` and `checkpoint`: the usual ways to save time and memory in training."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_backward
from gradspec._checks.shared.inputs import is_inplace
from gradspec._core import tolerances
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import largest
from gradspec._core.tolerances import largest_scale
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT
from gradspec._engine.variants.variant import Variant, forward_under


@register_check(
    "autocast", group="thorough", devices="eager", dtypes="one", weights="moved", locate=True, lacks=lacks_backward
)
def check_autocast(trial: Trial) -> None:
    """Under autocast, backward runs, and no gradient is lost or not finite.

    Catches: a hand-written backward that mixes a bfloat16 cotangent with saved float32 tensors.

    Message:

        under autocast: backward raised RuntimeError: expected m1 and m2 to have the same dtype, ...

    Fix: Decorate the Function with `torch.amp.custom_fwd` and `custom_bwd`.
    """
    if trial.dtype != torch.float32:
        raise NotApplicable("autocast acts on float32 only")
    expected = trial.step()
    given = {key: part for key, part in expected.of_kind(GRADIENT).items() if key[1] not in expected.missing}
    if not given:
        raise NotApplicable("there is no gradient to lose")
    noticeable = tolerances.NOTICEABLE_GRADIENT * largest_scale(part.value for part in given.values())
    with within("under autocast"):
        actual = trial.step(forward_under(lambda: torch.autocast(trial.case.place.type)))
        for key, (label, wanted) in given.items():
            got = actual.parts[key].value
            if key[1] in actual.missing or (not got.any() and largest(wanted) > noticeable):
                raise CheckFailed(f"the {label} is lost", kind=Kind.MISSING_GRADIENT, tensor=label)
            if wanted.isfinite().all() and not got.isfinite().all():
                raise CheckFailed(f"the {label} is not finite", kind=Kind.NOT_FINITE, tensor=label)
    trial.evidence.record(noticeable > 0)


@register_check(
    "checkpoint", group="thorough", devices="eager", dtypes="one", weights="moved", locate=True, lacks=lacks_backward
)
def check_checkpoint(trial: Trial) -> None:
    """Activation checkpointing changes no output and no gradient.

    Catches: a counter that forward advances, so that the recomputation differs.

    Message:

        under activation checkpointing: gradient of input 'x' differs: worst at [0, 2], checkpointed -0.6669, plain 0.75

    Fix: Advance such state outside forward.
    """
    if is_inplace(trial):
        raise NotApplicable("an in-place module overwrites the input that checkpointing must keep")

    def run(module: nn.Module, call: FunctionInput) -> Any:
        return checkpoint(functools.partial(module, **call.kwargs), *call.args, use_reentrant=False)

    checkpointed = Variant(run=run, label="under activation checkpointing", side="checkpointed")
    trial.varied(Variant(side="plain")).invariant_under(checkpointed, only=(OUTPUT, GRADIENT))
