"""`edge_values`, `autocast` and `checkpoint`: circumstances that not every module has to survive."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradspec._backends.registry import CPU
from gradspec._checks.registry import built_in, full_precision, one_dtype
from gradspec._checks.values import is_inplace
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable, summarize, within
from gradspec._core.tensors import copy_tensor, index_label, is_plain
from gradspec._harness.batches import batch_axis
from gradspec._harness.observation import BUFFER, GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial
from gradspec._spec.tensor_specs import declared_range


def _holds_zero(tensor: Tensor) -> bool:
    """With no declared range, the sample's own values stand for it."""
    values = tensor.detach().real
    low, high = declared_range(tensor) or (values.min().item(), values.max().item())
    return low <= 0 <= high


def _zeros(tensor: Tensor) -> Tensor | None:
    return torch.zeros_like(tensor) if _holds_zero(tensor) else None


def _zero_row(tensor: Tensor) -> Tensor | None:
    if tensor.dim() < 2 or not _holds_zero(tensor):
        return None
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    values.view(-1, values.shape[-1])[0] = 0
    return values


def _ties(tensor: Tensor) -> Tensor | None:
    return tensor.detach().flatten()[0].expand(tensor.shape).clone() if tensor.numel() > 1 else None


def _edge_calls(trial: Trial) -> Iterator[tuple[str, FunctionInput]]:
    movable = [each for each in call_tensors(trial.call) if each.requires_grad and is_plain(each) and each.numel()]
    edges: dict[str, Callable[[Tensor], Tensor | None]] = {"zeros": _zeros, "a row of zeros": _zero_row, "ties": _ties}
    for name, edge in edges.items():
        made = {id(each): values.requires_grad_() for each in movable if (values := edge(each)) is not None}
        for chosen in ([made] if made else []) + [{key: made[key]} for key in made if len(made) > 1]:
            yield name, map_call(lambda tensor, chosen=chosen: copy_tensor(chosen.get(id(tensor), tensor)), trial.call)  # type: ignore[misc]


def _require_finite(
    seen: Observation, usual: Observation, kind: str, why: str, bad: Callable[[Tensor], Tensor]
) -> None:
    before = usual.tensors(kind)
    for label, value in seen.tensors(kind).items():
        if (found := bad(value)).any() and not (label in before and bad(before[label]).any()):
            at = int(found.flatten().nonzero()[0])
            raise CheckFailed(f"{label}{index_label(at, value.shape)} is {value.flatten()[at].item()}{why}")


def _empty_batch(trial: Trial, module: nn.Module) -> FunctionInput | None:
    with contextlib.suppress(NotApplicable, CheckFailed):
        return batch_axis(trial, module)[0].resized(trial.call, 0)
    first = next((each for each in call_tensors(trial.call) if is_plain(each) and each.dim() > 1), None)
    if first is None:
        return None
    rows = first.shape[0]
    return map_call(
        lambda each: copy_tensor(each[:0] if is_plain(each) and each.shape[:1] == (rows,) else each), trial.call
    )


@built_in(dtypes=full_precision)
def check_edge_values(trial: Trial) -> None:
    module, tried = trial.build(), 0
    usual, empty = trial.observe(module), _empty_batch(trial, trial.build(device=CPU))
    for name, call in [*_edge_calls(trial), *([("an empty batch", empty)] if empty else [])]:
        try:
            trial.observe(module, call, order=0)
        except CheckFailed as refusal:
            trial.note(f"forward refuses {name}: {summarize(refusal.__cause__ or refusal)}")
            continue
        tried += 1
        with within(f"for {name}"):
            seen = trial.observe(module, call)
            if call is not empty:  # The mean of nothing is NaN by convention.
                _require_finite(seen, usual, OUTPUT, ", from finite inputs", torch.isnan)
            _require_finite(seen, usual, BUFFER, " afterwards", lambda value: ~value.isfinite())
            if all(output.isfinite().all() for output in seen.tensors(OUTPUT).values()):
                _require_finite(seen, usual, GRADIENT, ", though the output is finite", lambda value: ~value.isfinite())
    if not tried:
        raise NotApplicable("the sample has no edge value that the module accepts")


@built_in(dtypes=one_dtype, locates=True)
def check_autocast(trial: Trial) -> None:
    if trial.dtype != torch.float32:
        raise NotApplicable("autocast acts on float32 only")
    module = trial.build()
    expected = trial.observe(module)
    given = {key: part for key, part in expected.of_kind(GRADIENT).items() if key[1] not in expected.missing}
    if not given:
        raise NotApplicable("there is no gradient to lose")
    loudest = max(float(part.value.abs().max()) for part in given.values() if part.value.numel())
    with within("under autocast"):
        actual = trial.observe(module, forward_context=functools.partial(torch.autocast, trial.device.name))
        for key, (label, wanted) in given.items():
            got = actual.parts[key].value
            if key[1] in actual.missing or (not got.any() and wanted.numel() and wanted.abs().max() > 0.01 * loudest):
                raise CheckFailed(f"the {label} is lost")
            if wanted.isfinite().all() and not got.isfinite().all():
                raise CheckFailed(f"the {label} is not finite")


@built_in(dtypes=one_dtype, locates=True)
def check_checkpoint(trial: Trial) -> None:
    module = trial.build()
    if is_inplace(trial, module):
        raise NotApplicable("an in-place module overwrites the input that checkpointing must keep")

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(module, **kwargs), *args, use_reentrant=False)

    expected = trial.observe(module).only(OUTPUT, GRADIENT)
    with within("under activation checkpointing"):
        trial.compare(trial.observe(module, run=checkpointed), expected, ("checkpointed", "plain"))
