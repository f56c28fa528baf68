"""An axis that several inputs share, such as the batch, and calls of other sizes along it."""

from __future__ import annotations

import itertools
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
# Odd, so that sizes which begin as powers of two do not stay multiples of each other.
_SIZE_BETWEEN_AXES = 7
# A row of a longer input is scaled up by at most this share.
_MOST_GROWTH = 0.5
#: How many draws of the sample `pooled` joins.
DRAWS = 3
#: By the position of a tensor in the call, the dimensions of it that belong to an axis.
Places = dict[int, tuple[int, ...]]


def picked_leaf(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    """Returns `index_select` of the tensor as a new leaf."""
    return tensor.detach().index_select(axis, index.to(tensor.device)).requires_grad_(tensor.requires_grad)


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """Returns the vector laid along one axis of `like`, ready to broadcast."""
    return vector.to(like.device).view(-1, *[1] * (like.dim() - axis - 1))


@attrs.frozen
class Axis:
    """One size that can vary, and the dimensions of the inputs that have it."""

    size: int
    places: Places

    def on(self, call: FunctionInput, change: Callable[[Tensor, int], Tensor]) -> FunctionInput:
        """Returns a copy of the call, with `change(tensor, dim)` applied wherever this axis is."""
        tensors = call_tensors(call)
        for position, dims in self.places.items():
            for dim in dims:
                tensors[position] = change(tensors[position], dim)
        return with_tensors(call, tensors)

    def select(self, call: FunctionInput, rows: Sequence[int]) -> FunctionInput:
        """Returns the call with these rows along the axis, as new leaves."""
        index = torch.tensor(rows, dtype=torch.int64)
        return self.on(call, lambda tensor, dim: picked_leaf(tensor, dim, index))

    def resized(self, call: FunctionInput, size: int) -> FunctionInput:
        """Returns the call at another size. A longer one repeats its rows."""
        return self.select(call, [row % self.size for row in range(size)])

    def sliced(self, call: FunctionInput, start: int, stop: int) -> FunctionInput:
        """Returns a range of rows. They are differentiable copies, so the module may write to them."""

        def slice_of(tensor: Tensor, dim: int) -> Tensor:
            return tensor.narrow(dim, start, stop - start).clone(memory_format=torch.contiguous_format)

        return self.on(call, slice_of)


def pooled(case: Case, axis: Axis) -> FunctionInput:
    """Returns the sample with the rows of further draws after its own."""
    draws = [call_tensors(redrawn(case, draw)) for draw in range(DRAWS)]
    tensors = list(map(copy_tensor, draws[0]))
    for position, dims in axis.places.items():
        joined = torch.cat([draw[position].detach() for draw in draws], dims[0])
        tensors[position] = joined.requires_grad_(tensors[position].requires_grad)
    return with_tensors(case.call, tensors)


def unrepeating(case: Case, axis: Axis, size: int) -> FunctionInput:
    """Returns the sample at another size. Each floating row is its own mix of two draws, and has its own scale.

    So a misplaced row shows, and a later block may hold a larger value than all before it.
    """
    tensors = call_tensors(axis.resized(redrawn(case, 0, varies_all=True), size))
    others = call_tensors(axis.resized(redrawn(case, 1, varies_all=True), size))
    originals = call_tensors(case.call)
    shares, growths = torch.rand(2, size, generator=generator(case.seed, size))
    for position, (dim, *_) in axis.places.items():
        given = tensors[position].detach()
        if not is_inexact(given.dtype) or is_discrete(originals[position]):
            continue
        mixed = torch.lerp(given, others[position].detach(), along(shares, dim, given).to(given.dtype))
        if is_scalable(originals[position], 1 + _MOST_GROWTH):
            mixed = mixed * along(1 + _MOST_GROWTH * growths, dim, given).to(given.dtype)
        finite = torch.where(mixed.isfinite(), mixed, given)
        tensors[position] = finite.requires_grad_(tensors[position].requires_grad)
    return with_tensors(case.call, tensors)


def _likeliest_first(choices: Sequence[Sequence[Places]]) -> Iterator[tuple[Places, ...]]:
    """Yields each way to take one option from every list, ordered by how many are not their list's first."""
    for count in range(len(choices) + 1):
        for unusual in itertools.combinations(reversed(range(len(choices))), count):
            allowed = [options[1:] if index in unusual else options[:1] for index, options in enumerate(choices)]
            yield from itertools.product(*allowed)


def _ways_to_share(tensor: Tensor, size: int, usual_dim: int, may_repeat: bool) -> list[tuple[int, ...]]:
    """Returns the dimensions through which a tensor may share an axis of that size, the likeliest first."""
    dims = [dim for dim, length in enumerate(tensor.shape) if length == size]
    ways: list[tuple[int, ...]] = [(dim,) for dim in sorted(dims, key=lambda dim: dim != usual_dim)]
    if may_repeat and len(dims) > 1:
        ways.append(tuple(dims[-2:]))
    return ways


def guesses(tensors: list[Tensor], anchor: int, dim: int, may_repeat: bool = False) -> Iterator[Axis]:
    """Yields the axes that dimension `dim` of `tensors[anchor]` may belong to, the likeliest first.

    Another input with a dimension of the same size may share it, or have it by chance. With `may_repeat` it may have
    it twice, as an attention mask does.
    """
    size = tensors[anchor].shape[dim]
    choices: list[list[Places]] = []
    for position, tensor in enumerate(tensors):
        if position != anchor and is_plain(tensor) and size in tensor.shape:
            sharing = [{position: dims} for dims in _ways_to_share(tensor, size, dim, may_repeat)]
            choices.append([*sharing, {}])
    for chosen in itertools.islice(_likeliest_first(choices), _MOST_GUESSES):
        places: Places = {anchor: (dim,)}
        for option in chosen:
            places |= option
        yield Axis(size, places)


def resized_apart(call: FunctionInput, axes: Sequence[Axis], size: int) -> FunctionInput:
    """Returns the call with the first axis at this size and the others at larger ones. Compilers tie equal sizes."""
    for offset, axis in enumerate(axes):
        call = axis.resized(call, size + _SIZE_BETWEEN_AXES * offset)
    return call
