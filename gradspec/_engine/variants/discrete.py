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

_SHARE_FLIPPED = 0.3


def _mask_levels(tensor: Tensor) -> tuple[Any, Any] | None:
    """The two values that a mask is made of."""
    if tensor.dtype == torch.bool:
        return False, True
    levels = tensor.unique().tolist()
    if not tensor.is_floating_point():
        return (0, 1) if set(levels) <= {0, 1} else None
    is_additive = len(levels) == 2 and levels[0] < -tolerances.MASK_MAGNITUDE
    return (levels[0], levels[1]) if is_additive or levels == [0, 1] else None


def is_discrete(tensor: Tensor) -> bool:
    if (
        not is_plain(tensor)
        or tensor.requires_grad
        or tensor.is_complex()
        or is_float8(tensor.dtype)
        or not tensor.numel()
    ):
        return False
    return not tensor.is_floating_point() or _mask_levels(tensor) is not None


def is_mask(tensor: Tensor) -> bool:
    return is_discrete(tensor) and _mask_levels(tensor) is not None


def _is_causal(mask: Tensor) -> bool:
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    future = torch.ones(mask.shape[-2:], dtype=torch.bool).triu(1)
    return bool((mask == future).all() or (mask != future).all())


def _other_mask(mask: Tensor, source: torch.Generator) -> Tensor:
    """Padding stays padding, of another length. No row becomes all true or all false."""
    width = mask.shape[-1]
    if ((mask[..., 1:] != mask[..., :-1]).sum(-1) <= 1).all():
        lengths = torch.randint(1, width, (*mask.shape[:-1], 1), generator=source)
        return mask[..., :1] ^ (torch.arange(width) >= lengths)
    flipped = mask ^ (torch.rand(mask.shape, generator=source) < _SHARE_FLIPPED)
    is_mixed = flipped.any(-1, keepdim=True) & ~flipped.all(-1, keepdim=True)
    return torch.where(is_mixed, flipped, mask)


def _other_vector(values: Tensor, source: torch.Generator) -> Tensor:
    """Offsets keep their ends, and what is sorted stays so."""
    steps = values.diff()
    is_permutation = torch.equal(values.sort().values, torch.arange(len(values), dtype=values.dtype))
    if is_permutation or values.min() < 0:  # A negative number marks what is to be ignored.
        return values[torch.randperm(len(values), generator=source)]
    drawn = torch.randint(int(values.min()), int(values.max()) + 1, values.shape, generator=source).to(values.dtype)
    if (steps >= 0).all() and values[0] == 0:
        return torch.cat([values[:1], drawn[1:-1].sort().values, values[-1:]])
    if (steps >= 0).all() or (steps <= 0).all():
        return drawn.sort(descending=bool(steps.sum() < 0)).values
    return drawn


def other_discrete_values(tensor: Tensor, source: torch.Generator) -> Tensor | None:
    """None for what a module may take on trust: a causal mask, a count of positions, or a single number."""
    if not tensor.dim() or tensor.shape[-1] < 2:
        return None
    if levels := _mask_levels(tensor):
        mask = tensor == levels[1]
        if _is_causal(mask):
            return None
        return torch.full_like(tensor, levels[0]).masked_fill_(_other_mask(mask, source), levels[1])
    if (tensor.diff() == 1).all() or (tensor == tensor.flatten()[0]).all():
        return None
    if tensor.dim() == 1:
        return _other_vector(tensor, source)
    return tensor[..., torch.randperm(tensor.shape[-1], generator=source)]


def stale_tensors(redrawn: FunctionInput, original: FunctionInput) -> set[int]:
    """The ids of the discrete tensors that have not varied. A redrawn mask may have as many true elements as before."""
    pairs = zip(call_tensors(redrawn), call_tensors(original), strict=True)
    return {id(new) for new, old in pairs if is_discrete(new) and (is_mask(new) or same_values(new, old))}


def with_other_values(
    call: FunctionInput, names: Mapping[str, Tensor], is_valid: Callable[[FunctionInput], bool], seed: int
) -> tuple[FunctionInput, list[str]]:
    """The call with the named tensors varied, as far as it stays valid, and the names of those that stayed."""

    def replaced(changes: dict[str, Tensor]) -> FunctionInput:
        by_id = {id(names[name]): values for name, values in changes.items()}
        return map_call(lambda tensor: by_id.get(id(tensor), tensor), call)

    proposed = {name: other_discrete_values(tensor, generator(seed, name)) for name, tensor in names.items()}
    changes = {name: values for name, values in proposed.items() if values is not None}
    if changes and not is_valid(replaced(changes)):
        accepted: dict[str, Tensor] = {}
        for name, values in changes.items():
            if len(changes) > 1 and is_valid(replaced(accepted | {name: values})):
                accepted[name] = values
        changes = accepted
    return replaced(changes), [name for name in names if name not in changes]
