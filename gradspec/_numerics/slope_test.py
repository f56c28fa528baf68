"""Compares backward's slope in one variable with finite differences, over the whole range of steps."""

from __future__ import annotations

import enum
import math

import attrs
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.tolerances import useful_bound
from gradspec._numerics import richardson
from gradspec._numerics.point import Point, Projection, norm
from gradspec._numerics.richardson import Estimate
from gradspec._numerics.screen import screening_bound

# The step to go on with where no estimate suggests one, and the least that still sees both sides of a kink.
_DEFAULT_STEP = 1e-9
_KINK_STEP = 1e-7
# A direction must show at least this share of the typical slope, or it could hide a wrong factor.
_LEAST_SLOPE_SHARE = 0.5
# Further measurements need a step that resolves this share of the gap.
_GAP_RESOLUTION = 1e-3
# The first estimate is compared with the third and the fourth, whose steps are at least 14 times smaller.
_ESTIMATES_TO_SEE_FLATNESS = 4
# Rounding moves the outputs about as far at any step. A slope moves them 14 times as far two steps up.
_FLATNESS_FACTOR = 5


class Agreement(enum.Enum):
    """How backward's slope relates to finite differences."""

    AGREES = enum.auto()
    DIFFERS = enum.auto()
    NOT_SMOOTH = enum.auto()
    UNRESOLVED = enum.auto()


@attrs.frozen
class SlopeTest:
    """The result of comparing one slope.

    `gap` and `error` are slopes along `direction`. `step` is a good one for further measurements.
    """

    agreement: Agreement
    direction: Tensor
    step: float = _DEFAULT_STEP
    gap: float = 0.0
    error: float = 0.0

    def resolution(self, size: float) -> float:
        """Returns the share of a slope of this size by which backward may still be off."""
        return (self.gap + tolerances.CONFIDENCE * self.error) / size if size else math.inf


def compare_slope(point: Point, projection: Projection, variable: int, size: float, scale: float) -> SlopeTest:
    """Compares backward's slope along a random direction with finite differences at ever smaller steps.

    `size` is the typical slope, or 0 if backward claims none. `scale` is the largest slope or value of the projection.
    """
    direction = point.informative_direction(variable, projection, _LEAST_SLOPE_SHARE * size)
    claimed = point.slope(projection, variable, direction)
    estimates: list[Estimate] = []
    for estimate in richardson.estimates_by_step(point, projection, variable, direction):
        estimates.append(estimate)
        gap = abs(estimate.slope - claimed)
        if gap < screening_bound(point) * size:
            return SlopeTest(Agreement.AGREES, direction, gap=gap)
        if size == 0 and _is_flat(point, projection, variable, estimates, scale):
            return SlopeTest(Agreement.AGREES, direction)
        if _is_special_case(point, variable, estimates, claimed):
            break
    if not estimates:
        return SlopeTest(Agreement.NOT_SMOOTH, direction)
    return _weigh_estimates(point, projection, richardson.with_measured_noise(estimates), direction, claimed, size)


def _weigh_estimates(
    point: Point, projection: Projection, estimates: list[Estimate], direction: Tensor, claimed: float, size: float
) -> SlopeTest:
    """Judges backward's slope by the most credible estimate, after no estimate has matched it outright."""
    best = richardson.most_credible(estimates, claimed, size)
    gap = abs(best.slope - claimed)
    if richardson.stays_saturated(estimates) and not richardson.blows_up(estimates):
        return SlopeTest(Agreement.UNRESOLVED, direction, error=math.inf)
    if best.kinked:
        return SlopeTest(Agreement.NOT_SMOOTH, direction, min(best.step, _KINK_STEP))
    if gap > tolerances.SIGNIFICANCE * best.error:
        # Outputs that do not move at all may be a difference of ordinary terms, whose rounding swallows the change.
        if best.change == 0 and gap < (hidden := point.eps * norm(projection.weights)):
            return SlopeTest(Agreement.UNRESOLVED, direction, best.step, gap, hidden)
        if gap < (absorbed := _absorbed_change(point, projection) / best.step):
            return SlopeTest(Agreement.UNRESOLVED, direction, best.step, gap, absorbed)
        step = richardson.fine_step(estimates, best, _GAP_RESOLUTION * gap)
        return SlopeTest(Agreement.DIFFERS, direction, step, gap, best.error)
    slope_nearby = max(estimate.change / estimate.step for estimate in estimates[:2])
    reference = max(size, tolerances.STATIONARY_SHARE * slope_nearby)
    allowed = max(useful_bound(point.eps) * reference, allowed_by_user(point, direction, size))
    if gap + tolerances.CONFIDENCE * best.error <= allowed:
        return SlopeTest(Agreement.AGREES, direction, best.step, gap, best.error)
    if richardson.blows_up(estimates):
        return SlopeTest(Agreement.NOT_SMOOTH, direction)
    if kinked := [
        estimate for estimate in estimates if estimate.kinked
    ]:  # So close that no step inside it is large enough.
        return SlopeTest(Agreement.NOT_SMOOTH, direction, max(kinked[-1].step, _KINK_STEP))
    return SlopeTest(Agreement.UNRESOLVED, direction, best.step, gap, best.error)


def _absorbed_change(point: Point, projection: Projection) -> float:
    """Returns the change that a huge term inside the function can swallow, as `w * t` swallows a step in `b`."""
    return point.eps * max(point.sensitivity(projection, variable) for variable in range(len(point.values)))


def _is_special_case(point: Point, variable: int, estimates: list[Estimate], claimed: float) -> bool:
    """Whether one smooth slope holds down to small steps, and is not backward's.

    Steps smaller still could fall inside a branch such as `where(x.abs() < 1e-9, ...)`, and find its wrong slope.
    """
    if len(estimates) < 3 or not estimates[-1].step < tolerances.NARROWEST_FEATURE <= estimates[-2].step:
        return False
    slope = estimates[-1].slope
    bound = tolerances.NEGLIGIBLE_GAP * abs(slope - claimed)
    is_steady = all(
        not estimate.kinked and max(estimate.error, abs(estimate.slope - slope)) < bound for estimate in estimates[-3:]
    )
    sizes = point.vectors[variable].abs()
    has_tiny_element = ((sizes > 0) & (sizes < tolerances.TINY_ELEMENT * point.scales[variable])).any()
    return is_steady and not has_tiny_element


def allowed_by_user(point: Point, direction: Tensor, size: float) -> float:
    """Returns the gap in slope that the user's tolerance allows."""
    asked = point.options.tolerance
    return 0.0 if asked is None else asked.rtol * size + asked.atol * norm(direction)


def _is_flat(point: Point, projection: Projection, variable: int, estimates: list[Estimate], scale: float) -> bool:
    """Whether large steps move the outputs by rounding only, and no more than small steps do."""
    if len(estimates) != _ESTIMATES_TO_SEE_FLATNESS:
        return False
    standstill = tolerances.STANDSTILL_IN_EPS * point.eps
    unit_slope = norm(projection.weights) * point.scales[variable]
    reference = unit_slope if scale < standstill * unit_slope else scale
    at_large_step = estimates[0].change
    at_small_steps = max(estimate.change for estimate in estimates[2:])
    return at_large_step <= standstill * reference and at_large_step <= _FLATNESS_FACTOR * at_small_steps
