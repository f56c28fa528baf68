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
# Among the three million ReLUs of resnet18, one lies within the small step at about two points in five. Halving the
# group does not avoid it, and costs hundreds of evaluations. Below these steps, rounding reaches the screening bound.
_SMALLER_STEPS = (1e-8, 4e-9)
# The rounding of a deep network was measured at 15 times that of its outputs alone.
_ROUNDING_IN_DEPTH = 30
# Where backward claims no slope at all, a large step shows best whether there is one.
_LARGE_STEP = 0.03
# Variables share a direction if weights of at most the first bring their slopes within the second of each other.
_MOST_AMPLIFICATION = 30.0
_MOST_IMBALANCE = 10.0
# A further direction then costs more than the closer agreement that the faintest slope asks for.
_MOST_IMBALANCE_IF_COSTLY = 300.0
# A direction with less than this share of the typical slope is drawn again, since it would hide a wrong factor.
_LEAST_SLOPE_SHARE = 0.05
# Not powers of two, which would scale the rounding exactly.
_LINEARITY_FACTORS = (1.37, 0.61)
# Outputs that are this much smaller than their cotangents are taken for zero.
_ZERO_OUTPUT = 1e-13
# A gap of this many times its uncertainty is named beside the first wrong gradient, without a closer look.
_CLEAR_CUT = 100


@attrs.frozen
class Suspect:
    """A gradient that the screen could not clear.

    It `is_clear_cut` if both steps measured one smooth slope, and that is far from backward's.
    """

    variable: int
    projection: Projection
    is_clear_cut: bool


def _at_most_as_asked(point: Point, bound: float) -> float:
    """Returns the relative bound, or the user's if that is strict and tighter."""
    asked = point.options.tolerance
    if asked is None or asked.atol or not point.options.is_strict:
        return bound
    return min(bound, asked.rtol)


def screening_bound(point: Point) -> float:
    """Returns the relative gap below which a slope needs no closer look."""
    return _at_most_as_asked(point, tolerances.SCREENING_BOUND)


class Screen:
    """Moves groups of variables along one direction, and halves a group whose slope is not backward's."""

    def __init__(self, point: Point, variables: Sequence[int]) -> None:
        self.point = point
        self.variables = [
            variable for variable in variables if point.vectors[variable].numel() and point.projections_for(variable)
        ]
        #: For each projection, the typical slope in each variable.
        self.sizes = {
            projection: [point.size(projection, variable) for variable in range(len(point.values))]
            for projection in point.projections
        }
        #: For each projection, the largest of its value and its slopes.
        self.scales = {
            projection: max([projection.magnitude, *filter(math.isfinite, sizes)])
            for projection, sizes in self.sizes.items()
        }
        self.largest_accepted_gap = 0.0
        #: Set once no pass is possible. A slope that rounding drowns can then show nothing, and is no suspect.
        self.seeks_faults_only = False
        #: Whether the caller can check a group at a nearby point, if the sample lies beside a kink.
        self.may_leave_kinks = False
        #: The variables of such groups. They are neither cleared nor suspects, and the caller must check them nearby.
        self.beside_kink: set[int] = set()
        self._directions: dict[int, Tensor] = {}
        #: For each variable and projection, backward's slope along the variable's direction.
        self._claimed: dict[int, dict[Projection, float]] = {}
        for projection in point.projections:
            self._discard_residue(projection)

    def _discard_residue(self, projection: Projection) -> None:
        """Counts a gradient as zero if it is only what rounding leaves of terms that cancel.

        Unlike a small true gradient, such a residue does not scale with the cotangent.
        """
        point = self.point
        sizes = self.sizes[projection]
        scale = max(self.scales[projection], min(norm(projection.weights), projection.magnitude / _ZERO_OUTPUT))
        small = [
            variable
            for variable in self.variables
            if 0 < sizes[variable] < tolerances.RESIDUE_IN_EPS * point.eps * scale
        ]
        if not small:
            return
        for factor in _LINEARITY_FACTORS:
            scaled = [None if cotangent is None else cotangent * factor for cotangent in projection.cotangents]
            again = point.function.forward(point.values).pull(scaled)
            for variable in small:
                first = point.gradient(projection, variable)
                second = again[variable]
                gap = math.inf if second is None else norm(as_real_vector(second) / factor - first)
                if gap > tolerances.LINEARITY_BOUND * norm(first):
                    sizes[variable] = 0.0

    def suspects(self) -> Iterator[Suspect]:
        """Yields each variable and projection whose slope the screen cannot confirm."""
        for group in self._groups():
            projections = self.point.projections_for(next(iter(group)))
            self._directions = {}  # They are as large as the module.
            self._choose_directions(group, projections)
            yield from self._bisect(group, projections)

    def _groups(self) -> list[dict[int, float]]:
        """Returns groups of variables that can move together, with weights that give all about the same slope."""
        groups: list[dict[int, float]] = []
        for variable in sorted(
            self.variables, key=lambda candidate: -sum(sizes[candidate] for sizes in self.sizes.values())
        ):
            for group in groups:
                if weight := self._weight_beside(variable, next(iter(group))):
                    group[variable] = weight
                    break
            else:
                groups.append({variable: 1.0})
        return sorted((dict(sorted(group.items())) for group in groups), key=lambda group: next(iter(group)))

    def _weight_beside(self, variable: int, leader: int) -> float | None:
        """Returns the weight with which a variable can join the leader's group, or None if it cannot."""
        projections = self.point.projections_for(variable)
        pairs = [(self.sizes[projection][leader], self.sizes[projection][variable]) for projection in projections]
        if projections != self.point.projections_for(leader):
            return None
        if any((leaders == 0) != (own == 0) for leaders, own in pairs):  # No weight balances a slope with none.
            return None
        ratios = [leaders / own for leaders, own in pairs if own] or [1.0]
        weight = min(math.sqrt(min(ratios) * max(ratios)), _MOST_AMPLIFICATION)
        most = _MOST_IMBALANCE_IF_COSTLY if self.point.options.is_costly else _MOST_IMBALANCE
        return weight if all(1 / most < ratio / weight < most for ratio in ratios) else None

    def _choose_directions(self, group: dict[int, float], projections: list[Projection]) -> None:
        """Draws a direction for each variable, and another if its slope is small by chance."""
        self._directions = self.point.random_directions(group)
        for variable, weight in group.items():
            self._record_slopes(variable, projections)
            steepest = max(projections, key=lambda projection: self.sizes[projection][variable])
            least_slope = _LEAST_SLOPE_SHARE * self.sizes[steepest][variable]
            if abs(self._claimed[variable][steepest]) < least_slope * weight:
                self._directions[variable] = self.point.informative_direction(variable, steepest, least_slope).mul_(
                    weight
                )
                self._record_slopes(variable, projections)

    def _record_slopes(self, variable: int, projections: list[Projection]) -> None:
        direction = self._directions[variable]
        self._claimed[variable] = {
            projection: self.point.slope(projection, variable, direction) for projection in projections
        }

    def _bisect(self, group: dict[int, float], projections: list[Projection]) -> Iterator[Suspect]:
        """Yields the suspects in a group, by halving it for as long as its slope is in doubt."""
        doubted = self._doubted(group, projections)
        if self.point.options.stops_early and any(doubted.values()):
            raise ClearGap
        if len(group) == 1:
            yield from (
                Suspect(next(iter(group)), projection, is_clear_cut) for projection, is_clear_cut in doubted.items()
            )
        elif doubted:
            members = list(group.items())
            for half in (members[: len(members) // 2], members[len(members) // 2 :]):
                yield from self._bisect(dict(half), list(doubted))

    def _steps(self, group: dict[int, float], sizes: dict[Projection, float]) -> tuple[float, ...]:
        """Returns the steps to try for a group, the most promising first."""
        if not any(sizes.values()):
            return (_LARGE_STEP,)
        rounding = max(self.point.eps * projection.magnitude / size for projection, size in sizes.items() if size)
        if rounding / _USUAL_STEP < tolerances.SCREENING_BOUND:
            steps = [_USUAL_STEP, _SMALL_STEP]
            # A missing gradient shows best at the usual step, so that stays first if any slope is claimed to be zero.
            resolves_small_step = _ROUNDING_IN_DEPTH * rounding / _SMALL_STEP < tolerances.SCREENING_BOUND
            if self.point.options.is_costly and resolves_small_step and all(sizes.values()):
                steps = [_SMALL_STEP, _USUAL_STEP, *_SMALLER_STEPS]
            return tuple(step for step in steps if step >= self.point.options.least_step)
        # The slope is faint. Rounding falls as 1 / step and truncation grows as its square; here they meet.
        amplification = max(group.values())
        return min((rounding / amplification**2) ** (1 / 3), _LARGE_STEP), _USUAL_STEP

    def _typical_slopes(self, group: dict[int, float], projection: Projection) -> list[float]:
        """Returns the typical slope that each variable of the group adds, at its weight."""
        return [self.sizes[projection][variable] * weight for variable, weight in group.items()]

    def _reference_slope(self, group: dict[int, float], projection: Projection) -> float:
        """Returns the slope that a gap of the whole group is measured against."""
        slopes = self._typical_slopes(group, projection)
        reference = math.hypot(*slopes)
        if self.point.options.is_costly:  # Its groups are less balanced, so the faintest slope sets the bound.
            return min(reference, _MOST_IMBALANCE * math.sqrt(len(slopes)) * min(slopes))
        return reference

    def _is_right_on_one_side(self, group: dict[int, float], projection: Projection, gap: float, bend: float) -> bool:
        """Whether backward gives the slope on one side only, as it does beside a kink.

        The gaps of the two sides are `gap + bend` and `gap - bend`.
        """
        on_better_side = abs(abs(gap) - abs(bend))
        negligible = tolerances.NEGLIGIBLE_GAP * self._reference_slope(group, projection)
        return on_better_side < min(negligible, abs(gap) / 2)

    def _clears(self, group: dict[int, float], projection: Projection, gap: float, step: float) -> bool:
        """Whether the gap is small enough, or explained well enough by rounding, to pass the whole group."""
        point = self.point
        resolution = gap / self._reference_slope(group, projection)
        if not resolution <= screening_bound(point):
            rounding = tolerances.CONFIDENCE * point.eps * projection.magnitude / step
            if step <= _USUAL_STEP or not gap <= rounding:
                return False
            resolution = (gap + rounding) / min(self._typical_slopes(group, projection))
            if resolution > _at_most_as_asked(point, tolerances.USEFUL_BOUND):
                return self.seeks_faults_only
        self.largest_accepted_gap = max(self.largest_accepted_gap, resolution)
        return True

    def _doubted(self, group: dict[int, float], projections: list[Projection]) -> dict[Projection, bool]:
        """Returns the projections whose slope is not backward's, each with whether that is clear-cut."""
        point = self.point
        doubted = dict.fromkeys(projections, False)
        if point.options.step is not None:
            return doubted
        direction = {variable: self._directions[variable] for variable in group}
        sizes = {
            projection: math.hypot(*(self.sizes[projection][variable] * by for variable, by in group.items()))
            for projection in projections
        }
        gaps: dict[Projection, float] = {}
        curvatures = dict.fromkeys(projections, math.inf)
        for attempt, step in enumerate(self._steps(group, sizes)):
            asked = list(doubted)
            sides = point.both_sides(asked, direction, step, quickly=not attempt)
            for projection, (ahead, behind) in zip(asked, sides or (), strict=False):
                size = sizes[projection]
                if size == 0:  # Backward claims no slope, so the outputs must stand still.
                    rounding = 2 * tolerances.CANCELLATION_IN_EPS * point.eps * self.scales[projection]
                    if not attempt and norm(ahead - behind) <= rounding:
                        del doubted[projection]
                    continue
                claimed = sum(self._claimed[variable][projection] for variable in group)
                gap = (ahead - behind).sum().item() / (2 * step) - claimed
                if self._clears(group, projection, abs(gap), step):
                    del doubted[projection]
                    continue
                if self.may_leave_kinks and step == _SMALLER_STEPS[-1]:
                    bend = (ahead + behind).sum().item() / (2 * step)
                    if self._is_right_on_one_side(group, projection, gap, bend):
                        self.beside_kink.update(group)
                        del doubted[projection]
                        continue
                curvatures[projection] = min(curvatures[projection], norm(ahead + behind) / step)
                if projection in gaps:  # The two steps' disagreement and the curvature bound the gap's error.
                    uncertainty = abs(gap - gaps[projection]) + curvatures[projection]
                    doubted[projection] = abs(gap) > _CLEAR_CUT * uncertainty + tolerances.NEGLIGIBLE_GAP * size
                gaps[projection] = gap
            if all(doubted.values()):  # Each is cleared or clear-cut, which no further step would change.
                break
        return doubted
