"""What every backward owes its callers, beyond the right numbers for one cotangent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradspec._backends import autograd
from gradspec._core.compare import Sides, Tolerance, tensor_difference
from gradspec._core.dtypes import dtype_name, epsilon
from gradspec._core.errors import CheckFailed, within
from gradspec._core.tensors import is_plain, largest, same_values, transposed, with_gaps
from gradspec._harness.programs import GraphPass, GraphProgram
from gradspec._numerics.site import Site

Gradients = Sequence[Tensor | None]
# Another kernel or order of summation may run, and a float32 step inside backward is allowed.
_SAME = 1e-5
_MOST_ALONE, _FEW = 24, 4


def require_same(
    program: GraphProgram, got: Gradients, wanted: Gradients, sides: Sides, bounds: Tolerance, only: Sequence[int] = ()
) -> None:
    for at in only or range(len(wanted)):
        first, second = got[at], wanted[at]
        if first is second or (first is not None and second is not None and torch.equal(first, second)):
            continue
        like = second if first is None else first
        assert like is not None
        first, second = (torch.zeros_like(like) if side is None else side for side in (first, second))
        if torch.allclose(first, second, rtol=min(bounds.rtol, 1e-9), atol=1e-300):
            continue
        loudest = max((largest(each) for each in wanted if each is not None), default=0.0)
        rounding = 1e3 * epsilon(second.dtype) * max(loudest, largest(first))
        allowed = Tolerance(bounds.atol + bounds.rtol * largest(second) + min(rounding, 1e-3 * loudest + 1e-14))
        label = f"the gradient of {program.variables[at]}"
        if found := tensor_difference(label, first.where(second.isfinite(), second), second, allowed, sides):
            raise CheckFailed(found)


def _watch(node: Any, backward: Callable[..., Any], cotangents: Sequence[Any]) -> Any:
    """Inside the graph, a cotangent may be shared with another branch."""
    before = [each.clone() if isinstance(each, Tensor) else None for each in cotangents]
    result = backward(*cotangents)
    if not all(old is None or same_values(old, new) for old, new in zip(before, cotangents, strict=True)):
        raise CheckFailed(f"{node.name()} writes to its cotangent, which other branches of the graph may share")
    coarsest = max(map(epsilon, autograd.expected_dtypes(node)), default=1.0)
    asked = getattr(node, "needs_input_grad", ())
    for wanted, gradient in zip(asked, result if isinstance(result, tuple) else (result,), strict=False):
        if wanted and isinstance(gradient, Tensor) and epsilon(gradient.dtype) > coarsest:
            raise CheckFailed(
                f"{node.name()} returns a {dtype_name(gradient.dtype)} gradient for a wider input; "
                "autograd casts it back without a word, and the precision is lost"
            )
    return result


def _subsets(program: GraphProgram, has_custom_nodes: bool) -> Iterator[list[int]]:
    everything = range(len(program.variables))
    if len(everything) == 1:
        return
    if len(everything) <= (_MOST_ALONE if has_custom_nodes else _FEW):
        yield from ([at] for at in everything)
        return
    inputs = [at for at in everything if program.variables[at].kind == "input"]
    others = everything[len(inputs) :] or everything
    yield from filter(None, (inputs[: len(everything) - 1], list(others[0::2]), list(others[1::2])))


class _Contract:
    def __init__(self, site: Site, program: GraphProgram, forward: GraphPass) -> None:
        self.site, self.program, self.forward = site, program, forward
        self.cotangents: list[Tensor | None] = [None] * len(site.outputs)
        for reading in site.readings:
            for at in reading.members:
                self.cotangents[at] = reading.cotangents[at]
        self.nodes = autograd.custom_nodes(forward.results)
        self.bounds = Tolerance(site.settings.nondet_tol, _SAME).widened(site.settings.tolerance)
        self.gradients = self._first_pull()

    def _sent(self, change: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
        return [None if each is None else change(self.program.send(each)) for each in self.cotangents]

    def _first_pull(self) -> Gradients:
        given = self._sent(torch.clone)
        with autograd.watching_backward(self.nodes, _watch):
            gradients = self.forward.pull_exactly(given)
        for name, before, after in zip(self.program.output_names, self.cotangents, given, strict=True):
            if before is not None and after is not None and not torch.equal(before, after.cpu()):
                raise CheckFailed(f"backward writes to the cotangent of {name}, which its caller still owns")
        # A backward that returns its own scratch space would overwrite these.
        return [None if each is None else each.clone() for each in gradients] if self.nodes else gradients

    def repeats(self) -> None:
        with within("in a second backward through the same graph"):
            again = self.forward.pull(self.cotangents)
            try:
                exact = Tolerance(self.site.settings.nondet_tol)
                require_same(self.program, again, self.gradients, ("second", "first"), exact)
            except CheckFailed as failure:
                failure.add_line("backward uses up what forward saved, or is not deterministic (gradcheck_nondet_tol)")
                raise

    def gives_zero(self) -> None:
        undefined = [autograd.with_undefined_cotangent(result) for result in self.forward.results]
        for name, roots, fill in (("a zero", [], torch.zeros_like), ("an undefined", undefined, torch.clone)):
            with within(f"for {name} cotangent"):
                found = self.forward.pull_exactly(self._sent(fill), roots)
                for variable, each, usual in zip(self.program.variables, found, self.gradients, strict=True):
                    if each is not None and each.any() and (usual is None or usual.isfinite().all()):
                        raise CheckFailed(f"the gradient of {variable} is not zero, but up to {each.abs().max():.4g}")

    def takes_any_layout(self) -> None:
        for layout in (with_gaps, transposed) if self.nodes else (with_gaps,):
            with within("for a non-contiguous cotangent"):
                found = self.forward.pull_exactly(
                    self._sent(lambda each, to=layout: to(each) if is_plain(each) else each)
                )  # type: ignore[misc]
                require_same(self.program, found, self.gradients, ("strided", "contiguous"), self.bounds)

    def serves_subsets(self) -> None:
        for live in _subsets(self.program, bool(self.nodes)):
            names = ", ".join(str(self.program.variables[at]) for at in live[:3]) + (", ..." if live[3:] else "")
            with within(f"when only {names} require{'' if live[1:] else 's'} grad"):
                found = self.program.forward(self.site.values, live).pull(self.cotangents)
                require_same(self.program, found, self.gradients, ("then", "otherwise"), self.bounds, live)


def require_contract(site: Site, program: GraphProgram, forward: GraphPass) -> None:
    """`forward` is a pass at the site from which nothing has been pulled that could have spoilt it."""
    contract = _Contract(site, program, forward)
    contract.repeats()
    contract.takes_any_layout()
    contract.gives_zero()
    del contract.forward
    contract.serves_subsets()
