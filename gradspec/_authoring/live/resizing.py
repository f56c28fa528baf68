"""Copies of a call at other sizes. Evenly spaced positions are kept, so padding and causal masks stay what they are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, call_tensors, map_arguments

Shape = tuple[int, ...]
_LONGEST_AXIS = 12
_BATCH_SIZES = (2, 3, 4, 5)
# Even ones come first, for strides and pairs.
_OTHER_SIZES = (6, 10, 4, 8, 12, 7, 5, 9, 11)
_LARGEST_CALL = 2_000_000


def _smaller(shapes: Sequence[Shape], fixed: set[int], separates: bool) -> list[Shape]:
    """Sizes in `fixed` stay. With `separates`, two axes of one tensor that are equally long get different sizes."""
    batch = shapes[0][0] if len(shapes[0]) > 1 else None
    staying = {size for shape in shapes for size in shape[1:] if size in fixed or size <= _LONGEST_AXIS}
    new_batch = next((size for size in _BATCH_SIZES if size not in staying), _BATCH_SIZES[0])
    free = itertools.cycle([size for size in _OTHER_SIZES if size not in {*staying, new_batch}] or _OTHER_SIZES)
    chosen: dict[tuple[int, int], int] = {}

    def new_size(shape: Shape, axis: int) -> int:
        size = shape[axis]
        repeats = shape[axis + 1 :].count(size) if separates else 0
        if axis == 0 and size == batch and size:
            return new_batch
        if size < 2 or size in fixed or (size <= _LONGEST_AXIS and not repeats):
            return size
        if (size, repeats) not in chosen:
            chosen[size, repeats] = next(free)
        return chosen[size, repeats]

    return [tuple(new_size(shape, axis) for axis in range(len(shape))) for shape in shapes]


def _copy_at(tensor: Tensor, shape: Shape) -> Tensor:
    values = tensor.detach()
    for axis, size in enumerate(shape):
        if size != values.shape[axis]:
            positions = torch.linspace(0, values.shape[axis] - 1, size, dtype=torch.float64).round().long()
            values = values.index_select(axis, positions.to(values.device))
    return values.to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _call_at(call: FunctionInput, shapes: Sequence[Shape]) -> FunctionInput:
    copies = {id(each): _copy_at(each, shape) for each, shape in zip(call_tensors(call), shapes, strict=True)}
    return map_arguments(lambda leaf: copies.get(id(leaf), leaf), call)


def copies_to_try(call: FunctionInput, module: nn.Module) -> Iterator[FunctionInput]:
    """On the CPU. Each keeps more of the sizes than the one before."""
    shapes = [tuple(each.shape) for each in call_tensors(call)]
    weights = [each.shape for each in module.parameters() if not nn.parameter.is_lazy(each)]
    # The first axis of a matrix counts outputs, or the rows of a table, which an input seldom has to match.
    widths = {size for shape in weights for size in shape[1:] or shape}
    plans = [(widths, True), (widths, False), (set().union(*weights), False), (set().union(*shapes), False)]
    choices = [_smaller(shapes, *plan) for plan in plans if shapes]
    for choice in dict.fromkeys(map(tuple, [*choices, shapes])):
        if sum(map(math.prod, choice)) <= _LARGEST_CALL:
            yield _call_at(call, choice)
