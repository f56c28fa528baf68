"""Makes small copies of a recorded call.

Evenly spaced positions are kept along each shortened axis, so that padding and causal masks stay what they are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, call_tensors, map_arguments

Shape = tuple[int, ...]
# An axis up to this length is cheap, and may well mean something, as three colours do.
_LONGEST_KEPT_AXIS = 12
_BATCH_SIZES = (2, 3, 4, 5)
# Even ones come first, for strides and pairs.
_OTHER_SIZES = (6, 10, 4, 8, 12, 7, 5, 9, 11)
# In elements. A larger call takes too long to check.
_LARGEST_CALL = 2_000_000


def _smaller_shapes(shapes: Sequence[Shape], fixed: set[int], separates: bool) -> list[Shape]:
    """Return the shapes with their long axes shortened. Axes of equal length stay equally long.

    The new sizes differ from each other and from those that stay, so that an axis that is taken for another shows.

    Args:
        shapes: Those of the call's tensors. The first axis of the first is taken for the batch.
        fixed: The sizes that must stay.
        separates: Whether two equally long axes of one tensor get different sizes after all.
    """
    batch = shapes[0][0] if len(shapes[0]) > 1 else None
    staying = {size for shape in shapes for size in shape[1:] if size in fixed or size <= _LONGEST_KEPT_AXIS}
    new_batch = next((size for size in _BATCH_SIZES if size not in staying), _BATCH_SIZES[0])
    free_sizes = itertools.cycle([size for size in _OTHER_SIZES if size not in {*staying, new_batch}] or _OTHER_SIZES)
    chosen: dict[tuple[int, int], int] = {}

    def new_size(shape: Shape, axis: int) -> int:
        size = shape[axis]
        repeats = shape[axis + 1 :].count(size) if separates else 0
        if axis == 0 and size == batch and size:
            return new_batch
        if size < 2 or size in fixed or (size <= _LONGEST_KEPT_AXIS and not repeats):
            return size
        if (size, repeats) not in chosen:
            chosen[size, repeats] = next(free_sizes)
        return chosen[size, repeats]

    return [tuple(new_size(shape, axis) for axis in range(len(shape))) for shape in shapes]


def _resized_tensor(tensor: Tensor, shape: Shape) -> Tensor:
    values = tensor.detach()
    for axis, size in enumerate(shape):
        if size != values.shape[axis]:
            positions = torch.linspace(0, values.shape[axis] - 1, size, dtype=torch.float64).round().long()
            values = values.index_select(axis, positions.to(values.device))
    return values.to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _resized_call(call: FunctionInput, shapes: Sequence[Shape]) -> FunctionInput:
    pairs = zip(call_tensors(call), shapes, strict=True)
    copies = {id(tensor): _resized_tensor(tensor, shape) for tensor, shape in pairs}
    return map_arguments(lambda leaf: copies.get(id(leaf), leaf), call)


def _sizes_known_to(module: nn.Module) -> set[int]:
    """Return the sizes of the module's buffers and the numbers in its attributes, such as an image size."""
    sizes = {size for buffer in module.buffers() if not nn.parameter.is_lazy(buffer) for size in buffer.shape}
    for submodule in module.modules():
        for value in vars(submodule).values():
            items = value if isinstance(value, tuple) else (value,)
            sizes.update(item for item in items if type(item) is int)
    return sizes


def copies_to_try(call: FunctionInput, module: nn.Module) -> Iterator[FunctionInput]:
    """Yield copies of the call on the CPU. Each keeps more of the sizes than the one before, and the last keeps all."""
    shapes = [tuple(tensor.shape) for tensor in call_tensors(call)]
    weight_shapes = [weight.shape for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    # The first axis of a matrix counts outputs, or the rows of a table, which an input seldom has to match.
    input_widths = {size for shape in weight_shapes for size in shape[1:] or shape}
    weight_sizes = set().union(*weight_shapes)
    plans = [
        (input_widths, True),
        (input_widths, False),
        (weight_sizes, False),
        (weight_sizes | _sizes_known_to(module), False),
        (set().union(*shapes), False),
    ]
    choices = [_smaller_shapes(shapes, fixed, separates) for fixed, separates in plans if shapes]
    for choice in dict.fromkeys(map(tuple, [*choices, shapes])):
        if sum(map(math.prod, choice)) <= _LARGEST_CALL:
            yield _resized_call(call, choice)
