"""Compares a `torch.compile` backend with eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from gradspec._backends import dynamo
from gradspec._checks.jit.compiled_branch import require_working_branch
from gradspec._checks.jit.side_by_side import (
    FIRST_CALL,
    NEW_VALUES,
    SECOND_CALL,
    WITHOUT_GRADIENTS,
    Captured,
    SideBySide,
    side_by_side,
)
from gradspec._checks.shared.operator_search import Runner
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.errors import CheckFailed, Exceptions, Unsupported
from gradspec._core.faults import Kind
from gradspec._core.refusals import ANY_EXCEPTION, may_decline
from gradspec._engine import Trial
from gradspec._engine.observation import Observation
from gradspec._engine.variants.axes import Axis


def compiled_beside_eager(
    trial: Trial, backend: dynamo.Counting, refusals: Exceptions = ANY_EXCEPTION, dynamic: Sequence[Axis] = ()
) -> SideBySide:
    """Pairs the compiled module with an eager one.

    The `dynamic` axes are symbolic from the first call, which saves a compilation.
    """

    def capture(module: nn.Module, _call: FunctionInput) -> Captured:
        compiled = dynamo.compiled(module, backend)
        places = [(position, dim) for axis in dynamic for position, dims in axis.places.items() for dim in dims]

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = call_tensors(FunctionInput(*args, **kwargs))
            for position, dim in places:
                dynamo.mark_dynamic(tensors[position], dim)
            return compiled(*args, **kwargs)

        return Captured(run=run, owner=module)

    return side_by_side(trial, "compiled", capture, refusals)


def require_graph_ran(trial: Trial, backend: dynamo.Counting) -> None:
    """Requires that some compiled graph has run, and that the graph has no break if the entry says so."""
    breaks = dynamo.graph_breaks()
    if breaks or not backend.ran:  # Dynamo falls back to eager on many an exception, which then takes another branch.
        require_working_branch(trial, "compiled")
    if breaks and trial.entry.fullgraph:
        raise CheckFailed("the entry asks for a full graph, but it breaks", *breaks[:3], kind=Kind.BROKEN_CLAIM)
    if not backend.ran:
        raise Unsupported(f"no compiled graph ran: {breaks[0] if breaks else 'there is no operation to compile'}")
    if breaks:
        trial.note(f"the graph breaks: {'; '.join(breaks[:3])}")


def compiles_like_eager(trial: Trial, backend: dynamo.Backend, refusals: Exceptions = ANY_EXCEPTION) -> None:
    """Compares `torch.compile` with this backend with eager, over several calls."""
    counting = dynamo.Counting(backend)
    with dynamo.fresh_compiler(backend):
        pair = compiled_beside_eager(trial, counting, (*refusals, *dynamo.own_errors())).steps(FIRST_CALL)
        require_graph_ran(trial, counting)
        for step in (SECOND_CALL, NEW_VALUES, WITHOUT_GRADIENTS):
            ran = counting.ran
            # Without gradients, dynamo captures the module anew, and may decline it as on a first call.
            with may_decline("without gradients, dynamo", dynamo.own_errors() if step is WITHOUT_GRADIENTS else ()):
                pair.step(step)
            if counting.ran == ran:
                trial.waive("not_compiled", f"no compiled graph ran {step.circumstance}")


def compiled_with(backend: dynamo.Backend) -> Runner:
    """Returns a function that observes a module of operators under this backend, for the operator search."""

    def observe(trial: Trial, module: nn.Module, order: int) -> Observation:
        with dynamo.fresh_compiler(backend):
            return trial.observe(
                module, run=dynamo.compiled(module, dynamo.Counting(backend)), order=order, keep_state=True
            )

    return observe
