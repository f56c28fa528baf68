"""`batch_independence`: one row of a batch knows nothing of the others."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._checks.shared.batch_statistics import always_joins_rows, frozen_statistics
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, invoke
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import has_information, largest
from gradspec._core.tolerances import other_algorithm
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation, Part, Parts, derived, gradient_key, output_parts
from gradspec._engine.variants.axes import DRAWS, pooled
from gradspec._engine.variants.variant import NO_GRAD, Variant

_ROWS_TRIED = 4
_BATCH = 3
# How far along in the pool of rows the second set of neighbours lies.
_OTHER_NEIGHBOURS = 4


class _Rows:
    """Observes single rows of batches that are put together from several draws of the sample."""

    def __init__(self, trial: Trial) -> None:
        if always_joins_rows(trial.module):
            raise NotApplicable("batch statistics join the rows by design")
        self.trial = trial.varied(frozen_statistics(trial))
        self.axis, self.output_axes = batch_axis(self.trial)
        if not self.output_axes:
            raise NotApplicable("no output has the batch axis")
        self.pool = pooled(trial.case, self.axis)
        names = list(trial.inputs())
        self.gradient_axes = {gradient_key("input", names[at]): axes[0] for at, axes in self.axis.places.items()}

    def observe(self, rows: Sequence[int], position: int) -> Observation:
        """The outputs and input gradients of the row at `position`, in a batch of these rows of the pool."""

        def run(module: nn.Module, call: FunctionInput) -> Any:
            parts = output_parts(invoke(module, call))
            axes = self.output_axes.items()
            return trees.from_paths((key[1:], parts[key].value.narrow(at, position, 1)) for key, at in axes)

        call = self.axis.select(self.pool, [row % (DRAWS * self.axis.size) for row in rows])
        return derived(functools.partial(self._own_parts, position), self.trial.step(Variant(call=call, run=run)))

    def _own_parts(self, position: int, seen: Observation) -> Parts:
        parts = seen.of_kind(OUTPUT)
        for key, axis in self.gradient_axes.items():
            if key not in seen.parts:
                continue
            label, gradient = seen.parts[key]
            parts[key] = Part(label, gradient.narrow(axis, position, 1))
            elsewhere = gradient.index_fill(axis, torch.tensor(position, device=gradient.device), 0)
            allowed = other_algorithm(largest(gradient), gradient.dtype, 0.0).widened(self.trial.case.tolerance)
            if largest(elsewhere) > max(allowed.atol, allowed.rtol * largest(gradient)):
                raise CheckFailed(
                    f"row {position} of the output has a {label} in other rows", kind=Kind.WRONG_GRADIENT, tensor=label
                )
        return parts


def _require_indifference(trial: Trial, rows: _Rows, row: int, position: int) -> Observation:
    batch = [row + at - position for at in range(_BATCH)]
    other_batch = [each if each == row else each + _OTHER_NEIGHBOURS for each in batch]
    expected = rows.observe(batch, position)
    generator_state = trial.device.rng_state()
    actual = rows.observe(other_batch, position)
    if torch.equal(generator_state, trial.device.rng_state()):
        trial.compare(actual, expected, ("then", "before"))
    else:
        trial.note("how much it draws depends on the values, so only gradients show the rows to be separate")
        trial.evidence.record(any(map(has_information, expected.gradients.values())))
    return expected


def _require_batch_of_one(trial: Trial, rows: _Rows, expected: Observation) -> None:
    alone = rows.trial.step(NO_GRAD, Variant(call=rows.axis.select(rows.pool, [0]))).parts
    for key, (label, wanted) in expected.of_kind(OUTPUT).items():
        got = alone[key].value if key in alone else None
        shape = tuple(got.shape) if isinstance(got, Tensor) else None
        if shape != wanted.shape:
            raise CheckFailed(
                f"{label} has shape {shape}, not {tuple(wanted.shape)} (a squeeze()?)",
                kind=Kind.WRONG_STRUCTURE,
                tensor=label,
            )
    if not expected.drew:
        trial.compare(rows.observe([0], 0), expected, ("alone", "in a batch"))


@register_check("batch_independence", group="contract", devices="eager", dtypes="one", weights="moved")
def check_batch_independence(trial: Trial) -> None:
    """A row's output and gradient ignore the other rows, and a batch of one keeps its shape.

    It needs `batch_dim`. Batch statistics are frozen for it, so batch normalisation needs no rule.

    Catches: a softmax over the batch axis.

    Message:

        when the other rows of the batch change: row 0 of the output has a gradient of input 'x' in other rows

    Fix: Correct the axis. If rows are meant to interact, leave out `batch_dim` or skip the check.
    """
    if lacking := lacks_batch_dim(trial.entry):
        raise NotApplicable(lacking)
    rows = _Rows(trial)
    # Several rows take their turn, since one that holds the batch's maximum would notice nothing.
    with within("when the other rows of the batch change"):
        for row in reversed(range(_ROWS_TRIED)):
            expected = _require_indifference(trial, rows, row, position=0 if row % 2 else _BATCH - 1)
    with within("for a batch of one"):
        _require_batch_of_one(trial, rows, expected)
