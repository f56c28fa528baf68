"""What can still be proved at a point where the function is not smooth, and how to leave it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradspec._core.compare import number
from gradspec._core.errors import CheckFailed
from gradspec._core.tensors import as_real_vector
from gradspec._numerics.explain import element_label
from gradspec._numerics.site import Reading, Site, norm
from gradspec._numerics.verdict import Verdict

_DISTANCE = 3e-3
_NEIGHBOURS = 4


def _nonlinearity(site: Site, reading: Reading, variable: int, first: Tensor, step: float) -> Tensor:
    """For each output element, how far its slopes are from adding up over directions."""
    second = site.random_direction(variable)
    along = [site.slopes(reading, variable, direction, step) for direction in (first, second, first + second)]
    return along[0] + along[1] - along[2]


def is_tie(site: Site, reading: Reading, variable: int, verdict: Verdict) -> bool:
    """A median of equal values has equal one-sided slopes, yet no gradient: its slopes do not add up."""
    excess = norm(_nonlinearity(site, reading, variable, verdict.direction, verdict.step))
    return excess > max(0.03 * verdict.gap, 30 * verdict.error)


def smooth_elements(site: Site, reading: Reading, variable: int, step: float) -> Tensor:
    """The output elements whose one-sided slopes agree and add up."""
    smooth = torch.ones_like(reading.centre, dtype=torch.bool)
    noise = 100 * site.eps * (reading.centre * reading.weights).abs() / step
    for _ in range(3):
        direction = site.random_direction(variable)
        sides = site.both_sides([reading], {variable: direction}, step)
        if sides is None:
            return ~smooth.fill_(True)
        ahead, behind = sides[0]
        allowed = noise + 1e-4 * (ahead - behind).abs() / step
        smooth &= (ahead + behind).abs() / step <= allowed
        smooth &= _nonlinearity(site, reading, variable, direction, step).abs() <= allowed
    return smooth


def require_plausible_gradient(site: Site, reading: Reading, variable: int, step: float) -> None:
    """At a kink any value between the one-sided slopes is right, and by convention so is zero."""
    claimed, nearby = site.gradient(reading, variable), []
    for _ in range(_NEIGHBOURS):
        direction = {variable: site.random_direction(variable)}
        for signed_step in (step, -step):
            try:
                found = site.program.forward(site.moved(direction, signed_step)).pull(reading.cotangents)[variable]
            except CheckFailed:
                return
            nearby.append(torch.zeros_like(claimed) if found is None else as_real_vector(found))
    seen = torch.stack([*nearby, torch.zeros_like(claimed)])
    element = int((claimed - claimed.clamp(seen.amin(0), seen.amax(0))).abs().argmax())
    sides = site.both_sides([reading], {variable: site.unit_direction(variable, element)}, step)
    if sides is None:
        return
    ahead, behind = (side / (step * site.scales[variable]) for side in sides[0])
    right, left, value = ahead.sum().item(), -behind.sum().item(), claimed[element].item()
    steepest = max(abs(left), abs(right))
    if not math.isfinite(left + right) or abs(right - left) <= 1e-3 * steepest:
        return
    # Where several kinks feed one element, mixed choices of side can add up to more than either slope.
    elementwise = ahead.numel() == claimed.numel() > 1 and int(((ahead != 0) | (behind != 0)).sum()) == 1
    outside = max(min(left, right, 0) - value, value - max(left, right, 0))
    if (elementwise and outside > 0.4 * steepest) or abs(value) > 3 * max(steepest, seen.abs().max().item()):
        raise CheckFailed(
            f"{site.title(reading, variable)} is wrong at a kink: at {element_label(site, variable, element)} "
            f"backward gives {number(value)}, but the one-sided slopes are {number(left)} and {number(right)}"
        )


def require_slope_along_ties(site: Site, reading: Reading, variable: int, step: float) -> None:
    """Moving all elements together keeps their ties. If that is smooth, tied elements must share the gradient."""
    together = torch.full_like(site.vectors[variable], site.scales[variable])
    sides = site.both_sides([reading], {variable: together}, step)
    if sides is None or not norm(sides[0][0] + sides[0][1]) < 1e-3 * norm(sides[0][0] - sides[0][1]):
        return
    slopes, claimed = (sides[0][0] - sides[0][1]) / (2 * step), site.slope(reading, variable, together)
    measured, noise = slopes.sum().item(), 1e3 * site.eps * reading.magnitude / step
    if abs(claimed) > abs(measured) and abs(claimed - measured) > 0.05 * norm(slopes) + noise:
        scale = site.scales[variable]
        raise CheckFailed(
            f"{site.title(reading, variable)} is wrong at a tie: its elements sum to {number(claimed / scale)}, but "
            f"moving them together has slope {number(measured / scale)} (does each tied element get all of it?)"
        )


def points_nearby(site: Site, variables: Sequence[int]) -> Iterator[list[Tensor]]:
    """Points close by with finite outputs. At the edge of a domain, only a move inward finds one."""
    random = {at: site.random_direction(at) for at in variables}
    inward = {}
    for at, direction in random.items():
        vector = site.vectors[at].nan_to_num(0.0, 0.0, 0.0)
        inward[at] = direction.abs() * torch.where(vector <= vector.mean(), 1.0, -1.0)
    upward = {at: direction.abs() for at, direction in random.items()}
    for way, step in ((random, _DISTANCE), (inward, _DISTANCE), (upward, _DISTANCE), (upward, -_DISTANCE)):
        values = site.moved(way, step)
        outputs = site.outputs_at(values)
        if outputs is not None and all(each.read(outputs).isfinite().all() for each in site.readings):
            yield values
