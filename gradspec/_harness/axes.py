"""Finds which inputs and outputs share an axis, such as the batch, and makes calls of other sizes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, call_tensors, named_tensors, with_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, unknown, within
from gradspec._core.rng import generator
from gradspec._core.tensors import copy_tensor, is_plain
from gradspec._harness.observation import OUTPUT, Key, Observation
from gradspec._harness.trial import Trial

_MOST_GUESSES = 16
# Sizes that no other axis is likely to have.
_BATCH_SIZES_TRIED = (7, 11)
_SIZE_BETWEEN_AXES = 7
DRAWS = 3
#: For each output that has an axis, where it has it.
OutputAxes = dict[Key, tuple[int, ...]]


def picked_leaf(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    return tensor.detach().index_select(axis, index).requires_grad_(tensor.requires_grad)


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """The vector laid along one axis, ready to broadcast."""
    return vector.to(like.device).view(-1, *[1] * (like.dim() - axis - 1))


@attrs.frozen
class Axis:
    """One size that can vary. `places` maps the position of a tensor in the call to its axes of that size."""

    size: int
    places: dict[int, tuple[int, ...]]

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


def pooled(trial: Trial, axis: Axis) -> FunctionInput:
    """The sample with the rows of further draws after its own."""
    draws = [call_tensors(trial.redrawn_call(draw)) for draw in range(DRAWS)]
    tensors = list(map(copy_tensor, draws[0]))
    for at, axes in axis.places.items():
        tensors[at] = torch.cat([each[at].detach() for each in draws], axes[0]).requires_grad_(
            tensors[at].requires_grad
        )
    return with_tensors(trial.call, tensors)


def unrepeating(trial: Trial, axis: Axis, size: int) -> FunctionInput:
    """The sample at another size. Each differentiable row is its own mix of two draws, so a misplaced one shows."""
    first, second = (call_tensors(axis.resized(trial.redrawn_call(draw), size)) for draw in (0, 1))
    shares = torch.rand(size, generator=generator(trial.seed, size))
    for at, axes in axis.places.items():
        if first[at].requires_grad:
            mixed = torch.lerp(first[at], second[at], along(shares, axes[0], first[at]).to(first[at].dtype)).detach()
            first[at] = torch.where(mixed.isfinite(), mixed, first[at].detach()).requires_grad_()
    return with_tensors(trial.call, first)


def guesses(tensors: list[Tensor], anchor: int, dim: int, may_repeat: bool = False) -> Iterator[Axis]:
    """Another input with an axis of the same size may share it, or have it by chance. A mask may have it twice."""
    size = tensors[anchor].shape[dim]
    choices: list[list[dict[int, tuple[int, ...]]]] = []
    for at, tensor in enumerate(tensors):
        if at != anchor and is_plain(tensor) and size in tensor.shape:
            axes = [axis for axis, each in enumerate(tensor.shape) if each == size]
            singles = [(axis,) for axis in sorted(axes, key=lambda axis: axis != dim)]
            twice = [tuple(axes[-2:])] if may_repeat and axes[1:] else []
            choices.append([*({at: each} for each in (*singles, *twice)), {}])
    for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        yield Axis(size, functools.reduce(operator.or_, chosen, {anchor: (dim,)}))


def _following_axes(observations: dict[int, Observation]) -> OutputAxes:
    """The axes whose size is always the one that the observation was made at."""
    found: OutputAxes = {}
    for key in next(iter(observations.values())).of_kind(OUTPUT):
        values = [seen.parts[key].value if key in seen.parts else None for seen in observations.values()]
        shapes = [each.shape if isinstance(each, Tensor) else () for each in values]
        if axes := [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes == tuple(observations)]:
            found[key] = tuple(axes)
    return found


def match_axis(
    trial: Trial, module: nn.Module, candidates: Iterable[Axis], sizes: Sequence[int]
) -> tuple[Axis, OutputAxes]:
    """The first candidate with which the module runs at these sizes. If there is none, the first failure is raised."""
    failures = []
    for axis in candidates:
        try:
            seen = {size: trial.observe(module, axis.resized(trial.call, size), order=0) for size in sizes}
            return axis, _following_axes(seen)
        except CheckFailed as failure:
            failures.append(failure)
    raise failures[0]


def batch_axis(trial: Trial, module: nn.Module) -> tuple[Axis, dict[Key, int]]:
    """The batch axis of the inputs, and of each output that has one. `module` is on the CPU."""
    dim = trial.entry.batch_dim
    if dim is None:
        raise NotApplicable("the entry declares no batch_dim")
    if not trial.sample.batched:
        raise NotApplicable("the sample has no batch axis")
    trial.on_cpu.observe(module, order=0)
    tensors = call_tensors(trial.call)
    anchor = next((at for at, each in enumerate(tensors) if is_plain(each) and each.dim() > dim), None)
    if anchor is None or tensors[anchor].shape[dim] == 0:
        raise NotApplicable(f"no input has rows along axis {dim}")
    with within(f"with another size along batch_dim={dim}"):
        axis, outputs = match_axis(trial.on_cpu, module, guesses(tensors, anchor, dim), _BATCH_SIZES_TRIED)
    return axis, {key: axes[0] for key, axes in outputs.items()}


def declared_axes(trial: Trial, module: nn.Module) -> list[Axis]:
    """The entry's `dynamic_axes`. Those of one size in the sample vary together."""
    named = named_tensors(module.forward, trial.call)
    by_size: dict[int, dict[int, tuple[int, ...]]] = {}
    for name, axes in trial.entry.dynamic_axes.items():
        if name not in named:
            raise UsageError(f"dynamic_axes: {unknown('input', name, named)}")
        at = list(named).index(name)
        for axis in axes:
            if not -named[name].dim() <= axis < named[name].dim():
                raise UsageError(f"dynamic_axes: input {name!r} has no axis {axis}")
            places = by_size.setdefault(named[name].shape[axis], {})
            places[at] = (*places.get(at, ()), axis % named[name].dim())
    return [Axis(size, places) for size, places in by_size.items() if size]


def varying_axes(trial: Trial, module: nn.Module) -> list[Axis]:
    """The entry's `dynamic_axes`, and its batch axis unless that is one of them. There may be none."""
    axes = declared_axes(trial, module)
    try:
        batch, _ = batch_axis(trial, module)
    except NotApplicable:
        return axes
    taken = {(at, each) for axis in axes for at, places in axis.places.items() for each in places}
    return axes if any((at, places[0]) in taken for at, places in batch.places.items()) else [*axes, batch]


def resized_apart(call: FunctionInput, axes: Sequence[Axis], size: int) -> FunctionInput:
    """The first axis at this size and the others at larger ones, since compilers tie equal sizes together."""
    for offset, axis in enumerate(axes):
        call = axis.resized(call, size + _SIZE_BETWEEN_AXES * offset)
    return call
