"""Other values for a call or a module that stay valid for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import UsageError
from gradspec._core.tensors import copy_tensor, in_layout_of, is_plain, overlaps, peak, same_values
from gradspec._engine.case import Case
from gradspec._engine.variants.discrete import is_discrete
from gradspec._spec.samples import ModuleInput
from gradspec._spec.tensor_specs import declared_range

# A blend takes a tenth to four tenths from the neighbour. Multiples of the golden ratio spread evenly over that.
_LEAST_BLEND = 0.1
_BLEND_RANGE = 0.3
_GOLDEN_RATIO = 0.618
# Drawing noise costs more than the step that it disturbs, so longer noise repeats. The length is a prime, and so lines
# up with the rows of no tensor.
_LONGEST_NOISE = 65521


def _is_movable(tensor: Tensor) -> bool:
    """Whether each element is a float that can be changed on its own."""
    return is_inexact(tensor.dtype) and is_plain(tensor) and not overlaps(tensor)


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Returns a new leaf like `tensor` that holds these values."""
    return in_layout_of(tensor, values.to(tensor.dtype)).requires_grad_(tensor.requires_grad)


def blend(tensor: Tensor, draw: int) -> Tensor:
    """Returns each row mixed with its neighbour, which keeps ranges, signs and sums along rows. Draw 0 is a copy."""
    if not _is_movable(tensor) or tensor.numel() < 2 or draw == 0:
        return copy_tensor(tensor)
    values = tensor.detach()
    axis = next(dim for dim, size in enumerate(values.shape) if size > 1)
    share = _LEAST_BLEND + _BLEND_RANGE * (draw * _GOLDEN_RATIO % 1)
    mixed = values.roll(1, axis).mul_(share).add_(values, alpha=1 - share)
    if not math.isfinite(peak(mixed)):
        mixed = torch.where(mixed.isfinite(), mixed, values)
    return _with_values(tensor, mixed)


def form_of(call: FunctionInput) -> list[object]:
    """Returns a description of everything about a call but the values of its tensors."""
    described: list[object] = []
    for path, _, value, _ in trees.leaves((call.args, call.kwargs)):
        if isinstance(value, Tensor):
            described.append((path, value.dtype, value.shape if is_plain(value) else value.layout))
        else:
            described.append((path, value if isinstance(value, trees.ATOMS) else type(value)))
    return [*described, len(call_tensors(call))]  # The count tells whether a tensor is passed twice.


def same_form(first: FunctionInput, second: FunctionInput) -> bool:
    """Whether two calls differ at most in the values of their tensors."""
    return form_of(first) == form_of(second)


def _has_other_values(first: ModuleInput, second: ModuleInput) -> bool:
    """Whether two samples differ in the values of their input tensors, and in nothing else."""
    if first.forward_input is None or second.forward_input is None:
        return False
    return (
        same_form(first.constructor_input, second.constructor_input)
        and same_form(first.forward_input, second.forward_input)
        and not all(map(same_values, call_tensors(first.forward_input), call_tensors(second.forward_input)))
    )


def redrawn(case: Case, draw: int, varies_all: bool = False) -> FunctionInput:
    """Returns the sample's call with other values. Each `draw` gives other ones, and 0 gives the sample's own.

    A random sample is drawn again. In a fixed one, each differentiable tensor is mixed from its own rows. A tensor that
    needs no gradient is often a target or a table with rules of its own, and is mixed only with `varies_all`.
    """
    if draw:
        with contextlib.suppress(UsageError, KeyError):  # The sample function need not work, or agree, on each draw.
            again = case.samples(draw=draw)[case.sample_name]
            if _has_other_values(again, case.sample):
                return again.forward_input

    def vary(tensor: Tensor) -> Tensor:
        is_free = tensor.requires_grad or (varies_all and not is_discrete(tensor))
        return blend(tensor, draw) if is_free else copy_tensor(tensor)

    return map_call(vary, case.call)


def sibling_calls(case: Case) -> list[FunctionInput]:
    """Returns the calls of the entry's other samples that construct the same kind of module, from the next one on."""
    samples = case.samples()
    names = list(samples)
    if case.sample_name in names:
        position = names.index(case.sample_name)
        names = names[position + 1 :] + names[:position]
    own_form = form_of(case.sample.constructor_input) if names else None
    alike = [samples[name] for name in names if form_of(samples[name].constructor_input) == own_form]
    return [sample.forward_input for sample in alike if sample.forward_input]


def valid_range(tensor: Tensor) -> tuple[float, float]:
    """Returns the range in which other values of this input must lie.

    Unless one is declared, values of one sign keep that sign, and values from 0 to 1 are taken for probabilities.
    """
    if declared := declared_range(tensor):
        return declared
    low = tensor.detach().real.min().item()
    high = tensor.detach().real.max().item()
    if low >= 0 and high <= 1:
        return 0.0, 1.0
    if low >= 0:
        return 0.0, math.inf
    if high <= 0:
        return -math.inf, 0.0
    return -math.inf, math.inf


def rescaled(tensor: Tensor, factor: float, shift: float = 0.0) -> Tensor | None:
    """Returns `tensor * factor + shift` as a new leaf, or None if that leaves its range."""
    if not is_plain(tensor) or not is_inexact(tensor.dtype) or not tensor.numel():
        return None
    low, high = valid_range(tensor)
    values = tensor.detach() * factor + shift
    if not (low <= values.real.min().item() and values.real.max().item() <= high):
        return None
    return values.requires_grad_(tensor.requires_grad)


def is_scalable(tensor: Tensor, factor: float) -> bool:
    """Whether the tensor is no mask, and stays finite and inside its range when multiplied by `factor`."""
    scaled = None if is_discrete(tensor) else rescaled(tensor, factor)
    return scaled is not None and bool(scaled.isfinite().all())


def uniform_noise(like: Tensor, size: float, source: np.random.Generator) -> Tensor:
    """Returns real noise from `-size` to `size` in the shape of `like`, on its device, in at least 32 bits.

    It comes from NumPy, out of sight of what replays torch's random numbers.
    """
    count = like.numel()
    drawn = torch.from_numpy(size * source.uniform(-1, 1, min(count, _LONGEST_NOISE)))
    noise = drawn.to(torch.promote_types(like.dtype.to_real(), torch.float32)).to(like.device)
    if count > _LONGEST_NOISE:
        noise = noise.repeat(math.ceil(count / _LONGEST_NOISE))[:count]
    return noise.view(like.shape)


def with_noise(tensor: Tensor, size: float, source: np.random.Generator) -> Tensor:
    """Returns the tensor with each element moved by up to this share of itself, as rounding would move it.

    It is differentiable.
    """
    if not is_plain(tensor) or not is_inexact(tensor.dtype):
        return tensor
    moved = torch.addcmul(tensor, tensor, uniform_noise(tensor, size, source)).to(tensor.dtype)
    if math.isfinite(peak(moved)):
        return moved
    return torch.where(moved.isfinite(), moved, tensor)


def perturbed(tensor: Tensor, size: float, source: np.random.Generator) -> Tensor:
    """As `with_noise`, but returns a new leaf with the tensor's strides."""
    if not _is_movable(tensor) or not size:
        return copy_tensor(tensor)
    return _with_values(tensor, with_noise(tensor.detach(), size, source))


def sparing_ones(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change` to all elements but 1 and -1, which are exact in any dtype and often serve as labels."""
    if not _is_movable(tensor):
        return copy_tensor(tensor)
    return _with_values(tensor, torch.where(tensor.abs() == 1, tensor, change(tensor)).detach())
