"""The fast path: clears many variables with two evaluations, and yields those that need a closer look."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.tensors import as_real_vector
from gradspec._numerics.function import ClearGap
from gradspec._numerics.point import Point, Projection, norm

# The first suits most functions; the second stays inside the kinks of a large ReLU network.
_USUAL_STEP = 2e-6
_SMALL_STEP = 3e-8
# Where backward claims no slope at all, a large step shows best whether there is one.
_LARGE_STEP = 0.03
# Variables share a direction if weights of at most the first bring their slopes within the second of each other.
_MOST_AMPLIFICATION = 30.0
_MOST_IMBALANCE = 10.0
# A further direction then costs more than the closer agreement that the faintest slope asks for.
_MOST_IMBALANCE_IF_COSTLY = 300.0
_LEAST_SLOPE_SHARE = 0.05
# Not powers of two, which would scale the rounding exactly.
_LINEARITY_FACTORS = (1.37, 0.61)
# Outputs that are this much smaller than their cotangents are taken for zero.
_ZERO_OUTPUT = 1e-13
# A gap of this many times its uncertainty is named beside the first fault, without a closer look.
_CLEAR_CUT = 100


@attrs.frozen
class Suspect:
    """`is_clear_cut`: both steps measured one smooth slope, and it is far from backward's."""

    variable: int
    projection: Projection
    is_clear_cut: bool


def _at_most_as_asked(point: Point, bound: float) -> float:
    asked = point.options.tolerance
    return bound if asked is None or asked.atol or not point.options.is_strict else min(bound, asked.rtol)


def screening_bound(point: Point) -> float:
    return _at_most_as_asked(point, tolerances.SCREENING_BOUND)


class Screen:
    def __init__(self, point: Point, variables: Sequence[int]) -> None:
        self.point = point
        self.variables = [at for at in variables if point.vectors[at].numel() and point.projections_for(at)]
        #: For each projection, the typical slope in each variable.
        self.sizes = {each: [point.size(each, at) for at in range(len(point.values))] for each in point.projections}
        #: For each projection, the largest of its value and its slopes.
        self.scales = {each: max([each.magnitude, *filter(math.isfinite, sizes)]) for each, sizes in self.sizes.items()}
        self.largest_accepted_gap = 0.0
        #: Set once no pass is possible. A slope that rounding drowns can then show nothing, and is no suspect.
        self.seeks_faults_only = False
        self._directions: dict[int, Tensor] = {}
        #: For each variable and projection, backward's slope along the variable's direction.
        self._claimed: dict[int, dict[Projection, float]] = {}
        for projection in point.projections:
            self._discard_residue(projection)

    def _discard_residue(self, projection: Projection) -> None:
        """A gradient that cancels to zero leaves rounding residue. Unlike a small gradient, it is not linear."""
        point = self.point
        sizes = self.sizes[projection]
        scale = max(self.scales[projection], min(norm(projection.weights), projection.magnitude / _ZERO_OUTPUT))
        small = [at for at in self.variables if 0 < sizes[at] < tolerances.RESIDUE_IN_EPS * point.eps * scale]
        for factor in _LINEARITY_FACTORS if small else ():
            scaled = [None if each is None else each * factor for each in projection.cotangents]
            again = point.function.forward(point.values).pull(scaled)
            for at in small:
                first = point.gradient(projection, at)
                second = again[at]
                gap = math.inf if second is None else norm(as_real_vector(second) / factor - first)
                if gap > tolerances.LINEARITY_BOUND * norm(first):
                    sizes[at] = 0.0

    def suspects(self) -> Iterator[Suspect]:
        for group in self._groups():
            projections = self.point.projections_for(next(iter(group)))
            self._directions = {}  # They are as large as the module.
            self._choose_directions(group, projections)
            yield from self._bisect(group, projections)

    def _groups(self) -> list[dict[int, float]]:
        """Variables that can move together, each with a weight that gives it about the same slope as the rest."""
        groups: list[dict[int, float]] = []
        for at in sorted(self.variables, key=lambda at: -sum(sizes[at] for sizes in self.sizes.values())):
            for group in groups:
                if weight := self._weight_beside(at, next(iter(group))):
                    group[at] = weight
                    break
            else:
                groups.append({at: 1.0})
        return sorted((dict(sorted(group.items())) for group in groups), key=lambda group: next(iter(group)))

    def _weight_beside(self, variable: int, leader: int) -> float | None:
        projections = self.point.projections_for(variable)
        pairs = [(self.sizes[each][leader], self.sizes[each][variable]) for each in projections]
        if projections != self.point.projections_for(leader) or any((a == 0) != (b == 0) for a, b in pairs):
            return None
        ratios = [a / b for a, b in pairs if b] or [1.0]
        weight = min(math.sqrt(min(ratios) * max(ratios)), _MOST_AMPLIFICATION)
        most = _MOST_IMBALANCE_IF_COSTLY if self.point.options.is_costly else _MOST_IMBALANCE
        return weight if all(1 / most < ratio / weight < most for ratio in ratios) else None

    def _choose_directions(self, group: dict[int, float], projections: list[Projection]) -> None:
        self._directions = self.point.random_directions(group)
        for at, weight in group.items():
            self._record_slopes(at, projections)
            steepest = max(projections, key=lambda each: self.sizes[each][at])
            least_slope = _LEAST_SLOPE_SHARE * self.sizes[steepest][at]
            if abs(self._claimed[at][steepest]) < least_slope * weight:
                self._directions[at] = self.point.informative_direction(at, steepest, least_slope).mul_(weight)
                self._record_slopes(at, projections)

    def _record_slopes(self, variable: int, projections: list[Projection]) -> None:
        direction = self._directions[variable]
        self._claimed[variable] = {each: self.point.slope(each, variable, direction) for each in projections}

    def _bisect(self, group: dict[int, float], projections: list[Projection]) -> Iterator[Suspect]:
        doubted = self._doubted(group, projections)
        if self.point.options.stops_early and any(doubted.values()):
            raise ClearGap
        if len(group) == 1:
            yield from (Suspect(next(iter(group)), each, is_clear_cut) for each, is_clear_cut in doubted.items())
        elif doubted:
            members = list(group.items())
            for half in (members[: len(members) // 2], members[len(members) // 2 :]):
                yield from self._bisect(dict(half), list(doubted))

    def _steps(self, group: dict[int, float], sizes: dict[Projection, float]) -> tuple[float, ...]:
        if not any(sizes.values()):
            return (_LARGE_STEP,)
        rounding = max(self.point.eps * each.magnitude / size for each, size in sizes.items() if size)
        if rounding / _USUAL_STEP < tolerances.SCREENING_BOUND:
            return tuple(step for step in (_USUAL_STEP, _SMALL_STEP) if step >= self.point.options.least_step)
        # The slope is faint. Rounding falls as 1 / step and truncation grows as its square; here they meet.
        amplification = max(group.values())
        return min((rounding / amplification**2) ** (1 / 3), _LARGE_STEP), _USUAL_STEP

    def _clears(self, group: dict[int, float], projection: Projection, gap: float, step: float) -> bool:
        point = self.point
        slopes = [self.sizes[projection][at] * weight for at, weight in group.items()]
        faintest = _MOST_IMBALANCE * math.sqrt(len(slopes)) * min(slopes) if point.options.is_costly else math.inf
        resolution = gap / min(math.hypot(*slopes), faintest)
        if not resolution <= screening_bound(point):
            rounding = tolerances.CONFIDENCE * point.eps * projection.magnitude / step
            if step <= _USUAL_STEP or not gap <= rounding:
                return False
            resolution = (gap + rounding) / min(slopes)
            if resolution > _at_most_as_asked(point, tolerances.USEFUL_BOUND):
                return self.seeks_faults_only
        self.largest_accepted_gap = max(self.largest_accepted_gap, resolution)
        return True

    def _doubted(self, group: dict[int, float], projections: list[Projection]) -> dict[Projection, bool]:
        """The projections whose slope is not backward's, each with whether that is clear-cut."""
        point = self.point
        doubted = dict.fromkeys(projections, False)
        if point.options.step is not None:
            return doubted
        direction = {at: self._directions[at] for at in group}
        sizes = {each: math.hypot(*(self.sizes[each][at] * by for at, by in group.items())) for each in projections}
        gaps: dict[Projection, float] = {}
        for attempt, step in enumerate(self._steps(group, sizes)):
            asked = list(doubted)
            sides = point.both_sides(asked, direction, step, quickly=not attempt)
            for projection, (ahead, behind) in zip(asked, sides or (), strict=False):
                size = sizes[projection]
                if size == 0:
                    rounding = 2 * tolerances.CANCELLATION_IN_EPS * point.eps * self.scales[projection]
                    if not attempt and norm(ahead - behind) <= rounding:
                        del doubted[projection]
                    continue
                claimed = sum(self._claimed[at][projection] for at in group)
                gap = (ahead - behind).sum().item() / (2 * step) - claimed
                if self._clears(group, projection, abs(gap), step):
                    del doubted[projection]
                elif projection in gaps:
                    uncertainty = abs(gap - gaps[projection]) + norm(ahead + behind) / step
                    doubted[projection] = abs(gap) > _CLEAR_CUT * uncertainty + tolerances.NEGLIGIBLE_GAP * size
                gaps[projection] = gap
            if not doubted:
                break
        return doubted
