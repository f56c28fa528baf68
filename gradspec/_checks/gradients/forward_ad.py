"""`forward_ad`: forward mode against reverse mode."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradspec._backends.autograd import (
    RejectDataAssignment,
    backward,
    graph_nodes,
    has_handwritten_backward,
    is_from_custom_operator,
    leaves_among,
    node_name,
    nodes_from,
)
from gradspec._backends.modes import uncompiled
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.lifting import prove_transform, saturation_residue
from gradspec._checks.gradients.helpers.saved_tensors import naming_overwritten_buffer
from gradspec._checks.gradients.helpers.stop_gradients import Stop
from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import halves
from gradspec._checks.shared.facts import lacks_backward
from gradspec._checks.shared.leniency import report_explained
from gradspec._checks.shared.no_grad import DetachUnderNoGrad
from gradspec._checks.shared.torch_bugs import FORWARD_TWICE_BUGS, SECOND_ORDER_BUGS, WorkAround, run_naming_torch_bugs
from gradspec._core import tolerances
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    NotApplicable,
    NoVerdict,
    Unsupported,
    listed,
    number,
    within,
)
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import as_real_vector, dense
from gradspec._core.tolerances import Tolerance, largest_scale, other_algorithm
from gradspec._engine import BackwardFunction, GraphFunction, ModuleFunction, Trial
from gradspec._engine.variants.variant import under

# Each costs a pass in forward mode. More variables than this share one direction.
_MOST_VARIABLES_ALONE = 8
# In a shared direction, a variable with a small gradient moves up to this much further than the others.
_MOST_AMPLIFICATION = 30.0
Push = Callable[[dict[int, Tensor]], Sequence[Tensor | None]]


class _Product(NamedTuple):
    """An inner product, with the norm and the number of its terms."""

    value: float = 0.0
    norm: float = 0.0
    length: int = 1

    @classmethod
    def of(cls, weights: Mapping[int, Tensor], tensors: Sequence[Tensor | None]) -> _Product:
        """Returns the inner product of weights and tensors. Where a weight is zero, the tensor need not be finite."""
        total = cls()
        for index, weight in weights.items():
            if (tensor := tensors[index]) is not None:
                terms = as_real_vector(weight) * as_real_vector(tensor.to(weight.device))
                if not terms.sum().isfinite():
                    terms.masked_fill_(as_real_vector(weight) == 0, 0.0)
                value = total.value + terms.sum().item()
                norm = terms.nan_to_num_(0.0, 0.0, 0.0).norm().item()
                total = cls(value, math.hypot(total.norm, norm), total.length + len(terms))
        return total


def _allowed_gap(trial: Trial, sums: Sequence[_Product], values: Sequence[Tensor], largest_result: float) -> float:
    """Returns how far two such inner products may be apart. A user's `atol` holds for each term."""
    scale = sum(product.norm for product in sums)
    coarsest = max((value.dtype for value in values), key=epsilon)
    asked = trial.case.tolerance or Tolerance()
    by_rule = asked.rtol * scale + asked.atol * math.sqrt(max(product.length for product in sums))
    return max(other_algorithm(scale, coarsest, largest_result).atol, by_rule)


class _Adjoint:
    """For any direction v and cotangent u, u·(Jv) by forward mode equals (uJ)·v by reverse mode."""

    def __init__(
        self, trial: Trial, function: GraphFunction, outputs: list[int], push: Push, residue: float = 0.0
    ) -> None:
        self.trial = trial
        self.function = function
        self.push = push
        self.residue = residue
        self.source = generator(trial.seed, "forward_ad")
        forward = function.forward(function.values)
        self.is_handwritten = has_handwritten_backward(forward.results)
        self.cotangents = {
            output: noise_like(forward.outputs[output], self.source) * forward.outputs[output].isfinite()
            for output in outputs
        }
        self.gradients = forward.pull([self.cotangents.get(output) for output in range(len(forward.outputs))])
        self.largest_result = largest_scale([*self.gradients, *forward.outputs])

    def direction(self, group: Sequence[int]) -> dict[int, Tensor]:
        """Returns a random direction in which each of these variables has about the same share of the slope."""
        norms = {
            variable: gradient.norm().item() for variable in group if (gradient := self.gradients[variable]) is not None
        }
        norms = {variable: norm for variable, norm in norms.items() if 0 < norm < math.inf}
        weights = {variable: min(max(norms.values()) / norm, _MOST_AMPLIFICATION) for variable, norm in norms.items()}
        return {
            variable: noise_like(self.function.values[variable], self.source).mul_(weights.get(variable, 1.0))
            for variable in group
        }

    def require(self, variables: list[int]) -> None:
        """Fails unless both modes give the same slope in these variables.

        A `jvp` may go wrong where only some of its inputs have a tangent, so a few variables are each tried alone.
        """
        if len(variables) <= _MOST_VARIABLES_ALONE:
            groups = [[variable] for variable in variables]
        elif self.is_handwritten:
            groups = [variables, *halves(variables)]
        else:
            groups = [variables]
        failures = []
        for group in groups:
            try:
                self._require_along(group)
            except CheckFailed as failure:
                if failure.kind is not Kind.WRONG_GRADIENT:
                    raise
                failures.append(failure)
        if failures:
            failures[0].tensors = tuple(dict.fromkeys(failure.tensor for failure in failures))
            raise failures[0]

    def _require_along(self, group: list[int]) -> None:
        """Compares the slopes along one direction. If they differ, it halves the group to find the variable."""
        tangents = self.direction(group)
        pushed = _Product.of(self.cotangents, self.push(tangents))
        pulled = _Product.of(tangents, self.gradients)
        del tangents
        if not math.isfinite(pulled.value):
            raise Inconclusive("reverse mode gives a gradient that is not finite; see what `grad` says")
        allowed = _allowed_gap(self.trial, [pushed, pulled], self.function.values, self.largest_result) + self.residue
        if (gap := abs(pushed.value - pulled.value)) <= allowed:
            return self.trial.evidence.record(abs(pulled.value) > allowed, gap / allowed)
        if len(group) > 1:
            middle = len(group) // 2
            self._require_along(group[:middle])
            self._require_along(group[middle:])
        name = listed((self.function.variables[variable] for variable in group), 3)
        raise CheckFailed(
            f"the slope along a random direction in {name} differs: "
            f"forward mode {number(pushed.value, pulled.value)}, reverse mode {number(pulled.value, pushed.value)}",
            kind=Kind.WRONG_GRADIENT,
            tensor=f"tangent of {name}",
        )


@contextmanager
def _duals(
    function: ModuleFunction, values: list[Tensor], tangents: dict[int, Tensor], requires_grad: bool
) -> Iterator[list[Tensor]]:
    """Enters forward mode, and yields the values as dual tensors with these tangents."""
    function.restart()
    with may_decline("forward mode"), function.surroundings(), uncompiled(), forward_ad.dual_level():
        # `functional` copies the inputs, and forward may be known to leave its parameters alone.
        own = values if function.shares_parameters else map(torch.clone, values)
        duals = [function.send(value.detach()).requires_grad_(requires_grad) for value in own]
        for variable, tangent in tangents.items():
            duals[variable] = forward_ad.make_dual(duals[variable], function.send(tangent))
        yield duals


def _tangents_of(results: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Returns a copy of the tangent of each result, or None where it has none."""
    found = [None if result is None else forward_ad.unpack_dual(result).tangent for result in results]
    return [None if tangent is None else dense(tangent.detach()).clone() for tangent in found]


def _require_apart_from_custom_operators(function: ModuleFunction, adjoint: _Adjoint, variables: list[int]) -> None:
    """Compares the two modes. A difference in a variable that feeds a custom operator makes the case unsupported.

    An operator with `register_autograd` cannot have a forward mode, and torch gives it a zero tangent.
    """
    try:
        adjoint.require(variables)
    except CheckFailed as failure:
        forward = function.forward(function.values)
        operators = list(filter(is_from_custom_operator, graph_nodes(forward.results)))
        if failure.kind is not Kind.WRONG_GRADIENT or not operators:
            raise
        feeding = set(map(id, leaves_among(nodes_from(operators))))
        adjoint.require([variable for variable in variables if id(forward.leaves[variable]) not in feeding])
        raise Unsupported(
            f"a custom operator has no forward mode, and gives a zero tangent: {node_name(operators[0])}"
        ) from None


def _forward_over_reverse(trial: Trial, outer: BackwardFunction, residue: float) -> _Adjoint:
    """Compares forward mode over backward with a second backward, and returns that comparison."""
    function = outer.inner

    def push(tangents: dict[int, Tensor]) -> list[Tensor | None]:
        tangents = {outer.wrt[position]: tangent for position, tangent in tangents.items()}
        with _duals(function, outer.inner_values, tangents, requires_grad=True) as duals:
            results = function.functional(*duals)
            roots = [results[output] for output in outer.cotangents]
            cotangents = [function.send(cotangent.clone()) for cotangent in outer.cotangents.values()]
            leaves = [duals[variable] for variable in outer.wrt]
            return _tangents_of(outer.condensed(backward(roots, cotangents, leaves, create_graph=True), leaves))

    positions = list(range(len(outer.wrt)))
    with within("forward mode over reverse mode"), may_decline("reverse mode over reverse mode"):
        adjoint = _Adjoint(trial, outer, positions, push, residue)
        adjoint.require(positions)
    return adjoint


def _require_forward_twice(trial: Trial, outer: BackwardFunction, reverse_twice: _Adjoint) -> None:
    """Compares a second derivative along two directions by forward mode twice with reverse mode twice."""
    function = outer.inner
    start = [outer.inner_values[variable] for variable in outer.wrt]
    first = outer.spread(list(reverse_twice.cotangents.values()))
    second = reverse_twice.direction(range(len(start)))
    terms = _Product.of(second, reverse_twice.gradients)

    def projected(*tensors: Tensor) -> Tensor:
        values = dict(enumerate(map(function.send, outer.inner_values))) | dict(zip(outer.wrt, tensors, strict=True))
        results = function.functional(*values.values())
        sums = [
            (results[output] * function.send(cotangent).conj()).sum().real
            for output, cotangent in outer.cotangents.items()
        ]
        return torch.stack(sums).sum()

    def along(scalar: Callable[..., Tensor], direction: list[Tensor]) -> Callable[..., Tensor]:
        return lambda *tensors: torch.func.jvp(scalar, tensors, tuple(map(function.send, direction)))[1]

    def forward_twice() -> float:
        second_derivative = along(along(projected, first), list(second.values()))
        function.restart()
        with may_decline("forward mode twice"), function.surroundings(), RejectDataAssignment():
            return second_derivative(*(function.send(value.clone()) for value in start)).item()

    got = forward_twice()
    wanted = terms.value
    allowed = _allowed_gap(trial, [terms], start, 0.0) + tolerances.SATURATION_RESIDUE
    if not abs(got - wanted) > allowed:
        return
    values = f"{number(got, wanted)} by forward mode twice, and {number(wanted, got)} by reverse mode twice"
    with WorkAround(FORWARD_TWICE_BUGS) as workaround:
        is_torchs_bug = abs(forward_twice() - wanted) <= allowed and workaround.lines
    if not is_torchs_bug:
        text = f"jacfwd(jacfwd(f)) is wrong: a second derivative is {values}"
        hint = "only torch's own derivatives take part, so this is probably a bug of torch's"
        return trial.fail_unless_lenient(CheckFailed(f"{text}; {hint}", kind=Kind.WRONG_GRADIENT))
    text = f"jacfwd(jacfwd(f)) is wrong, by a fault of one of torch's own operations: a second derivative is {values}"
    if trial.entry.supports_forward_ad:
        raise CheckFailed(text, *(bug.description for bug in workaround.lines), kind=Kind.WRONG_GRADIENT)
    trial.waive("torch_forward_twice", text)  # Its author can do nothing about it, and has claimed nothing.


def _require_forward_mode(trial: Trial, function: ModuleFunction, outputs: list[Tensor]) -> None:
    """Compares the two modes, and names the cause if that is a branch on `requires_grad` or a `no_grad` block."""
    try:
        return _require_modes_agree(trial, function, outputs)
    except CheckFailed as raised:
        if raised.kind is not Kind.WRONG_GRADIENT:
            raise
        failure = raised
    if _agrees_if_duals_require_grad(trial, function, outputs):
        explanation = "forward asks whether a tensor requires grad, and so takes another path in forward mode"
        return report_explained(trial, failure, explanation, cause=f"{trial.entry.name}: {explanation}")
    mode = DetachUnderNoGrad(lambda tensor: forward_ad.unpack_dual(tensor).tangent is not None)
    function.variant |= under(lambda: mode)
    try:
        _require_modes_agree(trial, function, outputs)
    except (CheckFailed, NoVerdict):
        with naming_overwritten_buffer(function):
            raise failure from None
    if mode.source is None:
        raise failure
    stop = Stop("no_grad", mode.source)
    failure.locate(source=stop.source)
    explanation = f"{stop} stops reverse mode and not forward mode; detach() stops both"
    report_explained(trial, failure, explanation, cause=str(stop) if stop.source else "")


def _agrees_if_duals_require_grad(trial: Trial, function: ModuleFunction, outputs: list[Tensor]) -> bool:
    """Whether forward looks at `requires_grad`, and the modes agree once that is set on the dual tensors too."""
    if not function.steers_autograd or has_handwritten_backward(function.forward(function.values).results):
        return False
    try:
        _require_modes_agree(trial, function, outputs, requires_grad=True)
    except (CheckFailed, NoVerdict):
        return False
    return True


def _require_modes_agree(
    trial: Trial, function: ModuleFunction, outputs: list[Tensor], requires_grad: bool = False
) -> None:
    """Compares forward mode with reverse mode, at first order and then nested."""
    values = function.values
    variables, kept = declared.undeclared(function, declared.exempt_pairs(trial, function))
    if not variables or not kept:
        raise NotApplicable("every gradient is declared custom")

    def push(tangents: dict[int, Tensor]) -> list[Tensor | None]:
        with _duals(function, values, tangents, requires_grad) as duals:
            return _tangents_of(function.functional(*duals))

    first_order = _Adjoint(trial, function, kept, push)
    _require_apart_from_custom_operators(function, first_order, variables)
    is_handwritten = first_order.is_handwritten
    del first_order  # Its gradients are as large as the module.
    if not trial.entry.supports_gradgrad or requires_grad:  # Under torch.func, nothing requires grad.
        return
    cotangents = {
        output: noise_like(outputs[output], generator(trial.seed, output)) * outputs[output].isfinite()
        for output in kept
    }
    outer = BackwardFunction(function, values, cotangents, variables, gapped=False)
    try:
        reverse_twice = _forward_over_reverse(trial, outer, saturation_residue(outputs, values))
        if not is_handwritten:  # torch.func refuses most such functions.
            _require_forward_twice(trial, outer, reverse_twice)
    except (Unsupported, Inconclusive) as reason:
        trial.waive("first_order_only", f"first order only; nested, {reason}")


@register_check(
    "forward_ad",
    group="gradients",
    devices="eager",
    dtypes="widest_of_each_kind",
    weights="moved",
    claim="supports_forward_ad",
    lacks=lacks_backward,
    locate=declared.leaves_submodules_checkable,
)
def check_forward_ad(trial: Trial) -> None:
    """Forward mode agrees with reverse mode, and so does forward over reverse.

    It cannot see a bug that both modes share. It also applies forward mode twice. Torch gets that wrong for its
    normalisations; such a difference fails only with `supports_forward_ad=True`, and is waived otherwise.

    Catches: a `jvp` that lacks a factor.

    Message:

        the slope along a random direction in input 'x' differs: forward mode 4.43, reverse mode 8.86

    Fix: Correct `jvp`, or set `supports_forward_ad=False`.
    """
    run_naming_torch_bugs(trial, functools.partial(prove_transform, prove=_require_forward_mode), SECOND_ORDER_BUGS)
