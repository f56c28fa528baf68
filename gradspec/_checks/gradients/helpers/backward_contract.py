"""What every backward owes its callers, beyond the right numbers for one cotangent."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.autograd import (
    custom_nodes,
    expected_dtypes,
    has_handwritten_backward,
    node_name,
    watching_backward,
    with_undefined_cotangent,
)
from gradspec._checks.gradients.helpers.subsets import subsets
from gradspec._core import tolerances
from gradspec._core.dtypes import dtype_name, epsilon, is_double
from gradspec._core.errors import CheckFailed, listed, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import largest, same_values, transposed, with_gaps
from gradspec._core.tolerances import Tolerance, exact, largest_scale, other_algorithm
from gradspec._engine import Fixed, GraphFunction, GraphPass, Sides, difference
from gradspec._engine.case import Case
from gradspec._engine.observation import GRADIENT, observed
from gradspec._engine.variants.variant import Layout
from gradspec._numerics.point import Point

Gradients = Sequence[Tensor | None]
Breach = Callable[[], CheckFailed | None]
RUNS_ONCE = "backward=gradspec.Backward(repeatable=False)"
_OVERWRITES = "backward=gradspec.Backward(overwrites_cotangent=True)"


def _is_as_good_as_equal(first: Tensor, second: Tensor) -> bool:
    if torch.equal(first, second):
        return True
    return torch.dist(first, second).item() <= tolerances.SAME_NORM * torch.linalg.vector_norm(second).item()


@attrs.frozen
class SameGradients:
    """Compares two backward passes of one function. `by_rule` is the tolerance that the entry gives."""

    function: GraphFunction
    by_rule: Tolerance

    @classmethod
    def at(cls, point: Point, function: GraphFunction) -> SameGradients:
        return cls(function, Tolerance(point.options.nondet_tol).widened(point.options.tolerance))

    def require(
        self, got: Gradients, wanted: Gradients, sides: Sides, only: Sequence[int] = (), exactly: bool = False
    ) -> None:
        """Fails unless the gradients agree, for all variables or `only` some.

        Unless `exactly` is set, it allows for another kernel or another order of summation.
        """
        largest_gradient = functools.cache(lambda: largest_scale(wanted))
        for variable in only or range(len(wanted)):
            like = wanted[variable] if got[variable] is None else got[variable]
            if like is None:
                continue
            first, second = (
                torch.zeros_like(like) if side is None else side for side in (got[variable], wanted[variable])
            )
            if _is_as_good_as_equal(first, second):
                continue
            scale = largest(second)
            rounding = other_algorithm(0.0 if exactly else scale, second.dtype, largest_gradient()).atol
            allowed = Fixed(exact, Tolerance(rounding + self.by_rule.atol + self.by_rule.rtol * scale))
            label = f"the gradient of {self.function.variables[variable]}"
            actual = observed(label, first.where(second.isfinite(), second), GRADIENT)
            if failure := difference(actual, observed(label, second, GRADIENT), allowed, sides):
                raise failure


def _watch(case: Case, node: Any, backward: Callable[..., Any], cotangents: Sequence[Any]) -> Any:
    """Runs an autograd Function's backward, and fails if it writes to a cotangent or narrows a gradient."""
    before = [cotangent.clone() if isinstance(cotangent, Tensor) else None for cotangent in cotangents]
    result = backward(*cotangents)
    is_intact = all(old is None or same_values(old, new) for old, new in zip(before, cotangents, strict=True))
    if not is_intact and not case.entry.backward.overwrites_cotangent:
        text = f"{node_name(node)} writes to its cotangent, which other branches of the graph may share"
        raise CheckFailed(text, suggestion=_OVERWRITES)
    coarsest = max(map(epsilon, expected_dtypes(node)), default=1.0)
    if not is_double(case.dtype):  # Then only the check has made the input wider than float32.
        coarsest = max(coarsest, epsilon(torch.float32))
    asked = getattr(node, "needs_input_grad", ())
    for wanted, gradient in zip(asked, result if isinstance(result, tuple) else (result,), strict=False):
        if wanted and isinstance(gradient, Tensor) and epsilon(gradient.dtype) > coarsest:
            raise CheckFailed(
                f"{node_name(node)} returns a {dtype_name(gradient.dtype)} gradient for a wider input; "
                "autograd casts it back without a word, and the precision is lost",
                kind=Kind.WRONG_STRUCTURE,
            )
    return result


class _Contract:
    """Runs backward again under other conditions, and compares it with the gradients of a point."""

    def __init__(self, point: Point, function: GraphFunction, forward: GraphPass) -> None:
        self.point = point
        self.function = function
        self.forward = forward
        self.cotangents: list[Tensor | None] = [None] * len(point.outputs)
        for projection in point.projections:
            for output in projection.members:
                self.cotangents[output] = projection.cotangents[output]
        self.gradients = [point.total_gradient(variable) for variable in range(len(point.values))]
        self.same = SameGradients.at(point, function)
        is_foreign = function.case.device.name != "cpu" or has_handwritten_backward(forward.results)
        # A graph of torch's own CPU derivatives gets a shorter course, since its Python cannot break the contract.
        self.is_handwritten = is_foreign or function.steers_autograd or point.options.exhaustive

    def _sent(self, change: Layout) -> list[Tensor | None]:
        return [None if cotangent is None else change(self.function.send(cotangent)) for cotangent in self.cotangents]

    def _pull_and_watch(self, layout: Layout) -> Gradients:
        """Returns the gradients for cotangents in this layout, and fails if backward writes to one."""
        given = self._sent(layout)
        may_overwrite = self.function.case.entry.backward.overwrites_cotangent
        custom = custom_nodes(self.forward.fresh_results()) if self.is_handwritten else []
        with watching_backward(custom, functools.partial(_watch, self.function.case)):
            gradients = self.forward.pull_exactly(given)
        for name, before, after in zip(self.function.output_names, self.cotangents, given, strict=True):
            if (
                before is not None
                and after is not None
                and not may_overwrite
                and not torch.equal(before, after.to(before.device))
            ):
                text = f"backward writes to the cotangent of {name}, which its caller still owns"
                raise CheckFailed(text, suggestion=_OVERWRITES)
        return gradients

    def _require_repeatable(self) -> None:
        """Fails unless a second backward through the same graph gives the same gradients."""
        is_exact = self.function.case.device.is_deterministic and len(self.point.projections) == 1
        try:
            with within("in a second backward through the same graph"):
                again = self._pull_and_watch(torch.clone)
                self.same.require(again, self.gradients, ("second", "first"), exactly=is_exact)
        except CheckFailed as failure:
            if failure.kind in (Kind.WRONG_GRADIENT, Kind.EXCEPTION):
                hint = "backward uses up what forward saved, or is not deterministic (gradcheck_nondet_tol)"
                failure.details.append(hint)
                failure.suggestion = RUNS_ONCE
            raise

    def _require_layout(self, layout: Layout, exactly: bool = False) -> None:
        with within("for a non-contiguous cotangent"):
            self.same.require(self._pull_and_watch(layout), self.gradients, ("strided", "contiguous"), exactly=exactly)

    def require_repeatable_in_any_layout(self) -> None:
        """Fails unless backward repeats, also for strided and transposed cotangents."""
        if not self.is_handwritten:
            with contextlib.suppress(CheckFailed):  # One backward shows both, if it agrees exactly.
                return self._require_layout(with_gaps, exactly=True)
        self._require_repeatable()
        self._require_layout(with_gaps)
        self._require_layout(transposed)

    def _require_zero_from(self, roots: Sequence[Tensor]) -> None:
        """Fails unless backward from these roots turns a zero cotangent into zero gradients."""
        found = self.forward.pull_exactly(self._sent(torch.zeros_like), roots)
        for variable, gradient, usual in zip(self.function.variables, found, self.gradients, strict=True):
            if gradient is not None and gradient.any() and (usual is None or usual.isfinite().all()):
                label = f"gradient of {variable}"
                text = f"the {label} is not zero, but up to {gradient.abs().max():.4g}"
                raise CheckFailed(text, kind=Kind.WRONG_GRADIENT, tensor=label)

    def require_zero_for_zero(self) -> None:
        """Fails unless a zero cotangent and an undefined one both give zero gradients."""
        if self.is_handwritten:
            with within("for a zero cotangent"):
                self._require_zero_from(self.forward.fresh_results())
        if self.function.case.entry.backward.takes_undefined_cotangent:
            with within("for an undefined cotangent"):
                self._require_zero_from(list(map(with_undefined_cotangent, self.forward.fresh_results())))

    def require_subsets(self, chosen: list[list[int]]) -> None:
        """Fails unless the gradients stay the same when only these sets of variables require grad."""
        for live in chosen:
            names = listed((self.function.variables[variable] for variable in live), 3)
            with within(f"when only {names} require{'' if live[1:] else 's'} grad"):
                found = self.function.forward(self.point.values, live).pull(self.cotangents)
                self.same.require(found, self.gradients, ("then", "otherwise"), only=live)
                del found


def _breach_in(*requirements: Callable[[], None]) -> CheckFailed | None:
    """Calls the functions in turn, and returns the first failure instead of raising it."""
    try:
        for require in requirements:
            require()
    except CheckFailed as breach:
        return breach.with_traceback(None)
    return None


def breach_of_contract(point: Point, function: GraphFunction, forward: GraphPass) -> Breach:
    """Returns a function that gives the first violation of the contract, or None.

    `forward` must be the pass that the point was made from, with no other run since. What needs further passes waits
    until the function is called, since a wrong number makes it moot.
    """
    contract = _Contract(point, function, forward)
    breach = _breach_in(contract.require_repeatable_in_any_layout, contract.require_zero_for_zero)
    chosen = subsets(function, forward, contract.is_handwritten)
    del contract.forward
    return lambda: breach or _breach_in(functools.partial(contract.require_subsets, chosen))
