"""Finds where a gradient is wrong, and in what pattern, with a few dozen evaluations at any size."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from gradspec._core.compare import number
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed
from gradspec._core.tensors import as_real_vector, from_real_vector, index_label
from gradspec._numerics.site import Reading, Site
from gradspec._numerics.verdict import Verdict

_MOST_ELEMENTS_TRIED = 48
_PATTERN_DIRECTIONS = 3


@attrs.frozen
class Element:
    """One real element of a gradient. `wrong` counts the wrong ones, if all were measured."""

    at: int
    claimed: float
    measured: float
    error: float
    wrong: int | None
    gaps: dict[int, float]


def element_label(site: Site, variable: int, element: int) -> str:
    value = site.values[variable]
    part = (".real", ".imag")[element % 2] if value.is_complex() else ""
    return site.program.variables[variable].name + index_label(element // (1 + value.is_complex()), value.shape) + part


def guilty_output(site: Site, reading: Reading, variable: int, verdict: Verdict) -> Reading:
    """Of the outputs that share a reading, the one whose gradient is farthest off."""
    if len(reading.members) == 1:
        return reading
    measured = site.parts(reading, site.slopes(reading, variable, verdict.direction, verdict.step))
    weights = site.parts(reading, reading.weights)
    forward, worst = site.program.forward(site.values), (-1.0, reading)
    for member, slopes, weight in zip(reading.members, measured, weights, strict=True):
        alone = site.complete(Reading([member], weight, weight != 0), forward)
        gap = abs(slopes.sum().item() - site.slope(alone, variable, verdict.direction))
        worst = max(worst, (gap, alone), key=lambda pair: pair[0])
        if gap > 0.3 * verdict.gap:
            break
    return worst[1]


def _partial(site: Site, reading: Reading, variable: int, element: int, step: float) -> float:
    slopes = site.slopes(reading, variable, site.unit_direction(variable, element), step)
    return slopes.sum().item() / site.scales[variable]


def _bisect(site: Site, reading: Reading, variable: int, verdict: Verdict) -> int:
    """Follows the larger half of the gap down to one element."""

    def gap(start: int, stop: int) -> float:
        part = torch.zeros_like(verdict.direction)
        part[start:stop] = verdict.direction[start:stop]
        return site.slopes(reading, variable, part, verdict.step).sum().item() - site.slope(reading, variable, part)

    start, stop = 0, verdict.direction.numel()
    whole = gap(start, stop)
    while stop - start > 1:
        middle = (start + stop) // 2
        first = gap(start, middle)
        start, stop, whole = (
            (start, middle, first) if abs(first) >= abs(whole - first) else (middle, stop, whole - first)
        )
    return start


def worst_element(site: Site, reading: Reading, variable: int, verdict: Verdict) -> Element:
    claimed = site.gradient(reading, variable)
    complete = claimed.numel() <= _MOST_ELEMENTS_TRIED
    tried = range(claimed.numel()) if complete else (_bisect(site, reading, variable, verdict), claimed.abs().argmax())
    measured = {int(at): _partial(site, reading, variable, int(at), verdict.step) for at in tried}
    gaps = torch.tensor([value - claimed[at].item() for at, value in measured.items()], dtype=torch.float64)
    gaps = gaps.abs().nan_to_num(0.0)
    at = list(measured)[int(gaps.argmax())]
    error = abs(_partial(site, reading, variable, at, verdict.step * 1.7) - measured[at])
    error = max(error, site.eps * reading.magnitude / (verdict.step * site.scales[variable]))
    least = max(10 * error, 1e-4 * gaps.max().item())
    wrong = {each: gap for each, gap in zip(measured, gaps.tolist(), strict=True) if gap > least}
    return Element(at, claimed[at].item(), measured[at], error, len(wrong) if complete else None, wrong)


def _rearrangements(gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
    if gradient.is_complex():
        yield "backward is the conjugate of the true gradient (a missing or extra .conj()?)", gradient.conj()
    if gradient.dim() >= 2:
        *batch, rows, columns = gradient.shape
        yield "backward is the transpose of the true gradient", gradient.reshape(*batch, columns, rows).mT


def _factor(factor: float, site: Site) -> str:
    if abs(factor + 1) < 1e-4:
        return "backward has the wrong sign everywhere"
    shapes = [tensor.shape for tensor in (*site.values, *site.outputs)]
    counts = {count for shape in shapes for count in (*shape, shape.numel(), shape[:-1].numel()) if count > 1}
    hint = ""
    if any(abs(factor * count - 1) < 1e-4 for count in counts):
        hint = " (a mean where a sum belongs?)"
    elif any(abs(factor / count - 1) < 1e-4 for count in counts):
        hint = " (a sum where a mean belongs?)"
    return f"backward is {number(factor, 1.0)} times the true gradient everywhere{hint}"


def pattern(site: Site, reading: Reading, variable: int, verdict: Verdict) -> str | None:
    """Tests each guess at the true gradient against the slopes along a few random directions."""
    claimed = reading.gradients[variable]
    if claimed is None:
        return "backward gives no gradient (a .detach(), .data or no_grad on the way, or a None returned?)"
    if not claimed.any():
        return "backward gives zero everywhere: the gradient is missing"
    directions = [site.random_direction(variable) for _ in range(_PATTERN_DIRECTIONS)]
    measured = torch.stack([site.slopes(reading, variable, each, verdict.step).sum() for each in directions])

    def along(gradient: Tensor) -> Tensor:
        return torch.stack([torch.dot(gradient, each) for each in directions])

    slopes = along(claimed)
    allowed = 0.01 * (slopes - measured).norm()
    if measured.norm() <= allowed:
        return "the true gradient is zero here (if that is on purpose, declare a CustomGradient)"
    factor = (slopes @ measured / (measured @ measured)).item()
    if (slopes - factor * measured).norm() <= min(allowed, 1e-3 * slopes.norm()):
        return _factor(factor, site)
    for description, guess in _rearrangements(from_real_vector(claimed, site.values[variable])):
        if (along(as_real_vector(guess)) - measured).norm() <= allowed:
            return description
    return None


def fault(site: Site, reading: Reading, variable: int, verdict: Verdict, worst: Element) -> CheckFailed:
    place = "worst found at" if worst.wrong is None else "worst at"
    headline = (
        f"{site.title(reading, variable)} is wrong: {place} {element_label(site, variable, worst.at)}, "
        f"backward {number(worst.claimed, worst.measured)}, "
        f"finite differences {number(worst.measured, worst.claimed)} ± {worst.error:.0e}"
    )
    count = worst.wrong and f"{worst.wrong} of {verdict.direction.numel()} elements are wrong"
    failure = CheckFailed(
        "\n".join(line for line in (headline, pattern(site, reading, variable, verdict) or count) if line)
    )
    if worst.wrong:
        gaps = torch.zeros_like(verdict.direction)
        gaps[list(worst.gaps)] = gaps.new_tensor(list(worst.gaps.values()))
        failure.error_map = error_map(
            site.title(reading, variable), from_real_vector(gaps, site.values[variable]).abs()
        )
    return failure
