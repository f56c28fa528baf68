"""`causality`: no output position depends on a later input position."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._checks.laws.helpers.divergence import name_diverging_submodule
from gradspec._checks.laws.helpers.sequences import Sequences, argument_tensor, as_result, require_axis
from gradspec._checks.laws.helpers.views import require_same, steady, widened
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import work_of
from gradspec._checks.shared.facts import lacks_law
from gradspec._core.calls import FunctionInput, call_tensors, invoke
from gradspec._core.error_map import error_map
from gradspec._core.errors import CheckFailed, UsageError, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tolerances import same_algorithm
from gradspec._engine import Trial, wrong_elements
from gradspec._engine.observation import Observation, Part, Parts, derived, replaying
from gradspec._engine.variants.variant import FORWARD_ONLY, NO_GRAD, Variant
from gradspec._spec.laws import Causal, laws_of

# The work, in elements, that all cuts together may take: a few seconds of one core.
_MOST_WORK = 2e9
_CUTS_WITH_GRADIENTS = 16
_MOST_POSITIONS_DRAWN = 48
# In the picture, a dependence on the past is this faint beside a leak.
_SHADE_OF_THE_PAST = 0.1
Change = Callable[[FunctionInput], FunctionInput]


def _spread(count: int, most: int) -> list[int]:
    """Returns numbers below `count`: all of them, or the ends and an even spread that is not aligned with blocks."""
    if count <= most:
        return list(range(count))
    return sorted({round((count - 1) * step / (most - 1)) for step in range(most)} | {1, count - 2})


def _block_edges(length: int) -> list[int]:
    """Returns the positions at which a kernel's blocks may end: powers of two, and three times those.

    A leak that repeats in every block shows at its first edge.
    """
    edges = {factor * 2**power for factor in (1, 3) for power in range(length.bit_length())}
    return sorted(edge for edge in edges | {length - 1} if edge < length)


def _prefix(tensor: Tensor, axes: Iterable[int], length: int) -> Tensor:
    return functools.reduce(lambda narrowed, axis: narrowed.narrow(axis, 0, length), axes, tensor)


class _Causality:
    """Checks one `Causal` law."""

    def __init__(self, trial: Trial, law: Causal) -> None:
        self.trial = trial
        self.name, anchor = argument_tensor(trial, law.input)
        dim = require_axis(self.name, call_tensors(trial.call)[anchor], law.dim)
        self.sequences = Sequences(trial, anchor, dim, law.output)
        self.length = self.sequences.length
        self.output_axes = {key: axes for key, axes in self.sequences.output_axes.items() if axes}
        if not self.output_axes:
            shapes = ", ".join(str(tuple(shape)) for shape in self.sequences.shapes.values())
            raise UsageError(
                f"Causal: no output has the {self.length} positions of {self.name!r}; the shapes are {shapes}"
            )

    def _past(self, kept: int, result: Any, call: FunctionInput) -> Any:
        """The first `kept` positions of the outputs."""
        masks_result = self.trial.variant.masks_result
        outputs = self.sequences.outputs(result if masks_result is None else masks_result(result, call))
        return as_result({key: _prefix(outputs[key], axes, kept) for key, axes in self.output_axes.items()})

    def _past_of(self, kept: int, seen: Observation) -> Parts:
        parts = {key: seen.parts[key] for key in self.output_axes}
        return {key: Part(label, _prefix(value, self.output_axes[key], kept)) for key, (label, value) in parts.items()}

    def _require_indifferent(self, trial: Trial, kept: int, change: Change) -> None:
        """Fails if the change to the call alters the first `kept` positions of the outputs.

        Where only values are compared, one plain forward serves all cuts.
        """

        def whole(module: nn.Module, call: FunctionInput) -> Any:
            return self._past(kept, invoke(module, call), call)

        def changed(module: nn.Module, call: FunctionInput) -> Any:
            return whole(module, change(call))

        def align(tensor: Tensor, others: list[Tensor]) -> tuple[Tensor, Tensor] | None:
            sizes = enumerate(zip(tensor.shape, others[0].shape, strict=False))
            axes = [axis for axis, (size, other) in sizes if size == self.length and other in (size, kept)]
            pair = _prefix(tensor, axes, kept), _prefix(others[0], axes, kept)
            return pair if axes and pair[0].shape == pair[1].shape else None

        try:
            if trial.variant.order:
                require_same(trial, changed, whole)
            else:
                actual = trial.step(Variant(run=changed, records_draws=False), replaying(trial.plain))
                trial.compare(
                    actual, derived(functools.partial(self._past_of, kept), trial.plain), ("then", "otherwise")
                )
        except CheckFailed as failure:
            if failure.kind is not Kind.EXCEPTION:
                self._describe_dependence(failure)
                name_diverging_submodule(failure, trial, whole, changed, align)
            raise

    def _outputs_for(self, call: FunctionInput) -> Observation:
        return self.trial.probing.step(
            NO_GRAD, Variant(call=call, masks_result=functools.partial(self._past, self.length))
        )

    def _affected_by(self, position: int, usual: Observation) -> Tensor:
        """Which output positions change with this input position."""
        changed = torch.arange(self.length) == position
        seen = self._outputs_for(self.sequences.with_other_positions(self.trial.call, changed))
        affected = torch.zeros(self.length, dtype=torch.bool)
        for axes, got, wanted in zip(
            self.output_axes.values(), seen.outputs.values(), usual.outputs.values(), strict=True
        ):
            differs = wrong_elements(got, wanted, same_algorithm(wanted)).cpu()
            affected |= differs.movedim(axes[0], 0).reshape(self.length, -1).any(1)
        return affected

    def _describe_dependence(self, failure: CheckFailed) -> None:
        """Adds to a failure the first leak, and a picture of which positions depend on which."""
        usual = self._outputs_for(self.trial.call)
        sources = torch.tensor(_spread(self.length, _MOST_POSITIONS_DRAWN))
        depends = torch.stack([self._affected_by(int(source), usual) for source in sources], 1)
        leaks = depends & (torch.arange(self.length)[:, None] < sources)
        if leaks.any():
            target, column = leaks.nonzero()[0].tolist()
            reach = int(((sources - torch.arange(self.length)[:, None]) * leaks).max())
            line = f"output position {target} depends on position {int(sources[column])} of {self.name!r}"
            failure.details.insert(0, f"{line}; the farthest leak is {reach} ahead")
        caption = "Who depends on whom: output positions down, input positions across. Dark cells see the future."
        failure.error_map = error_map("dependence", torch.where(leaks, 1.0, _SHADE_OF_THE_PAST * depends), caption)

    def _cuts(self) -> tuple[list[int], list[int]]:
        """Returns the positions at which to cut, and those among them at which gradients are compared too."""
        every = list(range(1, self.length))
        if self.trial.device.lazy:  # Each cut is a compilation.
            cuts = sorted({1, max(self.length - 2, 1)})
            with_gradients = cuts
        elif work_of(self.trial) * len(every) <= _MOST_WORK:
            cuts = every
            with_gradients = [every[index] for index in _spread(len(every), _CUTS_WITH_GRADIENTS)]
        else:
            cuts = _block_edges(self.length)
            with_gradients = cuts[-3:-2]
        if cuts != every:
            reason = f"of {self.length} positions, only these began the future: {listed(cuts, len(cuts))}"
            self.trial.waive("some_positions", reason)
        if with_gradients != cuts:
            self.trial.note(f"gradients were compared at {len(with_gradients)} of the {len(cuts)} cuts")
        return cuts, with_gradients

    def require(self) -> None:
        """Changes the future, and then cuts it off, at each chosen position."""
        trial = self.trial
        cuts, with_gradients = self._cuts()
        if not self.sequences.replacements:
            reason = f"{self.name!r} holds one value only, so the future was cut off but not changed"
            trial.waive("constant_input", reason, tensors=[f"input {self.name!r}"])
        forward = trial.varied(FORWARD_ONLY)
        cuts_to_change = cuts if self.sequences.replacements else []
        for kept in cuts_to_change:
            future = torch.arange(self.length) >= kept
            change = functools.partial(self.sequences.with_other_positions, changed=future)
            with within(f"when positions {kept} and later of {self.name!r} change"):
                self._require_indifferent(trial if kept in with_gradients else forward, kept, change)
        if not self.sequences.can_resize or (undrawn := steady(trial)) is None:
            return
        forward = forward if undrawn is trial else undrawn.varied(FORWARD_ONLY)
        for kept in cuts:
            cut_off = functools.partial(self.sequences.axis.sliced, start=0, stop=kept)
            try:
                with within(f"when positions {kept} and later are cut off"):
                    self._require_indifferent(undrawn if kept in with_gradients else forward, kept, cut_off)
            except CheckFailed:
                # A convolution or a top-k may need a longer sequence.
                if undrawn.probing.attempt(NO_GRAD, Variant(call=cut_off(trial.call))):
                    raise
                trial.waive("fixed_length", "it raises for some shorter sequences, which were not compared")


@register_check("causality", group="laws", dtypes="widest_of_each_kind", weights="moved", lacks=lacks_law(Causal))
def check_causality(trial: Trial) -> None:
    """No position of the output depends on a later position of the input.

    It needs a `Causal` law. The future is changed and cut off at every position or, where that would be costly, at the
    edges of blocks, which the message then lists. Values are compared as well as gradients, since a detached scale or
    a top-k leaks without one.

    Catches: subtracting the mean over all positions.

    Message:

        when positions 1 and later of 'x' change: output differs: worst at [1, 0, 1], then 2.865, otherwise -0.2343
        (allowed 1.1e-09; 6 of 6 elements)
        output position 0 depends on position 1 of 'x'; the farthest leak is 5 ahead

    Fix: Mask with `-inf`, pad convolutions on the left, and use running statistics.
    """
    trial = widened(trial)
    for law in laws_of(Causal, trial.entry.laws):
        _Causality(trial, law).require()
