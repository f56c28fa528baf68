"""Turns samples written with tensor specs and ranges into real ones."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, map_arguments, map_call
from gradspec._core.dtypes import at_precision, is_inexact
from gradspec._core.errors import UsageError
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tensors import copy_tensor
from gradspec._spec.ranges import Assignment, Range, Varying, resolved
from gradspec._spec.samples import ModuleInput
from gradspec._spec.tensor_specs import TensorSpec

_MOST_TRIED = 100


def _leaves(*calls: FunctionInput | None) -> list[Any]:
    return [leaf.value for call in calls if call for leaf in trees.leaves((call.args, call.kwargs))]


def ranges_of(sample: ModuleInput) -> list[Range]:
    found: dict[Range, Range] = {}
    for leaf in _leaves(sample.constructor_input, sample.forward_input):
        for part in (*leaf.shape, leaf.high) if isinstance(leaf, TensorSpec) else (leaf,):
            for each in part.ranges() if isinstance(part, Varying) else ():
                if found.setdefault(each, each).values != each.values:
                    raise UsageError(f"two different ranges are named {each.name!r}")
    return list(found)


def assigned(sample: ModuleInput, assignment: Assignment) -> ModuleInput:
    def settle(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec):
            return resolved(leaf, assignment)
        shape = tuple(resolved(size, assignment) for size in leaf.shape)
        return attrs.evolve(leaf, shape=shape, high=resolved(leaf.high, assignment))

    forward = sample.forward_input and map_arguments(settle, sample.forward_input)
    return attrs.evolve(
        sample, constructor_input=map_arguments(settle, sample.constructor_input), forward_input=forward
    )


def _adopt(tensor: Tensor, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    twin = copy_tensor(tensor, at_precision(tensor.dtype, dtype))
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin.detach(), tensor.requires_grad)
    return twin.requires_grad_(requires_grad and is_inexact(twin.dtype))


def materialize(call: FunctionInput, device: Any, dtype: torch.dtype, requires_grad: bool) -> FunctionInput:
    """Specs are drawn. Given tensors are cast; if none asks for a gradient, all floating ones get one."""
    has_specs = any(isinstance(leaf, TensorSpec) for leaf in _leaves(call))
    chosen = has_specs or any(tensor.requires_grad for tensor in call_tensors(call))
    call = map_call(lambda t: _adopt(t.to(device), dtype, requires_grad and (t.requires_grad or not chosen)), call)
    return map_arguments(
        lambda leaf: leaf.make(device, dtype, requires_grad) if isinstance(leaf, TensorSpec) else leaf, call
    )


def _made(sample: ModuleInput, device: Any, dtype: torch.dtype, requires_grad: bool) -> ModuleInput:
    constructor = materialize(sample.constructor_input, device, dtype, False)
    forward = sample.forward_input and materialize(sample.forward_input, device, dtype, requires_grad)
    return attrs.evolve(sample, constructor_input=constructor, forward_input=forward)


def is_accepted(module_cls: Any, sample: ModuleInput, dtype: torch.dtype) -> bool:
    """Ranges also hold combinations that make no sense, such as a kernel wider than its input."""
    try:
        with freeze_rng_state():
            made = _made(sample, "cpu", dtype if dtype.is_complex else torch.get_default_dtype(), False)
            module = module_cls(*made.constructor_input.args, **made.constructor_input.kwargs)
            if made.forward_input is not None and not dtype.is_complex:
                module(*made.forward_input.args, **made.forward_input.kwargs)
    except Exception:
        return False
    return True


def _candidates(ranges: list[Range]) -> Iterator[Assignment]:
    yield {each: each.values[-1] for each in ranges}
    source = random.Random(0)
    for _ in range(_MOST_TRIED):
        yield {each: source.choice(each.values) for each in ranges}


def _representative(module_cls: Any, sample: ModuleInput, dtype: torch.dtype) -> ModuleInput:
    """What an ordinary run uses: the last value of each range or, if the module refuses that, a fixed other choice."""
    if not (ranges := ranges_of(sample)):
        return sample
    choices = (assigned(sample, assignment) for assignment in _candidates(ranges))
    first = assigned(sample, next(_candidates(ranges)))
    return next((each for each in choices if is_accepted(module_cls, each, dtype)), first)


@attrs.frozen
class ShortForm:
    """Stands in for `module_inputs_func`, so that users' own tests need not know the form."""

    samples: tuple[ModuleInput, ...]

    def __call__(
        self, module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, training: bool = True, **_: Any
    ) -> list[ModuleInput]:
        return [
            _made(_representative(module_info.module_cls, sample, dtype), device, dtype, requires_grad)
            for sample in self.samples
        ]
