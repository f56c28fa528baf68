"""`vmap`: batched calls and batched gradients against a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.draws import math_attention
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.lifting import for_transforms
from gradspec._checks.registry import register_check
from gradspec._core.errors import Unsupported, may_decline, within
from gradspec._core.rng import generator, noise_like
from gradspec._core.tolerances import largest_scale, other_algorithm, scale_of
from gradspec._engine import Fixed, Trial
from gradspec._engine.observation import observed
from gradspec._engine.variants.values import blend

_BATCH = 3
_SIDES = ("vmap", "a loop")
Row = Sequence[Tensor | None]


def _require_rows(trial: Trial, labels: Sequence[str], batched: Row, rows: Sequence[Row]) -> None:
    largest_result = largest_scale(each for row in rows for each in row)
    for label, got, column in zip(labels, batched, zip(*rows, strict=True), strict=True):
        given = [each for each in column if each is not None]
        if len(given) == len(column):
            wanted = torch.stack(given)
        elif got is not None:
            wanted = torch.zeros_like(got).cpu()
        else:
            continue
        got = torch.zeros_like(wanted) if got is None else got
        allowed = Fixed(lambda each: other_algorithm(scale_of(each), each.dtype, largest_result), trial.case.tolerance)
        trial.judge(observed(label, got), observed(label, wanted), allowed, _SIDES, exact_dtype=False)


class _Batch:
    """Three sets of inputs, or of weights if no input is floating, and three sets of cotangents."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.function, self.values, outputs = for_transforms(trial)
        mapped = len(self.function.inputs) or len(self.values)
        self.points = [
            [*(blend(each, row) for each in self.values[:mapped]), *self.values[mapped:]] for row in range(_BATCH)
        ]
        stacked = [torch.stack([point[at] for point in self.points]) for at in range(mapped)]
        self.stacked = [self.function.send(each) for each in (*stacked, *self.values[mapped:])]
        self.axes = tuple(0 if at < mapped else None for at in range(len(self.values)))
        source = generator(trial.seed, "vmap")
        self.cotangents = [[noise_like(each, source) * each.isfinite() for each in outputs] for _ in range(_BATCH)]
        self.gradient_labels = [f"the gradient of {variable}" for variable in self.function.variables]

    def _mapped(self, function: Callable[..., Any]) -> Any:
        self.function.restart()
        with self.function.surroundings():
            return torch.vmap(function, self.axes)(*self.stacked)

    def require_batched_call(self) -> None:
        rows = [self.function.evaluate(each) for each in self.points]
        _require_rows(self.trial, self.function.output_names, self._mapped(self.function.functional), rows)

    def require_batched_cotangents(self) -> None:
        forward = self.function.forward(self.values)
        rows = [forward.pull(each) for each in self.cotangents]
        forward = self.function.forward(self.values)
        live = [at for at, result in enumerate(forward.results) if result.requires_grad]
        if not live:
            return
        columns = [self.function.send(torch.stack([row[at] for row in self.cotangents])) for at in live]
        roots = [forward.results[at] for at in live]
        found = torch.autograd.grad(roots, forward.leaves, columns, allow_unused=True, is_grads_batched=True)
        _require_rows(self.trial, self.gradient_labels, found, rows)

    def require_per_sample_gradients(self) -> None:
        def gradients(*tensors: Tensor) -> Any:
            pull = torch.func.vjp(self.function.functional, *tensors)[1]
            return pull(tuple(map(self.function.send, self.cotangents[0])))

        rows = [self.function.forward(each).pull(self.cotangents[0]) for each in self.points]
        _require_rows(self.trial, self.gradient_labels, self._mapped(gradients), rows)


@register_check(
    "vmap",
    group="gradients",
    devices="eager",
    dtypes="widest_of_each_kind",
    weights="moved",
    claim="supports_vmap",
    locate=declared.leaves_submodules_checkable,
)
def check_vmap(trial: Trial) -> None:
    """Batched calls, batched cotangents and per-sample gradients equal a loop.

    `torch.vmap` declines random and stateful modules, which makes them `unsupported`.

    Catches: a `vmap` rule that forgets that the batch axis shifts the others.

    Message:

        for a batched call: output differs: worst at [2, 1, 1], vmap 3.264, a loop 0.2312

    Fix: Correct the rule, or set `supports_vmap=False`.
    """
    batch = _Batch(trial)
    parts = {
        "a batched call": batch.require_batched_call,
        "batched cotangents": batch.require_batched_cotangents,
        "per-sample gradients": batch.require_per_sample_gradients,
    }
    refusals = []
    for name, part in parts.items():
        try:
            with may_decline(f"for {name}, vmap"), within(f"for {name}"), math_attention():
                part()
        except Unsupported as refusal:  # The other parts may still show a fault.
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
