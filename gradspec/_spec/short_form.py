"""Turns samples written with tensor specs and ranges into real ones."""

from __future__ import annotations

import random
import re
import traceback
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_arguments, map_call, named_tensors
from gradspec._core.dtypes import at_precision, is_inexact
from gradspec._core.errors import UsageError
from gradspec._core.masks import default_variables
from gradspec._core.refusals import is_raised_aloud
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tensors import copy_tensor
from gradspec._core.user_code import users_frames
from gradspec._spec.ranges import Assignment, Range, Varying, resolved
from gradspec._spec.samples import ModuleInput
from gradspec._spec.tensor_specs import TensorSpec

# How many combinations of values are tried in search of one that the module accepts.
_MOST_TRIED = 100
# torch's own checks that a window fits its input. A module that uses such a layer leaves this check to it.
_SIZES_DO_NOT_FIT = re.compile(
    r"Kernel size can't be greater|Output size is too small|Padding size should be less|"
    r"Padding value causes wrapping|pad should be (at most|smaller than) half|Expected more than 1 (value|spatial)"
)


def _leaves(*calls: FunctionInput | None) -> list[Any]:
    return [leaf.value for call in calls if call for leaf in trees.leaves((call.args, call.kwargs))]


def ranges_of(sample: ModuleInput) -> list[Range]:
    """Return each distinct range in the sample, in the order of first appearance."""
    found: dict[Range, Range] = {}
    for leaf in _leaves(sample.constructor_input, sample.forward_input):
        parts = (*leaf.shape, leaf.high) if isinstance(leaf, TensorSpec) else (leaf,)
        for part in parts:
            if not isinstance(part, Varying):
                continue
            for range_ in part.ranges():
                if found.setdefault(range_, range_).values != range_.values:
                    raise UsageError(f"two different ranges are named {range_.name!r}")
    return list(found)


def assigned(sample: ModuleInput, assignment: Assignment) -> ModuleInput:
    """Return the sample with each range replaced by its assigned value."""

    def settle(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec):
            return resolved(leaf, assignment)
        shape = tuple(resolved(size, assignment) for size in leaf.shape)
        return attrs.evolve(leaf, shape=shape, high=resolved(leaf.high, assignment))

    forward = sample.forward_input and map_arguments(settle, sample.forward_input)
    return attrs.evolve(
        sample, constructor_input=map_arguments(settle, sample.constructor_input), forward_input=forward
    )


def _cast_copy(tensor: Tensor, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    copy = copy_tensor(tensor, at_precision(tensor.dtype, dtype))
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy.detach(), tensor.requires_grad)
    return copy.requires_grad_(requires_grad and is_inexact(copy.dtype))


def materialize(call: FunctionInput, device: Any, dtype: torch.dtype, requires_grad: bool) -> FunctionInput:
    """Return the call with its specs drawn and its tensors cast and moved.

    If the call has no specs and none of its tensors requires a gradient, all floating ones but the masks get one.
    """
    if any(isinstance(leaf, TensorSpec) for leaf in _leaves(call)):
        variables = {id(tensor) for tensor in call_tensors(call) if tensor.requires_grad}
    else:
        variables = default_variables(named_tensors(nn.Module.forward, call))

    def cast(tensor: Tensor) -> Tensor:
        return _cast_copy(tensor.to(device), dtype, requires_grad and id(tensor) in variables)

    def draw(leaf: Any) -> Any:
        return leaf.make(device, dtype, requires_grad) if isinstance(leaf, TensorSpec) else leaf

    return map_arguments(draw, map_call(cast, call))


def _made(sample: ModuleInput, device: Any, dtype: torch.dtype, requires_grad: bool) -> ModuleInput:
    constructor = materialize(sample.constructor_input, device, dtype, False)
    forward = sample.forward_input and materialize(sample.forward_input, device, dtype, requires_grad)
    return attrs.evolve(sample, constructor_input=constructor, forward_input=forward)


def _is_rejection(error: Exception) -> bool:
    """Return whether the module rejected its sample on purpose, and did not crash by accident."""
    if is_raised_aloud(error) or not users_frames(error):  # Without a frame of the user's, the module is torch's.
        return True
    return _is_raised_in_constructor(error) or bool(_SIZES_DO_NOT_FIT.search(str(error)))


def _is_raised_in_constructor(error: Exception) -> bool:
    """Return whether one of torch's layers rejected its arguments, such as heads that do not divide the width."""
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    is_statement = (innermost.line or "").startswith(("raise", "assert"))
    return innermost.name == "__init__" and is_statement and isinstance(error, (ValueError, AssertionError))


def is_accepted(module_cls: Any, sample: ModuleInput, dtype: torch.dtype) -> bool:
    """Return False if the module rejects the sample on purpose.

    Ranges also hold combinations that make no sense, such as a kernel that is wider than its input. A sample on which
    the module crashes by accident is accepted, so that the checks report the crash.
    """
    try:
        with freeze_rng_state():
            made = _made(sample, "cpu", dtype if dtype.is_complex else torch.get_default_dtype(), False)
            module = invoke(module_cls, made.constructor_input)
            if made.forward_input is not None and not dtype.is_complex:
                invoke(module, made.forward_input)
    except Exception as error:
        return not _is_rejection(error)
    return True


def _candidates(ranges: list[Range]) -> Iterator[Assignment]:
    """Yield the last value of each range, and then random combinations, the same ones each time."""
    yield {range_: range_.values[-1] for range_ in ranges}
    source = random.Random(0)
    for _ in range(_MOST_TRIED):
        yield {range_: source.choice(range_.values) for range_ in ranges}


def _representative(module_cls: Any, sample: ModuleInput, dtype: torch.dtype) -> ModuleInput:
    """Return what an ordinary run uses: the last value of each range, or others if the module rejects those."""
    if not (ranges := ranges_of(sample)):
        return sample
    choices = (assigned(sample, assignment) for assignment in _candidates(ranges))
    first = assigned(sample, next(_candidates(ranges)))
    return next((choice for choice in choices if is_accepted(module_cls, choice, dtype)), first)


@attrs.frozen
class ShortForm:
    """The `module_inputs_func` of an entry that lists its samples, so that a test can call either kind alike."""

    samples: tuple[ModuleInput, ...]

    def __call__(
        self, module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool, training: bool = True, **_: Any
    ) -> list[ModuleInput]:
        return [
            _made(_representative(module_info.module_cls, sample, dtype), device, dtype, requires_grad)
            for sample in self.samples
        ]
