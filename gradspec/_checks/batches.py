"""`batch_independence`: one row of a batch knows nothing of the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.registry import CPU
from gradspec._checks.registry import built_in, one_dtype
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, named_tensors
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._harness.batches import DRAWS, batch_axis, pooled
from gradspec._harness.builder import move
from gradspec._harness.observation import GRADIENT, OUTPUT, Key, Observation, Part
from gradspec._harness.trial import Trial
from gradspec._numerics.program import Variable

_ROWS_TRIED = 4


def _row_of(module: Callable[..., Any], axes: dict[Key, int], row: int) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves = trees.tensor_leaves(module(*args, **kwargs))
        rows = [
            (leaf.path, leaf.value.narrow(axes[(OUTPUT, *leaf.path)], row, 1))
            for leaf in leaves
            if (OUTPUT, *leaf.path) in axes
        ]
        return trees.from_paths(rows)

    return run


@built_in(dtypes=one_dtype)
def check_batch_independence(trial: Trial) -> None:
    module = trial.build(device=CPU)
    axis, output_axes = batch_axis(trial, module)
    if not output_axes:
        raise NotApplicable("no output has the batch axis")
    move(module, trial.device)
    pool, size = pooled(trial, axis), axis.size
    names = [str(Variable("input", name)) for name in named_tensors(module.forward, trial.call)]
    input_axes = {(GRADIENT, names[at]): places[0] for at, places in axis.places.items()}

    def row_seen(call: FunctionInput, row: int) -> Observation:
        def own_row(seen: Observation) -> Observation:
            parts = seen.of_kind(OUTPUT)
            for key, at in input_axes.items():
                if key in seen.parts:
                    label, gradient = seen.parts[key]
                    others = gradient.clone()
                    others.narrow(at, row, 1).zero_()
                    parts[key] = Part(label, gradient.narrow(at, row, 1))
                    if others.nan_to_num(0.0).abs().max() > 1e-5 * gradient.nan_to_num(0.0).abs().max() + 1e-12:
                        raise CheckFailed(f"row {row} of the output has a {label} in other rows")
            shaken = seen.shaken
            return attrs.evolve(seen, parts=parts, shaken=shaken and (lambda *how: own_row(shaken(*how))))

        return own_row(trial.observe(module, call, run=_row_of(module, output_axes, row)))

    # Several rows take their turn, since one that holds the batch's maximum would notice nothing.
    for own in reversed(range(_ROWS_TRIED)):
        row = 0 if own % 2 else 2
        first, second = (
            [(own + shift * (at != row) + at - row) % (DRAWS * size) for at in range(3)] for shift in (0, 4)
        )
        with within("when the other rows of the batch change"):
            expected = row_seen(axis.select(pool, first), row)
            state = trial.device.rng_state()
            actual = row_seen(axis.select(pool, second), row)
            if torch.equal(state, trial.device.rng_state()):
                trial.compare(actual, expected, ("then", "before"))
            else:
                trial.note("how much it draws depends on the values, so only gradients show the rows to be separate")
    with within("for a batch of one"):
        alone = axis.select(pool, [0])
        shapes = trial.observe(module, alone, order=0).of_kind(OUTPUT)
        for key, (label, wanted) in expected.of_kind(OUTPUT).items():
            got = shapes[key].value if key in shapes else None
            if not isinstance(got, Tensor) or got.shape != wanted.shape:
                found = tuple(got.shape) if isinstance(got, Tensor) else None
                raise CheckFailed(f"{label} has shape {found}, not {tuple(wanted.shape)} (a squeeze()?)")
        if not expected.drew:
            trial.compare(row_seen(alone, 0), expected, ("alone", "in a batch"))
