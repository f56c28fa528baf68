"""`uninitialized`: results must not depend on what new memory happens to hold."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from gradspec._backends.allocations import FillNewMemory
from gradspec._checks.registry import register_check
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NotApplicable, listed, within
from gradspec._core.user_code import users_line
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.locate import fails
from gradspec._engine.observation import OUTPUT, Observation
from gradspec._engine.variants.variant import under

# Zero times NaN is NaN, and a maximum or a comparison may ignore NaN but not a large number.
FILLS = {"NaN": math.nan, "garbage": 777.0}


class _Filler:
    """Fills new memory with a value. With `lines`, only what those lines allocate gets it, and the rest gets zeros."""

    def __init__(self, value: float, lines: Collection[str] | None = None) -> None:
        self.value = value
        self.lines = lines
        #: The lines that have allocated memory so far, in order.
        self.seen: dict[str, None] = {}

    def __call__(self, tensor: Tensor) -> None:
        line = users_line()
        self.seen[line] = None
        value = self.value if self.lines is None or line in self.lines else 0
        if is_inexact(tensor.dtype):
            tensor.fill_(min(value, torch.finfo(tensor.dtype).max))
        else:  # A larger number, taken for an index, could crash the process.
            tensor.fill_(bool(value))

    def observe(self, trial: Trial) -> Observation:
        """Take a step in which all new memory is filled."""
        return trial.step(under(lambda: FillNewMemory(self)))


def _guilty_line(trial: Trial, value: float, cleared: Observation, lines: Iterable[str]) -> str:
    """Return the first of the lines whose memory changes the results when it alone is filled, or ""."""

    def matters(line: str) -> bool:
        return fails(trial, lambda trial: trial.compare(_Filler(value, [line]).observe(trial), cleared))

    return next(filter(matters, lines), "")


def _require_initialized_weights(trial: Trial) -> None:
    """Require that the output depends on no weight that the constructor leaves unwritten.

    Only this check can see that, since all others get such weights filled with random values.
    """

    def constructed_with(value: float) -> Observation:
        with FillNewMemory(_Filler(value)):
            module = trial.constructor.construct()
        return trial.observe(trial.move(trial.constructor.prepare(module)), order=None).only(OUTPUT)

    names = list(trial.constructor.unfilled)
    if not names or difference(constructed_with(FILLS["garbage"]), constructed_with(0), Fixed()) is None:
        return
    failure = CheckFailed(
        f"the constructor never fills {listed(map(repr, names))}, and the output depends on what that memory holds",
        "if a checkpoint or a parent module always fills it, do that in the entry's factory",
        tensor=names[0],
    )
    failure.tensors = tuple(names)
    # Libraries of large models leave initialisation to the whole model, or to a checkpoint.
    trial.fail_unless_lenient(failure)


@register_check("uninitialized", group="kernels", devices="eager", dtypes="below_64_bits", weights="moved")
def check_uninitialized(trial: Trial) -> None:
    """Results do not depend on what `empty` and its kin happen to return.

    New memory is filled with NaN and with a large number, in the constructor, forward and backward. It cannot reach
    memory that native code allocates for itself.

    Catches: a padded buffer whose unwritten rows are multiplied by zero, which leaves a NaN as it is.

    Message:

        with NaN in new memory: output differs: worst at [4, 0], then nan, with zeros 0 (allowed 1.2e-05; 5 of 25
        elements)
        it reads memory that this line allocates and nothing writes:

    Fix: Allocate with `zeros`, or write every element.
    """
    clearing = _Filler(0.0)
    cleared = clearing.observe(trial)
    _require_initialized_weights(trial)
    if not clearing.seen:
        raise NotApplicable("forward and backward allocate no memory without writing it")
    for name, value in FILLS.items():
        try:
            with within(f"with {name} in new memory"):
                trial.compare(_Filler(value).observe(trial), cleared, ("then", "with zeros"))
        except CheckFailed as failure:
            if line := _guilty_line(trial, value, cleared, clearing.seen):
                failure.details.append("it reads memory that this line allocates and nothing writes:")
                failure.locate(source=line)
            raise
