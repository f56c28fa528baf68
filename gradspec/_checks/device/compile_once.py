"""`compile_once`: on a lazy device, new values must not mean a new graph."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
from torch import nn

from gradspec._backends.operator_trace import TracedOperator, TraceOperators
from gradspec._checks.registry import register_check
from gradspec._checks.shared.on_device import Salt
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, listed, must_work, within
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT
from gradspec._engine.variants.variant import Variant
from gradspec._modules.attributes import plain_tensors, plain_values

_STEPS = 10
# The first steps differ anyway: gradients and caches appear, and constants turn into device data.
_WARM_UP = 3
# XLA compiles again when a scalar happens to be 0, 1 or equal to another. A counter passes those values early.
_MOST_COINCIDENCES = 2
_NAMES_AND_PLACES = re.compile(r"%\d+( = )?|, location=\S+")
_SCALAR = re.compile(r"\[\] (prim::Constant|xla::device_data)")


@attrs.frozen
class _TrainingStep:
    """What one step left behind, for comparison with the next."""

    #: The device's count so far, and likewise for `fallbacks`.
    compilations: int
    graph: list[str]
    attributes: dict[str, Any]
    fallbacks: dict[str, int]
    #: The shapes of the module's buffers and plain tensors after the step.
    shapes: dict[str, tuple[int, ...]]

    def is_like(self, other: _TrainingStep) -> bool:
        """Whether the two are known to differ in their scalars at most."""
        return bool(self.graph) and self.operations == other.operations and self.shapes == other.shapes

    @property
    def operations(self) -> list[str]:
        """The graph without its scalars, since XLA makes constants of 0 and 1 and merges equal ones."""
        return [line for line in self.graph if not _SCALAR.search(line)]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A step computes every live tensor, so the moment at which a cycle is freed would change the graph."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _training_step(trial: Trial, module: nn.Module, call: FunctionInput, salt: Salt) -> _TrainingStep:
    """Run forward and backward, and record the pending graph before the device runs it."""
    device = trial.device
    salted = Variant(input_layout=lambda tensor: salt.added(tensor).clone(), accumulates=True, stays_pending=True)
    seen = trial.varied(salted).observe(module, call, keep_state=True)
    state = dict(module.named_buffers()) | plain_tensors(module)
    with must_work("backward"):
        graph = device.graph_text([*seen.tensors(OUTPUT, GRADIENT).values(), *state.values()])
        device.sync()
    lines = [_NAMES_AND_PLACES.sub("", line).strip() for line in graph.splitlines()]
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    return _TrainingStep(device.compile_count() or 0, lines, plain_values(module), dict(device.fallbacks()), shapes)


def _causes(before: _TrainingStep, after: _TrainingStep) -> Iterator[str]:
    """Yield the likely reasons why the later step needed a new graph."""
    if grown := [name for name, shape in after.shapes.items() if before.shapes.get(name) != shape]:
        yield f"tensors of the module that change their shape with each call: {listed(grown)}"
    if changed := [name for name, value in after.attributes.items() if before.attributes.get(name, value) != value]:
        yield f"Python attributes that change with each call: {listed(changed)}"
    if read := [name for name, count in after.fallbacks.items() if count > before.fallbacks.get(name, 0)]:
        yield f"values go to the CPU in mid-step, and may decide a shape or a branch: {listed(read)}"


def _shapes(step: TracedOperator) -> object:
    return step.operator, step.result_shapes


def _shapes_text(step: TracedOperator) -> str:
    return ", ".join(str(list(shape)) for shape in step.result_shapes)


def _name_changing_operator(trial: Trial, calls: list[FunctionInput], failure: CheckFailed) -> None:
    """Add the first operator that differs between the last two steps to the failure.

    A difference in kind or shape is preferred to one in a number that the operator is given.
    """
    module = trial.on_cpu.build()
    traces = [TraceOperators() for _ in calls]
    with contextlib.suppress(CheckFailed):
        for trace, call in zip(traces, calls, strict=True):
            trial.on_cpu.under(lambda trace=trace: trace).observe(module, call, keep_state=True)  # type: ignore[misc]
    pairs = list(zip(traces[-2].steps, traces[-1].steps, strict=False))
    for aspect in (_shapes, str):
        for before, after in pairs:
            if aspect(before) != aspect(after):
                change = f"was {before}"
                if str(after) == str(before):
                    change = f"gives {_shapes_text(after)}, and a step earlier {_shapes_text(before)}"
                failure.locate(operator=f"{after}, which {change}", source=after.line or before.line)
                return


@register_check("compile_once", group="device", devices="lazy", dtypes="one", weights="moved", locate=True, slow=True)
def check_compile_once(trial: Trial) -> None:
    """On a lazy device, ten training steps with new values compile nothing after the third.

    Two more compilations of the same operations on the same shapes are excused, since XLA specialises on scalars that
    are 0, 1 or equal.

    Catches: a shape that depends on a counter in a Python attribute.

    Message:

        step 4 of 10 compiles a new graph, after 3 steps of warm-up
        Python attributes that change with each call: length

    Fix: Keep shapes fixed, and counters in buffers. The message names the line.
    """
    device = trial.device
    if device.compile_count() is None:
        raise Unsupported(f"{device.name} does not count its compilations")
    module = trial.build()
    salt = Salt(trial.case.place)
    calls = [trial.other_call(draw) for draw in range(_STEPS)]
    device.sync()
    compilations_before = device.compile_count()
    steps: list[_TrainingStep] = []
    coincidences = 0
    with _without_garbage_collection():
        for count, call in enumerate(calls, start=1):
            with within(f"in step {count}"):
                steps.append(_training_step(trial, module, call, salt))
            if count <= _WARM_UP or steps[-1].compilations == steps[-2].compilations:
                continue
            coincidences += 1
            if coincidences > _MOST_COINCIDENCES or not steps[-1].is_like(steps[-2]):
                headline = f"step {count} of {_STEPS} compiles a new graph, after {_WARM_UP} steps of warm-up"
                failure = CheckFailed(headline, *_causes(*steps[-2:]), kind=Kind.RECOMPILATION)
                _name_changing_operator(trial, calls[:count], failure)
                raise failure
    if coincidences:
        reason = "the same operations were compiled again when a scalar happened to be 0, 1 or equal to another"
        trial.waive("specialised_scalar", reason)
    if steps[-1].compilations == compilations_before:
        raise NotApplicable("nothing was compiled")
    trial.proved()
