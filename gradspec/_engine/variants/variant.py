"""A variant is data that says how a step differs from the plain one. `first | second` has the changes of both."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.draws import Draw
from gradspec._core.calls import FunctionInput, invoke

Layout = Callable[[Tensor], Tensor]
Context = Callable[[], AbstractContextManager[Any]]
Run = Callable[[nn.Module, FunctionInput], Any]


@attrs.frozen(kw_only=True, eq=False)
class Variant:
    #: Goes in front of a failure, as in "with strided inputs".
    label: str = ""
    #: What a message calls its results.
    side: str = ""

    # The module
    #: Whether weights that start at or near one value are moved.
    moved: bool | None = None
    #: The module and the call are cast to this width.
    dtype: torch.dtype | None = None
    #: Each changes a new module in place.
    changes: tuple[Callable[[nn.Module], object], ...] = ()

    # The call
    call: FunctionInput | None = None
    input_layout: Layout | None = None
    #: Takes the module and the call, in place of calling the one with the other.
    run: Run = invoke

    # Backward
    #: The highest derivative. At 0, gradients are off; at None they are on, but backward does not run.
    order: int | None = 1
    #: Whether to call `backward()` as a training loop does, which fills `.grad`, runs its hooks and frees the graph.
    accumulates: bool = False
    cotangent_layout: Layout | None = None
    #: By the key of their output. The others are random.
    cotangents: Mapping[tuple[str, ...], Tensor] | None = None
    #: Applied to each gradient inside backward, and to the statistics that normalisations save.
    backward_noise: Layout | None = None

    # The surroundings
    contexts: tuple[Context, ...] = ()
    #: For the random draws and the cotangents.
    seed: int | None = None
    records_draws: bool | None = None
    #: Random draws to play back. One seed gives others in another dtype or layout, or on a device.
    draws: Sequence[Draw] | None = None

    # What is observed
    #: Gets the result and the call, and returns the result with zero wherever any value is right.
    masks_result: Callable[[Any, FunctionInput], Any] | None = None
    #: Gets the module and its parameters' gradients by name, and returns more tensors to observe.
    extras: Callable[[nn.Module, dict[str, Tensor]], Mapping[str, Tensor]] | None = None
    #: Whether a lazy device leaves the results uncomputed.
    stays_pending: bool = False

    @property
    def alters_module(self) -> bool:
        return self.moved is not None or self.dtype is not None or bool(self.changes)

    def __or__(self, other: Variant) -> Variant:
        given = {name: value for name, default in _DEFAULTS if (value := getattr(other, name)) != default}
        given |= {"changes": self.changes + other.changes, "contexts": self.contexts + other.contexts}
        return attrs.evolve(self, **given)


_DEFAULTS = [(field.name, field.default) for field in attrs.fields(Variant)]

PLAIN = Variant()
NO_GRAD = Variant(order=0)
FORWARD_ONLY = Variant(order=None)
RECORDING = Variant(records_draws=True)
INITIAL_WEIGHTS = Variant(moved=False)
MOVED_WEIGHTS = Variant(moved=True)
IN_FLOAT64 = Variant(dtype=torch.float64)
EVAL_MODE = Variant(changes=(operator.methodcaller("eval"),))


def combined(*variants: Variant) -> Variant:
    return functools.reduce(operator.or_, variants)


def under(*contexts: Context) -> Variant:
    """Forward and backward run inside them."""
    return Variant(contexts=contexts)


def forward_under(context: Context) -> Variant:
    """Forward alone runs inside it."""

    def run(module: nn.Module, call: FunctionInput) -> Any:
        with context():
            return invoke(module, call)

    return Variant(run=run)


def changing(change: Callable[[nn.Module], object]) -> Variant:
    return Variant(changes=(change,))
