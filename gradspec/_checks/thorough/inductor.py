"""`inductor`: `torch.compile` with its real code generator."""

from __future__ import annotations

import functools

from gradspec._backends import dynamo
from gradspec._checks.registry import register_check
from gradspec._checks.shared.operator_search import compiled_with, name_operator
from gradspec._checks.shared.torch_compile import compiles_like_eager
from gradspec._core.errors import Unsupported
from gradspec._engine import Trial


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
    """`torch.compile` with its real code generator gives eager's results.

    It is `compile` with Inductor and the sample's strides, and needs a C++ compiler. What `compile` declines is
    `unsupported`; any other exception of Inductor or its code fails.

    Catches: a clamp that is left out while `torch.compiler.is_compiling()`, or wrong generated code.

    Message:

        output differs: worst at [2, 0], compiled -1.405, eager 0 (allowed 1.2e-05; 6 of 20 elements)

    Fix: If the message names an operator, report it with `gradspec repro`, and expect the failure.
    """
    try:
        compiles_like_eager(trial, "inductor")
    except Unsupported as refusal:
        if refusal.__cause__ is None:
            raise
        dynamo.require_working_inductor(trial.case.place)
        compiles_like_eager(trial, "aot_eager")
        compiles_like_eager(trial, "inductor", refusals=())
