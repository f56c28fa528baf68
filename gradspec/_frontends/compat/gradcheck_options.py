"""What the `check_*` and `masked` keywords of torch's gradcheck ask for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradspec._backends.autograd import autograd_vmap, backward, graph_leaves, with_undefined_cotangent
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NothingCompared, must_work, within
from gradspec._core.faults import Kind
from gradspec._core.rng import freeze_rng_state, generator, noise_like
from gradspec._core.tensors import dense, is_plain
from gradspec._engine import Fixed, difference
from gradspec._engine.observation import observed

Function = Callable[..., Any]
#: Checks the gradients of a function at these inputs, or raises.
Checker = Callable[[Function, Any], object]
_BATCH = 2


def _floating_outputs(func: Function, call: FunctionInput) -> list[Tensor]:
    with must_work("forward"), freeze_rng_state():
        return [tensor for tensor in trees.tensors(invoke(func, call)) if is_inexact(tensor.dtype)]


def _differentiable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad and is_plain(tensor)]


def _roots(func: Function, call: FunctionInput) -> list[Tensor]:
    return _differentiable(_floating_outputs(func, map_call(torch.clone, call)))


def require_undefined_gradients(func: Function, call: FunctionInput) -> None:
    roots = list(map(with_undefined_cotangent, _roots(func, call)))
    leaves = _differentiable(call_tensors(call))
    with within("for undefined cotangents (check_undefined_grad)"):
        with must_work("backward"):
            found = backward(roots, list(map(torch.ones_like, roots)), leaves) if roots and leaves else []
        if any(tensor is not None and dense(tensor).nan_to_num().any() for tensor in found):
            raise CheckFailed("a gradient is not zero", kind=Kind.WRONG_GRADIENT)


def _require_like_a_loop(function: Function, like: Sequence[Tensor], batched: Function) -> None:
    source = generator("batch")
    rows = [[noise_like(tensor, source).to(tensor.device) for tensor in like] for _ in range(_BATCH)]
    looped = [torch.stack(column) for column in zip(*(function(*row) for row in rows), strict=True)]
    with must_work("vmap"):
        found = batched(*(torch.stack(column) for column in zip(*rows, strict=True)))
    if failure := difference(
        observed("the result", found), observed("the result", looped), Fixed(), ("vmap", "a loop")
    ):
        raise failure


def require_batched_gradients(func: Function, call: FunctionInput) -> None:
    roots = _roots(func, call)
    leaves = [
        tensor
        for tensor in _differentiable(call_tensors(call))
        if id(tensor) in map(id, graph_leaves(roots)) or not tensor.is_leaf
    ]

    def pull(*cotangents: Tensor, is_batched: bool = False) -> list[Tensor]:
        found = torch.autograd.grad(
            roots, leaves, cotangents, retain_graph=True, allow_unused=True, is_grads_batched=is_batched
        )
        return [tensor for tensor in found if tensor is not None]

    if roots and leaves:
        with within("for batched cotangents (check_batched_grad)"):
            _require_like_a_loop(pull, roots, functools.partial(pull, is_batched=True))


def _pushed(
    func: Function, call: FunctionInput, varied: Tensor, point: Tensor, tangent: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the outputs and their tangents by forward mode, with `point` in place of the input `varied`."""
    with forward_ad.dual_level(), torch.enable_grad():
        dual = forward_ad.make_dual(point, tangent)
        pairs = map(
            forward_ad.unpack_dual,
            _floating_outputs(func, map_call(lambda tensor: dual if tensor is varied else tensor, call)),
        )
        found = [(value.detach(), torch.zeros_like(value) if slope is None else slope) for value, slope in pairs]
    return [value for value, _ in found], [slope for _, slope in found]


def _along(func: Function, call: FunctionInput, varied: Tensor, direction: Tensor) -> Function:
    """Return a function of the distance along a direction, whose backward gives forward mode's derivative."""

    def moved(distance: Tensor) -> Tensor:
        return (varied.detach() + distance.detach().to(varied.device) * direction).requires_grad_()

    def values(distance: Tensor) -> list[Tensor]:
        slopes = _pushed(func, call, varied, moved(distance), direction)
        return [
            value + slope.detach() * (distance - distance.detach()).to(value.device)
            for value, slope in zip(*slopes, strict=True)
        ]

    return values


def require_forward_mode(func: Function, call: FunctionInput, check_gradients: Checker, is_batched: bool) -> None:
    source = generator("forward mode")
    for name, varied in named_tensors(func, call).items():
        if not varied.requires_grad:
            continue
        direction = noise_like(varied, source).to(varied.device)
        distance = torch.zeros((), dtype=varied.dtype.to_real(), requires_grad=True)
        with within(f"in forward mode, along a direction in {name!r}"), contextlib.suppress(NothingCompared):
            check_gradients(_along(func, call, varied, direction), distance)
        if is_batched:

            def push(tangent: Tensor, varied: Tensor = varied) -> list[Tensor]:
                return _pushed(func, call, varied, varied, tangent)[1]

            with within("for batched tangents (check_batched_forward_grad)"):
                _require_like_a_loop(push, [varied], autograd_vmap(push))


def gradient_function(
    func: Function, call: FunctionInput, cotangents: Sequence[Tensor] | None
) -> tuple[Function, FunctionInput]:
    """Return backward as a function of the inputs and the cotangents, and arguments for it."""
    outputs = _floating_outputs(func, map_call(torch.clone, call))
    source = generator("cotangents")
    seeds = cotangents or [noise_like(tensor, source).to(tensor.device) for tensor in outputs]

    def gradients(inputs: tuple[Any, ...], cotangents: list[Tensor]) -> list[Tensor]:
        inner = FunctionInput(*inputs)
        pairs = [pair for pair in zip(_floating_outputs(func, inner), cotangents, strict=True) if pair[0].requires_grad]
        leaves = _differentiable(call_tensors(inner))
        found = backward([root for root, _ in pairs], [seed for _, seed in pairs], leaves, create_graph=True)
        return [tensor for tensor in found if tensor is not None]

    return gradients, FunctionInput(call.args, [tensor.detach().requires_grad_() for tensor in seeds])


def with_all_elements_stored(call: FunctionInput) -> FunctionInput:
    """For `masked=False`: the zeros that a sparse input leaves out are variables too."""

    def stored(tensor: Tensor) -> Tensor:
        if tensor.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc) or not tensor.requires_grad:
            return tensor
        values = tensor.detach().to_dense()
        return values.sparse_mask(torch.ones_like(values).to_sparse(layout=tensor.layout)).requires_grad_()

    return map_call(stored, call)
