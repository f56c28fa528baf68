"""What can still be checked at a point where the function is not smooth, and how to leave it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.errors import CheckFailed, number
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_real_vector
from gradspec._numerics.explain import element_label
from gradspec._numerics.point import Direction, Point, Projection, norm
from gradspec._numerics.slope_test import SlopeTest

# Far enough that no step of the next examination reaches back to the kink.
_DISTANCE = 3e-3
# Each is taken in both directions, so an element sees both sides of its kink with near certainty.
_NEIGHBOURS = 4
# One direction may hardly cross a kink by chance, and three are unlikely all to do so.
_DIRECTIONS_TRIED = 3
# At a kink, a step this many times shorter shrinks the change as much. A change that keeps over half has levelled off.
_SHORTENING = 10
_LEVELLED_SHARE = 0.5


def _nonlinearity(point: Point, projection: Projection, variable: int, first: Tensor, step: float) -> Tensor:
    """Returns, for each output element, how far its slopes are from adding up over two directions."""
    second = point.random_direction(variable)
    along = [point.slopes(projection, variable, direction, step) for direction in (first, second, first + second)]
    return along[0] + along[1] - along[2]


def is_tie(point: Point, projection: Projection, variable: int, test: SlopeTest) -> bool:
    """Whether the slopes fail to add up. A median of equal values has equal one-sided slopes, yet no gradient."""
    excess = norm(_nonlinearity(point, projection, variable, test.direction, test.step))
    return excess > max(tolerances.TIE_SHARE * test.gap, tolerances.KINK_SIGNIFICANCE * test.error)


def smooth_elements(point: Point, projection: Projection, variable: int, step: float) -> Tensor:
    """Returns a mask of the output elements whose one-sided slopes agree and add up."""
    smooth = torch.ones_like(projection.centre, dtype=torch.bool)
    noise = tolerances.ELEMENT_ROUNDING_IN_EPS * point.eps * (projection.centre * projection.weights).abs() / step
    for _ in range(_DIRECTIONS_TRIED):
        direction = point.random_direction(variable)
        sides = point.both_sides([projection], {variable: direction}, step)
        if sides is None:
            return torch.zeros_like(smooth)
        ahead, behind = sides[0]
        allowed = noise + tolerances.ELEMENT_SMOOTHNESS_BOUND * (ahead - behind).abs() / step
        smooth &= (ahead + behind).abs() / step <= allowed
        smooth &= _nonlinearity(point, projection, variable, direction, step).abs() <= allowed
    return smooth


def _gradients_nearby(point: Point, projection: Projection, variable: int, step: float) -> Iterator[Tensor]:
    """Yields backward's gradient at random points a step away."""
    for _ in range(_NEIGHBOURS):
        direction = {variable: point.random_direction(variable)}
        for signed_step in (step, -step):
            found = point.function.forward(point.moved(direction, signed_step)).pull(projection.cotangents)[variable]
            if found is not None:
                yield as_real_vector(found)


def _has_levelled_off(point: Point, projection: Projection, direction: Direction, step: float) -> bool:
    """Whether the step reaches into saturation, or over a jump. Its slope then says nothing of the gradient."""
    far, near = (point.both_sides([projection], direction, size) for size in (step, step / _SHORTENING))
    if far is None or near is None:
        return False
    return max(map(norm, near[0])) > _LEVELLED_SHARE * max(map(norm, far[0]))


def require_plausible_gradient(point: Point, projection: Projection, variable: int, step: float) -> None:
    """Fails for a gradient at a kink that is neither between the one-sided slopes nor between them and zero."""
    claimed = point.gradient(projection, variable)
    try:
        nearby = torch.stack([*_gradients_nearby(point, projection, variable, step), torch.zeros_like(claimed)])
    except CheckFailed:  # The kink is the edge of the domain.
        return
    # The element whose gradient lies farthest outside all that backward gives nearby.
    element = int((claimed - claimed.clamp(nearby.amin(0), nearby.amax(0))).abs().argmax())
    direction = {variable: point.unit_direction(variable, element)}
    sides = point.both_sides([projection], direction, step)
    if sides is None:
        return
    ahead, behind = (side / (step * point.scales[variable]) for side in sides[0])
    right = ahead.sum().item()
    left = -behind.sum().item()
    steepest = max(abs(left), abs(right))
    if not math.isfinite(left + right) or abs(right - left) <= tolerances.SMOOTHNESS_BOUND * steepest:
        return
    value = claimed[element].item()
    # Only for an elementwise function do the one-sided slopes bound the gradient. Elsewhere several kinks add up.
    moved_outputs = int(((ahead != 0) | (behind != 0)).sum())
    is_elementwise = ahead.numel() == claimed.numel() > 1 and moved_outputs == 1
    distance = max(min(left, right, 0) - value, value - max(left, right, 0))
    is_outside = distance > tolerances.SUBGRADIENT_MARGIN * steepest
    is_too_steep = abs(value) > tolerances.MIXED_SUBGRADIENT_FACTOR * max(steepest, nearby.abs().max().item())
    is_implausible = (is_elementwise and is_outside) or is_too_steep
    if is_implausible and not _has_levelled_off(point, projection, direction, step):
        raise CheckFailed(
            f"{point.title(projection, variable)} is wrong at a kink: at {element_label(point, variable, element)} "
            f"backward gives {number(value)}, but the one-sided slopes are {number(left)} and {number(right)}",
            kind=Kind.WRONG_GRADIENT,
            tensor=point.gradient_label(variable),
        )


def require_slope_along_ties(point: Point, projection: Projection, variable: int, step: float) -> None:
    """Fails if tied elements each get the whole gradient, where they should share it.

    Moving all elements together keeps their ties. If that is smooth, its slope is the sum of their gradients.
    """
    scale = point.scales[variable]
    together = torch.full_like(point.vectors[variable], scale)
    sides = point.both_sides([projection], {variable: together}, step)
    if sides is None:
        return
    ahead, behind = sides[0]
    if not norm(ahead + behind) < tolerances.SMOOTHNESS_BOUND * norm(ahead - behind):
        return
    slopes = (ahead - behind) / (2 * step)
    measured = slopes.sum().item()
    claimed = point.slope(projection, variable, together)
    noise = tolerances.RESIDUE_IN_EPS * point.eps * projection.magnitude / step
    is_off = abs(claimed - measured) > tolerances.TIE_SUM_BOUND * norm(slopes) + noise
    if is_off and abs(claimed) > abs(measured) and not _has_levelled_off(point, projection, {variable: together}, step):
        raise CheckFailed(
            f"{point.title(projection, variable)} is wrong at a tie: its elements sum to {number(claimed / scale)}, "
            f"but moving them together has slope {number(measured / scale)} (does each tied element get all of it?)",
            kind=Kind.WRONG_GRADIENT,
            tensor=point.gradient_label(variable),
        )


def points_nearby(point: Point, variables: Sequence[int]) -> Iterator[list[Tensor]]:
    """Yields points close by with finite outputs. At the edge of a domain, only a move inward finds one."""
    random = {variable: point.random_direction(variable) for variable in variables}
    inward = {}
    for variable, direction in random.items():
        vector = point.vectors[variable].nan_to_num(0.0, 0.0, 0.0)
        inward[variable] = direction.abs() * torch.where(vector <= vector.mean(), 1.0, -1.0)
    upward = {variable: direction.abs() for variable, direction in random.items()}
    for way, step in ((random, _DISTANCE), (inward, _DISTANCE), (upward, _DISTANCE), (upward, -_DISTANCE)):
        values = point.moved(way, step)
        outputs = point.outputs_at(values)
        if outputs is not None and all(projection.read(outputs).isfinite().all() for projection in point.projections):
            yield values
