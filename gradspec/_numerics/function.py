"""What the numerics need to know of a differentiable function."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import attrs
from torch import Tensor

from gradspec._core.tolerances import Tolerance


class ClearGap(Exception):
    """Backward's slope is far from the true one. Which gradient is wrong is not known yet."""


class Variable(NamedTuple):
    """An input, a parameter or a cotangent, as messages name it."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'" if "'" not in self.name else f"{self.kind} {self.name}"


class Pass(Protocol):
    """One forward pass. Pull from it before the next one starts, since that resets the module's state."""

    @property
    def outputs(self) -> list[Tensor]: ...

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]: ...


class Differentiable(Protocol):
    """A repeatable function from tensors to tensors. All that it takes and gives are on one device."""

    variables: list[Variable]
    output_names: list[str]

    def forward(self, values: Sequence[Tensor], live: Collection[int] | None = None) -> Pass: ...

    def evaluate(self, values: Sequence[Tensor]) -> list[Tensor]: ...

    def evaluate_quickly(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Returns the outputs as `evaluate` does, perhaps faster. They may pass a gradient, but never fail one.

        The next call may overwrite what it returns.
        """


@attrs.frozen
class DifferenceOptions:
    """How to take finite differences, and how closely backward must agree with them."""

    #: A fixed absolute step, as `gradcheck` takes one. By default a range of steps is tried.
    step: float | None = None
    #: No relative step below this is taken, because the function rounds some values more coarsely than its dtype.
    least_step: float = attrs.field(default=0.0, kw_only=True)
    tolerance: Tolerance | None = None
    #: Whether `tolerance` may also be tighter than the usual bounds, as the arguments of gradcheck may.
    is_strict: bool = False
    #: The (variable, output) pairs whose gradient is not meant to be the derivative.
    exempt: frozenset[tuple[int, int]] = frozenset()
    #: Whether all outputs share one projection, which costs one backward in place of one for each.
    merge_outputs: bool = False
    #: Whether every entry of the Jacobian is compared too.
    exhaustive: bool = False
    #: Whether evaluations are slow enough to be worth saving.
    is_costly: bool = False
    #: Whether to raise `ClearGap` as soon as a slope is beyond doubt wrong, and leave the reason to the caller.
    stops_early: bool = False
    #: How far two runs of backward may differ, as in `gradcheck`.
    nondet_tol: float = 0.0
    #: A gap below this may be rounding that finite differences cannot see, as in a saturated backward.
    residue: float = 0.0
