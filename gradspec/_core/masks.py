"""Recognises floating masks, and so decides which of a user's inputs to differentiate."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._core.tolerances import MASK_MAGNITUDE


def _is_float_mask(name: str, tensor: Tensor) -> bool:
    """Whether the tensor holds only 0 and 1, or only 0 and values such as -1e9 and -inf that are added to scores."""
    if not tensor.is_floating_point() or not is_plain(tensor) or tensor.is_meta:
        return False
    is_zero = tensor == 0
    is_one = tensor == 1
    if is_zero.all() or is_one.all():
        return "mask" in name.lower()  # It may as well be an initial state, or a scale.
    return bool((is_zero | is_one).all() or (is_zero | (tensor < -MASK_MAGNITUDE)).all())


def default_variables(inputs: Mapping[str, Tensor]) -> set[int]:
    """Returns the ids of the inputs to differentiate: those that require grad or, if none does, the floating ones.

    Masks are left out: no caller wants their gradient, and many kernels give none. The first input is never taken for
    a mask, since data such as `torch.eye(3)` looks like one.
    """
    chosen = {id(tensor) for tensor in inputs.values() if tensor.requires_grad}
    if chosen:
        return chosen
    for position, (name, tensor) in enumerate(inputs.items()):
        if is_inexact(tensor.dtype) and (position == 0 or not _is_float_mask(name, tensor)):
            chosen.add(id(tensor))
    return chosen
