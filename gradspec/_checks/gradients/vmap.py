"""`vmap`: batched calls and batched gradients against a loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.autograd import RejectDataAssignment
from gradspec._backends.draws import math_attention
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.lifting import prove_transform
from gradspec._checks.registry import register_check
from gradspec._checks.shared.torch_bugs import VMAP_BUGS, run_naming_torch_bugs
from gradspec._core.errors import Unsupported, within
from gradspec._core.refusals import may_decline
from gradspec._core.rng import generator, noise_like
from gradspec._core.tolerances import largest_scale, other_algorithm, scale_of
from gradspec._engine import Fixed, ModuleFunction, Trial
from gradspec._engine.observation import GRADIENT, OUTPUT, observed
from gradspec._engine.variants.values import blend

# Each row costs a pass of the loop, so the batch is small.
_BATCH = 3
_SIDES = ("vmap", "a loop")
Row = Sequence[Tensor | None]


def _require_rows(trial: Trial, labels: Sequence[str], batched: Row, rows: Sequence[Row], kind: str) -> None:
    """Compares each batched result with the stacked results of a loop. A missing gradient counts as zero."""
    largest_result = largest_scale(tensor for row in rows for tensor in row)
    for label, got, column in zip(labels, batched, zip(*rows, strict=True), strict=True):
        given = [tensor for tensor in column if tensor is not None]
        if len(given) == len(column):
            wanted = torch.stack(given)
        elif got is not None:
            wanted = torch.zeros_like(got)
        else:
            continue
        got = torch.zeros_like(wanted) if got is None else got
        allowed = Fixed(
            lambda expected: other_algorithm(scale_of(expected), expected.dtype, largest_result), trial.case.tolerance
        )
        trial.judge(observed(label, got, kind), observed(label, wanted, kind), allowed, _SIDES, exact_dtype=False)


class _Batch:
    """Three points, which differ in the `mapped` variables."""

    def __init__(self, trial: Trial, function: ModuleFunction, mapped: Collection[int], outputs: list[Tensor]) -> None:
        self.trial = trial
        self.function = function
        self.mapped = mapped
        #: The first point is the sample, and these are its outputs.
        self._first_outputs = outputs
        #: Its gradients under the first cotangent, which two loops need.
        self._first_gradients: Row | None = None
        self.gradient_labels = [f"the gradient of {variable}" for variable in function.variables]

    def _point(self, row: int) -> list[Tensor]:
        return [
            blend(value, row) if variable in self.mapped else value
            for variable, value in enumerate(self.function.values)
        ]

    def _vmapped(self, function: Callable[..., Any], axis: int = 0) -> Any:
        """Calls the function under vmap, with the three points stacked along this axis."""
        result = self._vmapped_within(RejectDataAssignment(), function, axis)
        # Any function mode turns off the fast path that torch's attention layers take under vmap in eval mode.
        layers = self.trial.module.modules()
        if any(isinstance(layer, torch.nn.MultiheadAttention) and not layer.training for layer in layers):
            return self._vmapped_within(contextlib.nullcontext(), function, axis)
        return result

    def _vmapped_within(self, context: AbstractContextManager[Any], function: Callable[..., Any], axis: int) -> Any:
        stacked = []
        for variable, value in enumerate(self.function.values):
            if variable in self.mapped:
                value = torch.stack([blend(value, row) for row in range(_BATCH)], axis)
            elif not self.function.shares_parameters:  # Forward writes to it, and later calls must not notice.
                value = value.clone()
            stacked.append(value)
        axes = tuple(axis if variable in self.mapped else None for variable in range(len(stacked)))
        self.function.restart()
        with self.function.surroundings(), context:
            return torch.vmap(function, axes)(*map(self.function.send, stacked))

    @functools.cached_property
    def _outputs(self) -> list[list[Tensor]]:
        return [self._first_outputs, *(self.function.evaluate(self._point(row)) for row in range(1, _BATCH))]

    def _cotangents(self, row: int) -> list[Tensor]:
        source = generator(self.trial.seed, "vmap", row)
        return [noise_like(output, source).mul_(output.isfinite()) for output in self._first_outputs]

    def require_batched_call(self, axis: int = 0) -> None:
        """Compares forward under vmap with a loop."""
        rows = self._outputs
        _require_rows(
            self.trial, self.function.output_names, self._vmapped(self.function.functional, axis), rows, OUTPUT
        )

    def require_batched_cotangents(self) -> None:
        """Compares one backward with `is_grads_batched=True` with a loop over the cotangents."""
        cotangents = [self._cotangents(row) for row in range(_BATCH)]
        forward = self.function.forward(self.function.values)
        rows = [forward.pull(row_cotangents) for row_cotangents in cotangents]
        self._first_gradients = rows[0]
        results = forward.fresh_results()
        live = [output for output, result in enumerate(results) if result.requires_grad]
        if not live:
            return
        columns = [self.function.send(torch.stack([row[output] for row in cotangents])) for output in live]
        roots = [results[output] for output in live]
        found = torch.autograd.grad(roots, forward.leaves, columns, allow_unused=True, is_grads_batched=True)
        _require_rows(self.trial, self.gradient_labels, found, rows, GRADIENT)

    def require_per_sample_gradients(self) -> None:
        """Compares vmap over `torch.func.vjp` with a loop of backward passes."""
        cotangents = self._cotangents(0)

        def gradients(*tensors: Tensor) -> Any:
            pull = torch.func.vjp(self.function.functional, *tensors)[1]
            return pull(tuple(map(self.function.send, cotangents)))

        batched = self._vmapped(gradients)
        rows = [] if self._first_gradients is None else [self._first_gradients]
        rows += [self.function.forward(self._point(row)).pull(cotangents) for row in range(len(rows), _BATCH)]
        _require_rows(self.trial, self.gradient_labels, batched, rows, GRADIENT)


def _other_batches(batch: _Batch, outputs: list[Tensor]) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields further ways to batch the call, each with its name.

    A vmap rule may assume that the batch axis comes first, or that every input has it, or that no weight has.
    """
    function = batch.function
    inputs = range(len(function.inputs))
    weights = range(len(inputs), len(function.values))
    yield "a batch along the last axis", functools.partial(batch.require_batched_call, axis=-1)
    if len(inputs) > 1:
        for variable in inputs:
            alone = _Batch(batch.trial, function, [variable], outputs)
            yield f"a batch of {function.variables[variable]} alone", alone.require_batched_call
    if inputs and weights:
        yield "stacked weights", _Batch(batch.trial, function, weights, outputs).require_batched_call


def _refusal_of(name: str, part: Callable[[], None]) -> Unsupported | None:
    """Runs one comparison. Returns the reason if vmap does not support it, and raises if it fails."""
    try:
        with may_decline(f"for {name}, vmap"), within(f"for {name}"), math_attention():
            part()
    except Unsupported as refusal:
        return refusal
    return None


def _require_batches(trial: Trial, function: ModuleFunction, outputs: list[Tensor]) -> None:
    """Runs all comparisons. If one is not supported, the others may still find a bug, so it is raised last."""
    batch = _Batch(trial, function, range(len(function.inputs) or len(function.values)), outputs)
    parts: dict[str, Callable[[], None]] = {"a batched call": batch.require_batched_call}
    if trial.entry.differentiable:
        parts["batched cotangents"] = batch.require_batched_cotangents
        parts["per-sample gradients"] = batch.require_per_sample_gradients
    refusals = [_refusal_of(name, part) for name, part in parts.items()]
    if refusals[0] is None:  # The other ways to batch it are tried only if the usual one is supported.
        for name, other in _other_batches(batch, outputs):
            if refusal := _refusal_of(name, other):
                trial.waive("vmap_axis_rejected", str(refusal))
    for refusal in filter(None, refusals):
        raise refusal


@register_check(
    "vmap",
    group="gradients",
    devices="eager",
    dtypes="widest_of_each_kind",
    weights="moved",
    claim="supports_vmap",
    locate=declared.leaves_submodules_checkable,
)
def check_vmap(trial: Trial) -> None:
    """Batched calls, batched cotangents and per-sample gradients equal a loop.

    Calls are also batched along the last axis, in each input alone, and in the weights.
    `torch.vmap` declines random and stateful modules, which makes them `unsupported`.

    Catches: a `vmap` rule that forgets that the batch axis shifts the others.

    Message:

        for a batched call: output differs: worst at [2, 1, 1], vmap 3.264, a loop 0.2312

    Fix: Correct the rule, or set `supports_vmap=False`.
    """
    run_naming_torch_bugs(trial, functools.partial(prove_transform, prove=_require_batches), VMAP_BUGS)
