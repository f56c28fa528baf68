"""Finds which inputs and outputs share an axis, by trying other sizes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from gradspec._backends.work import CountWork
from gradspec._core import trees
from gradspec._core.calls import call_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, unknown, within
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Key, Observation
from gradspec._engine.variants.axes import Axis, guesses
from gradspec._engine.variants.discrete import is_discrete, is_mask
from gradspec._engine.variants.variant import NO_GRAD, Variant, under

# Sizes that no other axis is likely to have.
_BATCH_SIZES_TRIED = (7, 11)
# About a third of a second of one core.
_CHEAP_WORK = 3e8
_LARGEST_PROBE = 64
#: For each output that has an axis, where it has it.
OutputAxes = dict[Key, tuple[int, ...]]


def _following_axes(observations: dict[int, Observation]) -> OutputAxes:
    """Returns the axes of each output whose size is always the one that the observation was made at."""
    found: OutputAxes = {}
    for key in next(iter(observations.values())).of_kind(OUTPUT):
        values = [seen.parts[key].value if key in seen.parts else None for seen in observations.values()]
        shapes = [value.shape if isinstance(value, Tensor) else () for value in values]
        if axes := [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes == tuple(observations)]:
            found[key] = tuple(axes)
    return found


def match_axis(trial: Trial, candidates: Iterable[Axis], sizes: Sequence[int]) -> tuple[Axis, OutputAxes]:
    """Returns the first candidate with which the module runs at these sizes, and the outputs' axes that follow it.

    If there is none, the first failure is raised.
    """
    failures = []
    for axis in candidates:
        try:
            seen = {size: trial.step(NO_GRAD, Variant(call=axis.resized(trial.call, size))) for size in sizes}
            return axis, _following_axes(seen)
        except CheckFailed as failure:
            failures.append(failure)
    raise failures[0]


def batch_axis(
    trial: Trial, sizes: Callable[[int], Sequence[int]] = lambda _: _BATCH_SIZES_TRIED
) -> tuple[Axis, dict[Key, int]]:
    """Returns the batch axis of the inputs, and of each output that has one.

    `sizes` takes the sample's batch size, and returns those to try.
    """
    dim = trial.entry.batch_dim
    if dim is None:
        raise NotApplicable("the entry declares no batch_dim")
    if not trial.sample.batched:
        raise NotApplicable("the sample has no batch axis")
    trial.probing.step(NO_GRAD)
    tensors = call_tensors(trial.call)
    anchor = next(
        (position for position, tensor in enumerate(tensors) if is_plain(tensor) and tensor.dim() > dim), None
    )
    if anchor is None or tensors[anchor].shape[dim] == 0:
        raise NotApplicable(f"no input has rows along axis {dim}")
    with within(f"with another size along batch_dim={dim}"):
        axis, outputs = match_axis(trial.probing, guesses(tensors, anchor, dim), sizes(tensors[anchor].shape[dim]))
    return axis, {key: axes[0] for key, axes in outputs.items()}


def declared_axes(trial: Trial) -> list[Axis]:
    """Returns the entry's `dynamic_axes`. Those of one size in the sample vary together."""
    named = trial.inputs()
    by_size: dict[int, dict[int, tuple[int, ...]]] = {}
    for name, axes in trial.entry.dynamic_axes.items():
        if name not in named:
            raise UsageError(f"dynamic_axes: {unknown('input', name, named)}")
        position = list(named).index(name)
        for axis in axes:
            if not -named[name].dim() <= axis < named[name].dim():
                raise UsageError(f"dynamic_axes: input {name!r} has no axis {axis}")
            places = by_size.setdefault(named[name].shape[axis], {})
            places[position] = (*places.get(position, ()), axis % named[name].dim())
    return [Axis(size, places) for size, places in by_size.items() if size]


def varying_axes(trial: Trial) -> list[Axis]:
    """Returns the entry's `dynamic_axes` and its batch axis, each once. The list may be empty."""
    axes = declared_axes(trial)
    try:
        batch, _ = batch_axis(trial)
    except NotApplicable:
        return axes
    taken = {(position, dim) for axis in axes for position, places in axis.places.items() for dim in places}
    return axes if any((position, places[0]) in taken for position, places in batch.places.items()) else [*axes, batch]


def undeclared_axes(trial: Trial, known: Sequence[Axis]) -> Iterator[Axis]:
    """Yields the other axes of floating inputs along which the module takes another size."""
    tensors = call_tensors(trial.call)
    taken = {(position, dim) for axis in known for position, dims in axis.places.items() for dim in dims}
    # A size that is also given as a number or an offset cannot change alone, and one of 1 may be for broadcasting.
    numbers = [leaf.value for leaf in trees.leaves((trial.call.args, trial.call.kwargs)) if type(leaf.value) is int]
    fixed = {0, 1, *numbers, *(int(tensor.max()) for tensor in tensors if is_discrete(tensor) and not is_mask(tensor))}
    for position, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape if is_plain(tensor) and not is_discrete(tensor) else ()):
            if (position, dim) not in taken and size not in fixed:
                with contextlib.suppress(CheckFailed):
                    axis, _ = match_axis(trial.probing, guesses(tensors, position, dim, may_repeat=True), (2 * size,))
                    taken |= {(index, place) for index, places in axis.places.items() for place in places}
                    yield axis


def work_of(trial: Trial, *variants: Variant) -> float:
    """Returns the work of one forward, in elements. It is infinite if forward raises."""
    count = CountWork()
    return count.total if trial.probing.attempt(*variants, NO_GRAD, under(lambda: count)) else math.inf


def affordable_size(trial: Trial, axis: Axis) -> float:
    """Returns the size along the axis up to which a step is cheap. It takes the work to be quadratic in the size."""
    unit = min(axis.size, _LARGEST_PROBE)
    first, second, third = (work_of(trial, Variant(call=axis.resized(trial.call, unit * times))) for times in (1, 2, 3))
    if not math.isfinite(first + second + third):
        return max(axis.size, _LARGEST_PROBE)
    curvature = max(third - 2 * second + first, 0) / 2
    slope = max(second - first - 3 * curvature, 1)
    room = max(_CHEAP_WORK - first, 0)
    return max(axis.size, unit * 2 * room / (slope + math.sqrt(slope**2 + 4 * curvature * room)))


def halves(members: Sequence[int]) -> Iterator[list[int]]:
    """Yields about 2 log n halves of the members, such that each member is in one of them without any given other."""
    for bit, value in itertools.product(range((len(members) - 1).bit_length()), (1, 0)):
        yield [member for index, member in enumerate(members) if index >> bit & 1 == value]
