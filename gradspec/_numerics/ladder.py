"""A slope measured at ever smaller steps, each estimate with a bound on its own error."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor

from gradspec._numerics.site import Reading, Site, norm

# Not a power of two, so that the roundings at successive steps are unrelated.
_RATIO = 3.7
_TOP_STEP = 0.1
_FINER_RUNGS_HEARD = 3


@attrs.frozen
class Rung:
    """One Richardson estimate. Steps are relative to the variable's scale."""

    step: float
    slope: float
    error: float
    spread: float  # distance to the next finer estimate
    change: float  # how far the outputs move on the farther side, at this step
    rounding: float  # how far rounding alone can move them
    kinked: bool
    slopes: Tensor | None = None


def steps_for(site: Site, variable: int) -> list[float]:
    scale = site.scales[variable]
    if site.settings.step is not None:
        return [site.settings.step / scale * _RATIO**power for power in (1, 0, -1, -2)]
    sizes = site.vectors[variable].abs()
    sizes = sizes[sizes > 0]
    faintest = sizes.min().item() / scale if sizes.numel() else 1.0
    top = _TOP_STEP * min(max(1.0, 1 / scale), 1e20)
    bottom = max(min(30 * site.eps, 1e-5 * faintest), 1e-30)
    return [top / _RATIO**power for power in range(max(int(math.log(top / bottom, _RATIO)), 4) + 1)]


def descend(site: Site, reading: Reading, variable: int, direction: Tensor, keep: bool = False) -> Iterator[Rung]:
    """Rungs from large steps to small. Steps at which the function is undefined give none."""
    inputs_rounding = (site.gradient(reading, variable) * site.vectors[variable]).nan_to_num_(0.0, 0.0, 0.0)
    rounding = site.eps * (reading.magnitude + norm(inputs_rounding))
    window: deque[tuple[float, Tensor, Tensor, float]] = deque(maxlen=4)
    for step in steps_for(site, variable):
        sides = site.both_sides([reading], {variable: direction}, step)
        if sides is None or not math.isfinite(change := norm(sides[0][0]) + norm(sides[0][1])):
            window.clear()
            continue
        ahead, behind = sides[0]
        window.append((step, (ahead - behind) / (2 * step), (ahead + behind) / step, change))
        if len(window) == window.maxlen:
            yield _rung(list(window), rounding, keep)


def _rung(window: list[tuple[float, Tensor, Tensor, float]], rounding: float, keep: bool) -> Rung:
    pairs = list(itertools.pairwise(window))
    coarse, middle, fine = ((_RATIO**2 * small[1] - large[1]) / (_RATIO**2 - 1) for large, small in pairs)
    # Norms over the output elements: unlike their sum, these are not small by chance.
    spread = norm(middle - fine)
    error = max(spread, norm(coarse - middle) / _RATIO**2, rounding / window[2][0])
    # The gap between the one-sided slopes, less the part that curvature explains. At a kink it stays.
    gaps = [norm(_RATIO * small[2] - large[2]) / (_RATIO - 1) for large, small in pairs]
    kinked = gaps[1] > 30 * error and gaps[2] > 0.7 * gaps[1] and gaps[1] > 0.7 * gaps[0]
    step, _, _, change = window[1]
    return Rung(step, middle.sum().item(), error, spread, change, rounding, kinked, middle if keep else None)


def with_measured_noise(rungs: Sequence[Rung]) -> list[Rung]:
    """Raises each error to the noise that the next finer rungs show, since noise grows as 1/step."""
    return [
        attrs.evolve(
            rung,
            error=max(
                rung.error,
                *(finer.spread * finer.step / rung.step for finer in rungs[at : at + 1 + _FINER_RUNGS_HEARD]),
            ),
        )
        for at, rung in enumerate(rungs)
    ]


def most_credible(rungs: Sequence[Rung], claimed: float, size: float) -> Rung:
    """The rung with the least error, unless the ladder has a second plateau that deserves more trust.

    A finer one lies inside a nearby kink. A coarser one lies above rounding that happens out of sight,
    as in a float32 kernel, below which the outputs stand still.
    """
    best = min(rungs, key=lambda rung: rung.error)
    rivals = [
        rung
        for rung in rungs
        if not rung.kinked
        and abs(rung.slope - best.slope) > 10 * (rung.error + best.error)
        and (rung.step < best.step or rung.error < 1e-3 * max(abs(rung.slope), size))
    ]
    rival = min(rivals, key=lambda rung: rung.error, default=best)
    return rival if best.change == 0 or abs(rival.slope - claimed) < abs(best.slope - claimed) else best


def blows_up(rungs: Sequence[Rung]) -> bool:
    """Whether the slope grows without bound as the step shrinks: a jump or a vertical tangent."""
    if len(rungs) < 3 or rungs[-1].change < 1e4 * rungs[-1].rounding or rungs[-1].change == 0:
        return False
    return rungs[-1].change / rungs[-1].step > 1.5 * rungs[-3].change / rungs[-3].step


def fine_step(rungs: Sequence[Rung], best: Rung, resolution: float) -> float:
    """A small step that still measures the same slope. Small steps are the least likely to cross a kink."""
    fitting = [rung.step for rung in rungs if max(rung.error, abs(rung.slope - best.slope)) < resolution]
    return max(min(fitting, default=best.step), min(best.step, 1e-8)) / _RATIO
