"""The one procedure behind every JIT check: a captured module and the eager one, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.capture import Capture, Captured
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, may_decline, within
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import BUFFER, OUTPUT, Observation
from gradspec._harness.snapshot import Snapshot, preserving
from gradspec._harness.trial import Trial


class Step(NamedTuple):
    """`draw` 0 is the sample itself, and others are new values."""

    circumstance: str
    draw: int
    order: int


FIRST = Step("", 0, 1)
NEW_VALUES = Step("on new input values", 1, 1)
WITHOUT_GRADIENTS = Step("without gradients", 1, 0)
# TorchScript profiles the first call and optimises from the second or third.
EVERY_STEP = (
    FIRST,
    Step("on the second call", 0, 1),
    Step("on the third call", 0, 1),
    NEW_VALUES,
    Step("at second order", 0, 2),
    WITHOUT_GRADIENTS,
)


def _comparable(expected: Observation, captured: Captured, eager: nn.Module) -> Observation:
    if not captured.frozen:
        return expected
    saved = {name for name, _ in eager.named_buffers(remove_duplicate=False)} & eager.state_dict().keys()
    parts = {
        key: part
        for key, part in expected.parts.items()
        if isinstance(part.value, Tensor) and (key[0] != BUFFER or key[1] in saved)
    }
    return attrs.evolve(expected, parts=parts)


def _has_no_nan(seen: Observation) -> bool:
    return all(not output.isnan().any() for output in seen.tensors(OUTPUT).values())


@attrs.define
class Pair:
    """Both sides get the same calls in the same order, so their state evolves together."""

    trial: Trial
    side: str
    eager: nn.Module
    captured: Captured
    start: Snapshot
    last: Observation | None = None

    def _expected(self, call: FunctionInput, step: Step) -> Observation | None:
        """None if eager itself cannot take this step."""
        if self.captured.frozen:
            self.start.restore_attributes()
        before = Snapshot(self.eager)
        try:
            expected = self.trial.observe(
                self.eager, call, order=step.order, backward=self.captured.order > 0, keep_state=True
            )
            if step.draw == 0 or _has_no_nan(expected):
                return expected
        except CheckFailed:
            if step.draw == 0 and step.order < 2:
                raise
        before.restore()
        self.trial.note(f"not compared {step.circumstance}, where eager itself fails")
        return None

    def step(self, step: Step, call: FunctionInput | None = None) -> None:
        captured, trial = self.captured, self.trial
        if step.order > 1 and (captured.order < 2 or not trial.entry.supports_gradgrad):
            return
        call = call or trial.other_call(step.draw)
        expected = self._expected(call, step)
        if expected is None:
            return
        with within(step.circumstance), may_decline(self.side, only_if=self.last is None):
            self.last = trial.observe(
                captured.owner,
                call,
                order=step.order,
                backward=captured.order > 0,
                keep_state=True,
                run=captured.run,
                prefix=captured.prefix,
            )
            trial.compare(self.last, _comparable(expected, captured, self.eager), (self.side, "eager"))

    def steps(self, steps: Sequence[Step]) -> Pair:
        for step in steps:
            self.step(step)
        return self

    def replace(self, side: str, captured: Captured) -> Pair:
        """Goes on with another form of the capture, such as a reloaded one."""
        return attrs.evolve(self, side=side, captured=captured)


def pair_up(trial: Trial, side: str, capture: Capture) -> Pair:
    """A capture that raises, then or on its first call, has declined the module."""
    eager = trial.build()
    trial.observe(eager, backward=False)  # If this raises, no compiler is to blame.
    twin = clone_module(eager)
    with may_decline(side), torch.enable_grad(), preserving(twin):
        captured = capture(twin, trial.call)
    return Pair(trial, side, eager, captured, Snapshot(eager))
