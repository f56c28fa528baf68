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
# Each separate output costs a backward pass. With more outputs than this, they share one.
_MOST_SEPARATE_OUTPUTS = 8
# In a shared projection, an output this many times smaller than the largest gets a larger cotangent.
_IMBALANCE = 4
# Fewer than half of all random directions have a small slope, so this many are unlikely all to have one.
_DIRECTIONS_TRIED = 8


def norm(vector: Tensor) -> float:
    return math.sqrt(vector.dot(vector).item())


def _usable_part(vector: Tensor) -> tuple[Tensor | None, float]:
    """Returns a mask of the finite elements, or None if all are, and their root mean square."""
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

    #: The positions of the outputs.
    members: list[int]
    #: The cotangent, as one vector over all their elements.
    weights: Tensor
    #: A mask of the elements that count, or None if all do.
    usable: Tensor | None
    #: The outputs at the point itself, as such a vector.
    centre: Tensor = attrs.field(init=False)
    #: The weights in the shape of each output, and None for the outputs that are no members.
    cotangents: list[Tensor | None] = attrs.field(init=False)
    #: Backward's gradient for each variable, as a vector, or None where it gives none.
    gradients: list[Tensor | None] = attrs.field(init=False)
    #: The norm of the weighted outputs, which sets the size of their rounding.
    magnitude: float = attrs.field(init=False)

    def read(self, outputs: Sequence[Tensor]) -> Tensor:
        """Returns the members as one vector, with zero for the elements that do not count."""
        parts = [as_real_vector(outputs[member]) for member in self.members]
        vector = parts[0] if len(parts) == 1 else torch.cat(parts)
        return vector if self.usable is None else torch.where(self.usable, vector, 0.0)

    def change(self, outputs: Sequence[Tensor]) -> Tensor:
        """Returns each element's weighted change from the centre. Summing only afterwards keeps rounding small."""
        return (self.read(outputs) - self.centre).mul_(self.weights)


class Point:
    """A function at given values, with the gradients that backward gives there for random cotangents.

    Variables and outputs are known by their positions. Each tensor is also kept as a float64 vector, in which a complex
    element counts as two. Steps and directions are relative to each variable's root mean square.
    """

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
        #: For each variable, a mask of the elements that a step can move, or None if all are finite.
        self.movable = [usable for usable, _ in measured]
        self.scales = [size or 1.0 for _, size in measured]
        self._output_parts = [_usable_part(as_real_vector(output)) for output in self.outputs]
        #: Whether some output elements are not finite, and so are left out.
        self.sets_outputs_aside = any(usable is not None for usable, _ in self._output_parts)
        self.projections = [self._weigh(members) for members in self._output_groups()]
        for projection in self.projections:
            self.complete(projection, first)

    def _output_groups(self) -> list[list[int]]:
        """Returns the outputs of each projection: one each if there are few, and otherwise all together."""
        live = [
            index
            for index, (output, (usable, _)) in enumerate(zip(self.outputs, self._output_parts, strict=True))
            if output.numel() and (usable is None or usable.any())
        ]
        if not self.options.merge_outputs and len(live) <= _MOST_SEPARATE_OUTPUTS:
            return [[output] for output in live]
        declared = {output for _, output in self.options.exempt}
        groups = [
            [output for output in live if output not in declared],
            *([output] for output in live if output in declared),
        ]
        return [group for group in groups if group]

    def _weigh(self, members: list[int]) -> Projection:
        """Returns a projection of these outputs with random weights.

        A small output gets large weights, so that the others do not drown it, unless it is nothing but rounding.
        """
        counts = [self.outputs[output].numel() * (1 + self.outputs[output].is_complex()) for output in members]
        weights = noise_on(self.outputs[0].device, sum(counts), self.source)
        largest_size = max(self._output_parts[output][1] for output in members)
        usable = torch.ones_like(weights, dtype=torch.bool) if self.sets_outputs_aside else None
        start = 0
        for output, count in zip(members, counts, strict=True):
            finite, size = self._output_parts[output]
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
        for output, part in zip(projection.members, self.parts(projection, projection.weights), strict=True):
            projection.cotangents[output] = from_real_vector(part, self.outputs[output])
        gradients = (forward or self.function.forward(self.values)).pull(projection.cotangents)
        projection.gradients = [None if gradient is None else as_real_vector(gradient) for gradient in gradients]
        return projection

    def parts(self, projection: Projection, vector: Tensor) -> Sequence[Tensor]:
        """Cuts a vector over a projection into one piece for each output."""
        if len(projection.members) == 1:
            return [vector]
        return vector.split(
            [self.outputs[output].numel() * (1 + self.outputs[output].is_complex()) for output in projection.members]
        )

    def restricted(self, projection: Projection, keep: Tensor) -> Projection:
        """Returns the projection of the chosen output elements alone."""
        usable = keep if projection.usable is None else keep & projection.usable
        return self.complete(Projection(projection.members, projection.weights * usable, usable))

    def projections_for(self, variable: int) -> list[Projection]:
        """Returns the projections in which this variable's gradient is meant to be the derivative."""
        if not self.options.exempt:
            return self.projections
        return [
            projection
            for projection in self.projections
            if (variable, projection.members[0]) not in self.options.exempt
        ]

    def gradient(self, projection: Projection, variable: int) -> Tensor:
        found = projection.gradients[variable]
        return torch.zeros_like(self.vectors[variable]) if found is None else found

    def total_gradient(self, variable: int) -> Tensor | None:
        """Returns the gradient under the cotangents of all projections at once, in the variable's own shape."""
        found = [
            gradient for projection in self.projections if (gradient := projection.gradients[variable]) is not None
        ]
        return from_real_vector(sum(found[1:], found[0]), self.values[variable]) if found else None

    def size(self, projection: Projection, variable: int) -> float:
        """Returns how large the slope along a random direction typically is, if backward is right."""
        found = projection.gradients[variable]
        return 0.0 if found is None else norm(found) * self.scales[variable]

    def slope(self, projection: Projection, variable: int, direction: Tensor) -> float:
        """Returns the slope along the direction, according to backward."""
        found = projection.gradients[variable]
        return 0.0 if found is None else torch.dot(found, direction).item()

    def sensitivity(self, projection: Projection, variable: int) -> float:
        """Returns how far the projection moves, in eps, when each element of the variable is rounded."""
        return norm((self.gradient(projection, variable) * self.vectors[variable]).nan_to_num_(0.0, 0.0, 0.0))

    def random_direction(self, variable: int) -> Tensor:
        return self.random_directions({variable: 1.0})[variable]

    def random_directions(self, weights: Mapping[int, float]) -> dict[int, Tensor]:
        """Returns a random direction for each variable, of that variable's scale times its weight."""
        counts = [self.vectors[variable].numel() for variable in weights]
        parts = noise_on(self.outputs[0].device, sum(counts), self.source).split_with_sizes(counts)
        directions = dict(zip(weights, parts, strict=True))
        for variable, direction in directions.items():
            direction.mul_(self.scales[variable] * weights[variable])
            if (movable := self.movable[variable]) is not None:
                direction.mul_(movable)
        return directions

    def informative_direction(self, variable: int, projection: Projection, least_slope: float) -> Tensor:
        """Returns a random direction whose slope is not small by chance, which would hide a wrong factor."""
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
        """Returns the values a step along the direction."""
        values = list(self.values)
        for variable, vector in direction.items():
            values[variable] = from_real_vector(torch.add(self.vectors[variable], vector, alpha=step), values[variable])
        return values

    def outputs_at(self, values: Sequence[Tensor], quickly: bool = False) -> list[Tensor] | None:
        """Returns the outputs at other values, or None if the function raises or changes a shape there."""
        try:
            outputs = self.function.evaluate_quickly(values) if quickly else self.function.evaluate(values)
        except CheckFailed:
            return None
        return outputs if [output.shape for output in outputs] == [output.shape for output in self.outputs] else None

    def both_sides(
        self, projections: Sequence[Projection], direction: Direction, step: float, quickly: bool = False
    ) -> list[tuple[Tensor, Tensor]] | None:
        """Returns each projection's change a step ahead and a step behind, or None if there is none."""
        sides = []
        for signed_step in (step, -step):
            if (outputs := self.outputs_at(self.moved(direction, signed_step), quickly)) is None:
                return None
            sides.append([projection.change(outputs) for projection in projections])
        return list(zip(*sides, strict=True))

    def slopes(self, projection: Projection, variable: int, direction: Tensor, step: float) -> Tensor:
        """Returns the central difference of each output element, or NaN where the function is undefined."""
        sides = self.both_sides([projection], {variable: direction}, step)
        if sides is None:
            return torch.full_like(projection.centre, math.nan)
        ahead, behind = sides[0]
        return (ahead - behind) / (2 * step)

    def gradient_label(self, variable: int) -> str:
        return f"gradient of {self.function.variables[variable]}"

    def title(self, projection: Projection, variable: int) -> str:
        """Returns a name such as `d(output)/d(input 'x')`."""
        names = [self.function.output_names[output] for output in projection.members]
        return f"d({names[0] if len(names) == 1 else 'outputs'})/d({self.function.variables[variable]})"
