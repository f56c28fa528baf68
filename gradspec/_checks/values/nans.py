"""The part of `forward` that looks for NaN in outputs and buffers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradspec._backends.modes import FunctionMode
from gradspec._checks.shared.failures import failure_in
from gradspec._core import trees
from gradspec._core.calls import map_call
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, listed
from gradspec._core.faults import Kind
from gradspec._core.tensors import computable, dense, index_label, is_plain
from gradspec._core.user_code import users_line
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, OUTPUT, Observation
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant, under

# These give NaN for a row that is masked whole, which has no softmax.
_SOFTMAX = re.compile("softmax|attention")


def _values(tensor: Tensor) -> Tensor:
    return computable(dense(tensor.detach()))


def _is_additive_mask(name: str, tensor: Tensor) -> bool:
    """Whether it masks some positions with -inf, and leaves a position in every row."""
    values = _values(tensor)
    if values.is_complex() or values.dim() == 0:
        return False
    is_masked = values == -math.inf
    if not (is_masked | values.isfinite()).all() or is_masked.all(-1).any():
        return False
    return "mask" in name.lower() or "bias" in name.lower() or bool((is_masked | (values == 0)).all())


class _FindFirstNaN(FunctionMode):
    """Records the first torch function whose result holds a NaN, and the user's line that called it."""

    name = ""
    source = ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if not self.name and "empty" not in name:
            floating = [tensor for tensor in trees.tensor_values(result) if is_inexact(tensor.dtype)]
            if any(not tensor.is_meta and _values(tensor).isnan().any() for tensor in floating):
                self.name = name
                self.source = users_line()
        return result


def _nan_failure(seen: Observation, inputs: str) -> CheckFailed | None:
    """Returns the failure for the first output or buffer with a NaN, if there is one."""
    wrong = {label: value.isnan() for label, value in seen.tensors(OUTPUT, BUFFER).items() if value.isnan().any()}
    if not wrong:
        return None
    label, is_nan = next(iter(wrong.items()))
    where = index_label(int(is_nan.flatten().nonzero()[0]), is_nan.shape)
    text = f"{label}{where} is NaN, from {inputs} ({int(is_nan.sum())} of {is_nan.numel()} elements)"
    return failure_in(list(wrong), text, Kind.NOT_FINITE)


def _made_finite(tensor: Tensor) -> Tensor:
    """Returns the tensor with the mean of its finite elements in place of the others."""
    if not is_plain(tensor) or (is_finite := _values(tensor).isfinite()).all():
        return tensor
    values = _values(tensor)
    mean = values[is_finite].sum() / max(int(is_finite.sum()), 1)
    return torch.where(is_finite, values, mean).to(tensor.dtype).requires_grad_(tensor.requires_grad)


def require_no_nan(trial: Trial, seen: Observation) -> None:
    """Fails if an output or a buffer is NaN, unless the sample's own NaN or infinity has to give that."""
    failure = _nan_failure(seen, "finite inputs")
    if failure is None:
        return
    not_finite = {name: tensor for name, tensor in trial.inputs().items() if not _values(tensor).isfinite().all()}
    first = _FindFirstNaN()
    trial.probing.attempt(FORWARD_ONLY, under(lambda: first))
    are_masks = all(_is_additive_mask(name, tensor) for name, tensor in not_finite.items())
    # Two masks can hide a whole row between them, so a NaN that starts in a softmax is the sample's doing.
    if not not_finite or (are_masks and not _SOFTMAX.search(first.name)):
        if not_finite:
            failure.details.append(f"the only infinities are those of the mask {listed(map(repr, not_finite))}")
        if first.name:
            failure.details.append(f"the first NaN comes from {first.name}")
            failure.locate(source=first.source)
        raise failure
    finite = trial.attempt(FORWARD_ONLY, Variant(call=map_call(_made_finite, trial.call)))
    if finite and (remaining := _nan_failure(finite, "finite values in place of the sample's NaN and infinities")):
        raise remaining
    reason = f"NaN in {listed(failure.tensors)} comes from what is not finite in {listed(map(repr, not_finite))}"
    trial.waive("input_not_finite", reason, tensors=failure.tensors)
