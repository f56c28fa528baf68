"""`incremental`: a sequence taken in steps gives what forward gives for the whole."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.widening import Widen
from gradspec._checks.laws.helpers.divergence import name_diverging_submodule
from gradspec._checks.laws.helpers.sequences import Sequences, argument_tensor, as_result, require_axis
from gradspec._checks.laws.helpers.views import steady, widened
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_law
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke
from gradspec._core.dtypes import is_half
from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    Unsupported,
    UsageError,
    explaining,
    listed,
    must_work,
    within,
)
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._core.tolerances import same_algorithm
from gradspec._engine import Fixed, Trial, difference, wrong_elements
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._engine.variants.variant import NO_GRAD, Variant
from gradspec._spec.laws import Incremental, laws_of

# Chunks of every size up to this follow each other, so that each meets a cache that is not empty.
_UNEVEN = (2, 3, 1, 5, 4)


def _uneven(length: int) -> list[int]:
    """Returns chunk sizes that vary and add up to the length."""
    sizes: list[int] = []
    for size in itertools.cycle(_UNEVEN):
        if sum(sizes) + size >= length:
            break
        sizes.append(size)
    return [*sizes, length - sum(sizes)]


def _splits(length: int) -> dict[str, list[int]]:
    """Returns the ways to cut the sequence into steps: the chunk sizes, under a name for messages."""
    prefix = max(length // 2, 1)
    return {
        "in single steps": [1] * length,
        f"in a prefix of {prefix} and then single steps": [prefix, *[1] * (length - prefix)],
        f"in chunks of {listed(_uneven(length))}": _uneven(length),
        f"in chunks of 1 and {length - 1}": [1, length - 1],
    }


def _joined(tensor: Tensor, parts: list[Tensor]) -> tuple[Tensor, Tensor] | None:
    """The parts put together along the one axis in which they are shorter."""
    if any(part.dim() != tensor.dim() for part in parts):
        return None
    axes = [axis for axis, size in enumerate(tensor.shape) if any(part.shape[axis] != size for part in parts)]
    if len(axes) != 1 or sum(part.shape[axes[0]] for part in parts) != tensor.shape[axes[0]]:
        return None
    return tensor, torch.cat(parts, axes[0])


class _Incremental:
    """Checks one `Incremental` law."""

    def __init__(self, trial: Trial, law: Incremental) -> None:
        self.trial = trial
        self.law = law
        name, anchor = argument_tensor(trial, 0)
        dim = require_axis(name, call_tensors(self.trial.call)[anchor], law.dim)
        self.sequences = Sequences(trial, anchor, dim, law.output)
        # What has the axis twice, as attention weights do, cannot be put together from steps.
        self.axes = {key: axes[0] for key, axes in self.sequences.output_axes.items() if len(axes) == 1}
        self.keys = list(self.axes or self.sequences.shapes)

    def _step_outputs(self, output: Any) -> list[Tensor]:
        """Returns the outputs that the law is about. A step may return just those, or all that forward does."""
        chosen = self.sequences.outputs(output)
        if all(key in chosen for key in self.keys):
            return [chosen[key] for key in self.keys]
        if len(given := trees.tensors(output)) == len(self.keys):
            return given
        raise UsageError(
            f"Incremental: step returns {len(given)} tensors, and forward has {len(self.keys)} with positions; "
            "name the one that step returns with output="
        )

    def _whole(self, module: nn.Module, call: FunctionInput) -> Any:
        outputs = self.sequences.outputs(invoke(module, call))
        return as_result({key: outputs[key] for key in self.keys})

    def _in_steps(self, sizes: list[int], module: nn.Module, whole: FunctionInput) -> Any:
        """Runs the law's step on chunks of these sizes, and joins the outputs."""
        state = None
        steps = []
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            call = self.sequences.axis.sliced(whole, start, stop)
            with must_work(f"the step from position {start}"):
                returned = self.law.step(module, state, *call.args, **call.kwargs)
            if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
                raise UsageError(f"Incremental: step must return (output, state), not a {type(returned).__name__}")
            output, state = returned
            steps.append([tensor.clone() for tensor in self._step_outputs(output)])
        columns = dict(zip(self.keys, zip(*steps, strict=True), strict=True))
        # An output without positions, such as a final state, is that of the last step.
        return as_result(
            {key: torch.cat(column, self.axes[key]) if self.axes else column[-1] for key, column in columns.items()}
        )

    def _first_wrong_position(self, actual: Observation, expected: Observation) -> int | None:
        """Returns the first position at which any output differs."""
        firsts = []
        for key, axis in self.axes.items():
            wanted = expected.parts[key].value
            differs = wrong_elements(actual.parts[key].value, wanted, same_algorithm(wanted))
            firsts += differs.nonzero()[:, axis].tolist()
        return min(firsts, default=None)

    def _require_split(self, sizes: list[int], expected: Observation) -> None:
        """Fails unless steps of these sizes give forward's outputs."""
        in_steps = functools.partial(self._in_steps, sizes)
        actual = self.trial.step(NO_GRAD, Variant(run=in_steps))
        try:
            self.trial.compare(actual, expected, ("in steps", "forward"))
        except CheckFailed as failure:
            if failure.kind is Kind.WRONG_VALUE:
                if (position := self._first_wrong_position(actual, expected)) is not None:
                    failure.details.insert(0, f"the first position that differs is {position}")
                name_diverging_submodule(failure, self.trial, self._whole, in_steps, _joined)
            raise

    def _require_wide_cache(self, expected: Observation) -> None:
        """Fails if casts to 16 bits change the steps although they do not change forward."""
        trial = self.trial
        if is_half(trial.case.dtype) or Widen not in trial.variant.contexts:
            return
        contexts = tuple(
            functools.partial(Widen, True) if context is Widen else context for context in trial.variant.contexts
        )
        rounding = attrs.evolve(trial, variant=attrs.evolve(trial.variant, contexts=contexts))
        if not difference(rounding.step(NO_GRAD, Variant(run=self._whole)), expected, Fixed()):
            with within("in single steps"), explaining("is the cache kept in 16 bits, unlike the rest?"):
                actual = rounding.step(
                    NO_GRAD, Variant(run=functools.partial(self._in_steps, [1] * self.sequences.length))
                )
                trial.compare(actual, expected, ("in steps", "forward"))

    def require(self) -> None:
        """Tries every way to cut the sequence."""
        expected = self.trial.step(NO_GRAD, Variant(run=self._whole)).only(OUTPUT)
        for name, sizes in _splits(self.sequences.length).items():
            refusals = (NotImplementedError,) if max(sizes) > 1 else ()
            try:
                with within(name), may_decline("step", refusals):
                    self._require_split(sizes, expected)
            except Unsupported as refusal:
                self.trial.waive("single_steps_only", f"not compared {name}: {refusal}")
        self._require_wide_cache(expected)


@register_check(
    "incremental", group="laws", dtypes="widest_of_each_kind", weights="moved", lacks=lacks_law(Incremental)
)
def check_incremental(trial: Trial) -> None:
    """Decoding in steps, with a cache, gives the output of forward.

    It needs an `Incremental` law. It tries single steps, a prefix and then steps, and uneven chunks. A cache must not
    be narrower than forward computes.

    Catches: positions that start from zero again in each step.

    Message:

        in single steps: output differs: worst at [0, 5, 0], in steps -0.8354, forward 4.165 (allowed 1.1e-08; 30 of 36
        elements)
        the first position that differs is 1

    Fix: Offset positions and masks by the length of the cache.
    """
    undrawn = steady(widened(trial))
    if undrawn is None:
        raise Inconclusive("it draws random numbers even in eval mode, so steps cannot be compared with the whole")
    for law in laws_of(Incremental, trial.entry.laws):
        _Incremental(undrawn, law).require()
