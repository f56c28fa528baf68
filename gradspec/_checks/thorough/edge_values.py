"""`edge_values`: zeros, ties and an empty batch, which not every module has to survive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.dtypes import is_half
from gradspec._core.errors import CheckFailed, NotApplicable, summarize, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import copy_tensor, index_label, is_plain
from gradspec._core.tolerances import largest_scale
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, Observation
from gradspec._engine.variants.variant import NO_GRAD, Variant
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


def _replaced(call: FunctionInput, replacements: dict[int, Tensor]) -> FunctionInput:
    return map_call(lambda tensor: copy_tensor(replacements.get(id(tensor), tensor)), call)


def _edge_calls(trial: Trial) -> Iterator[tuple[str, FunctionInput]]:
    """Each edge in all inputs at once, and then in each alone."""
    movable = [each for each in call_tensors(trial.call) if each.requires_grad and is_plain(each) and each.numel()]
    for name, edge in {"zeros": _zeros, "a row of zeros": _zero_row, "ties": _ties}.items():
        made = {id(each): values.requires_grad_() for each in movable if (values := edge(each)) is not None}
        if made:
            yield name, _replaced(trial.call, made)
        if len(made) > 1:
            yield from ((name, _replaced(trial.call, {key: values})) for key, values in made.items())


def _empty_batch(trial: Trial) -> FunctionInput | None:
    with contextlib.suppress(NotApplicable, CheckFailed):
        return batch_axis(trial)[0].resized(trial.call, 0)
    first = next((each for each in call_tensors(trial.call) if is_plain(each) and each.dim() > 1), None)
    if first is None:
        return None
    batched = [each for each in call_tensors(trial.call) if is_plain(each) and each.shape[:1] == first.shape[:1]]
    return _replaced(trial.call, {id(each): each[:0] for each in batched})


def _is_not_finite(tensor: Tensor) -> Tensor:
    return ~tensor.isfinite()


def _require_none(
    is_bad: Callable[[Tensor], Tensor], seen: dict[str, Tensor], usual: dict[str, Tensor], remark: str
) -> None:
    """What is bad at the sample too is for other checks to report."""
    for label, value in seen.items():
        if (found := is_bad(value)).any() and not (label in usual and is_bad(usual[label]).any()):
            at = int(found.flatten().nonzero()[0])
            text = f"{label}{index_label(at, value.shape)} is {value.flatten()[at].item()}{remark}"
            raise CheckFailed(text, kind=Kind.NOT_FINITE, tensor=label)


def _representable_gradients(trial: Trial, call: FunctionInput, seen: Observation) -> dict[str, Tensor]:
    """A gradient such as 1 / eps may be right, and yet too large for float16."""
    single = trial.attempt(Variant(call=call, dtype=torch.float32)) if is_half(trial.dtype) else None
    if (
        single is not None
        and largest_scale(each.abs() for each in single.gradients.values()) > torch.finfo(trial.dtype).max
    ):
        return {}
    return seen.gradients


@register_check("edge_values", group="thorough", devices="eager", weights="both")
def check_edge_values(trial: Trial) -> None:
    """Zeros, a row of zeros, ties and an empty batch give no NaN.

    Finite outputs must have finite gradients, and buffers must stay finite. Only the output of an empty batch may be
    NaN. Values stay within the sample's declared range.

    Catches: a length computed with `sqrt`, whose gradient at zero is NaN.

    Message:

        for zeros: gradient of input 'x'[0, 0] is nan, though the output is finite

    Fix: Add an epsilon under the root, or declare the range with `rand(..., low=, high=)`.
    """
    usual = trial.step()
    calls = list(_edge_calls(trial))
    if empty := _empty_batch(trial):
        calls.append(("an empty batch", empty))
    accepted = 0
    for name, call in calls:
        try:
            trial.step(NO_GRAD, Variant(call=call))
        except CheckFailed as refusal:
            trial.note(f"forward refuses {name}: {summarize(refusal.__cause__ or refusal)}")
            continue
        accepted += 1
        with within(f"for {name}"):
            seen = trial.step(Variant(call=call))
            if call is not empty:  # The mean of nothing is NaN by convention.
                _require_none(torch.isnan, seen.outputs, usual.outputs, ", from finite inputs")
            _require_none(_is_not_finite, seen.tensors(BUFFER), usual.tensors(BUFFER), " afterwards")
            if all(output.isfinite().all() for output in seen.outputs.values()):
                _require_none(
                    _is_not_finite,
                    _representable_gradients(trial, call, seen),
                    usual.gradients,
                    ", though the output is finite",
                )
    if not accepted:
        raise NotApplicable("the sample has no edge value that the module accepts")
    trial.evidence.record(any(output.isfinite().any() for output in usual.outputs.values()))
