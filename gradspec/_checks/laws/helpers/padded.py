"""The padded positions of a sample. A `Padding` law frees the outputs there, for every check."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._checks.laws.helpers.sequences import Sequences, argument_tensor, require_axis
from gradspec._checks.shared.axes import OutputAxes, match_axis
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError, within
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Key
from gradspec._engine.variants.axes import Axis, along, guesses
from gradspec._engine.variants.variant import PLAIN, Variant
from gradspec._spec.laws import Padding, laws_of


def _anchor(tensors: list[Tensor], mask: int, dim: int) -> int:
    """Returns the position of the tensor that the law's `dim` refers to.

    That is the first input beside the mask that has positions along it, or else the mask itself.
    """
    for position, tensor in enumerate(tensors):
        has_axis = is_plain(tensor) and -tensor.dim() <= dim < tensor.dim()
        if position != mask and has_axis and tensor.shape[dim] in tensors[mask].shape:
            return position
    return mask


def spread_over(real: Tensor, like: Tensor, row_axis: int | None, position_axis: int) -> Tensor:
    """Returns a mask of rows by positions, laid along those axes of a tensor."""
    if row_axis is None:
        return along(real.any(0), position_axis, like)
    shape = [1] * like.dim()
    shape[row_axis], shape[position_axis] = real.shape
    return (real if row_axis < position_axis else real.T).reshape(shape).to(like.device)


class Padded:
    """The rows and positions of a sample under a `Padding` law, and which of them are real."""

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
        self._mask = _Mask(mask_at, position_axes[0], law.real)
        self.real = self._mask.real_in(trial.call)
        self.rows, self.output_rows = self._match_rows(mask_at, row_axes[0]) if row_axes else (Axis(1, {}), {})

    def _match_rows(self, mask_at: int, dim: int) -> tuple[Axis, OutputAxes]:
        """Returns the axis of rows in the inputs and in the outputs, found by trying other numbers of rows."""
        probing = self.trial.probing
        positions = self.sequences.axis.places
        candidates = [
            axis
            for axis in guesses(call_tensors(probing.call), mask_at, dim)
            if not any(set(axes) & set(positions.get(position, ())) for position, axes in axis.places.items())
        ]
        with within("with another number of rows"):
            return match_axis(probing, candidates, (len(self.real) + 1, len(self.real) + 2))

    @property
    def without_free_outputs(self) -> _FreeOutputs:
        return _FreeOutputs(self._mask, self.sequences.held, self.sequences.output_axes, self.output_rows)


@attrs.frozen
class _Mask:
    """The padding mask among the tensors of a call."""

    #: Its place among the tensors of a call.
    at: int
    position_axis: int
    real_value: bool

    def real_in(self, call: FunctionInput) -> Tensor:
        """Rows by positions."""
        mask = call_tensors(call)[self.at].detach().movedim(self.position_axis, -1)
        return (mask.bool() == self.real_value).reshape(-1, mask.shape[-1])


@attrs.frozen
class _FreeOutputs:
    """Sets to zero the outputs at which any value is right."""

    mask: _Mask
    held: Collection[Key]
    output_axes: OutputAxes
    output_rows: OutputAxes

    def __call__(self, result: Any, call: FunctionInput) -> Any:
        """Zero at padded positions, and in a cache, which keeps what it computed there. Other shapes are left alone."""
        real = self.mask.real_in(call)
        changed = {}
        for leaf in trees.tensor_leaves(result):
            key = (OUTPUT, *leaf.path)
            output = leaf.value
            if key in self.held and is_inexact(output.dtype):
                output = torch.zeros_like(output)
            row_axis = self.output_rows.get(key, (None,))[0]
            for axis in self.output_axes.get(key, ()):
                if output.shape[axis] == real.shape[1] and (row_axis is None or output.shape[row_axis] == len(real)):
                    output = output.masked_fill(~spread_over(real, output, row_axis, axis), 0)
            changed[id(leaf.value)] = output
        return trees.map_tensors(lambda tensor: changed[id(tensor)], result)


def _free_outputs(trial: Trial) -> list[_FreeOutputs]:
    """Returns a function for each `Padding` law that zeroes the outputs at padded positions.

    A law that does not fit the sample gives none. That is for `padding` to report.
    """
    found = []
    for law in laws_of(Padding, trial.entry.laws):
        with contextlib.suppress(CheckFailed, NoVerdict, UsageError):
            found.append(Padded(trial, law))
    return [] if all(padded.real.all() for padded in found) else [padded.without_free_outputs for padded in found]


def free_padding(trial: Trial) -> Variant:
    """Returns the variant under which no check compares outputs at padded positions."""
    if not (found := trial.once_per_sample("free outputs", _free_outputs)):
        return PLAIN

    def masks_result(result: Any, call: FunctionInput) -> Any:
        if len(call_tensors(call)) != len(call_tensors(trial.call)):  # The mask's position is not known in it.
            return result
        for without_free_outputs in found:
            result = without_free_outputs(result, call)
        return result

    return Variant(masks_result=masks_result)
