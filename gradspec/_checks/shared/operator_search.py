"""Finds the first operator that a compiler or a device gets wrong, given the right inputs."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import attrs
from torch import nn

from gradspec._backends.draws import math_attention
from gradspec._backends.operator_trace import Program, TracedOperator, TraceOperators, program_of
from gradspec._backends.registry import CPU
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, listed
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._core.tensors import copy_tensor
from gradspec._engine import Trial
from gradspec._engine.locate import fails, trial_of
from gradspec._engine.observation import OUTPUT, Key, Observation, gradient_key
from gradspec._engine.variants.variant import EVAL_MODE, FORWARD_ONLY, PLAIN, under

# Each is a compilation.
_MOST_PROGRAMS = 60
_OPERATORS_AT_ONCE = 64
_MOST_NAMED = 6
#: Observes a module of operators on a call, to the given order, as the backend runs it.
Runner = Callable[[Trial, nn.Module, int], Observation]


class _OutOfTries(Exception):
    pass


class _Search:
    """Replays a step's operators on a backend, alone and in runs, to find the first that is wrong."""

    def __init__(self, trial: Trial, backend: Runner, has_gradients: bool) -> None:
        self.trial = trial
        self.backend = backend
        self.programs = 0
        reference = trial.on_cpu if trial.device is CPU else trial.on_cpu.under(math_attention)
        trace = TraceOperators()
        seen = reference.step(under(lambda: trace), PLAIN if has_gradients else EVAL_MODE | FORWARD_ONLY)
        self.traced = trace.steps
        self.steps = [step for step in trace.steps if step.is_replayable]
        # Results that nothing uses, such as a kernel's scratch space, are each backend's own business.
        self.final = set(map(id, seen.raw_outputs()))
        self.final |= {tensor_id for step in trace.steps if step.is_backward for tensor_id in step.given}
        self.used = self.final | {tensor_id for step in trace.steps for tensor_id in step.taken}

    def wrong_in(self, program: Program, order: int = 0) -> list[TracedOperator]:
        """Returns the operators whose results differ, or at order 1 whose inputs' gradients do."""
        self.programs += 1
        if self.programs > _MOST_PROGRAMS:
            raise _OutOfTries
        inputs = [
            copy_tensor(tensor).cpu().requires_grad_(bool(order) and is_inexact(tensor.dtype))
            for tensor in program.inputs
        ]
        part = trial_of(self.trial, program.module, FunctionInput(*inputs))
        part = Trial.of(attrs.evolve(part.with_call(FunctionInput(*inputs)).case, dtype=self.trial.dtype))
        with may_decline("eager"):  # What cannot be replayed says nothing about the backend.
            expected = part.on_cpu.observe(program.module, order=order)
        actual = self.backend(part, program.module, order)
        owners: dict[Key, TracedOperator] = {
            (OUTPUT, str(index)): step for index, step in enumerate(program.output_owners)
        }
        if order:
            owners = {gradient_key("input", f"x{index}"): step for index, step in enumerate(program.input_owners)}
        return [
            step for key, step in owners.items() if key in expected.parts and self._differs(part, actual, expected, key)
        ]

    def _differs(self, part: Trial, actual: Observation, expected: Observation, key: Key) -> bool:
        """Whether one result differs by more than rounding."""
        wanted = expected.parts[key].value
        if not is_inexact(wanted.dtype) and any(is_inexact(output.dtype) for output in expected.outputs.values()):
            return False  # Indices that go with a value may have another meaning there.
        actual = actual.where(lambda other: other == key)
        expected = expected.where(lambda other: other == key)
        return fails(part, lambda part: part.compare(actual, expected))

    def first_alone(self, steps: list[TracedOperator], order: int, counts_exceptions: bool) -> TracedOperator | None:
        """Returns the first operator that is wrong by itself, given the right inputs."""
        for start in range(0, len(steps), _OPERATORS_AT_ONCE):
            if found := self._first_among(steps[start : start + _OPERATORS_AT_ONCE], order, counts_exceptions):
                return found
        return None

    def _first_among(self, steps: list[TracedOperator], order: int, counts_exceptions: bool) -> TracedOperator | None:
        """Tries these operators in one program, and halves them if that raises."""
        try:
            return next(iter(self.wrong_in(program_of(steps, self.used, is_chained=False), order)), None)
        except (CheckFailed, NoVerdict) as error:
            if len(steps) == 1:
                return steps[0] if counts_exceptions and isinstance(error, CheckFailed) else None
        half = len(steps) // 2
        return self._first_among(steps[:half], order, counts_exceptions) or self._first_among(
            steps[half:], order, counts_exceptions
        )

    def chain(self, start: int, stop: int) -> Program:
        """Returns a program of consecutive operators.

        It gives only the results that are used outside, since any other would keep a compiler from fusing.
        """
        steps = self.steps[start:stop]
        inside = {tensor_id for step in steps for tensor_id in step.taken}
        outside = {tensor_id for step in self.traced if step not in steps for tensor_id in step.taken}
        return program_of(steps, outside | (self.final - inside), is_chained=True)

    def _shows(self, failure: CheckFailed, start: int, stop: int) -> bool:
        """Whether these operators fail as the module did: by their results, or with an exception of the same type."""
        has_raised = failure.kind is Kind.EXCEPTION
        try:
            return bool(self.wrong_in(self.chain(start, stop))) and not has_raised
        except NoVerdict:
            return False
        except CheckFailed as error:
            return has_raised and error.__cause__ is not None and type(error.__cause__) is type(failure.__cause__)

    def smallest_run(self, failure: CheckFailed) -> tuple[int, int] | None:
        """Returns the start and the end of the shortest run of operators that shows the failure."""
        shows = functools.partial(self._shows, failure)
        count = len(self.steps)
        if not shows(0, count):
            return None
        stop = bisect.bisect_left(range(count), True, key=lambda stop: stop > 0 and shows(0, stop))
        start = bisect.bisect_left(range(stop), True, key=lambda start: not shows(start, stop)) - 1
        return max(start, 0), stop

    def run(self, failure: CheckFailed, has_gradients: bool) -> None:
        """Adds to the failure the wrong operator, the wrong derivative, or the operators that are wrong together."""
        if step := self.first_alone(self.steps, 0, failure.kind is Kind.EXCEPTION):
            failure.locate(operator=str(step), source=step.line or failure.place.source)
            failure.witness = Witness(program_of([step], self.used, is_chained=False), 0)
            return
        forward = [step for step in self.steps if not step.is_backward]
        if has_gradients and failure.kind is Kind.WRONG_GRADIENT and (step := self.first_alone(forward, 1, False)):
            failure.locate(operator=f"the derivative of {step}", source=step.line)
            failure.witness = Witness(program_of([step], self.used, is_chained=False), 1)
        elif span := self.smallest_run(failure):
            steps = self.steps[slice(*span)]
            lines = [step.line for step in steps if step.line]
            failure.locate(operator=f"only together: {listed(steps, _MOST_NAMED)}", source=lines[0] if lines else "")
            failure.witness = Witness(self.chain(*span), 0)


class Witness(NamedTuple):
    """Operators that show a bug on their own, at this order."""

    program: Program
    order: int


def name_operator(backend: Runner, trial: Trial, failure: CheckFailed, has_gradients: bool = True) -> None:
    """Searches for the operator that the backend gets wrong, and adds it to the failure."""
    if failure.kind not in (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT, Kind.EXCEPTION):
        return
    try:
        _Search(trial, backend, has_gradients).run(failure, has_gradients)
    except _OutOfTries:
        failure.details.append(f"the search for the faulty operator ended after {_MOST_PROGRAMS} tries")
