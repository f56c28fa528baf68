"""A module as a function of tensors alone, so that no compiler trips over keywords or containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, invoke, with_tensors
from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind
from gradspec._core.tensors import writable


class Flat(nn.Module):
    """Takes the tensors of `call`, and returns the tensors of the module's result."""

    def __init__(self, module: nn.Module, call: FunctionInput) -> None:
        super().__init__()
        self.inner = module
        self.training = module.training
        paths: list[tuple[str, ...]] = []

        # Closures, since a compiler would take the tensors of an attribute for the module's own.
        def assemble(tensors: tuple[Tensor, ...]) -> FunctionInput:
            return with_tensors(call, tensors)

        def flatten(result: Any) -> tuple[Tensor, ...]:
            leaves = trees.tensor_leaves(result)
            paths[:] = [leaf.path for leaf in leaves]
            return tuple(leaf.value for leaf in leaves)

        self._assemble = assemble
        self._flatten = flatten
        self._paths = lambda: paths

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._flatten(invoke(self.inner, self._assemble(tensors)))

    def in_place_of(self, captured: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a capture of this module, so that it takes the inner module's arguments.

        The wrapper returns the tensors of the result under the paths that they have in the inner module's result.
        """

        def run(*args: Any, **kwargs: Any) -> Any:
            results = captured(*call_tensors(FunctionInput(*args, **kwargs)))
            results = (results,) if isinstance(results, Tensor) else results
            if len(results) != len(self._paths()):
                raise CheckFailed(
                    f"the capture returns {len(results)} tensors, and the module {len(self._paths())}",
                    kind=Kind.WRONG_STRUCTURE,
                )
            return trees.from_paths(zip(self._paths(), results, strict=True))

        return run


def inner_of(captured: nn.Module) -> nn.Module:
    """Return the part of a captured `Flat` that holds the module's tensors. An export drops it if there are none."""
    return getattr(captured, "inner", nn.Module())


def example_tensors(call: FunctionInput, place: torch.device) -> tuple[Tensor, ...]:
    """Return the call's tensors as a check passes them: as copies on the device that the module may write to."""
    return tuple(writable(tensor.to(place)) for tensor in call_tensors(copy_call(call)))
