"""The compiler protocol: a function from a module and a call to something that runs in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, map_call
from gradspec._core.errors import CheckFailed
from gradspec._core.tensors import writable

FLAT_PREFIX = "inner."


@attrs.frozen(kw_only=True)
class Captured:
    """`owner` holds the parameters and buffers that `run` uses, with `prefix` in front of their names."""

    run: Callable[..., Any]
    owner: nn.Module
    prefix: str = ""
    #: The highest derivative that it has.
    order: int = 1
    #: Whether Python state stays as it was at capture, and only the tensors of the result come back.
    frozen: bool = False


Capture = Callable[[nn.Module, FunctionInput], Captured]


class Flat(nn.Module):
    """The module as a function of tensors alone, so that no capture trips over keywords or containers."""

    def __init__(self, module: nn.Module, call: FunctionInput) -> None:
        super().__init__()
        self.inner = module
        self.training = module.training
        paths: list[tuple[str, ...]] = []

        # Closures, since a capture would take the tensors of an attribute for the module's own.
        def assemble(tensors: tuple[Tensor, ...]) -> FunctionInput:
            chosen = dict(zip(map(id, call_tensors(call)), tensors, strict=True))
            return map_call(lambda given: chosen[id(given)], call)

        def flatten(result: Any) -> tuple[Tensor, ...]:
            leaves = trees.tensor_leaves(result)
            paths[:] = [leaf.path for leaf in leaves]
            return tuple(leaf.value for leaf in leaves)

        self._assemble, self._flatten, self._paths = assemble, flatten, lambda: paths

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = self._assemble(tensors)
        return self._flatten(self.inner(*call.args, **call.kwargs))

    def in_place_of(self, captured: Callable[..., Any]) -> Callable[..., Any]:
        """Takes the module's own arguments, and gives the tensors of its result under their paths."""

        def run(*args: Any, **kwargs: Any) -> Any:
            results = captured(*call_tensors(FunctionInput(*args, **kwargs)))
            results = (results,) if isinstance(results, Tensor) else results
            if len(results) != len(self._paths()):
                raise CheckFailed(f"the capture returns {len(results)} tensors, and the module {len(self._paths())}")
            return trees.from_paths(zip(self._paths(), results, strict=True))

        return run


def example_tensors(call: FunctionInput, place: torch.device) -> tuple[Tensor, ...]:
    """As a check passes them: copies that the module may write to."""
    return tuple(writable(each.to(place)) for each in call_tensors(copy_call(call)))
