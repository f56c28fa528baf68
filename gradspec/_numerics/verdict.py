"""The close look: one variable against one reading, down the whole ladder of steps."""

from __future__ import annotations

import enum

import attrs
from torch import Tensor

from gradspec._numerics import ladder
from gradspec._numerics.ladder import Rung
from gradspec._numerics.screen import agreement
from gradspec._numerics.site import Reading, Site, norm

# A pass must bound the error below this share of the slope, so that 2 in 10,000 cannot slip through.
USEFUL_BOUND = 5e-5
# Blame needs a gap of this many estimated errors.
SIGNIFICANCE = 10
_NARROWEST_FEATURE = 3e-6


class Outcome(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    NOT_SMOOTH = enum.auto()
    UNRESOLVED = enum.auto()


@attrs.frozen
class Verdict:
    """`gap` and `error` are slopes along `direction`; `step` is a good one for further measurements."""

    outcome: Outcome
    direction: Tensor
    step: float = 1e-9
    gap: float = 0.0
    error: float = 0.0


def judge(site: Site, reading: Reading, variable: int, size: float, loudness: float) -> Verdict:
    """`size` is the typical slope, 0 if backward claims none. `loudness` is the reading's largest scale."""
    direction = site.telling_direction(variable, reading, 0.5 * size)
    claimed = site.slope(reading, variable, direction)
    rungs: list[Rung] = []
    for rung in ladder.descend(site, reading, variable, direction):
        rungs.append(rung)
        if abs(rung.slope - claimed) < agreement(site) * size:
            return Verdict(Outcome.AGREES, direction)
        if size == 0 and len(rungs) == 4 and _is_flat(site, reading, variable, rungs, loudness):
            return Verdict(Outcome.AGREES, direction)
        if _is_special_case(site, variable, rungs, claimed):
            break
    if not rungs:
        return Verdict(Outcome.NOT_SMOOTH, direction)
    rungs = ladder.with_measured_noise(rungs)
    best = ladder.most_credible(rungs, claimed, size)
    gap = abs(best.slope - claimed)
    if best.kinked:
        return Verdict(Outcome.NOT_SMOOTH, direction, min(best.step, 1e-7))
    if gap > SIGNIFICANCE * best.error:
        return Verdict(Outcome.DIFFERS, direction, ladder.fine_step(rungs, best, 1e-3 * gap), gap, best.error)
    # At a stationary point the slope is no yardstick; how the function moves nearby is.
    yardstick = max(size, 1e-4 * max(rung.change / rung.step for rung in rungs[:2]))
    if gap + 3 * best.error <= max(USEFUL_BOUND * yardstick, allowed_by_user(site, direction, size)):
        return Verdict(Outcome.AGREES, direction)
    if ladder.blows_up(rungs):
        return Verdict(Outcome.NOT_SMOOTH, direction)
    if kinked := [rung for rung in rungs if rung.kinked]:  # So close that no step inside it is large enough.
        return Verdict(Outcome.NOT_SMOOTH, direction, max(kinked[-1].step, 1e-7))
    return Verdict(Outcome.UNRESOLVED, direction, best.step, gap, best.error)


def _is_special_case(site: Site, variable: int, rungs: list[Rung], claimed: float) -> bool:
    """Whether one smooth slope holds down to small steps, and is not backward's.

    Steps smaller still could fall inside a branch such as `where(x.abs() < 1e-9, ...)`, and find its wrong slope.
    """
    if len(rungs) < 3 or not rungs[-1].step < _NARROWEST_FEATURE <= rungs[-2].step:
        return False
    gap, sizes = abs(rungs[-1].slope - claimed), site.vectors[variable].abs()
    is_firm = all(
        not rung.kinked and max(rung.error, abs(rung.slope - rungs[-1].slope)) < 1e-5 * gap for rung in rungs[-3:]
    )
    # An element that is itself tiny may have features at its own scale.
    return is_firm and not ((sizes > 0) & (sizes < 1e-4 * site.scales[variable])).any()


def allowed_by_user(site: Site, direction: Tensor, size: float) -> float:
    asked = site.settings.tolerance
    return 0.0 if asked is None else asked.rtol * size + asked.atol * norm(direction)


def _is_flat(site: Site, reading: Reading, variable: int, rungs: list[Rung], loudness: float) -> bool:
    """Whether large steps move the outputs by rounding only, and no more than small steps do."""
    natural = norm(reading.weights) * site.scales[variable]
    reference = natural if loudness < 1e4 * site.eps * natural else loudness
    top = rungs[0].change
    return top <= 1e4 * site.eps * reference and top <= 5 * max(rung.change for rung in rungs[2:])
