"""`forward_ad`: forward mode against reverse mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import attrs
import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradspec._backends.autograd import backward, custom_nodes, graph_nodes, is_from_custom_operator, node_name
from gradspec._backends.modes import uncompiled
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.lifting import for_transforms, saturation_residue
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_backward
from gradspec._core import tolerances
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, Unsupported, number, within
from gradspec._core.faults import Kind
from gradspec._core.refusals import may_decline
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import as_real_vector, dense
from gradspec._core.tolerances import Tolerance, largest_scale, other_algorithm
from gradspec._engine import BackwardFunction, GraphFunction, ModuleFunction, Trial

_MOST_VARIABLES_ALONE = 8
Push = Callable[[dict[int, Tensor]], Sequence[Tensor | None]]


def _products(weights: Mapping[int, Tensor], tensors: Sequence[Tensor | None]) -> Tensor:
    """The terms of the inner product. Where a weight is zero, the other factor need not be finite."""
    terms = [torch.zeros(1, dtype=torch.float64)]
    for at, tensor in enumerate(tensors):
        if at in weights and tensor is not None:
            weight = as_real_vector(weights[at])
            terms.append(torch.where(weight == 0, 0.0, weight * as_real_vector(tensor.cpu())))
    return torch.cat(terms)


def _allowed_gap(trial: Trial, terms: Sequence[Tensor], values: Sequence[Tensor], largest_result: float) -> float:
    """For a sum of such terms. A user's `atol` holds for each term."""
    scale = sum(each.nan_to_num(0.0, 0.0, 0.0).norm().item() for each in terms)
    coarsest = max((each.dtype for each in values), key=epsilon)
    asked = trial.case.tolerance or Tolerance()
    by_rule = asked.rtol * scale + asked.atol * math.sqrt(max(map(len, terms)))
    return max(other_algorithm(scale, coarsest, largest_result).atol, by_rule)


@attrs.frozen
class _Adjoint:
    """For any direction v and cotangent u, u·(Jv) by forward mode equals (uJ)·v by reverse mode."""

    trial: Trial
    function: GraphFunction
    values: list[Tensor]
    push: Push
    residue: float = 0.0

    def require(self, variables: list[int], outputs: list[int]) -> None:
        source = generator(self.trial.seed, "forward_ad")
        forward = self.function.forward(self.values)
        cotangents = {at: noise_like(forward.outputs[at], source) * forward.outputs[at].isfinite() for at in outputs}
        gradients = forward.pull([cotangents.get(at) for at in range(len(forward.outputs))])
        largest_result = largest_scale([*gradients, *forward.outputs])
        groups = [[at] for at in variables[:_MOST_VARIABLES_ALONE]]
        if variables[_MOST_VARIABLES_ALONE:]:
            groups.append(variables)
        for group in groups:
            tangents = {at: noise_like(self.values[at], source) for at in group}
            name = str(self.function.variables[group[0]]) if len(group) == 1 else "all variables"
            pushed = _products(cotangents, self.push(tangents))
            self._require_equal_sums(name, pushed, _products(tangents, gradients), largest_result)

    def _require_equal_sums(self, name: str, pushed: Tensor, pulled: Tensor, largest_result: float) -> None:
        if not pulled.isfinite().all():
            raise Inconclusive("reverse mode gives a gradient that is not finite; see what `grad` says")
        allowed = _allowed_gap(self.trial, [pushed, pulled], self.values, largest_result) + self.residue
        got = pushed.sum().item()
        wanted = pulled.sum().item()
        if not abs(got - wanted) <= allowed:
            raise CheckFailed(
                f"the slope along a random direction in {name} differs: "
                f"forward mode {number(got, wanted)}, reverse mode {number(wanted, got)}",
                kind=Kind.WRONG_GRADIENT,
                tensor=f"tangent of {name}",
            )
        self.trial.evidence.record(abs(wanted) > allowed, abs(got - wanted) / allowed)


@contextmanager
def _duals(
    function: ModuleFunction, values: list[Tensor], tangents: dict[int, Tensor], requires_grad: bool
) -> Iterator[list[Tensor]]:
    function.restart()
    with may_decline("forward mode"), function.surroundings(), uncompiled(), forward_ad.dual_level():
        duals = [function.send(value.clone()).requires_grad_(requires_grad) for value in values]
        for at, tangent in tangents.items():
            duals[at] = forward_ad.make_dual(duals[at], function.send(tangent))
        yield duals


def _tangents_of(results: Sequence[Tensor | None]) -> list[Tensor | None]:
    found = [None if each is None else forward_ad.unpack_dual(each).tangent for each in results]
    return [None if each is None else dense(each.detach()).clone() for each in found]


@contextmanager
def _declining_custom_operators(function: ModuleFunction) -> Iterator[None]:
    """An operator with `register_autograd` cannot have a forward mode, and torch gives it a zero tangent."""
    try:
        yield
    except CheckFailed as failure:
        nodes = list(filter(is_from_custom_operator, graph_nodes(function.forward(function.values).results)))
        if failure.kind is not Kind.WRONG_GRADIENT or not nodes:
            raise
        raise Unsupported(
            f"a custom operator has no forward mode, and gives a zero tangent: {node_name(nodes[0])}"
        ) from None


def _require_forward_over_reverse(trial: Trial, outer: BackwardFunction, residue: float) -> None:
    function = outer.inner

    def push(tangents: dict[int, Tensor]) -> list[Tensor | None]:
        tangents = {outer.wrt[at]: each for at, each in tangents.items()}
        with _duals(function, outer.inner_values, tangents, requires_grad=True) as duals:
            results = function.functional(*duals)
            roots = [results[at] for at in outer.cotangents]
            cotangents = [function.send(each.clone()) for each in outer.cotangents.values()]
            return _tangents_of(backward(roots, cotangents, [duals[at] for at in outer.wrt], create_graph=True))

    positions = list(range(len(outer.wrt)))
    with within("forward mode over reverse mode"), may_decline("reverse mode over reverse mode"):
        _Adjoint(trial, outer, outer.values, push, residue).require(positions, positions)


def _require_forward_twice(trial: Trial, outer: BackwardFunction) -> None:
    """The second derivative along two directions, by forward mode twice and by reverse mode twice."""
    function = outer.inner
    source = generator(trial.seed, "nested")
    start = [outer.inner_values[at] for at in outer.wrt]
    first = [noise_like(each, source) for each in start]
    second = [noise_like(each, source) for each in start]
    terms = _products(dict(enumerate(second)), outer.forward(outer.values).pull(first))

    def projected(*tensors: Tensor) -> Tensor:
        values = dict(enumerate(map(function.send, outer.inner_values))) | dict(zip(outer.wrt, tensors, strict=True))
        results = function.functional(*values.values())
        sums = [(results[at] * function.send(each).conj()).sum().real for at, each in outer.cotangents.items()]
        return torch.stack(sums).sum()

    def along(scalar: Callable[..., Tensor], direction: list[Tensor]) -> Callable[..., Tensor]:
        return lambda *tensors: torch.func.jvp(scalar, tensors, tuple(map(function.send, direction)))[1]

    function.restart()
    with may_decline("forward mode twice"), function.surroundings(), uncompiled():
        got = along(along(projected, first), second)(*(function.send(each.clone()) for each in start)).item()
    wanted = terms.sum().item()
    if abs(got - wanted) > _allowed_gap(trial, [terms], start, 0.0) + tolerances.SATURATION_RESIDUE:
        found = (
            "jacfwd(jacfwd(f)) is wrong, by a fault of one of torch's own operations: a second derivative is "
            f"{number(got, wanted)} by forward mode twice, and {number(wanted, got)} by reverse mode twice"
        )
        if trial.entry.supports_forward_ad:
            raise CheckFailed(found, kind=Kind.WRONG_GRADIENT)
        trial.note(found)  # Its author can do nothing about it, and has claimed nothing.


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

    It cannot see a fault that both modes share. It also applies forward mode twice. Only torch's own operations take
    part in that, so a difference there fails only with `supports_forward_ad=True`, and is a note otherwise.

    Catches: a `jvp` that lacks a factor.

    Message:

        the slope along a random direction in input 'x' differs: forward mode 4.43, reverse mode 8.86

    Fix: Correct `jvp`, or set `supports_forward_ad=False`.
    """
    function, values, outputs = for_transforms(trial)
    variables, kept = declared.undeclared(function, declared.exempt_pairs(trial, function))
    if not variables or not kept:
        raise NotApplicable("every gradient is declared custom")

    def push(tangents: dict[int, Tensor]) -> list[Tensor | None]:
        with _duals(function, values, tangents, requires_grad=False) as duals:
            return _tangents_of(function.functional(*duals))

    with _declining_custom_operators(function):
        _Adjoint(trial, function, values, push).require(variables, kept)
    if not trial.entry.supports_gradgrad:
        return
    cotangents = {at: noise_like(outputs[at], generator(trial.seed, at)) * outputs[at].isfinite() for at in kept}
    outer = BackwardFunction(function, values, cotangents, variables, gapped=False)
    try:
        _require_forward_over_reverse(trial, outer, saturation_residue(outputs, values))
        if not custom_nodes(function.forward(values).results):  # torch.func refuses most of them.
            _require_forward_twice(trial, outer)
    except (Unsupported, Inconclusive) as reason:
        trial.note(f"first order only; nested, {reason}")
