"""The usual form of gradcheck for a module: its parameters are passed as inputs, and the function closes over it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import graph_leaves
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, invoke, map_call, named_tensors
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tensors import is_plain, same_values
from gradspec._spec.entry import ModuleInfo


def _outputs(func: Callable[..., Any], call: FunctionInput) -> list[Tensor]:
    with freeze_rng_state(), torch.enable_grad():
        return trees.tensors(invoke(func, map_call(torch.clone, copy_call(call))))


@contextmanager
def putting_back(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.data, tensor.requires_grad, tensor.grad) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, data, requires_grad, grad in saved:
            tensor.data = data
            tensor.requires_grad_(requires_grad)
            tensor.grad = grad


def closed_over(func: Callable[..., Any], call: FunctionInput) -> list[Tensor]:
    """The inputs that must be changed in place, since `func`, given copies, still reads some of them."""
    leaves = [tensor for tensor in call_tensors(call) if tensor.requires_grad and tensor.is_leaf and is_plain(tensor)]
    copies = copy_call(call)
    try:
        before = _outputs(func, copies)
        with putting_back(leaves):
            for leaf in leaves:
                leaf.data = 0.9 * leaf.data + 0.01
            after = _outputs(func, copies)
    except Exception:  # The check itself reports it.
        return []
    is_in_graph = not set(map(id, graph_leaves(before))).isdisjoint(map(id, leaves))
    return leaves if is_in_graph or not all(map(same_values, before, after)) else []


class InPlace(nn.Module):
    """Holds the very tensors as its parameters, which the checks vary in place."""

    def __init__(
        self, func: Callable[..., Any], call: FunctionInput, tensors: Sequence[Tensor], data: Sequence[Tensor]
    ) -> None:
        super().__init__()
        names = {id(tensor): name for name, tensor in named_tensors(func, call).items()}
        for position, (tensor, values) in enumerate(zip(tensors, data, strict=True)):
            tensor.data = values.clone()
            name = names.get(id(tensor), f"target[{position}]").replace(".", "_")
            self._parameters[name] = cast(nn.Parameter, tensor.requires_grad_())
        self.forward = lambda: invoke(func, call)


def in_place_entry(
    func: Callable[..., Any], call: FunctionInput, tensors: Sequence[Tensor], **options: Any
) -> ModuleInfo:
    """Use it inside `putting_back(tensors)`."""
    maker = functools.partial(InPlace, func, call, tensors, [tensor.data for tensor in tensors])
    return ModuleInfo(maker, inputs=FunctionInput(), dtypes=tensors[0].dtype, **options)
