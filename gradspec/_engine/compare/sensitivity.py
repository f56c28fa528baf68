"""Measures how far noise of the size of rounding moves the tensors of an observation."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from gradspec._backends.widening import FindNarrowing
from gradspec._core import tolerances
from gradspec._core.calls import call_tensors
from gradspec._core.dtypes import epsilon, is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict
from gradspec._core.tensors import as_comparable, computable, dense, same_values
from gradspec._core.tolerances import largest_scale, scale_of
from gradspec._engine.compare.errors import ErrorSizes
from gradspec._engine.observation import GRADIENT, SECOND_ORDER, Key, Observation, Perturbation

#: From the coarsest to the finest.
_NARROW_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SHARE_FOR_MEASURING_ALL = 0.1


@attrs.define
class _Measurements:
    """What the reruns of one step have shown. A check often compares several variants with the same step."""

    #: By perturbation and key: the value that was measured, and how far it moved, or None if the rerun failed.
    movements: dict[tuple[Perturbation, Key], tuple[object, ErrorSizes | None]] = attrs.Factory(dict)
    #: By the dtype of the comparison, the coarsest dtype inside the step.
    coarsest: dict[torch.dtype, torch.dtype] = attrs.Factory(dict)


#: By the `rerun` of the observation, which its subsets share. They go when that does.
_MEASUREMENTS: weakref.WeakKeyDictionary[object, _Measurements] = weakref.WeakKeyDictionary()


def _measurements_of(seen: Observation) -> _Measurements:
    if seen.rerun is None:
        return _Measurements()
    return _MEASUREMENTS.setdefault(seen.rerun, _Measurements())


def largest_input(seen: Observation) -> float:
    """Returns the scale of the largest floating input."""
    places = {output.device for output in seen.outputs.values()}
    inputs = [tensor for tensor in call_tensors(seen.arguments) if tensor.device in places and is_inexact(tensor.dtype)]
    return largest_scale(dense(tensor.detach()) for tensor in inputs)


def largest_gradient(seen: Observation) -> float:
    """Returns the size of the terms of a gradient that cancels to zero, whose rounding it keeps.

    That is the largest gradient or, if all of them cancel, the ratio of the outputs to the inputs.
    """
    outputs = [output for output in seen.outputs.values() if is_inexact(output.dtype)]
    gradients = seen.tensors(GRADIENT, SECOND_ORDER).values()
    return max(largest_scale(gradients), largest_scale(outputs) / max(1.0, largest_input(seen)))


def tensor_at(seen: Observation, key: Key) -> Tensor:
    """Returns a part that is a tensor or a number, in a form that can be computed with."""
    return computable(as_comparable(seen.parts[key].value))


def perturbed_tensors(seen: Observation, perturbation: Perturbation, keys: list[Key]) -> dict[Key, Tensor]:
    """Returns these parts of a rerun with noise. There are none if the noise leaves the module's domain."""
    try:
        parts = seen.rerun(perturbation).parts if seen.rerun else {}
    except (CheckFailed, NoVerdict):
        return {}
    found = {key: as_comparable(parts[key].value) for key in keys if key in parts}
    return {key: moved for key, moved in found.items() if getattr(moved, "shape", None) == tensor_at(seen, key).shape}


def _is_floating_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and is_inexact(value.dtype)


def movement_in_rerun(seen: Observation, perturbation: Perturbation, keys: list[Key]) -> dict[Key, ErrorSizes]:
    """Returns how far one perturbation moves these floating parts. It reruns only if that is not known yet."""
    known = _measurements_of(seen).movements

    def is_known(key: Key) -> bool:
        return (perturbation, key) in known and known[perturbation, key][0] is seen.parts[key].value

    if not all(map(is_known, keys)):
        # If many parts differ, the next comparison is likely to ask for some of the others.
        is_widespread = len(keys) > _SHARE_FOR_MEASURING_ALL * len(seen.parts)
        floating = [key for key, part in seen.parts.items() if _is_floating_tensor(part.value)]
        wanted = [key for key in dict.fromkeys(keys + floating if is_widespread else keys) if not is_known(key)]
        moved = perturbed_tensors(seen, perturbation, wanted)
        for key in wanted:
            movement = ErrorSizes.of(moved[key], tensor_at(seen, key)) if key in moved else None
            known[perturbation, key] = seen.parts[key].value, movement
    found = {key: known[perturbation, key][1] for key in keys}
    return {key: movement for key, movement in found.items() if movement is not None}


def movement_under(seen: Observation, perturbations: list[Perturbation], keys: list[Key]) -> Mapping[Key, ErrorSizes]:
    """Returns the furthest that any of the perturbations moves each of these floating parts."""
    movement = dict.fromkeys(keys, ErrorSizes())
    for perturbation in perturbations if keys else ():
        for key, in_rerun in movement_in_rerun(seen, perturbation, keys).items():
            movement[key] = movement[key].at_least(in_rerun)
    return movement


def _narrower_dtypes_inside(seen: Observation, dtype: torch.dtype) -> Iterator[torch.dtype]:
    """Yields the dtypes narrower than `dtype` in which the step may compute, the coarsest first."""
    known = _measurements_of(seen).coarsest
    if dtype not in known:
        with contextlib.suppress(CheckFailed, NoVerdict), FindNarrowing(dtype) as narrowing:
            if seen.rerun is not None:
                seen.rerun(Perturbation(0.0))
        known[dtype] = narrowing.coarsest
    for candidate in _NARROW_DTYPES:
        if epsilon(dtype) < epsilon(candidate) <= epsilon(known[dtype]):
            yield candidate


class Narrowing(NamedTuple):
    """How a part depends on results that the module computes in a narrower dtype than the case's."""

    #: The narrow dtype, if its rounding reaches the part at full strength. The part is then held to that dtype.
    dtype: torch.dtype | None = None
    #: How far that rounding moves a part that it reaches only faintly.
    movement: ErrorSizes = ErrorSizes()


def _is_moved_in_full(original: Tensor, moved: Tensor, noise: float) -> bool:
    """Whether noise of this relative size has changed a tensor about as much as rounding the tensor itself would."""
    if not is_inexact(moved.dtype):
        return not same_values(computable(moved), original)
    if not torch.equal(moved.isfinite(), original.isfinite()):
        return True
    return ErrorSizes.of(moved, original).largest > tolerances.FULL_REACH_OF_NARROWING * noise * scale_of(original)


def narrowings(seen: Observation, dtype: torch.dtype, keys: list[Key]) -> dict[Key, Narrowing]:
    """Finds out which of these parts depend on a dtype narrower than `dtype` inside the step, and how much.

    It adds noise to the results of each narrow dtype in turn. A narrow tensor that feeds nothing moves nothing, and so
    excuses nothing. Parts that no narrow dtype reaches are left out of the answer.
    """
    found: dict[Key, Narrowing] = {}
    undecided = list(keys)
    for narrow in _narrower_dtypes_inside(seen, dtype):
        noise = tolerances.NARROWING_PROBE.size_in_eps * epsilon(narrow)
        for number in range(tolerances.NARROWING_PROBE.runs):
            if not undecided:
                return found
            perturbation = Perturbation(0.0, number, in_results=noise, results_of=narrow)
            for key, moved in perturbed_tensors(seen, perturbation, undecided).items():
                original = tensor_at(seen, key)
                if _is_moved_in_full(original, moved, noise):
                    found[key] = Narrowing(narrow)
                    undecided.remove(key)
                elif is_inexact(moved.dtype) and not same_values(moved, original):
                    so_far = found.get(key, Narrowing()).movement
                    movement = so_far.at_least(ErrorSizes.of(moved, original), tolerances.NARROWING_PROBE.factor)
                    found[key] = Narrowing(movement=movement)
    return found


def is_all_rounding(seen: Observation, key: Key) -> bool:
    """Whether a floating part is nothing but the rounding of its own dtype, as a sum whose terms cancel is."""
    tensor = tensor_at(seen, key)
    probe = tolerances.ROUNDING_PROBES[0]
    eps = epsilon(tensor.dtype)
    perturbations = [
        Perturbation(probe.size_in_eps * eps, number, probe.backward_in_eps * eps) for number in range(probe.runs)
    ]
    movement = movement_under(seen, perturbations, [key])[key]
    return probe.factor * movement.largest > tolerances.LOOSEST_ALLOWANCE * scale_of(tensor)
