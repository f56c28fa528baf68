"""`padding`: neither the values at padded positions nor their number matters."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.laws.helpers.sequences import Sequences, argument_tensor, as_result, require_axis
from gradspec._checks.laws.helpers.views import require_same, steady, widened
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import OutputAxes, match_axis
from gradspec._checks.shared.batch_statistics import always_joins_rows, frozen_statistics
from gradspec._checks.shared.facts import lacks_law
from gradspec._core.calls import FunctionInput, call_tensors, invoke
from gradspec._core.errors import NothingCompared, UsageError, within
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import Key
from gradspec._engine.variants.axes import Axis, along, guesses
from gradspec._engine.variants.variant import Run
from gradspec._spec.laws import Padding, laws_of

_MOST_ROWS = 8
_MOST_ROWS_IF_LAZY = 1


def _anchor(tensors: list[Tensor], mask: int, dim: int) -> int:
    """`dim` is an axis of the first input beside the mask that has positions, or else of the mask itself."""
    for at, tensor in enumerate(tensors):
        has_axis = is_plain(tensor) and -tensor.dim() <= dim < tensor.dim()
        if at != mask and has_axis and tensor.shape[dim] in tensors[mask].shape:
            return at
    return mask


def _spread_over(real: Tensor, like: Tensor, row_axis: int | None, position_axis: int) -> Tensor:
    """A mask of rows by positions, laid along those axes of a tensor."""
    if row_axis is None:
        return along(real.any(0), position_axis, like)
    shape = [1] * like.dim()
    shape[row_axis], shape[position_axis] = real.shape
    return (real if row_axis < position_axis else real.T).reshape(shape).to(like.device)


class _Padding:
    def __init__(self, trial: Trial, law: Padding) -> None:
        self.trial = trial
        tensors = call_tensors(trial.call)
        self.name, mask_at = argument_tensor(trial, law.mask)
        anchor = _anchor(tensors, mask_at, law.dim)
        self.sequences = Sequences(trial, anchor, require_axis(self.name, tensors[anchor], law.dim), law.output)
        self.sequences.replacements.pop(mask_at, None)
        mask = tensors[mask_at].detach()
        position_axes = self.sequences.axis.places.get(mask_at, ())
        row_axes = [axis for axis, size in enumerate(mask.shape) if axis not in position_axes and size > 1]
        if len(position_axes) != 1 or len(row_axes) > 1:
            shape = tuple(mask.shape)
            raise UsageError(f"Padding: {self.name!r} must have one value for each row and position, not shape {shape}")
        #: Rows by positions.
        self.real = (mask.bool() == law.real).movedim(position_axes[0], -1).reshape(-1, self.sequences.length)
        if self.real.all():
            raise NothingCompared(f"{self.name!r} marks no position as padding, so the sample proves nothing")
        self.rows, self.output_rows = self._match_rows(mask_at, row_axes[0]) if row_axes else (Axis(1, {}), {})

    def _match_rows(self, mask_at: int, dim: int) -> tuple[Axis, OutputAxes]:
        probing = self.trial.probing
        positions = self.sequences.axis.places
        candidates = [
            axis
            for axis in guesses(call_tensors(probing.call), mask_at, dim)
            if not any(set(axes) & set(positions.get(at, ())) for at, axes in axis.places.items())
        ]
        with within("with another number of rows"):
            return match_axis(probing, candidates, (len(self.real) + 1, len(self.real) + 2))

    def _real_outputs(self, result: Any) -> Any:
        """Zero at padded positions, which are free."""
        outputs = self.sequences.outputs(result)
        for key, axes in self.sequences.output_axes.items():
            for axis in axes:
                real = _spread_over(self.real, outputs[key], self.output_rows.get(key, (None,))[0], axis)
                outputs[key] = torch.where(real, outputs[key], torch.zeros_like(outputs[key]))
        return as_result(outputs)

    def require_values_do_not_matter(self) -> None:
        def is_real(at: int, tensor: Tensor) -> Tensor:
            return _spread_over(
                self.real, tensor, self.rows.places.get(at, (None,))[0], self.sequences.axis.places[at][0]
            )

        def changed(module: nn.Module, call: FunctionInput) -> Any:
            return usual(module, self.sequences.with_other_values(call, is_real))

        def usual(module: nn.Module, call: FunctionInput) -> Any:
            return self._real_outputs(invoke(module, call))

        if self.sequences.replacements:
            with within("with other values at padded positions"):
                require_same(self.trial, changed, usual)

    def _row(self, row: int, keys: list[Key], is_alone: bool, is_padded: bool) -> Run:
        """These outputs of one row at its real positions."""
        positions = self.real[row].nonzero().flatten()

        def real_part(tensor: Tensor, axis: int) -> Tensor:
            return tensor.index_select(axis, positions.to(tensor.device))

        def run(module: nn.Module, call: FunctionInput) -> Any:
            call = self.rows.sliced(call, row, row + 1) if is_alone else call
            outputs = self.sequences.outputs(
                invoke(module, call if is_padded else self.sequences.axis.on(call, real_part))
            )
            for key in keys:
                if not is_alone:
                    outputs[key] = outputs[key].narrow(self.output_rows[key][0], row, 1)
                if is_padded:
                    outputs[key] = functools.reduce(real_part, self.sequences.output_axes[key], outputs[key])
            return as_result({key: outputs[key] for key in keys})

        return run

    def require_number_does_not_matter(self) -> None:
        if not self.sequences.can_resize or (trial := steady(self.trial)) is None:
            return
        has_separate_rows = not always_joins_rows(trial.probing.module)
        trial = trial.varied(frozen_statistics(trial.probing))
        every_output = list(self.sequences.shapes)
        by_row = [key for key in every_output if key in self.output_rows and has_separate_rows]
        rows = sorted((row for row, real in enumerate(self.real) if real.any()), key=lambda row: self.real[row].sum())
        for row in rows[: _MOST_ROWS_IF_LAZY if trial.device.lazy else _MOST_ROWS]:
            for setting, keys, is_alone in (("in the batch", by_row, False), ("alone and padded", every_output, True)):
                if keys:
                    padded = self._row(row, keys, is_alone, is_padded=True)
                    unpadded = self._row(row, keys, is_alone=True, is_padded=False)
                    with within(f"for row {row} alone and without its padding"):
                        require_same(trial, unpadded, padded, setting)


@register_check("padding", group="laws", dtypes="widest_of_each_kind", weights="moved", lacks=lacks_law(Padding))
def check_padding(trial: Trial) -> None:
    """Neither the values at padded positions nor their number changes real outputs, or the gradients from those.

    It needs a `Padding` law, and a sample with some padding. Outputs at padded positions are free.

    Catches: a mean that counts the padding.

    Message:

        for row 1 alone and without its padding: output differs: worst at [0, 0], then 0.5534, in the batch 0.2767

    Fix: Divide by the number of real positions, and mask before anything that mixes positions.
    """
    trial = widened(trial)
    for law in laws_of(Padding, trial.entry.laws):
        padding = _Padding(trial, law)
        padding.require_values_do_not_matter()
        padding.require_number_does_not_matter()
