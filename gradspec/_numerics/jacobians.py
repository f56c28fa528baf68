"""Full Jacobians, for small cases. A complex element counts as two real ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.errors import CheckFailed, UsageError, number
from gradspec._core.faults import Kind
from gradspec._core.tensors import as_real_vector, from_real_vector, index_label
from gradspec._core.tolerances import Tolerance
from gradspec._numerics import richardson
from gradspec._numerics.explain import element_label
from gradspec._numerics.point import Point, Projection

# Each row costs a backward pass and each column several forward passes, so larger ones would take many minutes.
_MOST_ENTRIES = 4_000_000
_MOST_LINES = 20_000
# An estimate of a column with this relative error needs no smaller step.
_CONVERGED = 1e-10


def require_small(point: Point) -> None:
    """Raises UsageError if the full Jacobian would be too large to compute."""
    rows = sum(output.numel() * (1 + output.is_complex()) for output in point.outputs)
    columns = sum(vector.numel() for vector in point.vectors)
    if rows * columns > _MOST_ENTRIES or max(rows, columns) > _MOST_LINES:
        raise UsageError(
            f"the full Jacobian is {rows:,} by {columns:,}; the limit is {_MOST_ENTRIES:,} entries "
            f"and {_MOST_LINES:,} rows or columns"
        )


def _unweighted(point: Point) -> Projection:
    """Returns the projection of all outputs in which each element has the weight 1."""
    require_small(point)
    vector = torch.cat([as_real_vector(output) for output in point.outputs])
    return point.complete(Projection(list(range(len(point.outputs))), torch.ones_like(vector), vector.isfinite()))


def analytical(point: Point) -> list[list[Tensor]]:
    """Returns the Jacobian by backward: for each output and variable, a matrix with a row per output element."""
    _unweighted(point)
    forward = point.function.forward(point.values)
    blocks = []
    for output_index, output in enumerate(point.outputs):
        count = as_real_vector(output).numel()
        row_of_blocks = [vector.new_zeros(count, vector.numel()) for vector in point.vectors]
        for row in range(count):
            one_hot = output.new_zeros(count, dtype=torch.float64)
            one_hot[row] = 1
            cotangents = [
                from_real_vector(one_hot, output) if other == output_index else None
                for other in range(len(point.outputs))
            ]
            for block, gradient in zip(row_of_blocks, forward.pull(cotangents), strict=True):
                if gradient is not None:
                    block[row] = as_real_vector(gradient)
        blocks.append(row_of_blocks)
    return blocks


def _column(point: Point, projection: Projection, variable: int, element: int) -> tuple[Tensor, float]:
    """Returns the derivatives of all outputs in one element, and their error. That is infinite at a kink."""
    estimates = []
    for estimate in richardson.estimates_by_step(
        point, projection, variable, point.unit_direction(variable, element), keep_slopes=True
    ):
        estimates.append(estimate)
        if not estimate.kinked and estimate.error <= _CONVERGED * estimate.change / estimate.step:
            break
    if not estimates or richardson.blows_up(estimates):
        return torch.full_like(projection.centre, math.nan), math.inf
    best = richardson.most_credible(richardson.with_measured_noise(estimates), math.nan, 0.0)
    scale = point.scales[variable]
    error = math.inf if best.kinked else best.error / scale
    return best.slopes / scale, error


def numerical(point: Point) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Returns the same matrices by finite differences, and the error of each column."""
    projection = _unweighted(point)
    by_variable = []
    errors = []
    for variable, vector in enumerate(point.vectors):
        matrix = vector.new_zeros(projection.centre.numel(), vector.numel())
        error = torch.zeros_like(vector)
        for element in range(vector.numel()):
            matrix[:, element], error[element] = _column(point, projection, variable, element)
        by_variable.append(point.parts(projection, matrix))
        errors.append(error)
    return [[parts[output] for parts in by_variable] for output in range(len(point.outputs))], errors


def compare_every_entry(point: Point) -> str:
    """Compares each entry relative to its own size, so that a small one cannot hide. Returns a note."""
    claimed = analytical(point)
    measured, errors = numerical(point)
    asked = Tolerance(0.0, 0.0 if point.options.is_strict else tolerances.NEGLIGIBLE_GAP).widened(
        point.options.tolerance
    )
    for output_index, output in enumerate(point.outputs):
        for variable, (ours, theirs) in enumerate(zip(claimed[output_index], measured[output_index], strict=True)):
            if (variable, output_index) in point.options.exempt or not ours.numel():
                continue
            rounding = tolerances.STANDSTILL_IN_EPS * point.eps * theirs.nan_to_num(0.0).abs().max()
            allowed = tolerances.SIGNIFICANCE * errors[variable] + asked.rtol * theirs.abs() + asked.atol + rounding
            excess = ((ours - theirs).abs() - allowed).nan_to_num(0.0)
            excess[~as_real_vector(output).isfinite()] = 0
            if excess.max() > 0:
                row, column = divmod(int(excess.argmax()), ours.shape[1])
                first = ours[row, column].item()
                second = theirs[row, column].item()
                name = point.function.output_names[output_index] + index_label(
                    row // (1 + output.is_complex()), output.shape
                )
                raise CheckFailed(
                    f"d({name})/d({element_label(point, variable, column)}) is wrong: "
                    f"backward {number(first, second)}, "
                    f"finite differences {number(second, first)} ± {errors[variable][column]:.0e}",
                    kind=Kind.WRONG_GRADIENT,
                    tensor=point.gradient_label(variable),
                )
    columns = torch.cat(errors)
    return f"full Jacobian: {int(columns.isfinite().sum())} of {columns.numel()} columns are smooth, and agree"
