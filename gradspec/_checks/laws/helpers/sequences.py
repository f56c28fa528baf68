"""The axis of positions in a sample: which inputs and outputs have it, and other values along it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradspec._checks.shared.axes import OutputAxes, match_axis
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names, call_tensors, with_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NothingCompared, UsageError
from gradspec._core.rng import generator
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Key
from gradspec._engine.variants.axes import Axis, along, guesses
from gradspec._engine.variants.values import rescaled
from gradspec._engine.variants.variant import NO_GRAD
from gradspec._spec.declarations import names_output

# Larger values show a leak through a maximum or a top-k.
_LOUDER = 3.0


def _no_such(kind: str, name: object, choices: Iterable[object]) -> UsageError:
    return UsageError(f"the law names no {kind}: {name!r}; choose from {', '.join(map(str, choices)) or 'none'}")


def argument_tensor(trial: Trial, selector: str | int) -> tuple[str, int]:
    """Returns the name of the tensor that a law's argument stands for, and its position in the call."""
    call = trial.call
    arguments = argument_names(trial.probing.module.forward, call)
    names = list(trial.inputs())
    wanted = arguments[selector] if isinstance(selector, int) and 0 <= selector < len(arguments) else selector
    given = dict(zip(arguments, (*call.args, *call.kwargs.values()), strict=True)).get(str(wanted))
    for position, (name, tensor) in enumerate(zip(names, call_tensors(call), strict=True)):
        if name == wanted or any(tensor is member for member in trees.tensors(given)):
            return name, position
    raise _no_such("tensor argument", selector, names)


def require_axis(name: str, tensor: Tensor, dim: int) -> int:
    if not is_plain(tensor) or not -tensor.dim() <= dim < tensor.dim():
        raise _no_such(f"axis of {name!r}", dim, range(tensor.dim()))
    return dim % tensor.dim()


def chosen_outputs(result: Any, selector: str | int | None) -> dict[Key, Tensor]:
    """The tensors of a result that a law's `output` covers. A position also counts the entries of a dict.

    What an object in the result holds, such as a cache, is that object's own state, and counts only if it is named.
    """
    leaves = [leaf for leaf in trees.tensor_leaves(result, OUTPUT) if selector is not None or not leaf.is_held]
    parts = {(OUTPUT, *leaf.path): leaf for leaf in leaves}
    chosen = {key: part.value for key, part in parts.items() if names_output(selector, key[1:], part.label)}
    firsts = list(dict.fromkeys(key[1:2] for key in parts))
    if not chosen and isinstance(selector, int) and 0 <= selector < len(firsts):
        return {key: part.value for key, part in parts.items() if key[1:2] == firsts[selector]}
    return chosen


def as_result(outputs: Mapping[Key, Tensor]) -> Any:
    return trees.from_paths((key[1:], tensor) for key, tensor in outputs.items())


def _other_values(tensor: Tensor, original: Tensor, source: torch.Generator) -> Tensor | None:
    """Returns other valid values: floats shuffled and if possible larger, and tokens swapped for others."""
    if is_inexact(tensor.dtype):
        factor = 1.0 if rescaled(original, _LOUDER) is None else _LOUDER
        return tensor.detach().flatten()[torch.randperm(tensor.numel(), generator=source)].view(tensor.shape) * factor
    tokens, which = tensor.unique(return_inverse=True)
    if len(tokens) < 2:
        return None
    return tokens[(which + torch.randint(1, len(tokens), which.shape, generator=source)) % len(tokens)]


class Sequences:
    """The axis of positions in a sample. It is axis `dim` of the call's tensor at position `anchor`."""

    def __init__(self, trial: Trial, anchor: int, dim: int, output: str | int | None) -> None:
        self.anchor = anchor
        self.output = output
        self._probing = trial.probing
        whole = self._probing.step(NO_GRAD)
        self.shapes = {key: tensor.shape for key, tensor in chosen_outputs(whole.result, output).items()}
        if not self.shapes:
            raise _no_such("output", output, whole.outputs)
        #: The outputs that are some object's own state.
        self.held = {
            (OUTPUT, *leaf.path) for leaf in trees.tensor_leaves(whole.result) if leaf.is_held
        } - self.shapes.keys()
        self.can_resize = True
        self.axis, followers = self._match(dim)
        self.length = self.axis.size
        #: The axes of positions of each chosen output. A pooled output has none.
        self.output_axes = {
            key: tuple(axis for axis in followers.get(key, ()) if shape[axis] == self.length)
            for key, shape in self.shapes.items()
        }

    def _match(self, dim: int) -> tuple[Axis, OutputAxes]:
        """Returns which inputs and outputs have the axis, found by trying shorter sequences."""
        tensors = call_tensors(self._probing.call)
        length = tensors[self.anchor].shape[dim]
        if length < 2:
            raise NothingCompared("the sample has fewer than two positions; choose a longer one")
        # Shorter ones, since a table of positions may end at the sample's length.
        for sizes in ({length - 1, max(length - 2, 1)}, {length // 2}):
            with contextlib.suppress(CheckFailed):
                candidates = guesses(tensors, self.anchor, dim, may_repeat=True)
                return match_axis(self._probing, candidates, sorted(sizes))
        self.can_resize = False
        reason = "it takes sequences of the sample's length only, so no shorter one was compared"
        self._probing.waive("fixed_length", reason)
        followers: OutputAxes = {}
        for key, shape in self.shapes.items():
            axes = [axis for axis, size in enumerate(shape) if size == length]
            followers[key] = (dim,) if dim in axes else tuple(axes[:1])
        return next(guesses(tensors, self.anchor, dim)), followers

    def outputs(self, result: Any) -> dict[Key, Tensor]:
        return chosen_outputs(result, self.output)

    @functools.cached_property
    def replacements(self) -> dict[int, Tensor]:
        """Other values for the anchor, and for the differentiable inputs that have the axis. Masks and counts stay."""
        source = generator(self._probing.seed, "replacements")
        tensors = call_tensors(self._probing.call)
        originals = call_tensors(self._probing.case.call)
        free = [position for position in self.axis.places if position == self.anchor or tensors[position].requires_grad]
        found = {position: _other_values(tensors[position], originals[position], source) for position in free}
        return {position: values for position, values in found.items() if values is not None}

    def with_other_values(self, call: FunctionInput, is_kept: Callable[[int, Tensor], Tensor]) -> FunctionInput:
        """Returns the call with other values, except where the mask `is_kept(position, tensor)` is True."""
        tensors = call_tensors(call)
        for position, values in self.replacements.items():
            tensors[position] = torch.where(
                is_kept(position, tensors[position]), tensors[position], values.to(tensors[position].device)
            )
        return with_tensors(call, tensors)

    def with_other_positions(self, call: FunctionInput, changed: Tensor) -> FunctionInput:
        """Returns the call with other values at the positions where the mask `changed` is True."""
        return self.with_other_values(
            call, lambda position, tensor: along(~changed, self.axis.places[position][0], tensor)
        )
