"""Explains a wrong gradient of a large module in the submodule that has it, where each evaluation is cheap."""

from __future__ import annotations

from collections.abc import Callable

from gradspec._checks.gradients.helpers import declared
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.locate import failure_of, parts_of
from gradspec._engine.proving import CheckFunction
from gradspec._numerics.function import ClearGap


def explaining_in_parts(check: CheckFunction, prove_at: Callable[[Trial, bool], None], trial: Trial) -> None:
    """Checks the whole module, and at a clear gap looks for a submodule that explains it.

    `prove_at` takes the trial and whether it may stop at a clear gap. If no submodule is wrong, the whole is checked
    again, to the end.
    """
    try:
        return prove_at(trial, True)
    except ClearGap:
        pass
    if not declared.leaves_submodules_checkable(trial):
        return prove_at(trial, False)
    for part, _ in parts_of(trial):
        failure = failure_of(part, check)
        is_wrong_gradient = failure is not None and failure.kind in (Kind.WRONG_GRADIENT, Kind.MISSING_GRADIENT)
        if failure is None or not is_wrong_gradient or failure.suggestion:  # A declaration names the whole's tensors.
            continue
        if failure.part is None and part.case.prefix not in failure.tensor:
            failure.circumstances.insert(0, f"in {part.case.path!r}")
        failure.part = failure.part or part
        raise failure
    return prove_at(trial, False)
