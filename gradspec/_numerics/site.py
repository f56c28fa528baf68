"""A program at one point: its outputs under random cotangents, and the gradients that backward claims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from gradspec._core.dtypes import epsilon
from gradspec._core.errors import CheckFailed
from gradspec._core.rng import signed_noise
from gradspec._core.tensors import as_real_vector, from_real_vector
from gradspec._numerics.program import Pass, Program, Settings

Direction = Mapping[int, Tensor]
# Masks are filled with the lowest float, which absorbs whatever is added, as infinity does.
_AS_GOOD_AS_INFINITE = 1e30
_MOST_SEPARATE_OUTPUTS = 8
_RESIDUE_OUTPUT = 1e-11


def norm(vector: Tensor) -> float:
    return math.sqrt(vector.dot(vector).item())


def _usable_part(vector: Tensor) -> tuple[Tensor | None, float]:
    """Which elements are finite (None for all), and their root mean square."""
    length, usable = norm(vector), None
    if not length < _AS_GOOD_AS_INFINITE:
        usable = vector.isfinite() & (vector > -_AS_GOOD_AS_INFINITE)
        vector = vector[usable]
        length = norm(vector)
    return usable, length / math.sqrt(max(vector.numel(), 1))


@attrs.define(eq=False)
class Reading:
    """Some outputs weighted by a random cotangent, and the gradients of their sum."""

    members: list[int]
    weights: Tensor
    usable: Tensor | None
    centre: Tensor = attrs.field(init=False)
    cotangents: list[Tensor | None] = attrs.field(init=False)
    gradients: list[Tensor | None] = attrs.field(init=False)
    magnitude: float = attrs.field(init=False)

    def read(self, outputs: Sequence[Tensor]) -> Tensor:
        parts = [as_real_vector(outputs[member]) for member in self.members]
        vector = parts[0] if len(parts) == 1 else torch.cat(parts)
        return vector if self.usable is None else torch.where(self.usable, vector, 0.0)

    def change(self, outputs: Sequence[Tensor]) -> Tensor:
        """Elements are subtracted before they are summed, which keeps the rounding of the sum out."""
        return (self.read(outputs) - self.centre).mul_(self.weights)


class Site:
    def __init__(
        self,
        program: Program,
        values: Sequence[Tensor],
        settings: Settings,
        source: torch.Generator,
        first: Pass | None = None,
    ) -> None:
        self.program, self.values, self.settings, self.source = program, list(values), settings, source
        first = first or program.forward(values)
        self.outputs = first.outputs
        self.eps = max(epsilon(tensor.dtype) for tensor in (*self.values, *self.outputs))
        self.vectors = [as_real_vector(value) for value in self.values]
        measured = [_usable_part(vector) for vector in self.vectors]
        self.movable = [usable for usable, _ in measured]
        self.scales = [size or 1.0 for _, size in measured]
        self._output_parts = [_usable_part(as_real_vector(output)) for output in self.outputs]
        self.sets_outputs_aside = any(usable is not None for usable, _ in self._output_parts)
        self.readings = [self._weigh(members) for members in self._output_groups()]
        for reading in self.readings:
            self.complete(reading, first)

    def _output_groups(self) -> list[list[int]]:
        live = [
            at
            for at, (output, (usable, _)) in enumerate(zip(self.outputs, self._output_parts, strict=True))
            if output.numel() and (usable is None or usable.any())
        ]
        if not self.settings.merge_outputs and len(live) <= _MOST_SEPARATE_OUTPUTS:
            return [[at] for at in live]
        declared = {output for _, output in self.settings.exempt}
        groups = [[at for at in live if at not in declared], *([at] for at in live if at in declared)]
        return [group for group in groups if group]

    def _weigh(self, members: list[int]) -> Reading:
        """In a shared reading a faint output gets a large cotangent, unless it is only rounding residue."""
        counts = [self.outputs[at].numel() * (1 + self.outputs[at].is_complex()) for at in members]
        weights = signed_noise(sum(counts), self.source)
        loudest = max(self._output_parts[at][1] for at in members)
        usable = torch.ones_like(weights, dtype=torch.bool) if self.sets_outputs_aside else None
        start = 0
        for at, count in zip(members, counts, strict=True):
            finite, size = self._output_parts[at]
            if _RESIDUE_OUTPUT * loudest < size < loudest / 4:
                weights[start : start + count] *= loudest / size
            if usable is not None and finite is not None:
                usable[start : start + count] = finite
            start += count
        return Reading(members, weights if usable is None else weights * usable, usable)

    def complete(self, reading: Reading, forward: Pass | None = None) -> Reading:
        """Fills in a reading's values and gradients, from a new pass unless one is given."""
        reading.centre = reading.read(self.outputs)
        reading.magnitude = norm(reading.centre * reading.weights)
        reading.cotangents = [None] * len(self.outputs)
        for at, part in zip(reading.members, self.parts(reading, reading.weights), strict=True):
            reading.cotangents[at] = from_real_vector(part, self.outputs[at])
        gradients = (forward or self.program.forward(self.values)).pull(reading.cotangents)
        reading.gradients = [None if gradient is None else as_real_vector(gradient) for gradient in gradients]
        return reading

    def parts(self, reading: Reading, vector: Tensor) -> Sequence[Tensor]:
        """A vector over a reading, cut into its outputs."""
        if len(reading.members) == 1:
            return [vector]
        return vector.split([self.outputs[at].numel() * (1 + self.outputs[at].is_complex()) for at in reading.members])

    def restricted(self, reading: Reading, keep: Tensor) -> Reading:
        """The reading of the chosen output elements alone."""
        usable = keep if reading.usable is None else keep & reading.usable
        return self.complete(Reading(reading.members, reading.weights * usable, usable))

    def judged_readings(self, variable: int) -> list[Reading]:
        return [each for each in self.readings if (variable, each.members[0]) not in self.settings.exempt]

    def gradient(self, reading: Reading, variable: int) -> Tensor:
        found = reading.gradients[variable]
        return torch.zeros_like(self.vectors[variable]) if found is None else found

    def total_gradient(self, variable: int) -> Tensor | None:
        """Under the cotangents of all readings at once, in the variable's own shape."""
        found = [each for reading in self.readings if (each := reading.gradients[variable]) is not None]
        return from_real_vector(sum(found[1:], found[0]), self.values[variable]) if found else None

    def size(self, reading: Reading, variable: int) -> float:
        """How large the slope along a random direction typically is, if backward is right."""
        found = reading.gradients[variable]
        return 0.0 if found is None else norm(found) * self.scales[variable]

    def slope(self, reading: Reading, variable: int, direction: Tensor) -> float:
        found = reading.gradients[variable]
        return 0.0 if found is None else torch.dot(found, direction).item()

    def random_direction(self, variable: int) -> Tensor:
        noise = signed_noise(self.vectors[variable].numel(), self.source).mul_(self.scales[variable])
        return noise if (movable := self.movable[variable]) is None else noise.mul_(movable)

    def telling_direction(self, variable: int, reading: Reading, least_slope: float) -> Tensor:
        """A random direction with a slope that is not small by chance, which would hide a wrong factor."""
        for _ in range(8):
            direction = self.random_direction(variable)
            if not abs(self.slope(reading, variable, direction)) < least_slope:
                break
        return direction

    def unit_direction(self, variable: int, element: int) -> Tensor:
        direction = torch.zeros_like(self.vectors[variable])
        direction[element] = self.scales[variable]
        return direction

    def moved(self, direction: Direction, step: float) -> list[Tensor]:
        values = list(self.values)
        for at, vector in direction.items():
            values[at] = from_real_vector(torch.add(self.vectors[at], vector, alpha=step), values[at])
        return values

    def outputs_at(self, values: Sequence[Tensor], glance: bool = False) -> list[Tensor] | None:
        """None where the function raises or changes the shape of its result."""
        try:
            outputs = self.program.glance(values) if glance else self.program.evaluate(values)
        except CheckFailed:
            return None
        return outputs if [each.shape for each in outputs] == [each.shape for each in self.outputs] else None

    def both_sides(
        self, readings: Iterable[Reading], direction: Direction, step: float, glance: bool = False
    ) -> list[tuple[Tensor, Tensor]] | None:
        """For each reading, its change a step ahead and a step behind."""
        ahead = self.outputs_at(self.moved(direction, step), glance)
        behind = None if ahead is None else self.outputs_at(self.moved(direction, -step), glance)
        if ahead is None or behind is None:
            return None
        return [(reading.change(ahead), reading.change(behind)) for reading in readings]

    def slopes(self, reading: Reading, variable: int, direction: Tensor, step: float) -> Tensor:
        """Central differences of each output element; NaN where there are none."""
        sides = self.both_sides([reading], {variable: direction}, step)
        return torch.full_like(reading.centre, math.nan) if sides is None else (sides[0][0] - sides[0][1]) / (2 * step)

    def title(self, reading: Reading, variable: int) -> str:
        names = [self.program.output_names[at] for at in reading.members]
        return f"d({names[0] if len(names) == 1 else 'outputs'})/d({self.program.variables[variable]})"
