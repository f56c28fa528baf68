"""A variant is data that says how a step differs from the plain one. `first | second` has the changes of both."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.draws import Draw
from gradspec._core.calls import FunctionInput, invoke

Layout = Callable[[Tensor], Tensor]
Context = Callable[[], AbstractContextManager[Any]]
Run = Callable[[nn.Module, FunctionInput], Any]
#: None is an order of its own, so "not given" needs another value.
Order = int | None | Literal["unset"]


@attrs.frozen(kw_only=True, eq=False)
class Variant:
    """How a step differs from the plain one. A field that is left at its default changes nothing."""

    #: Goes in front of a failure, as in "with strided inputs".
    label: str = ""
    #: What a message calls its results.
    side: str = ""

    # The module
    #: Whether weights that start at or near one value are perturbed.
    moved: bool | None = None
    #: The module and the call are cast to this width.
    dtype: torch.dtype | None = None
    #: Each function changes a newly built module in place.
    changes: tuple[Callable[[nn.Module], object], ...] = ()

    # The call
    call: FunctionInput | None = None
    #: Whether `call` is on the device already, and is used without a copy. A copy would read a dynamic size.
    is_call_ready: bool = False
    input_layout: Layout | None = None
    #: Takes the module and the call, and runs instead of `module(*args, **kwargs)`.
    run: Run = invoke

    # Backward
    #: Given as `order=`. See the property of that name.
    _order: Order = "unset"
    #: Whether to call `backward()` as a training loop does, which fills `.grad`, runs its hooks and frees the graph.
    accumulates: bool = False
    cotangent_layout: Layout | None = None
    #: Cotangents by the key of their output. The other outputs get random ones.
    cotangents: Mapping[tuple[str, ...], Tensor] | None = None
    #: Gets the key of an output, and returns its cotangent on the device. It is for outputs whose size is dynamic.
    make_cotangent: Callable[[tuple[str, ...]], Tensor] | None = None
    #: Applied to each gradient inside backward, and to the statistics that normalisations save.
    backward_noise: Layout | None = None

    # The surroundings
    contexts: tuple[Context, ...] = ()
    #: Seeds the module's random numbers and the cotangents.
    seed: int | None = None
    records_draws: bool | None = None
    #: Random numbers to play back. The same seed gives other numbers in another dtype or layout, or on a device.
    draws: Sequence[Draw] | None = None

    #: Whether the call or the weights are our own invention, and may be invalid. That must then raise an ordinary
    #: exception, and not trigger an assert on the device.
    is_probe: bool = False

    # What is observed
    #: Gets the result and the call, and returns the result with zero wherever any value is right.
    masks_result: Callable[[Any, FunctionInput], Any] | None = None
    #: Gets the module and its parameters' gradients by name, and returns more tensors to observe.
    extras: Callable[[nn.Module, dict[str, Tensor]], Mapping[str, Tensor]] | None = None
    #: Whether a lazy device leaves the results uncomputed.
    stays_pending: bool = False

    @property
    def order(self) -> int | None:
        """The highest derivative, 1 by default. At 0 gradients are off. At None they are on, without a backward."""
        return 1 if self._order == "unset" else self._order

    @property
    def alters_module(self) -> bool:
        """Whether the variant needs a module of its own."""
        return self.moved is not None or self.dtype is not None or bool(self.changes)

    def __or__(self, other: Variant) -> Variant:
        """Combines two variants. `changes` and `contexts` add up, and in any other field that both set `other` wins."""
        if other is PLAIN:
            return self
        if self is PLAIN:
            return other
        arguments = {}
        for name, keyword, default in _FIELDS:
            value = getattr(other, name)
            arguments[keyword] = getattr(self, name) if value == default else value
        arguments["changes"] = self.changes + other.changes
        arguments["contexts"] = self.contexts + other.contexts
        return Variant(**arguments)


_FIELDS = [(field.name, field.name.removeprefix("_"), field.default) for field in attrs.fields(Variant)]

PLAIN = Variant()
NO_GRAD = Variant(order=0)
FORWARD_ONLY = Variant(order=None)
PROBING = Variant(is_probe=True)
RECORDING = Variant(records_draws=True)
INITIAL_WEIGHTS = Variant(moved=False)
MOVED_WEIGHTS = Variant(moved=True)
IN_FLOAT64 = Variant(dtype=torch.float64)
EVAL_MODE = Variant(changes=(operator.methodcaller("eval"),))


def combined(*variants: Variant) -> Variant:
    """Returns the variant with the changes of all. Later ones win."""
    return functools.reduce(operator.or_, variants)


def under(*contexts: Context) -> Variant:
    """Returns a variant in which forward and backward run inside these contexts."""
    return Variant(contexts=contexts)


def forward_under(context: Context) -> Variant:
    """Returns a variant in which forward, but not backward, runs inside this context."""

    def run(module: nn.Module, call: FunctionInput) -> Any:
        with context():
            return invoke(module, call)

    return Variant(run=run)


def changing(change: Callable[[nn.Module], object]) -> Variant:
    """Returns a variant that applies `change` to each newly built module."""
    return Variant(changes=(change,))
