"""Finds where a gradient is wrong, and in what pattern, with a few dozen evaluations at any size.

The constants here choose the words of a failure. None of them decides a verdict.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, number
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_real_vector, from_real_vector, index_label, unravel
from gradspec._numerics.point import Point, Projection
from gradspec._numerics.slope_test import Agreement, SlopeTest

DECLARATION_HINT = " (if that is on purpose, declare a CustomGradient)"
# In a tensor up to this size, each element is measured. That costs two evaluations for each.
_MOST_ELEMENTS_TRIED = 48
# The error map of a larger tensor has a cell for each of this many runs of elements.
_MAP_CELLS = 12
# A wrong guess at the pattern can fit one slope, and is unlikely to fit three.
_PATTERN_DIRECTIONS = 3
# Above rounding, and below the distance to most kinks.
_STEP_TO_SEE_A_PATTERN = 1e-6
# An output that holds this share of the gap is worth naming, without trying the others.
_TELLING_SHARE = 0.3
# A second step, whose estimate shows the error of the first.
_OTHER_STEP = 1.7
# An element counts as wrong from this share of the worst one's gap.
_VISIBLE_GAP = 1e-4
# A guess at the true gradient must leave no more than this share of the gap unexplained.
_PATTERN_FIT = 0.01
# A factor must hold to the first share, and is taken for a round number within the second.
_FACTOR_FIT = 1e-3
_ROUND_FACTOR = 1e-4


@attrs.frozen
class Element:
    """One real element of a gradient. If all were measured, `gaps` holds those of the wrong ones."""

    index: int
    claimed: float
    measured: float
    error: float
    gaps: dict[int, float] | None


class _Pattern(NamedTuple):
    """A description of how a whole gradient differs from the true one."""

    description: str
    kind: Kind = Kind.WRONG_GRADIENT
    #: Whether it is what a straight-through estimator, a stopped gradient or a reversed one looks like.
    may_be_intended: bool = False


def _flat_index(point: Point, variable: int, element: int) -> int:
    return element // (1 + point.values[variable].is_complex())


def element_label(point: Point, variable: int, element: int) -> str:
    """Returns a label such as `weight[1, 2]`, with `.real` or `.imag` for a complex variable."""
    value = point.values[variable]
    part = (".real", ".imag")[element % 2] if value.is_complex() else ""
    return (
        point.function.variables[variable].name + index_label(_flat_index(point, variable, element), value.shape) + part
    )


def worst_output(point: Point, projection: Projection, variable: int, test: SlopeTest) -> Projection:
    """Returns the projection of the one output whose gradient is farthest off."""
    if len(projection.members) == 1:
        return projection
    measured = point.parts(projection, point.slopes(projection, variable, test.direction, test.step))
    weights = point.parts(projection, projection.weights)
    forward = point.function.forward(point.values)
    worst = projection
    worst_gap = -1.0
    for member, slopes, weight in zip(projection.members, measured, weights, strict=True):
        alone = point.complete(Projection([member], weight, weight != 0), forward)
        gap = abs(slopes.sum().item() - point.slope(alone, variable, test.direction))
        if gap > worst_gap:
            worst = alone
            worst_gap = gap
        if gap > _TELLING_SHARE * test.gap:
            break
    return worst


def _partial(point: Point, projection: Projection, variable: int, element: int, step: float) -> float:
    """Returns the derivative in one element, by a central difference."""
    slopes = point.slopes(projection, variable, point.unit_direction(variable, element), step)
    return slopes.sum().item() / point.scales[variable]


def _gap_of_run(point: Point, projection: Projection, variable: int, test: SlopeTest, start: int, stop: int) -> float:
    """Returns the part of the gap that comes from consecutive elements."""
    part = torch.zeros_like(test.direction)
    part[start:stop] = test.direction[start:stop]
    return point.slopes(projection, variable, part, test.step).sum().item() - point.slope(projection, variable, part)


def _bisect(point: Point, projection: Projection, variable: int, test: SlopeTest) -> int:
    """Follows the larger half of the gap down to one element."""
    start = 0
    stop = test.direction.numel()
    whole = _gap_of_run(point, projection, variable, test, start, stop)
    while stop - start > 1:
        middle = (start + stop) // 2
        first_half = _gap_of_run(point, projection, variable, test, start, middle)
        if abs(first_half) >= abs(whole - first_half):
            stop = middle
            whole = first_half
        else:
            start = middle
            whole -= first_half
    return start


def worst_element(point: Point, projection: Projection, variable: int, test: SlopeTest) -> Element:
    """Returns the element whose gradient is farthest off. In a large tensor it is found by bisection."""
    claimed = point.gradient(projection, variable)
    is_small = claimed.numel() <= _MOST_ELEMENTS_TRIED
    if is_small:
        tried = list(range(claimed.numel()))
    else:
        tried = [_bisect(point, projection, variable, test), int(claimed.abs().argmax())]
    measured = {element: _partial(point, projection, variable, element, test.step) for element in tried}
    gaps = {element: abs(value - claimed[element].item()) for element, value in measured.items()}
    gaps = {element: 0.0 if math.isnan(gap) else gap for element, gap in gaps.items()}
    worst = max(gaps, key=gaps.__getitem__)
    error = abs(_partial(point, projection, variable, worst, test.step * _OTHER_STEP) - measured[worst])
    error = max(error, point.eps * projection.magnitude / (test.step * point.scales[variable]))
    least = max(tolerances.SIGNIFICANCE * error, _VISIBLE_GAP * gaps[worst])
    wrong = {element: gap for element, gap in gaps.items() if gap > least}
    return Element(worst, claimed[worst].item(), measured[worst], error, wrong if is_small else None)


def _gaps_by_element(point: Point, projection: Projection, variable: int, test: SlopeTest, worst: Element) -> Tensor:
    """Returns each element's gap for the error map. In a large tensor, that is the gap of the run that it is in."""
    gaps = torch.zeros_like(test.direction)
    if worst.gaps is not None:
        gaps[list(worst.gaps)] = gaps.new_tensor(list(worst.gaps.values()))
        return gaps
    length = math.ceil(gaps.numel() / _MAP_CELLS)
    for start in range(0, gaps.numel(), length):
        gap = abs(_gap_of_run(point, projection, variable, test, start, start + length))
        if gap > max(tolerances.SIGNIFICANCE * test.error, _PATTERN_FIT * test.gap):
            gaps[start : start + length] = gap
    return gaps


def _rearrangements(gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields guesses at the true gradient that have the same elements, each with its description."""
    if gradient.is_complex():
        yield "backward is the conjugate of the true gradient (a missing or extra .conj()?)", gradient.conj()
    if gradient.dim() >= 2:
        *batch, rows, columns = gradient.shape
        yield "backward is the transpose of the true gradient", gradient.reshape(*batch, columns, rows).mT


def _describe_factor(factor: float, point: Point) -> str:
    """Describes a gradient that is off by a constant factor, with a hint if that is the size of an axis."""
    if abs(factor + 1) < _ROUND_FACTOR:
        return "backward has the wrong sign everywhere"
    shapes = [tensor.shape for tensor in (*point.values, *point.outputs)]
    counts = {count for shape in shapes for count in (*shape, shape.numel(), shape[:-1].numel()) if count > 1}
    hint = ""
    if any(abs(factor * count - 1) < _ROUND_FACTOR for count in counts):
        hint = " (a mean where a sum belongs?)"
    elif any(abs(factor / count - 1) < _ROUND_FACTOR for count in counts):
        hint = " (a sum where a mean belongs?)"
    return f"backward is {number(factor, 1.0)} times the true gradient everywhere{hint}"


def _pattern(point: Point, projection: Projection, variable: int, test: SlopeTest) -> _Pattern | None:
    """Tests guesses at the true gradient against the slopes along a few random directions."""
    claimed = projection.gradients[variable]
    if claimed is None:
        text = "backward gives no gradient (a .detach(), .data or no_grad on the way, or a None returned?)"
        return _Pattern(text, Kind.MISSING_GRADIENT, may_be_intended=True)
    if not claimed.any():
        text = "backward gives zero everywhere: the gradient is missing"
        return _Pattern(text, Kind.MISSING_GRADIENT, may_be_intended=True)
    directions = [point.random_direction(variable) for _ in range(_PATTERN_DIRECTIONS)]
    measured = torch.stack([point.slopes(projection, variable, direction, test.step).sum() for direction in directions])

    def along(gradient: Tensor) -> Tensor:
        return torch.stack([torch.dot(gradient, direction) for direction in directions])

    slopes = along(claimed)
    allowed = _PATTERN_FIT * (slopes - measured).norm()
    if measured.norm() <= allowed:
        text = f"the true gradient is zero here{DECLARATION_HINT}"
        return _Pattern(text, may_be_intended=True)
    factor = (slopes @ measured / (measured @ measured)).item()
    if (slopes - factor * measured).norm() <= min(allowed, _FACTOR_FIT * slopes.norm()):
        return _Pattern(_describe_factor(factor, point), may_be_intended=factor < 0)
    for description, guess in _rearrangements(from_real_vector(claimed, point.values[variable])):
        if (along(as_real_vector(guess)) - measured).norm() <= allowed:
            return _Pattern(description)
    return None


def looks_intended(point: Point, projection: Projection, variable: int) -> bool:
    """Whether the gradient is missing, reversed, or given where the true one is zero."""
    test = SlopeTest(Agreement.DIFFERS, point.random_direction(variable), _STEP_TO_SEE_A_PATTERN)
    pattern = _pattern(point, projection, variable, test)
    return pattern is not None and pattern.may_be_intended


def declaration(point: Point, variables: Collection[int]) -> str:
    """Returns the option that declares these gradients. A wildcard stands for a submodule that has only such."""
    names = [variable.name for variable in point.function.variables]
    others = [name for index, name in enumerate(names) if index not in variables]

    def pattern(name: str) -> str:
        """Returns a wildcard for the outermost submodule that has several such parameters and no other."""
        prefixes = [name[: index + 1] for index, letter in enumerate(name) if letter == "."]
        for prefix in prefixes:
            has_others = any(other.startswith(prefix) for other in others)
            if not has_others and sum(other.startswith(prefix) for other in names) > 1:
                return f"{prefix}*"
        return name

    patterns = dict.fromkeys(pattern(names[variable]) for variable in variables)
    records = ", ".join(f'gradspec.CustomGradient(wrt={wrt!r}, reason="...")' for wrt in patterns)
    return f"custom_gradients={records}" if len(patterns) == 1 else f"custom_gradients=[{records}]"


def failure_for(point: Point, projection: Projection, variable: int, test: SlopeTest, worst: Element) -> CheckFailed:
    """Returns the failure for a wrong gradient, with its worst element, its pattern and a map of its errors."""
    title = point.title(projection, variable)
    value = point.values[variable]
    failure = CheckFailed(
        f"{title} is wrong: {'worst found' if worst.gaps is None else 'worst'} at "
        f"{element_label(point, variable, worst.index)}, backward {number(worst.claimed, worst.measured)}, "
        f"finite differences {number(worst.measured, worst.claimed)} ± {worst.error:.0e}",
        kind=Kind.WRONG_GRADIENT,
        tensor=point.gradient_label(variable),
    )
    failure.locate(element=unravel(_flat_index(point, variable, worst.index), value.shape))
    if pattern := _pattern(point, projection, variable, test):
        failure.details.append(pattern.description)
        failure.kind = pattern.kind
        if pattern.may_be_intended:
            failure.suggestion = declaration(point, [variable])
    elif worst.gaps:
        failure.details.append(f"{len(worst.gaps)} of {test.direction.numel()} elements are wrong")
    gaps = _gaps_by_element(point, projection, variable, test, worst)
    if gaps.any():
        failure.error_map = error_map(title, from_real_vector(gaps, value).abs())
    return failure
