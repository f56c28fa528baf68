"""The one procedure behind every compiler's check: a captured module and the eager one, side by side."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends.draws import OtherDraws, Record, Replay
from gradspec._checks.jit.compiled_branch import require_working_branch
from gradspec._checks.registry import register_check
from gradspec._core.calls import FunctionInput, sent_to
from gradspec._core.errors import CheckFailed, Exceptions, Inconclusive, Unsupported, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import ANY_EXCEPTION, may_decline
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, OUTPUT, Observation, has_nan
from gradspec._engine.variants.variant import EVAL_MODE
from gradspec._modules.saved_state import SavedState, preserving

register_compiler_check = functools.partial(
    register_check, group="jit", devices="eager", dtypes="one_of_each_kind", weights="moved", locate=True, slow=True
)


@attrs.frozen(kw_only=True)
class Captured:
    """What runs in a module's place. `owner` holds the parameters and buffers that `run` uses."""

    run: Callable[..., Any]
    owner: nn.Module
    #: The highest derivative that it has.
    order: int = 1
    #: Whether Python state stays as it was at capture, and only the tensors of the result come back.
    frozen: bool = False
    #: Whether it has no state to compare, as an inference runtime has not.
    outputs_only: bool = False


Capture = Callable[[nn.Module, FunctionInput], Captured]


class Step(NamedTuple):
    """`draw` 0 is the sample itself, and others are new values."""

    circumstance: str
    draw: int = 0
    order: int = 1


FIRST_CALL = Step("")
# TorchScript profiles the first call, and optimises from the second or third.
SECOND_CALL = Step("on the second call")
THIRD_CALL = Step("on the third call")
NEW_VALUES = Step("on new input values", draw=1)
SECOND_DERIVATIVES = Step("at second order", order=2)
WITHOUT_GRADIENTS = Step("without gradients", draw=1, order=0)
USUAL_STEPS = (FIRST_CALL, SECOND_CALL, NEW_VALUES, WITHOUT_GRADIENTS)


@contextlib.contextmanager
def _compiler_may_decline(trial: Trial, side: str, refusals: Exceptions) -> Iterator[None]:
    """An exception of these types means "not supported", unless a bug in the module's own branch has caused it."""
    try:
        with may_decline(side, refusals):
            yield
    except Unsupported:
        require_working_branch(trial, side)
        raise


def _numeric(seen: Observation) -> Observation:
    """Returns the observation with only its tensors and arrays."""
    return seen.where(lambda key: isinstance(seen.parts[key].value, (Tensor, np.ndarray)))


@attrs.define
class SideBySide:
    """Both sides get the same calls in the same order, so their state evolves together."""

    trial: Trial
    side: str
    eager: nn.Module
    captured: Captured
    start: SavedState
    #: The exceptions with which the first call declines the module.
    refusals: Exceptions
    last: Observation | None = None

    def _order(self, step: Step) -> int | None:
        return None if step.order and not self.captured.order else step.order

    def _expected(self, call: FunctionInput, step: Step, before: SavedState) -> Observation | None:
        """Takes the step in eager mode. Returns None if eager itself cannot take it."""
        try:
            expected = self.trial.observe(self.eager, call, order=self._order(step), keep_state=True)
            if step.draw == 0 or not has_nan(expected):
                return expected
        except CheckFailed:
            if step.draw == 0 and step.order < 2:
                raise
        before.restore()
        self.trial.waive("eager_fails", f"not compared {step.circumstance}, where eager itself fails")
        return None

    def _comparable(self, expected: Observation) -> Observation:
        """Returns those of eager's results that this kind of capture can have."""
        if self.captured.outputs_only:
            return _numeric(expected.only(OUTPUT))
        if not self.captured.frozen:
            return expected
        saved = self.eager.state_dict().keys()
        return expected.where(
            lambda key: isinstance(expected.parts[key].value, Tensor) and (key[0] != BUFFER or key[1] in saved)
        )

    def _compare(self, actual: Observation, eager: Observation) -> None:
        """Compares the capture's results with eager's."""
        expected = self._comparable(eager)
        # A trace makes a tensor of a size that the result holds as a number.
        left_out = eager.parts.keys() - expected.parts.keys()
        self.trial.compare(actual.where(lambda key: key not in left_out), expected, (self.side, "eager"))

    def step(self, step: Step, call: FunctionInput | None = None) -> None:
        """Takes one step on both sides, and compares them."""
        if step.order > 1 and (self.captured.order < 2 or not self.trial.entry.supports_gradgrad):
            return
        call = call or self.trial.other_call(step.draw)
        if self.captured.frozen:
            self.start.restore_attributes()
        before = SavedState(self.eager)
        expected = self._expected(call, step, before)
        if expected is None:
            return
        states = (before, SavedState(self.captured.owner)) if expected.drew else ()
        refusals = self.refusals if self.last is None else ()
        with _compiler_may_decline(self.trial, self.side, refusals), within(step.circumstance):
            self.last = self._actual(self.trial, call, step)
            try:
                self._compare(self.last, expected)
            except CheckFailed as failure:
                if not states or failure.kind is Kind.WRONG_STRUCTURE:
                    raise
                self._compare_under_its_draws(call, step, states, failure)

    def _actual(self, trial: Trial, call: FunctionInput, step: Step, seed: int | None = None) -> Observation:
        owner = self.captured.owner
        seen = trial.observe(owner, call, run=self.captured.run, order=self._order(step), keep_state=True, seed=seed)
        return _numeric(seen) if self.captured.outputs_only else seen

    def _compare_under_its_draws(
        self, call: FunctionInput, step: Step, states: Sequence[SavedState], failure: CheckFailed
    ) -> None:
        """Compares again with the capture's random numbers replayed in eager mode.

        A capture may draw them in another order. They are replayed wherever size and distribution are the same.
        """
        assert self.last is not None
        for state in states:
            state.restore()
        reseeded = self._actual(self.trial, call, step, seed=self.trial.seed + 1)
        for state in states:
            state.restore()
        record = Record()
        actual = self._actual(self.trial.under(lambda: record), call, step)
        replaying = self.trial.under(lambda: Replay(record.tape, loosely=False))
        try:
            expected = replaying.observe(self.eager, call, order=self._order(step), keep_state=True)
        except OtherDraws:
            if all(map(same_values, reseeded.outputs.values(), actual.outputs.values())):
                failure.details.append(f"eager is random here, and {self.side} is not")
                raise failure from None
            raise Inconclusive(f"{self.side} draws random numbers in its own way; test eval mode too") from None
        self._compare(actual, expected)
        reason = f"{self.side} makes other random draws than eager; compared under its draws"
        self.trial.waive("other_random_numbers", reason)

    def steps(self, *steps: Step) -> SideBySide:
        for step in steps:
            self.step(step)
        return self

    def replace(self, captured: Captured) -> SideBySide:
        """Goes on with another form of the capture, such as a reloaded one."""
        return attrs.evolve(self, captured=captured)


def side_by_side(
    trial: Trial, side: str, capture: Capture, refusals: Exceptions = ANY_EXCEPTION, in_eval_mode: bool = False
) -> SideBySide:
    """Captures a copy of the module, and returns it paired with an eager one.

    If the capture raises one of `refusals`, now or on its first call, the case is unsupported.
    """
    trial = trial.varied(EVAL_MODE) if in_eval_mode else trial
    eager = trial.build()
    trial.observe(eager, order=None)  # If this raises, the failure is no compiler's.
    copied = trial.build()
    with (
        _compiler_may_decline(trial, side, refusals),
        torch.set_grad_enabled(trial.entry.differentiable),
        preserving(copied) as state,
    ):
        state.keep_later_hooks()  # A compiler may work through hooks of its own.
        captured = capture(copied, sent_to(trial.case.place, trial.call))
    return SideBySide(trial, side, eager, captured, SavedState(eager), refusals)
