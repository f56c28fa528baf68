"""Finds the first submodule whose inputs agree between two runs, and whose outputs do not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.errors import CheckFailed
from gradspec._core.tensors import is_plain
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import observed
from gradspec._engine.variants.variant import Run, Variant

#: Takes a tensor of the one run and its counterparts in the other. Gives the parts that must agree, if it can tell.
Align = Callable[[Tensor, list[Tensor]], tuple[Tensor, Tensor] | None]


class _Use(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


def _copies(tree: Any) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in trees.tensors(tree) if is_plain(tensor)]


def _uses(trial: Trial, run: Run) -> dict[str, list[_Use]]:
    """Returns the inputs and outputs of each call of each submodule, in the order in which they first return."""
    module = trial.build()
    uses: dict[str, list[_Use]] = {}
    entered: list[list[Tensor]] = []

    def enter(_layer: nn.Module, args: Any, kwargs: Any) -> None:
        # An object, such as a cache, is no input that both runs share.
        entered.append(_copies([arg for arg in (*args, *kwargs.values()) if isinstance(arg, (Tensor, tuple, list))]))

    def leave(name: str, _layer: nn.Module, _args: Any, result: Any) -> None:
        uses.setdefault(name, []).append(_Use(entered.pop(), _copies(result)))

    with contextlib.ExitStack() as stack:
        for name, layer in module.named_modules():
            if name:
                stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(functools.partial(leave, name)))
        trial.varied(Variant(run=run)).observe(module, order=0)
    return uses


def _agreements(tensors: list[Tensor], others: list[list[Tensor]], align: Align) -> list[bool]:
    columns = zip(tensors, zip(*others, strict=False), strict=False)
    pairs = filter(None, (align(tensor, list(counterparts)) for tensor, counterparts in columns))
    return [not difference(observed("", first), observed("", second), Fixed()) for first, second in pairs]


def name_diverging_submodule(failure: CheckFailed, trial: Trial, whole: Run, other: Run, align: Align) -> None:
    """Adds to a failure the first submodule whose inputs agree and whose outputs do not.

    This only locates a failure, so an exception here is ignored.
    """
    with contextlib.suppress(Exception):
        in_other = _uses(trial, other)
        for name, (use, *later) in _uses(trial, whole).items():
            if later or name not in in_other:
                continue
            inputs = _agreements(use.inputs, [call.inputs for call in in_other[name]], align)
            outputs = _agreements(use.outputs, [call.outputs for call in in_other[name]], align)
            if inputs and all(inputs) and not all(outputs):
                failure.locate(submodule=name, culprit=type(trial.module.get_submodule(name)).__name__)
                return
