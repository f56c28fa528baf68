"""Finds which inputs and outputs carry an entry's batch axis, and makes calls of other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor, nn

from gradspec._core.calls import FunctionInput, call_tensors, map_call, named_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, unknown, within
from gradspec._core.tensors import copy_tensor, is_plain
from gradspec._harness.observation import OUTPUT, Key
from gradspec._harness.trial import Trial

_MOST_GUESSES = 16
DRAWS = 3


def picked_leaf(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    return tensor.detach().index_select(axis, index).requires_grad_(tensor.requires_grad)


@attrs.frozen
class Axis:
    """One size that can vary. `places` maps the position of a tensor in the call to its axes of that size."""

    size: int
    places: dict[int, tuple[int, ...]]

    def on(self, call: FunctionInput, change: Callable[[Tensor, int], Tensor]) -> FunctionInput:
        """A copy of the call, with `change(tensor, axis)` applied wherever this axis is."""
        positions = {id(tensor): at for at, tensor in enumerate(call_tensors(call))}

        def apply(tensor: Tensor) -> Tensor:
            axes = self.places.get(positions[id(tensor)], ())
            for axis in axes:
                tensor = change(tensor, axis)
            return tensor

        return map_call(apply, call)

    def select(self, call: FunctionInput, rows: Sequence[int]) -> FunctionInput:
        index = torch.tensor(rows, dtype=torch.int64)
        return self.on(call, lambda tensor, axis: picked_leaf(tensor, axis, index))

    def resized(self, call: FunctionInput, size: int) -> FunctionInput:
        return self.select(call, [row % self.size for row in range(size)])


def pooled(trial: Trial, axis: Axis) -> FunctionInput:
    """The sample with the rows of further draws after its own."""
    draws = [call_tensors(trial.redrawn_call(draw)) for draw in range(DRAWS)]
    positions = {id(tensor): at for at, tensor in enumerate(call_tensors(trial.call))}

    def pool(tensor: Tensor) -> Tensor:
        at = positions[id(tensor)]
        if at not in axis.places:
            return copy_tensor(tensor)
        return torch.cat([each[at].detach() for each in draws], axis.places[at][0]).requires_grad_(tensor.requires_grad)

    return map_call(pool, trial.call)


def _guesses(tensors: list[Tensor], batch_dim: int) -> Iterator[Axis]:
    """Any other input with an axis of the same size may be batched, or may have it by chance."""
    first = next((at for at, each in enumerate(tensors) if is_plain(each) and each.dim() > batch_dim), None)
    if first is None or tensors[first].shape[batch_dim] == 0:
        raise NotApplicable(f"no input has rows along axis {batch_dim}")
    size = tensors[first].shape[batch_dim]
    choices = [
        [
            *sorted(
                ((at, axis) for axis, each in enumerate(tensor.shape) if each == size),
                key=lambda pair: pair[1] != batch_dim,
            ),
            None,
        ]
        for at, tensor in enumerate(tensors)
        if at != first and is_plain(tensor) and size in tensor.shape
    ]
    for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        yield Axis(size, {first: (batch_dim,), **{pair[0]: (pair[1],) for pair in chosen if pair}})


def batch_axis(trial: Trial, module: nn.Module) -> tuple[Axis, dict[Key, int]]:
    """The batch axis of the inputs, and of each output that has one. `module` is on the CPU."""
    if trial.entry.batch_dim is None:
        raise NotApplicable("the entry declares no batch_dim")
    if not trial.sample.batched:
        raise NotApplicable("the sample has no batch axis")
    batch_dim = trial.entry.batch_dim
    trial = trial.on_cpu
    trial.observe(module, order=0)
    refusal = None
    for axis in _guesses(call_tensors(trial.call), batch_dim):
        try:
            few, more = (trial.observe(module, axis.resized(trial.call, n), order=0) for n in (7, 11))
        except CheckFailed as failure:
            refusal = refusal or failure
            continue
        found: dict[Key, int] = {}
        for key, (_, value) in few.of_kind(OUTPUT).items():
            if isinstance(value, Tensor) and key in more.parts:
                sizes = list(zip(value.shape, more.parts[key].value.shape, strict=False))
                found |= {key: sizes.index((7, 11))} if (7, 11) in sizes else {}
        return axis, found
    assert refusal is not None
    with within(f"with another size along batch_dim={trial.entry.batch_dim}"):
        raise refusal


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
    """The entry's `dynamic_axes`, and its batch axis unless that is one of them."""
    axes = declared_axes(trial, module)
    try:
        batch, _ = batch_axis(trial, module)
    except NotApplicable:
        if not axes:
            raise
        return axes
    taken = {(at, each) for axis in axes for at, places in axis.places.items() for each in places}
    return axes if any((at, places[0]) in taken for at, places in batch.places.items()) else [*axes, batch]
