"""`inductor`: `torch.compile` with its real code generator."""

from __future__ import annotations

import functools

from gradspec._checks.registry import register_check
from gradspec._checks.shared.operator_search import compiled_with, name_operator
from gradspec._checks.shared.torch_compile import compiles_like_eager
from gradspec._harness.trial import Trial


@register_check(
    "inductor",
    group="thorough",
    devices="eager",
    dtypes="one",
    weights="moved",
    claim="supports_compile",
    locate=True,
    diagnose=functools.partial(name_operator, compiled_with("inductor")),
    slow=True,
)
def check_inductor(trial: Trial) -> None:
    compiles_like_eager(trial, "inductor")
