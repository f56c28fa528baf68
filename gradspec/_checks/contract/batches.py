"""`batch_independence`: one row of a batch knows nothing of the others."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis, halves
from gradspec._checks.shared.batch_statistics import always_joins_rows, frozen_statistics
from gradspec._checks.shared.facts import lacks_batch_dim
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, with_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import has_information, largest
from gradspec._core.tolerances import other_algorithm
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation, Part, Parts, derived, gradient_key, output_parts
from gradspec._engine.variants.axes import DRAWS, along, pooled
from gradspec._engine.variants.values import is_scalable
from gradspec._engine.variants.variant import NO_GRAD, Variant

# With two rows, each has only one other, and a reversal cannot be told from a shift.
_FEWEST_ROWS = 3
#: A floor or a clamp that comes from the whole batch shows only beside rows that are this much louder.
_LOUDER = (1e4, 1e9)


class _Rows:
    """Observes some rows of a batch of the sample's size, while the others change."""

    def __init__(self, trial: Trial) -> None:
        if always_joins_rows(trial.module):
            raise NotApplicable("batch statistics join the rows by design")
        self.trial = trial.varied(frozen_statistics(trial))
        self.axis, self.output_axes = batch_axis(self.trial)
        if not self.output_axes:
            raise NotApplicable("no output has the batch axis")
        self.size = max(self.axis.size, _FEWEST_ROWS)
        self._pool = pooled(trial.case, self.axis)
        self._input_axes = {
            gradient_key("input", list(trial.inputs())[position]): axes[0]
            for position, axes in self.axis.places.items()
        }

    def batch(self, replaced: Collection[int] = ()) -> FunctionInput:
        """Returns a batch of the sample's size, in which rows from further draws take the place of `replaced`."""
        rows = [row + (self.size + 1) * (row in replaced) for row in range(self.size)]
        return self.axis.select(self._pool, [row % (DRAWS * self.axis.size) for row in rows])

    def observe(self, call: FunctionInput, rows: Sequence[int], order: int | None = 1) -> Observation:
        """Returns the outputs of these rows, and the gradients that the inputs get from them."""

        def only_rows(result: Any, call: FunctionInput) -> Any:
            masks_result = self.trial.variant.masks_result
            parts = output_parts(result if masks_result is None else masks_result(result, call))
            axes = self.output_axes.items()
            return trees.from_paths((key[1:], _picked(parts[key].value, axis, rows)) for key, axis in axes)

        seen = self.trial.step(Variant(call=call, masks_result=only_rows, order=order))
        return derived(functools.partial(self._own_parts, rows), seen)

    def _own_parts(self, rows: Sequence[int], seen: Observation) -> Parts:
        """Returns the outputs and these rows' input gradients. Fails if another row gets a gradient."""
        parts = seen.of_kind(OUTPUT)
        for key in self._input_axes.keys() & seen.parts.keys():
            label, gradient = seen.parts[key]
            parts[key] = Part(label, _picked(gradient, self._input_axes[key], rows))
            elsewhere = gradient.index_fill(self._input_axes[key], torch.tensor(rows, device=gradient.device), 0)
            allowed = other_algorithm(largest(gradient), gradient.dtype, 0.0).widened(self.trial.case.tolerance)
            if largest(elsewhere) > max(allowed.atol, allowed.rtol * largest(gradient)):
                text = f"row {' or '.join(map(str, rows[:_FEWEST_ROWS]))} of the output has a {label} in other rows"
                raise CheckFailed(text, kind=Kind.WRONG_GRADIENT, tensor=label)
        return parts

    def require_indifference(
        self, rows: Sequence[int], before: FunctionInput, then: FunctionInput, order: int | None
    ) -> None:
        """Fails unless these rows give the same results in both batches."""
        trial = self.trial
        expected = self.observe(before, rows, order)
        generator_state = trial.device.rng_state()
        actual = self.observe(then, rows, order)
        if torch.equal(generator_state, trial.device.rng_state()):
            trial.compare(actual, expected, ("then", "before"))
        else:
            reason = "how much it draws depends on the values, so only gradients show the rows to be separate"
            trial.waive("data_dependent_randomness", reason, tensors=expected.outputs, leaves_unchecked=True)
            trial.evidence.record(any(map(has_information, expected.gradients.values())))

    def scaled(self, factors: Tensor) -> FunctionInput | None:
        """Returns the batch with a factor on each row of the inputs, or None if that is outside their domain."""
        call = self.batch()
        tensors = call_tensors(call)
        originals = call_tensors(self.trial.call)
        free = [
            position
            for position in self.axis.places
            if all(is_scalable(originals[position], factor) for factor in factors.tolist())
        ]
        for position in free:
            tensors[position] = tensors[position].detach() * along(
                factors, self.axis.places[position][0], tensors[position]
            ).to(tensors[position].dtype)
        call = with_tensors(call, tensors)
        seen = self.trial.attempt(NO_GRAD, Variant(call=call)) if free else None
        if seen is None:
            return None
        if _is_finite(seen):
            return call
        # A row that overflows alone is out of the domain. If none does, the batch has spoiled the results, as where a
        # softmax subtracts the maximum of the whole batch.
        rows_alone = (self.axis.select(call, [row]) for row in range(self.size))
        results = (self.trial.attempt(NO_GRAD, Variant(call=row)) for row in rows_alone)
        return call if all(result is not None and _is_finite(result) for result in results) else None


def _is_finite(seen: Observation) -> bool:
    return all(output.isfinite().all() for output in seen.outputs.values())


def _picked(tensor: Tensor, axis: int, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(axis, torch.tensor(rows, device=tensor.device))


def _require_beside_louder_rows(rows: _Rows, factor: float) -> None:
    """Compares row 0 before and after the other rows grow. If their range does not allow that, all start small."""
    for own in (1.0, 1 / factor):
        level = torch.full((rows.size,), own, dtype=torch.float64)
        before = rows.scaled(level)
        then = rows.scaled(torch.cat([level[:1], factor * level[1:]]))
        if before and then:
            with within(f"when the other rows of the batch are {factor:.0e} times as large"):
                return rows.require_indifference([0], before, then, order=None)


def _require_batch_of_one(rows: _Rows, row: int) -> None:
    """Fails unless this row gives the same shapes and values alone as it does in a batch."""
    alone = rows.axis.select(rows.batch(), [row])
    expected = rows.observe(rows.batch(), [row])
    parts = rows.trial.step(NO_GRAD, Variant(call=alone)).parts
    for key, (label, wanted) in expected.of_kind(OUTPUT).items():
        got = parts[key].value if key in parts else None
        shape = tuple(got.shape) if isinstance(got, Tensor) else None
        if shape != wanted.shape:
            text = f"{label} has shape {shape}, not {tuple(wanted.shape)} (a squeeze()?)"
            raise CheckFailed(text, kind=Kind.WRONG_STRUCTURE, tensor=label)
    if not expected.drew:
        rows.trial.compare(rows.observe(alone, [0]), expected, ("alone", "in a batch"))


@register_check("batch_independence", group="contract", devices="eager", dtypes="one", weights="moved")
def check_batch_independence(trial: Trial) -> None:
    """A row's output and gradient ignore the other rows, and a batch of one keeps its shape.

    It needs `batch_dim`. At the sample's size, each row is tried against each other one, and one beside far louder
    ones. Batch statistics are frozen for it, so batch normalisation needs no rule.

    Catches: a softmax over the batch axis.

    Message:

        when the other rows of the batch change: row 1 or 3 of the output has a gradient of input 'x' in other rows

    Fix: Correct the axis. If rows are meant to interact, leave out `batch_dim` or skip the check.
    """
    if lacking := lacks_batch_dim(trial.entry):
        raise NotApplicable(lacking)
    rows = _Rows(trial)
    with within("when the other rows of the batch change"):
        for half in halves(range(rows.size)):
            rows.require_indifference(half, rows.batch(), rows.batch(set(range(rows.size)) - set(half)), order=1)
    with within("for a batch of one"):
        for row in (0, rows.size - 1):
            _require_batch_of_one(rows, row)
    if trial.case.tolerance is not None:
        reason = "far louder rows were not tried, since they would magnify what the tolerance rule allows"
        return trial.waive("large_rows_not_tried", reason)
    for factor in _LOUDER:
        _require_beside_louder_rows(rows, factor)
