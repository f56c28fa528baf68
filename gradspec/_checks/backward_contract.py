"""What every backward owes its callers, beyond the right numbers for one cotangent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradspec._backends import autograd
from gradspec._core.compare import Sides, Tolerance, tensor_difference
from gradspec._core.dtypes import dtype_name, epsilon
from gradspec._core.errors import CheckFailed, within
from gradspec._core.tensors import largest, same_values, transposed, with_gaps
from gradspec._harness.programs import GraphPass, GraphProgram
from gradspec._numerics.site import Site

Gradients = Sequence[Tensor | None]
# Another kernel or order of summation may run, and a float32 step inside backward is allowed.
SAME_GRADIENT = 1e-5
_MOST_ALONE = 24


def require_same(
    program: GraphProgram, got: Gradients, wanted: Gradients, sides: Sides, bounds: Tolerance, only: Sequence[int] = ()
) -> None:
    loudest = functools.cache(lambda: max((largest(each) for each in wanted if each is not None), default=0.0))
    for at in only or range(len(wanted)):
        first, second = got[at], wanted[at]
        like = second if first is None else first
        if like is None:
            continue
        first, second = (torch.zeros_like(like) if side is None else side for side in (first, second))
        if torch.equal(first, second) or torch.dist(first, second) <= 1e-13 * second.norm():
            continue
        rounding = min(1e3 * epsilon(second.dtype), 1e-3) * loudest() + 1e-14 * (loudest() < 1e-13)
        allowed = Tolerance(bounds.atol + bounds.rtol * largest(second) + rounding)
        label = f"the gradient of {program.variables[at]}"
        if found := tensor_difference(label, first.where(second.isfinite(), second), second, allowed, sides):
            raise CheckFailed(found)


def _watch(node: Any, backward: Callable[..., Any], cotangents: Sequence[Any]) -> Any:
    before = [each.clone() if isinstance(each, Tensor) else None for each in cotangents]
    result = backward(*cotangents)
    if not all(old is None or same_values(old, new) for old, new in zip(before, cotangents, strict=True)):
        raise CheckFailed(
            f"{autograd.node_name(node)} writes to its cotangent, which other branches of the graph may share"
        )
    coarsest = max(map(epsilon, autograd.expected_dtypes(node)), default=1.0)
    asked = getattr(node, "needs_input_grad", ())
    for wanted, gradient in zip(asked, result if isinstance(result, tuple) else (result,), strict=False):
        if wanted and isinstance(gradient, Tensor) and epsilon(gradient.dtype) > coarsest:
            raise CheckFailed(
                f"{autograd.node_name(node)} returns a {dtype_name(gradient.dtype)} gradient for a wider input; "
                "autograd casts it back without a word, and the precision is lost"
            )
    return result


def _subsets(program: GraphProgram, is_handwritten: bool) -> Iterator[list[int]]:
    everything = list(range(len(program.variables)))
    inputs = [at for at in everything if program.variables[at].kind == "input"]
    weights = everything[len(inputs) :]
    if len(everything) == 1:
        return
    if not is_handwritten:
        yield weights if inputs and weights else everything[1::2]
        return
    yield from ([at] for at in everything) if len(everything) <= _MOST_ALONE else (everything[0::2], everything[1::2])
    yield from (group for group in (inputs, weights) if 1 < len(group) < len(everything))


class _Contract:
    def __init__(self, site: Site, program: GraphProgram, forward: GraphPass) -> None:
        self.site, self.program, self.forward = site, program, forward
        self.cotangents: list[Tensor | None] = [None] * len(site.outputs)
        for reading in site.readings:
            for at in reading.members:
                self.cotangents[at] = reading.cotangents[at]
        self.gradients = [site.total_gradient(at) for at in range(len(site.values))]
        nodes = autograd.graph_nodes(forward.results)
        self.custom = list(filter(autograd.is_custom, nodes))
        # A graph of torch's own CPU derivatives gets a shorter course, since its Python cannot break the contract.
        is_foreign = program.device.name != "cpu" or bool(self.custom) or any(map(autograd.is_extension, nodes))
        self.is_handwritten = is_foreign or program.steers_autograd or site.settings.exhaustive
        self.bounds = Tolerance(site.settings.nondet_tol, SAME_GRADIENT).widened(site.settings.tolerance)

    def _sent(self, change: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
        return [None if each is None else change(self.program.send(each)) for each in self.cotangents]

    def _pull_and_watch(self, layout: Callable[[Tensor], Tensor]) -> Gradients:
        given = self._sent(layout)
        with autograd.watching_backward(self.custom, _watch):
            gradients = self.forward.pull_exactly(given)
        for name, before, after in zip(self.program.output_names, self.cotangents, given, strict=True):
            if before is not None and after is not None and not torch.equal(before, after.cpu()):
                raise CheckFailed(f"backward writes to the cotangent of {name}, which its caller still owns")
        return gradients

    def repeats(self) -> None:
        again = self._pull_and_watch(torch.clone)
        try:
            with within("in a second backward through the same graph"):
                exact = Tolerance(self.site.settings.nondet_tol, SAME_GRADIENT if self.site.readings[1:] else 0.0)
                require_same(self.program, again, self.gradients, ("second", "first"), exact)
        except CheckFailed as failure:
            failure.add_line("backward uses up what forward saved, or is not deterministic (gradcheck_nondet_tol)")
            raise

    def takes(self, layout: Callable[[Tensor], Tensor], bounds: Tolerance) -> None:
        with within("for a non-contiguous cotangent"):
            require_same(self.program, self._pull_and_watch(layout), self.gradients, ("strided", "contiguous"), bounds)

    def repeats_in_any_layout(self) -> None:
        if not self.is_handwritten:
            try:  # One backward shows both, if it agrees exactly.
                return self.takes(with_gaps, Tolerance())
            except CheckFailed:
                pass
        self.repeats()
        self.takes(with_gaps, self.bounds)
        self.takes(transposed, self.bounds)

    def gives_zero(self) -> None:
        undefined = [autograd.with_undefined_cotangent(result) for result in self.forward.results]
        for name, roots in [("a zero", [])] * self.is_handwritten + [("an undefined", undefined)]:
            with within(f"for {name} cotangent"):
                found = self.forward.pull_exactly(self._sent(torch.zeros_like), roots)
                for variable, each, usual in zip(self.program.variables, found, self.gradients, strict=True):
                    if each is not None and each.any() and (usual is None or usual.isfinite().all()):
                        raise CheckFailed(f"the gradient of {variable} is not zero, but up to {each.abs().max():.4g}")

    def serves_subsets(self) -> None:
        for live in _subsets(self.program, self.is_handwritten):
            names = ", ".join(str(self.program.variables[at]) for at in live[:3]) + (", ..." if live[3:] else "")
            with within(f"when only {names} require{'' if live[1:] else 's'} grad"):
                found = self.program.forward(self.site.values, live).pull(self.cotangents)
                require_same(self.program, found, self.gradients, ("then", "otherwise"), self.bounds, live)
                del found


def breach_of_contract(site: Site, program: GraphProgram, forward: GraphPass) -> CheckFailed | None:
    """`forward` is the pass that the site was read from, and no other has run since."""
    contract = _Contract(site, program, forward)
    try:
        contract.repeats_in_any_layout()
        contract.gives_zero()
        contract.serves_subsets()
    except CheckFailed as breach:
        return breach.with_traceback(None)
    return None
