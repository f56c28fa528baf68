"""A slope by Richardson extrapolation at ever smaller steps, each estimate with a bound on its own error."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
from torch import Tensor

from gradspec._core import tolerances
from gradspec._numerics.point import Point, Projection, norm

# Not a power of two, so that the roundings at successive steps are unrelated.
_RATIO = 3.7
_LARGEST_STEP = 0.1
# The smallest step is this many eps, or this share of the smallest element if that is less.
_SMALLEST_STEP_IN_EPS = 30
_SMALLEST_STEP_PER_ELEMENT = 1e-5
# They keep the range of steps finite for tensors of denormal numbers.
_STEP_FLOOR = 1e-30
_LARGEST_MAGNIFICATION = 1e20
# Four steps give three extrapolations: the estimate, and one on each side to bound its error.
_STEPS_PER_ESTIMATE = 4
# One estimate can agree with its neighbour by chance, so the noise is taken from several.
_FINER_ESTIMATES_CONSULTED = 3
# A plateau at larger steps counts if it is resolved to this share.
_COARSE_PLATEAU_RESOLUTION = 1e-3
# A change of this share of the outputs is no rounding.
_LARGE_CHANGE = 1e-3
# Below this step, a single element's change is lost in the rounding of the outputs.
_SMALLEST_FINE_STEP = 1e-8


@attrs.frozen
class Estimate:
    """One Richardson estimate. Steps are relative to the variable's scale."""

    step: float
    slope: float
    error: float
    spread: float  # distance to the next finer estimate
    change: float  # how far the outputs move on the farther side, at this step
    rounding: float  # how far rounding alone can move them
    kinked: bool
    slopes: Tensor  # of each output element


class _Quotients(NamedTuple):
    """The difference quotients at one step. `jump` is the forward one less the backward one."""

    step: float
    central: Tensor
    jump: Tensor
    change: float


def steps_for(point: Point, variable: int) -> list[float]:
    """Returns the relative steps to try for a variable, from large to small."""
    scale = point.scales[variable]
    if point.options.step is not None:
        return [point.options.step / scale * _RATIO**power for power in (1, 0, -1, -2)]
    sizes = point.vectors[variable].abs()
    sizes = sizes.masked_fill(sizes == 0, 1.0)  # A zero is no guide to the scale of what it feeds.
    smallest_element = sizes.min().item() / scale if sizes.numel() else 1.0
    top = _LARGEST_STEP * min(max(1.0, 1 / scale), _LARGEST_MAGNIFICATION)
    bottom = min(_SMALLEST_STEP_IN_EPS * point.eps, _SMALLEST_STEP_PER_ELEMENT * smallest_element)
    count = max(int(math.log(top / max(bottom, _STEP_FLOOR, point.options.least_step), _RATIO)), _STEPS_PER_ESTIMATE)
    return [top / _RATIO**power for power in range(count + 1)]


def estimates_by_step(
    point: Point, projection: Projection, variable: int, direction: Tensor, keep_slopes: bool = False
) -> Iterator[Estimate]:
    """Yields estimates of the slope from large steps to small. A step that leaves the domain gives none."""
    rounding = point.eps * (projection.magnitude + point.sensitivity(projection, variable))
    standstill = tolerances.STANDSTILL_IN_EPS * point.eps * norm(projection.weights)
    large_change = max(_LARGE_CHANGE * projection.magnitude, standstill)
    window: deque[_Quotients] = deque(maxlen=_STEPS_PER_ESTIMATE)
    for step in steps_for(point, variable):
        sides = point.both_sides([projection], {variable: direction}, step)
        if sides is None:
            window.clear()
            continue
        ahead, behind = sides[0]
        change = norm(ahead) + norm(behind)
        if not math.isfinite(change):
            window.clear()
            continue
        window.append(_Quotients(step, (ahead - behind) / (2 * step), (ahead + behind) / step, change))
        if len(window) == window.maxlen:
            estimate = _extrapolate(list(window), rounding, keep_slopes)
            # Far beyond its linear range, any bounded function has a slope near zero, whatever its derivative.
            is_saturated = large_change < estimate.change < estimate.spread * estimate.step
            yield attrs.evolve(estimate, error=math.inf) if is_saturated else estimate


def _extrapolate(window: list[_Quotients], rounding: float, keep_slopes: bool) -> Estimate:
    """Makes one estimate from the quotients at four successive steps, and notices a kink between them."""
    pairs = list(itertools.pairwise(window))
    coarse, middle, fine = ((_RATIO**2 * small.central - large.central) / (_RATIO**2 - 1) for large, small in pairs)
    # Norms over the output elements: unlike their sum, these are not small by chance.
    spread = norm(middle - fine)
    error = max(spread, norm(coarse - middle) / _RATIO**2, rounding / window[2].step)
    # The jump between the one-sided slopes, less the part that curvature explains. At a kink it stays.
    jumps = [norm(_RATIO * small.jump - large.jump) / (_RATIO - 1) for large, small in pairs]
    persists = all(small > tolerances.KINK_PERSISTENCE * large for large, small in itertools.pairwise(jumps))
    kinked = persists and jumps[1] > tolerances.KINK_SIGNIFICANCE * error
    slopes = middle if keep_slopes else middle.new_empty(0)
    return Estimate(window[1].step, middle.sum().item(), error, spread, window[1].change, rounding, kinked, slopes)


def with_measured_noise(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Raises each error to the noise that the next finer estimates show, since noise grows as 1/step."""
    raised = []
    for index, estimate in enumerate(estimates):
        finer = estimates[index : index + 1 + _FINER_ESTIMATES_CONSULTED]
        noise = max(other.spread * other.step / estimate.step for other in finer)
        raised.append(attrs.evolve(estimate, error=max(estimate.error, noise)))
    return raised


def most_credible(estimates: Sequence[Estimate], claimed: float, size: float) -> Estimate:
    """Returns the estimate with the least error, unless a second plateau of slopes deserves more trust.

    A finer plateau lies inside a nearby kink. A coarser one lies above rounding that happens out of sight, as in a
    float32 kernel, below which the outputs stand still.
    """
    best = min(estimates, key=lambda estimate: estimate.error)
    rivals = [
        estimate
        for estimate in estimates
        if not estimate.kinked
        and abs(estimate.slope - best.slope) > tolerances.SIGNIFICANCE * (estimate.error + best.error)
        and (estimate.step < best.step or estimate.error < _COARSE_PLATEAU_RESOLUTION * max(abs(estimate.slope), size))
    ]
    rival = min(rivals, key=lambda estimate: estimate.error, default=best)
    # Where the outputs stand still, the best estimate has measured nothing. Otherwise backward gets the benefit.
    if best.change == 0 or abs(rival.slope - claimed) < abs(best.slope - claimed):
        return rival
    return best


def stays_saturated(estimates: Sequence[Estimate]) -> bool:
    """Whether even the smallest steps are beyond the function's linear range."""
    return any(math.isinf(estimate.error) for estimate in estimates[-_FINER_ESTIMATES_CONSULTED:])


def blows_up(estimates: Sequence[Estimate]) -> bool:
    """Whether the slope grows without bound as the step shrinks: a jump or a vertical tangent."""
    if len(estimates) < 3:
        return False
    coarse = estimates[-3]
    fine = estimates[-1]
    if fine.change == 0 or fine.change < tolerances.STANDSTILL_IN_EPS * fine.rounding:
        return False
    return fine.change / fine.step > tolerances.BLOW_UP_FACTOR * coarse.change / coarse.step


def fine_step(estimates: Sequence[Estimate], best: Estimate, resolution: float) -> float:
    """Returns a small step that still measures the same slope. Small steps are the least likely to cross a kink."""
    fitting = [
        estimate.step for estimate in estimates if max(estimate.error, abs(estimate.slope - best.slope)) < resolution
    ]
    return max(min(fitting, default=best.step), min(best.step, _SMALLEST_FINE_STEP)) / _RATIO
