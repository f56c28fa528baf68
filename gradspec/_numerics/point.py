"""A function at one point: its outputs projected on random cotangents, and the gradients that backward claims."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import CheckFailed
from gradspec._core.rng import noise_on
from gradspec._core.tensors import as_real_vector, from_real_vector
from gradspec._numerics.function import DifferenceOptions, Differentiable, Pass

Direction = Mapping[int, Tensor]
_MOST_SEPARATE_OUTPUTS = 8
# In a shared projection, an output this many times smaller than the largest gets a larger cotangent.
_IMBALANCE = 4
_DIRECTIONS_TRIED = 8


def norm(vector: Tensor) -> float:
    return math.sqrt(vector.dot(vector).item())


def _usable_part(vector: Tensor) -> tuple[Tensor | None, float]:
    """Which elements are finite (None for all), and their root mean square."""
    length = norm(vector)
    usable = None
    if not length < tolerances.AS_GOOD_AS_INFINITE:
        usable = vector.isfinite() & (vector > -tolerances.AS_GOOD_AS_INFINITE)
        vector = vector[usable]
        length = norm(vector)
    return usable, length / math.sqrt(max(vector.numel(), 1))


@attrs.define(eq=False)
class Projection:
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


class Point:
    def __init__(
        self,
        function: Differentiable,
        values: Sequence[Tensor],
        options: DifferenceOptions,
        source: torch.Generator,
        first: Pass | None = None,
    ) -> None:
        self.function = function
        self.values = list(values)
        self.options = options
        self.source = source
        first = first or function.forward(values)
        self.outputs = first.outputs
        self.eps = max(epsilon(tensor.dtype) for tensor in (*self.values, *self.outputs))
        self.vectors = [as_real_vector(value) for value in self.values]
        measured = [_usable_part(vector) for vector in self.vectors]
        self.movable = [usable for usable, _ in measured]
        self.scales = [size or 1.0 for _, size in measured]
        self._output_parts = [_usable_part(as_real_vector(output)) for output in self.outputs]
        self.sets_outputs_aside = any(usable is not None for usable, _ in self._output_parts)
        self.projections = [self._weigh(members) for members in self._output_groups()]
        for projection in self.projections:
            self.complete(projection, first)

    def _output_groups(self) -> list[list[int]]:
        live = [
            at
            for at, (output, (usable, _)) in enumerate(zip(self.outputs, self._output_parts, strict=True))
            if output.numel() and (usable is None or usable.any())
        ]
        if not self.options.merge_outputs and len(live) <= _MOST_SEPARATE_OUTPUTS:
            return [[at] for at in live]
        declared = {output for _, output in self.options.exempt}
        groups = [[at for at in live if at not in declared], *([at] for at in live if at in declared)]
        return [group for group in groups if group]

    def _weigh(self, members: list[int]) -> Projection:
        """In a shared projection a small output gets a large cotangent, unless it is only rounding residue."""
        counts = [self.outputs[at].numel() * (1 + self.outputs[at].is_complex()) for at in members]
        weights = noise_on(self.outputs[0].device, sum(counts), self.source)
        largest_size = max(self._output_parts[at][1] for at in members)
        usable = torch.ones_like(weights, dtype=torch.bool) if self.sets_outputs_aside else None
        start = 0
        for at, count in zip(members, counts, strict=True):
            finite, size = self._output_parts[at]
            if tolerances.RESIDUE_OUTPUT * largest_size < size < largest_size / _IMBALANCE:
                weights[start : start + count] *= largest_size / size
            if usable is not None and finite is not None:
                usable[start : start + count] = finite
            start += count
        return Projection(members, weights if usable is None else weights * usable, usable)

    def complete(self, projection: Projection, forward: Pass | None = None) -> Projection:
        """Fills in a projection's values and gradients, from a new pass unless one is given."""
        projection.centre = projection.read(self.outputs)
        projection.magnitude = norm(projection.centre * projection.weights)
        projection.cotangents = [None] * len(self.outputs)
        for at, part in zip(projection.members, self.parts(projection, projection.weights), strict=True):
            projection.cotangents[at] = from_real_vector(part, self.outputs[at])
        gradients = (forward or self.function.forward(self.values)).pull(projection.cotangents)
        projection.gradients = [None if gradient is None else as_real_vector(gradient) for gradient in gradients]
        return projection

    def parts(self, projection: Projection, vector: Tensor) -> Sequence[Tensor]:
        """A vector over a projection, cut into its outputs."""
        if len(projection.members) == 1:
            return [vector]
        return vector.split(
            [self.outputs[at].numel() * (1 + self.outputs[at].is_complex()) for at in projection.members]
        )

    def restricted(self, projection: Projection, keep: Tensor) -> Projection:
        """The projection of the chosen output elements alone."""
        usable = keep if projection.usable is None else keep & projection.usable
        return self.complete(Projection(projection.members, projection.weights * usable, usable))

    def projections_for(self, variable: int) -> list[Projection]:
        if not self.options.exempt:
            return self.projections
        return [each for each in self.projections if (variable, each.members[0]) not in self.options.exempt]

    def gradient(self, projection: Projection, variable: int) -> Tensor:
        found = projection.gradients[variable]
        return torch.zeros_like(self.vectors[variable]) if found is None else found

    def total_gradient(self, variable: int) -> Tensor | None:
        """Under the cotangents of all projections at once, in the variable's own shape."""
        found = [each for projection in self.projections if (each := projection.gradients[variable]) is not None]
        return from_real_vector(sum(found[1:], found[0]), self.values[variable]) if found else None

    def size(self, projection: Projection, variable: int) -> float:
        """How large the slope along a random direction typically is, if backward is right."""
        found = projection.gradients[variable]
        return 0.0 if found is None else norm(found) * self.scales[variable]

    def slope(self, projection: Projection, variable: int, direction: Tensor) -> float:
        found = projection.gradients[variable]
        return 0.0 if found is None else torch.dot(found, direction).item()

    def sensitivity(self, projection: Projection, variable: int) -> float:
        """How far the projection moves, in eps, when each element of the variable is rounded."""
        return norm((self.gradient(projection, variable) * self.vectors[variable]).nan_to_num_(0.0, 0.0, 0.0))

    def random_direction(self, variable: int) -> Tensor:
        return self.random_directions({variable: 1.0})[variable]

    def random_directions(self, weights: Mapping[int, float]) -> dict[int, Tensor]:
        """For each variable, one of its own scale times its weight. One draw serves them all."""
        counts = [self.vectors[at].numel() for at in weights]
        parts = noise_on(self.outputs[0].device, sum(counts), self.source).split_with_sizes(counts)
        directions = dict(zip(weights, parts, strict=True))
        for at, direction in directions.items():
            direction.mul_(self.scales[at] * weights[at])
            if (movable := self.movable[at]) is not None:
                direction.mul_(movable)
        return directions

    def informative_direction(self, variable: int, projection: Projection, least_slope: float) -> Tensor:
        """A random direction with a slope that is not small by chance, which would hide a wrong factor."""
        for _ in range(_DIRECTIONS_TRIED):
            direction = self.random_direction(variable)
            if not abs(self.slope(projection, variable, direction)) < least_slope:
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

    def outputs_at(self, values: Sequence[Tensor], quickly: bool = False) -> list[Tensor] | None:
        """None where the function raises or changes the shape of its result."""
        try:
            outputs = self.function.evaluate_quickly(values) if quickly else self.function.evaluate(values)
        except CheckFailed:
            return None
        return outputs if [each.shape for each in outputs] == [each.shape for each in self.outputs] else None

    def both_sides(
        self, projections: Sequence[Projection], direction: Direction, step: float, quickly: bool = False
    ) -> list[tuple[Tensor, Tensor]] | None:
        """For each projection, its change a step ahead and a step behind."""
        sides = []
        for signed_step in (step, -step):
            if (outputs := self.outputs_at(self.moved(direction, signed_step), quickly)) is None:
                return None
            sides.append([projection.change(outputs) for projection in projections])
        return list(zip(*sides, strict=True))

    def slopes(self, projection: Projection, variable: int, direction: Tensor, step: float) -> Tensor:
        """Central differences of each output element; NaN where there are none."""
        sides = self.both_sides([projection], {variable: direction}, step)
        return (
            torch.full_like(projection.centre, math.nan) if sides is None else (sides[0][0] - sides[0][1]) / (2 * step)
        )

    def gradient_label(self, variable: int) -> str:
        return f"gradient of {self.function.variables[variable]}"

    def title(self, projection: Projection, variable: int) -> str:
        names = [self.function.output_names[at] for at in projection.members]
        return f"d({names[0] if len(names) == 1 else 'outputs'})/d({self.function.variables[variable]})"
