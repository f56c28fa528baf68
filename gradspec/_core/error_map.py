"""Where in a tensor the error lies: as a coarse picture for a report, and in words."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradspec._core.faults import ErrorMap

_MOST_ROWS = 24
_MOST_COLUMNS = 48
_WORST_DIGIT = 9


def error_map(label: str, errors: Tensor, caption: str = "") -> ErrorMap:
    """`errors` holds the size of each element's error, and zero where there is none."""
    grid = errors.double().reshape(-1, errors.shape[-1] if errors.dim() else 1)
    finite = grid.nan_to_num(0.0, 0.0)
    grid = torch.where(grid.isfinite(), finite / (finite.max().item() or 1.0), 1.0)
    size = min(grid.shape[0], _MOST_ROWS), min(grid.shape[1], _MOST_COLUMNS)
    cells = torch.nn.functional.adaptive_max_pool2d(grid[None], size)[0].tolist()
    rows = ["".join(str(math.ceil(_WORST_DIGIT * cell)) for cell in row) for row in cells]
    return ErrorMap(label, errors.shape, rows, caption)


def _axis_noun(axis: int, rank: int) -> tuple[str, str]:
    """What to put before and after an index along this axis."""
    if rank == 1:
        return "element", ""
    if rank == 2:
        return ("row", "column")[axis], ""
    return "position", f" of axis {axis}"


def _span(indices: list[int], size: int, noun: str) -> str | None:
    if len(indices) == size:
        return None
    if len(indices) == 1 and indices[0] != size - 1:
        return f"{noun} {indices[0]}"
    if indices == list(range(indices[0], size)):
        return f"{noun}s {indices[0]} and later"
    if indices == list(range(indices[0], indices[-1] + 1)):
        return f"{noun}s {indices[0]} to {indices[-1]}"
    return None


def error_pattern(wrong: Tensor) -> str:
    """The true elements of a mask in words, such as "rows 16 and later"."""
    spans = []
    for axis, size in enumerate(wrong.shape):
        indices = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        noun, suffix = _axis_noun(axis, wrong.dim())
        if indices and (span := _span(indices, size, noun)):
            spans.append(span + suffix)
    return ", ".join(spans) or f"{int(wrong.sum())} of {wrong.numel()} elements"
