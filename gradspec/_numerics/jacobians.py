"""Full Jacobians, for small cases. A complex element counts as two real ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradspec._core.compare import Tolerance, number
from gradspec._core.errors import CheckFailed, UsageError
from gradspec._core.tensors import as_real_vector, from_real_vector, index_label
from gradspec._numerics import ladder
from gradspec._numerics.explain import element_label
from gradspec._numerics.site import Reading, Site
from gradspec._numerics.verdict import SIGNIFICANCE

_MOST_ENTRIES, _MOST_LINES = 4_000_000, 20_000


def require_small(site: Site) -> None:
    rows = sum(output.numel() * (1 + output.is_complex()) for output in site.outputs)
    columns = sum(each.numel() for each in site.vectors)
    if rows * columns > _MOST_ENTRIES or max(rows, columns) > _MOST_LINES:
        raise UsageError(
            f"the full Jacobian is {rows:,} by {columns:,}; the limit is {_MOST_ENTRIES:,} entries "
            f"and {_MOST_LINES:,} rows or columns"
        )


def _unweighted(site: Site) -> Reading:
    require_small(site)
    vector = torch.cat([as_real_vector(output) for output in site.outputs])
    return site.complete(Reading(list(range(len(site.outputs))), torch.ones_like(vector), vector.isfinite()))


def analytical(site: Site) -> list[list[Tensor]]:
    """By output, then by variable: a matrix with a row for each output element."""
    _unweighted(site)
    forward, blocks = site.program.forward(site.values), []
    for at, output in enumerate(site.outputs):
        count = as_real_vector(output).numel()
        row_of_blocks = [vector.new_zeros(count, vector.numel()) for vector in site.vectors]
        for row in range(count):
            one_hot = torch.zeros(count, dtype=torch.float64)
            one_hot[row] = 1
            cotangents = [
                from_real_vector(one_hot, output) if each == at else None for each in range(len(site.outputs))
            ]
            for block, gradient in zip(row_of_blocks, forward.pull(cotangents), strict=True):
                if gradient is not None:
                    block[row] = as_real_vector(gradient)
        blocks.append(row_of_blocks)
    return blocks


def _column(site: Site, reading: Reading, variable: int, element: int) -> tuple[Tensor, float]:
    rungs = []
    for rung in ladder.descend(site, reading, variable, site.unit_direction(variable, element), keep=True):
        rungs.append(rung)
        if not rung.kinked and rung.error <= 1e-10 * rung.change / rung.step:
            break
    best = ladder.most_credible(ladder.with_measured_noise(rungs), math.nan, 0.0) if rungs else None
    if best is None or best.slopes is None or ladder.blows_up(rungs):
        return torch.full_like(reading.centre, math.nan), math.inf
    return best.slopes / site.scales[variable], math.inf if best.kinked else best.error / site.scales[variable]


def numerical(site: Site) -> tuple[list[list[Tensor]], list[Tensor]]:
    """The same blocks by finite differences, and each column's error: infinite at a kink."""
    reading = _unweighted(site)
    by_variable, errors = [], []
    for variable, vector in enumerate(site.vectors):
        matrix, error = vector.new_zeros(reading.centre.numel(), vector.numel()), torch.zeros_like(vector)
        for element in range(vector.numel()):
            matrix[:, element], error[element] = _column(site, reading, variable, element)
        by_variable.append(site.parts(reading, matrix))
        errors.append(error)
    return [[parts[at] for parts in by_variable] for at in range(len(site.outputs))], errors


def compare_every_entry(site: Site) -> str:
    """Holds each entry to its own size, so that a faint one cannot hide. Returns a note."""
    claimed, (measured, errors) = analytical(site), numerical(site)
    asked = site.settings.tolerance or Tolerance(0.0, 1e-5)
    for at, output in enumerate(site.outputs):
        for variable, (ours, theirs) in enumerate(zip(claimed[at], measured[at], strict=True)):
            if (variable, at) in site.settings.exempt or not ours.numel():
                continue
            rounding = 1e4 * site.eps * theirs.nan_to_num(0.0).abs().max()
            allowed = SIGNIFICANCE * errors[variable] + asked.rtol * theirs.abs() + asked.atol + rounding
            excess = ((ours - theirs).abs() - allowed).nan_to_num(0.0)
            excess[~as_real_vector(output).isfinite()] = 0
            if excess.max() > 0:
                row, column = divmod(int(excess.argmax()), ours.shape[1])
                first, second = ours[row, column].item(), theirs[row, column].item()
                name = site.program.output_names[at] + index_label(row // (1 + output.is_complex()), output.shape)
                raise CheckFailed(
                    f"d({name})/d({element_label(site, variable, column)}) is wrong: backward {number(first, second)}, "
                    f"finite differences {number(second, first)} ± {errors[variable][column]:.0e}"
                )
    columns = torch.cat(errors)
    return f"full Jacobian: {int(columns.isfinite().sum())} of {columns.numel()} columns are smooth, and agree"
