"""Finds the first layer in which two models differ, from traces of the same call.

Layers are matched by the values that they receive, so the two models may use other names and another nesting.
"""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from gradspec._checks.shared.layer_trace import Fingerprint, LayerCall
from gradspec._core.dtypes import epsilon, is_half, is_inexact
from gradspec._core.errors import CheckFailed
from gradspec._core.source_files import source_file

# Two correct implementations drift apart by a few eps in each layer. In half precision, the differences worth finding
# are themselves only some ten eps.
_ROUNDING_IN_EPS = 32
_ROUNDING_IN_EPS_OF_HALF = 3
_LEAST_ROUNDING_IN_EPS = 3
# The distance between two fingerprints can be off by half, and varies from layer to layer.
_CLEARLY_LESS = 4
# Many models compute a softmax or a norm in float32 even when they are cast to float64. So a distance up to this is
# taken for rounding in any dtype, provided that it is far below the distance between the models' results.
_FLOAT32_ROUNDING = 1e-5
_FAR_BELOW = 0.01
_OWNED_TENSOR = re.compile(r"(?:parameter|buffer) '(.*)'")


class Difference(NamedTuple):
    """The layer that gets the same as its counterpart in the reference, and gives something else."""

    layer: LayerCall
    counterpart: LayerCall
    is_in_backward: bool


class _Values:
    """All tensors that passed between the layers of one model."""

    def __init__(self, calls: Iterable[LayerCall], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_size: defaultdict[int, set[Fingerprint]] = defaultdict(set)
        for call in calls:
            for fingerprint in (*call.inputs, *call.outputs):
                self._by_size[fingerprint.size].add(fingerprint)

    def __contains__(self, wanted: Fingerprint) -> bool:
        return any(wanted.distance(known) <= self._tolerance for known in self._by_size[wanted.size])


class _Search:
    def __init__(self, calls: Sequence[LayerCall], reference: Sequence[LayerCall], tolerance: float) -> None:
        self._calls = calls
        self._reference = reference
        self._tolerance = tolerance
        self._own_values = _Values(calls, tolerance)
        self._reference_values = _Values(reference, tolerance)
        #: The calls, on both sides, in which no submodule is called.
        self._leaves = {
            call for trace in (calls, reference) for position, call in enumerate(trace) if call.first_inner == position
        }
        self._agrees = {call: self._has_known_outputs(call) for call in calls}

    def _has_known_outputs(self, call: LayerCall) -> bool:
        return bool(call.outputs) and all(output in self._reference_values for output in call.outputs)

    def _is_close(self, first: Fingerprint, second: Fingerprint) -> bool:
        return first.distance(second) <= self._tolerance

    def _are_close(self, first: dict[int, Fingerprint], second: dict[int, Fingerprint]) -> bool:
        return first.keys() == second.keys() and all(self._is_close(first[key], second[key]) for key in first)

    def _gets_the_same(self, call: LayerCall, other: LayerCall) -> bool:
        """Compare all inputs if the two layers take the same ones. Otherwise, compare only the first."""
        if [tensor.size for tensor in call.inputs] == [tensor.size for tensor in other.inputs]:
            return all(map(self._is_close, call.inputs, other.inputs))
        return bool(call.inputs and other.inputs) and self._is_close(call.inputs[0], other.inputs[0])

    def _counterparts(self, call: LayerCall) -> list[LayerCall]:
        """Return the reference's layers that get the same inputs, the most similar first."""
        matches = [other for other in self._reference if other.outputs and self._gets_the_same(call, other)]

        def dissimilarity(other: LayerCall) -> tuple[bool, ...]:
            is_other_kind = (call in self._leaves) != (other in self._leaves)
            return other.path != call.path, other.class_name != call.class_name, is_other_kind

        return sorted(matches, key=dissimilarity)

    def _is_harmless(self, position: int) -> bool:
        """Return whether a layer that contains this one, or that takes its output, agrees with the reference again."""
        call = self._calls[position]
        for later in self._calls[position + 1 :]:
            depends_on_it = later.first_inner <= position or any(output in later.inputs for output in call.outputs)
            if depends_on_it and self._agrees[later]:
                return True
        return False

    def _computes_otherwise(self, position: int, other: LayerCall) -> bool:
        """Return whether `other` does this layer's job with another result, and does not merely get the same input."""
        call = self._calls[position]
        if (call.path, call.class_name) != (other.path, other.class_name):
            if call.outputs[0].size != other.outputs[0].size:  # As with a fused projection beside separate ones.
                return False
            if all(output in self._own_values for output in other.outputs):
                return False
        # A port often permutes the rows of a projection, and undoes that later. The norm then stays the same.
        norms = call.outputs[0].norm, other.outputs[0].norm
        is_reordered = len(call.outputs) == 1 and abs(norms[0] - norms[1]) <= self._tolerance * max(norms)
        is_projection = call in self._leaves and call.class_name.startswith(("Linear", "Conv"))
        return not (is_reordered and is_projection)

    def in_forward(self) -> Difference | None:
        """Return the first and innermost layer whose outputs differ although its inputs do not."""
        for position, call in enumerate(self._calls):
            if not call.outputs:
                continue
            counterparts = self._counterparts(call)
            if self._agrees[call] and not self._differs_from_namesake(call, counterparts):
                continue
            wrong = [other for other in counterparts if self._computes_otherwise(position, other)]
            if wrong and not self._is_harmless(position):
                return self._inside_container(position) or Difference(call, wrong[0], is_in_backward=False)
        return None

    def _inside_container(self, position: int) -> Difference | None:
        """If the call is that of a `Sequential`, which computes nothing itself, return its child that is wrong.

        That child was passed over because its output is known to the reference, though only as an intermediate value.
        """
        container = self._calls[position]
        if container.class_name != "Sequential":
            return None
        for call in self._calls[container.first_inner : position]:
            is_child = call.path.rpartition(".")[0] == container.path
            counterparts = self._counterparts(call) if is_child and call.outputs else []
            if counterparts and not any(self._is_close(call.outputs[0], other.outputs[0]) for other in counterparts):
                unmatched = [other for other in counterparts if other.outputs[0] not in self._own_values]
                if unmatched:
                    return Difference(call, unmatched[0], is_in_backward=False)
        return None

    def _differs_from_namesake(self, call: LayerCall, counterparts: list[LayerCall]) -> bool:
        """Detect a layer that lost a step. Its output is known to the reference, but as an intermediate value."""
        namesakes = [other for other in counterparts if (other.path, other.class_name) == (call.path, call.class_name)]
        return bool(namesakes) and not any(all(map(self._is_close, call.outputs, other.outputs)) for other in namesakes)

    def in_backward(self) -> Difference | None:
        """Return the last and innermost layer that gets the same gradient, and passes another one on."""
        found = None
        innermost_start = 0
        for position in reversed(range(len(self._calls))):
            if position < innermost_start:
                break
            call = self._calls[position]
            for other in self._counterparts(call):
                gives_the_same = bool(call.outputs) and self._is_close(call.outputs[0], other.outputs[0])
                if gives_the_same and other.output_gradients:
                    gets_the_same = self._are_close(call.output_gradients, other.output_gradients)
                    if gets_the_same and not self._are_close(call.input_gradients, other.input_gradients):
                        found = Difference(call, other, is_in_backward=True)
                        innermost_start = call.first_inner
                    break
        return found


def _tolerance(calls: Sequence[LayerCall], reference: Sequence[LayerCall], dtype: torch.dtype) -> float:
    """Return the relative distance up to which two tensors count as the same."""
    if not is_inexact(dtype):
        dtype = torch.float32
    rounding = epsilon(dtype) * (_ROUNDING_IN_EPS_OF_HALF if is_half(dtype) else _ROUNDING_IN_EPS)
    whole, other = calls[-1], reference[-1]
    results = zip(
        [*whole.outputs, *whole.input_gradients.values()],
        [*other.outputs, *other.input_gradients.values()],
        strict=False,
    )
    final_distance = max((first.distance(second) for first, second in results), default=0.0)
    # The difference that is sought must not itself count as rounding.
    rounding = min(rounding, max(final_distance / _CLEARLY_LESS, _LEAST_ROUNDING_IN_EPS * epsilon(dtype)))
    return max(rounding, min(_FLOAT32_ROUNDING, _FAR_BELOW * final_distance))


def first_difference(
    calls: Sequence[LayerCall], reference: Sequence[LayerCall], dtype: torch.dtype, in_backward: bool
) -> Difference | None:
    """Return where a model first differs from its reference, or None if the traces do not show it."""
    if not calls or not reference:
        return None
    search = _Search(calls, reference, _tolerance(calls, reference, dtype))
    # A slight difference in forward may show only in the gradients, so forward is searched in either case.
    found = search.in_forward()
    if in_backward and (found is None or not found.layer.path):
        return search.in_backward()
    return found


def path_of_holder(module: nn.Module, name: str) -> str:
    """Return the path of the innermost existing submodule on the way to a parameter or buffer."""
    paths = dict(module.named_modules(remove_duplicate=False))
    path = name.rpartition(".")[0]
    while path not in paths:
        path = path.rpartition(".")[0]
    return path


def path_of_raising_layer(module: nn.Module, error: BaseException | None) -> str | None:
    """Return the path of the innermost submodule in whose methods an exception was raised."""
    paths = {id(layer): path for path, layer in module.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    owners = (id(frame.f_locals.get("self")) for frame in reversed(frames))
    return next((paths[owner] for owner in owners if owner in paths), None)


def path_of_wrong_tensor(module: nn.Module, failure: CheckFailed) -> str | None:
    """Return the path of the submodule that holds the parameter or buffer which a failure names."""
    named = _OWNED_TENSOR.search(failure.tensor)
    return path_of_holder(module, named[1]) if named else None


def users_class_at(module: nn.Module, path: str) -> type | None:
    """Return the class of the innermost submodule on a path that is the user's own.

    If an `nn.LayerNorm` is wrong, the bug lies in the class that constructs it.
    """
    steps = path.split(".") if path else []
    for length in range(len(steps), -1, -1):
        cls = type(module.get_submodule(".".join(steps[:length])))
        if source_file(cls):
            return cls
    return None


def locate_at(failure: CheckFailed, module: nn.Module, path: str) -> None:
    """Make the submodule at a path the place of a failure. The empty path stands for the whole module."""
    if path:
        failure.locate(submodule=path, culprit=type(module.get_submodule(path)).__name__)
