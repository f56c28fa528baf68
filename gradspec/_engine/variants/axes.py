"""An axis that several inputs share, such as the batch, and calls of other sizes along it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from gradspec._core.calls import FunctionInput, call_tensors, with_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.rng import generator
from gradspec._core.tensors import copy_tensor, is_plain
from gradspec._engine.case import Case
from gradspec._engine.variants.discrete import is_discrete
from gradspec._engine.variants.values import is_scalable, redrawn

# Enough for any two of a dozen inputs to have the size by chance.
_MOST_GUESSES = 256
_SIZE_BETWEEN_AXES = 7
_MOST_GROWTH = 0.5
DRAWS = 3
Places = dict[int, tuple[int, ...]]


def picked_leaf(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    return tensor.detach().index_select(axis, index.to(tensor.device)).requires_grad_(tensor.requires_grad)


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """The vector laid along one axis, ready to broadcast."""
    return vector.to(like.device).view(-1, *[1] * (like.dim() - axis - 1))


@attrs.frozen
class Axis:
    """One size that can vary. `places` maps the position of a tensor in the call to its axes of that size."""

    size: int
    places: Places

    def on(self, call: FunctionInput, change: Callable[[Tensor, int], Tensor]) -> FunctionInput:
        """A copy of the call, with `change(tensor, axis)` applied wherever this axis is."""
        tensors = call_tensors(call)
        for at, axes in self.places.items():
            tensors[at] = functools.reduce(change, axes, tensors[at])
        return with_tensors(call, tensors)

    def select(self, call: FunctionInput, rows: Sequence[int]) -> FunctionInput:
        index = torch.tensor(rows, dtype=torch.int64)
        return self.on(call, lambda tensor, axis: picked_leaf(tensor, axis, index))

    def resized(self, call: FunctionInput, size: int) -> FunctionInput:
        return self.select(call, [row % self.size for row in range(size)])

    def sliced(self, call: FunctionInput, start: int, stop: int) -> FunctionInput:
        """Differentiable, and a copy, so that the module may write to it."""
        return self.on(
            call,
            lambda tensor, axis: tensor.narrow(axis, start, stop - start).clone(memory_format=torch.contiguous_format),
        )


def pooled(case: Case, axis: Axis) -> FunctionInput:
    """The sample with the rows of further draws after its own."""
    draws = [call_tensors(redrawn(case, draw)) for draw in range(DRAWS)]
    tensors = list(map(copy_tensor, draws[0]))
    for at, axes in axis.places.items():
        tensors[at] = torch.cat([each[at].detach() for each in draws], axes[0]).requires_grad_(
            tensors[at].requires_grad
        )
    return with_tensors(case.call, tensors)


def unrepeating(case: Case, axis: Axis, size: int) -> FunctionInput:
    """The sample at another size. Each floating row is its own mix of two draws, and has its own scale.

    So a misplaced row shows, and a later block may hold a larger value than all before it.
    """
    first, second = (call_tensors(axis.resized(redrawn(case, draw, varies_all=True), size)) for draw in (0, 1))
    originals = call_tensors(case.call)
    shares, scales = torch.rand(2, size, generator=generator(case.seed, size))
    for at, (dim, *_) in axis.places.items():
        given = first[at].detach()
        if is_inexact(given.dtype) and not is_discrete(originals[at]):
            mixed = torch.lerp(given, second[at].detach(), along(shares, dim, given).to(given.dtype))
            if is_scalable(originals[at], 1 + _MOST_GROWTH):
                mixed = mixed * along(1 + _MOST_GROWTH * scales, dim, given).to(given.dtype)
            first[at] = torch.where(mixed.isfinite(), mixed, given).requires_grad_(first[at].requires_grad)
    return with_tensors(case.call, first)


def _likeliest_first(choices: Sequence[Sequence[Places]]) -> Iterator[tuple[Places, ...]]:
    """One of each, by how many are not their first."""
    for count in range(len(choices) + 1):
        for changed in itertools.combinations(reversed(range(len(choices))), count):
            yield from itertools.product(*(each[1:] if at in changed else each[:1] for at, each in enumerate(choices)))


def guesses(tensors: list[Tensor], anchor: int, dim: int, may_repeat: bool = False) -> Iterator[Axis]:
    """Another input with an axis of the same size may share it, or have it by chance. A mask may have it twice."""
    size = tensors[anchor].shape[dim]
    choices: list[list[Places]] = []
    for at, tensor in enumerate(tensors):
        if at != anchor and is_plain(tensor) and size in tensor.shape:
            axes = [axis for axis, each in enumerate(tensor.shape) if each == size]
            singles = [(axis,) for axis in sorted(axes, key=lambda axis: axis != dim)]
            twice = [tuple(axes[-2:])] if may_repeat and axes[1:] else []
            choices.append([*({at: each} for each in (*singles, *twice)), {}])
    for chosen in itertools.islice(_likeliest_first(choices), _MOST_GUESSES):
        yield Axis(size, functools.reduce(operator.or_, chosen, {anchor: (dim,)}))


def resized_apart(call: FunctionInput, axes: Sequence[Axis], size: int) -> FunctionInput:
    """The first axis at this size and the others at larger ones, since compilers tie equal sizes together."""
    for offset, axis in enumerate(axes):
        call = axis.resized(call, size + _SIZE_BETWEEN_AXES * offset)
    return call
