"""The built-in databases: `module_db` for every class of torch.nn, and `block_db` for the blocks of today's models."""

from gradspec import ModuleInfo
from modules_db import (
    activations,
    attention,
    classification,
    containers,
    convolutions,
    dropout,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    shapes,
)
from modules_db.blocks import block_db

_FAMILIES = (
    activations,
    attention,
    classification,
    containers,
    convolutions,
    dropout,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    shapes,
)
module_db: list[ModuleInfo] = sorted(
    (entry for family in _FAMILIES for entry in family.entries), key=lambda entry: entry.name
)

__all__ = ["block_db", "module_db"]
