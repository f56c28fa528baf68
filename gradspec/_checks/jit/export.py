"""`export`: `torch.export`, also after saving and loading."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradspec._backends import dynamo
from gradspec._backends.autograd import graph_nodes, is_custom, node_name
from gradspec._backends.flat_module import Flat, example_tensors, inner_of
from gradspec._checks.jit.side_by_side import (
    FIRST_CALL,
    NEW_VALUES,
    SECOND_CALL,
    SECOND_DERIVATIVES,
    WITHOUT_GRADIENTS,
    Captured,
    register_compiler_check,
    side_by_side,
)
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import Unsupported, within
from gradspec._core.refusals import may_decline
from gradspec._engine import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY
from gradspec._modules.attributes import retie, ties


def _highest_order(trial: Trial) -> int:
    """Returns the highest derivative that an export of this module keeps."""
    nodes = graph_nodes(trial.step(FORWARD_ONLY).raw_outputs())
    if dropped := next(filter(is_custom, nodes), None):
        reason = f"export drops the custom backward {node_name(dropped)}; compared outputs and buffers"
        trial.waive("export_drops_backward", reason, tensors=trial.plain.gradients, leaves_unchecked=True)
        return 0
    if any(node_name(node).startswith("ScaledDotProduct") for node in nodes):
        return 1  # An export is tied to the strides of a fused attention kernel, which has no second derivative.
    return 2


class _Exporter:
    """Exports a module, and can then save and load the export."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.order = _highest_order(trial)

    def __call__(self, module: nn.Module, call: FunctionInput) -> Captured:
        self.flat = Flat(module, call)
        self.program = dynamo.export(self.flat, example_tensors(call, self.trial.case.place))
        return self._captured(self.program)

    def reloaded(self) -> Captured | Unsupported:
        """Returns the export after saving and loading, or the reason why torch cannot save it."""
        try:
            with may_decline("saving"):
                return self._captured(dynamo.reloaded(self.program))
        except Unsupported as refusal:
            return refusal

    def _captured(self, program: Any) -> Captured:
        """Returns the program as something to call in the module's place."""
        module = program.module()
        if retie(module, ties(self.flat)):
            reason = "loading the export unties shared parameters; they were tied again to compare gradients"
            self.trial.waive("export_unties", reason, tensors=[name for names in ties(self.flat) for name in names])
        return Captured(run=self.flat.in_place_of(module), owner=inner_of(module), order=self.order, frozen=True)


@register_compiler_check("export", claim="supports_export")
def check_export(trial: Trial) -> None:
    """`torch.export` gives eager's results, also after saving and loading.

    Export drops a custom backward; then only outputs and buffers are compared, with a waiver. Loading unties shared
    parameters, which are tied again for the comparison, also with a waiver.

    Catches: a clamp that is left out while `torch.compiler.is_compiling()`.

    Message:

        output differs: worst at [2, 0], the export -1.405, eager 0 (allowed 1.2e-05; 6 of 20 elements)

    Fix: Make the branches agree, or set `supports_export=False`.
    """
    exporter = _Exporter(trial)
    with dynamo.quiet():
        pair = side_by_side(trial, "the export", exporter)
        reloaded = exporter.reloaded()  # Now, while its buffers are as they started.
        pair.steps(FIRST_CALL, SECOND_CALL, NEW_VALUES, SECOND_DERIVATIVES, WITHOUT_GRADIENTS)
        if isinstance(reloaded, Captured):
            pair.start.restore()
            with within("saved and loaded"):
                pair.replace(reloaded).steps(FIRST_CALL, NEW_VALUES)
        elif trial.entry.supports_export:
            raise reloaded
        else:
            trial.waive("not_saved", f"compared, but not saved; {reloaded}")
