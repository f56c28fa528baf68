"""Other values for masks, lengths and indices, of the same kind as the given ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradspec._core import tolerances
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.dtypes import is_float8
from gradspec._core.rng import generator
from gradspec._core.tensors import is_plain, same_values

# Enough that a short row changes, and few enough that the mask keeps about its density.
_SHARE_FLIPPED = 0.3


def _mask_levels(tensor: Tensor) -> tuple[Any, Any] | None:
    """Returns the two values that a mask is made of, the lower one first, or None if the tensor is no mask."""
    if tensor.dtype == torch.bool:
        return False, True
    if not tensor.is_floating_point():
        return (0, 1) if set(tensor.unique().tolist()) <= {0, 1} else None
    lowest, highest = (bound.item() for bound in tensor.aminmax())
    is_additive = lowest < -tolerances.MASK_MAGNITUDE and lowest < highest
    if not is_additive and (lowest, highest) != (0, 1):
        return None
    return (lowest, highest) if ((tensor == lowest) | (tensor == highest)).all() else None


def is_discrete(tensor: Tensor) -> bool:
    """Whether the tensor holds indices, counts or a mask, which cannot be scaled or blended."""
    if not is_plain(tensor) or tensor.requires_grad or not tensor.numel():
        return False
    if tensor.is_complex() or is_float8(tensor.dtype):
        return False
    return not tensor.is_floating_point() or _mask_levels(tensor) is not None


def is_mask(tensor: Tensor) -> bool:
    """Whether the tensor is a mask: boolean, of 0 and 1, or additive."""
    return is_discrete(tensor) and _mask_levels(tensor) is not None


def _is_causal(mask: Tensor) -> bool:
    """Whether a boolean mask separates each position's future from its past, in either polarity."""
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    future = torch.ones(mask.shape[-2:], dtype=torch.bool).triu(1)
    return bool((mask == future).all() or (mask != future).all())


def _other_mask(mask: Tensor, source: torch.Generator) -> Tensor:
    """Returns another boolean mask. Padding stays padding, of another length. No row becomes all true or all false."""
    width = mask.shape[-1]
    changes_in_row = (mask[..., 1:] != mask[..., :-1]).sum(-1)
    if (changes_in_row <= 1).all():
        lengths = torch.randint(1, width, (*mask.shape[:-1], 1), generator=source)
        return mask[..., :1] ^ (torch.arange(width) >= lengths)
    flipped = mask ^ (torch.rand(mask.shape, generator=source) < _SHARE_FLIPPED)
    is_mixed = flipped.any(-1, keepdim=True) & ~flipped.all(-1, keepdim=True)
    return torch.where(is_mixed, flipped, mask)


def _other_vector(values: Tensor, source: torch.Generator) -> Tensor:
    """Returns other integers in the same range. A permutation stays one, offsets keep their ends, and order is kept."""
    is_permutation = torch.equal(values.sort().values, torch.arange(len(values), dtype=values.dtype))
    if is_permutation or values.min() < 0:  # A negative number marks what is to be ignored.
        return values[torch.randperm(len(values), generator=source)]
    drawn = torch.randint(int(values.min()), int(values.max()) + 1, values.shape, generator=source).to(values.dtype)
    steps = values.diff()
    is_ascending = (steps >= 0).all()
    if is_ascending and values[0] == 0:
        return torch.cat([values[:1], drawn[1:-1].sort().values, values[-1:]])
    if is_ascending or (steps <= 0).all():
        return drawn.sort(descending=bool(steps.sum() < 0)).values
    return drawn


def other_discrete_values(tensor: Tensor, source: torch.Generator) -> Tensor | None:
    """Returns other values of the same kind.

    Returns None for what a module may take on trust: a causal mask, a count of positions, or a single number.
    """
    if not tensor.dim() or tensor.shape[-1] < 2:
        return None
    if levels := _mask_levels(tensor):
        low, high = levels
        mask = tensor == high
        if _is_causal(mask):
            return None
        return torch.full_like(tensor, low).masked_fill_(_other_mask(mask, source), high)
    if (tensor.diff() == 1).all() or (tensor == tensor.flatten()[0]).all():
        return None
    if tensor.dim() == 1:
        return _other_vector(tensor, source)
    return tensor[..., torch.randperm(tensor.shape[-1], generator=source)]


def stale_tensors(redrawn: FunctionInput, original: FunctionInput) -> set[int]:
    """Returns the ids of the discrete tensors that a new draw has not varied.

    Masks always count, since a redrawn one may have as many true elements as before.
    """
    pairs = zip(call_tensors(redrawn), call_tensors(original), strict=True)
    return {id(new) for new, old in pairs if is_discrete(new) and (is_mask(new) or same_values(new, old))}


def with_other_values(
    call: FunctionInput, tensors: Mapping[str, Tensor], is_valid: Callable[[FunctionInput], bool], seed: int
) -> tuple[FunctionInput, list[str]]:
    """Returns the call with these tensors varied, as far as it stays valid, and the names of those that stayed."""

    def replaced(changes: dict[str, Tensor]) -> FunctionInput:
        by_id = {id(tensors[name]): values for name, values in changes.items()}
        return map_call(lambda tensor: by_id.get(id(tensor), tensor), call)

    proposed = {name: other_discrete_values(tensor, generator(seed, name)) for name, tensor in tensors.items()}
    changes = {name: values for name, values in proposed.items() if values is not None}
    if changes and not is_valid(replaced(changes)):
        accepted: dict[str, Tensor] = {}
        if len(changes) > 1:
            for name, values in changes.items():
                if is_valid(replaced(accepted | {name: values})):
                    accepted[name] = values
        changes = accepted
    return replaced(changes), [name for name in tensors if name not in changes]
