"""The built-in database: an entry for every class of torch.nn that can be called."""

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

__all__ = ["module_db"]
