"""A coarse picture of where in a tensor the error lies, small enough for a report."""

from __future__ import annotations

import math

import attrs
import torch
from torch import Tensor

_MOST_ROWS, _MOST_COLUMNS = 24, 48


@attrs.frozen
class ErrorMap:
    """The last axis runs across and the others down. Each row is digits: 0 is right, 9 the worst."""

    label: str
    shape: tuple[int, ...]
    rows: tuple[str, ...]


def error_map(label: str, errors: Tensor) -> ErrorMap:
    """`errors` holds the size of each element's error, and zero where there is none."""
    grid = errors.double().reshape(-1, errors.shape[-1] if errors.dim() else 1)
    finite = grid.nan_to_num(0.0, 0.0)
    grid = torch.where(grid.isfinite(), finite / (finite.max().item() or 1.0), 1.0)
    size = min(grid.shape[0], _MOST_ROWS), min(grid.shape[1], _MOST_COLUMNS)
    cells = torch.nn.functional.adaptive_max_pool2d(grid[None], size)[0].tolist()
    return ErrorMap(
        label, tuple(errors.shape), tuple("".join(str(math.ceil(9 * cell)) for cell in row) for row in cells)
    )
