"""What the blocks' entries share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradspec import ModuleInfo, randn
from modules_db.faults import KNOWN_FAULTS

WIDTH = 8
#: Two rows of six positions.
STATES = randn(2, 6, WIDTH)


def real_positions(length: int, *counts: int) -> Tensor:
    """A padding mask with this many real positions at the start of each row."""
    return torch.arange(length) < torch.tensor(counts)[:, None]


def take_step(module: Any, state: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """For `Incremental`: each block with a cache has a method `step`."""
    return module.step(state, *args, **kwargs)


def block(module_cls: type[torch.nn.Module], **options: Any) -> ModuleInfo:
    defaults = {"dtypes": ("float32", "float64", "bfloat16"), "device_dtypes": {"xla": "float32"}, "batch_dim": 0}
    known = [rule for rule in KNOWN_FAULTS if module_cls.__name__ in rule.entry]
    return ModuleInfo(module_cls, skips=known, **defaults | options)  # type: ignore[arg-type]
