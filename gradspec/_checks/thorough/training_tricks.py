"""`autocast` and `checkpoint`: the usual ways to save time and memory in training."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import is_inplace
from gradspec._core import tolerances
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import largest
from gradspec._core.tolerances import largest_scale
from gradspec._harness.observation import GRADIENT, OUTPUT
from gradspec._harness.trial import Trial


@register_check("autocast", group="thorough", devices="eager", dtypes="one", weights="moved", locate=True)
def check_autocast(trial: Trial) -> None:
    """Under autocast, backward runs, and no gradient is lost or not finite.

    Catches: a hand-written backward that mixes a bfloat16 cotangent with saved float32 tensors.

    Message:

        under autocast: backward raised RuntimeError: expected m1 and m2 to have the same dtype, ...

    Fix: Decorate the Function with `torch.amp.custom_fwd` and `custom_bwd`.
    """
    if trial.dtype != torch.float32:
        raise NotApplicable("autocast acts on float32 only")
    module = trial.build()
    expected = trial.observe(module)
    given = {key: part for key, part in expected.of_kind(GRADIENT).items() if key[1] not in expected.missing}
    if not given:
        raise NotApplicable("there is no gradient to lose")
    noticeable = tolerances.NOTICEABLE_GRADIENT * largest_scale(part.value for part in given.values())

    def with_autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(trial.place.type):
            return module(*args, **kwargs)

    with within("under autocast"):
        actual = trial.observe(module, run=with_autocast)
        for key, (label, wanted) in given.items():
            got = actual.parts[key].value
            if key[1] in actual.missing or (not got.any() and largest(wanted) > noticeable):
                raise CheckFailed(f"the {label} is lost", kind=Kind.MISSING_GRADIENT, tensor=label)
            if wanted.isfinite().all() and not got.isfinite().all():
                raise CheckFailed(f"the {label} is not finite", kind=Kind.NOT_FINITE, tensor=label)
    trial.evidence.record(noticeable > 0, None)


@register_check("checkpoint", group="thorough", devices="eager", dtypes="one", weights="moved", locate=True)
def check_checkpoint(trial: Trial) -> None:
    """Activation checkpointing changes no output and no gradient.

    Catches: a counter that forward advances, so that the recomputation differs.

    Message:

        under activation checkpointing: gradient of input 'x' differs: worst at [0, 2], checkpointed -0.6669, plain 0.75

    Fix: Advance such state outside forward.
    """
    module = trial.build()
    if is_inplace(trial, module):
        raise NotApplicable("an in-place module overwrites the input that checkpointing must keep")

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(module, **kwargs), *args, use_reentrant=False)

    expected = trial.observe(module).only(OUTPUT, GRADIENT)
    with within("under activation checkpointing"):
        trial.compare(trial.observe(module, run=checkpointed), expected, ("checkpointed", "plain"))
