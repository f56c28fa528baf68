"""`edge_values`: zeros, ties and an empty batch, which not every module has to survive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradspec._checks.registry import register_check
from gradspec._checks.shared.axes import batch_axis
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.dtypes import dtype_name, is_half
from gradspec._core.errors import CheckFailed, NotApplicable, listed, summarize, within
from gradspec._core.faults import Kind
from gradspec._core.tensors import copy_tensor, index_label, is_plain, largest
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, Observation
from gradspec._engine.variants.variant import NO_GRAD, Variant
from gradspec._spec.tensor_specs import declared_range

# With these, Python reports a mistake in the code. No module raises them to reject an input.
_MISTAKES = (NameError, AttributeError)


def _may_hold_zero(tensor: Tensor) -> bool:
    """Whether zero lies in the tensor's declared range, or without one, between its own values."""
    values = tensor.detach().real
    low, high = declared_range(tensor) or (values.min().item(), values.max().item())
    return low <= 0 <= high


def _zeros(tensor: Tensor) -> Tensor | None:
    return torch.zeros_like(tensor) if _may_hold_zero(tensor) else None


def _zero_row(tensor: Tensor) -> Tensor | None:
    if tensor.dim() < 2 or not _may_hold_zero(tensor):
        return None
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    values.view(-1, values.shape[-1])[0] = 0
    return values


def _ties(tensor: Tensor) -> Tensor | None:
    return tensor.detach().flatten()[0].expand(tensor.shape).clone() if tensor.numel() > 1 else None


#: Each function returns edge values in place of a tensor's own, or None if that tensor cannot take them.
_EDGES = {"zeros": _zeros, "a row of zeros": _zero_row, "ties": _ties}


def _replaced(call: FunctionInput, replacements: dict[int, Tensor]) -> FunctionInput:
    """Return a copy of the call in which the tensors with these ids are replaced."""
    return map_call(lambda tensor: copy_tensor(replacements.get(id(tensor), tensor)), call)


def _edge_calls(trial: Trial) -> Iterator[tuple[str, FunctionInput]]:
    """Yield calls with each kind of edge value: in all differentiable inputs at once, and then in each alone."""
    inputs = [tensor for tensor in call_tensors(trial.call) if tensor.requires_grad and is_plain(tensor)]
    for name, make_edge in _EDGES.items():
        edges = {id(tensor): make_edge(tensor) for tensor in inputs if tensor.numel()}
        replacements = {key: values.requires_grad_() for key, values in edges.items() if values is not None}
        if replacements:
            yield name, _replaced(trial.call, replacements)
        if len(replacements) > 1:
            for key, values in replacements.items():
                yield name, _replaced(trial.call, {key: values})


def _empty_batch(trial: Trial) -> FunctionInput | None:
    """Return the call with no rows. Without a usable `batch_dim`, the first axis is taken for the batch."""
    with contextlib.suppress(NotApplicable, CheckFailed):
        return batch_axis(trial)[0].resized(trial.call, 0)
    tensors = list(filter(is_plain, call_tensors(trial.call)))
    first = next((tensor for tensor in tensors if tensor.dim() > 1), None)
    if first is None:
        return None
    return _replaced(trial.call, {id(tensor): tensor[:0] for tensor in tensors if tensor.shape[:1] == first.shape[:1]})


def _is_not_finite(tensor: Tensor) -> Tensor:
    return ~tensor.isfinite()


def _newly_bad(is_bad: Callable[[Tensor], Tensor], value: Tensor, usual: Tensor | None) -> Tensor:
    """Return a mask of the bad elements that are not bad at the sample too, as the -inf of a mask is."""
    found = is_bad(value)
    if usual is None:
        return found
    return found & ~(is_bad(usual) if usual.shape == value.shape else is_bad(usual).any())


def _require_none(
    is_bad: Callable[[Tensor], Tensor], seen: dict[str, Tensor], usual: dict[str, Tensor], remark: str
) -> None:
    """Fail at the first element that the edge values have made bad. `remark` ends the message."""
    for label, value in seen.items():
        found = _newly_bad(is_bad, value, usual.get(label))
        if found.any():
            position = int(found.flatten().nonzero()[0])
            text = f"{label}{index_label(position, value.shape)} is {value.flatten()[position].item()}{remark}"
            raise CheckFailed(text, kind=Kind.NOT_FINITE, tensor=label)


def _representable_gradients(trial: Trial, call: FunctionInput, seen: Observation) -> dict[str, Tensor]:
    """Return the gradients that the dtype can hold. One such as 1 / eps may be right, and too large for float16."""
    single = trial.attempt(Variant(call=call, dtype=torch.float32)) if is_half(trial.dtype) else None
    if single is None:
        return seen.gradients
    limit = torch.finfo(trial.dtype).max
    too_large = [label for label, gradient in single.gradients.items() if largest(gradient) > limit]
    if not too_large:
        return seen.gradients
    # The overflow spreads, as inf times zero, to each gradient that is computed from the large one. So a gradient that
    # is not finite is judged by its value in float32.
    reason = f"too large for {dtype_name(trial.dtype)} at an edge value, so judged in float32: {listed(too_large)}"
    trial.waive("gradient_overflows", reason, tensors=too_large)
    return single.gradients


def _accepts(trial: Trial, name: str, call: FunctionInput) -> bool:
    """Whether forward runs on the call. A rejection is recorded as a waiver, and a mistake in the code fails."""
    try:
        with within(f"for {name}"):
            trial.step(NO_GRAD, Variant(call=call))
    except CheckFailed as failure:
        if isinstance(failure.__cause__, _MISTAKES):
            raise
        trial.waive("edge_value_rejected", f"forward refuses {name}: {summarize(failure.__cause__ or failure)}")
        return False
    return True


def _require_finite(trial: Trial, call: FunctionInput, usual: Observation, is_empty: bool) -> None:
    """Require that the call gives no NaN output, no buffer that is not finite, and finite gradients."""
    seen = trial.step(Variant(call=call))
    if not is_empty:  # The mean of nothing is NaN by convention.
        _require_none(torch.isnan, seen.outputs, usual.outputs, ", from finite inputs")
    _require_none(_is_not_finite, seen.tensors(BUFFER), usual.tensors(BUFFER), " afterwards")
    if any(
        _newly_bad(_is_not_finite, output, usual.outputs.get(label)).any() for label, output in seen.outputs.items()
    ):
        return  # An infinite output, such as log(0), rightly has an infinite gradient.
    gradients = _representable_gradients(trial, call, seen)
    _require_none(_is_not_finite, gradients, usual.gradients, ", though the output is finite")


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
    accepted = [(name, call) for name, call in calls if _accepts(trial, name, call)]
    if not accepted:
        raise NotApplicable("the sample has no edge value that the module accepts")
    for name, call in accepted:
        with within(f"for {name}"):
            _require_finite(trial, call, usual, is_empty=call is empty)
    trial.evidence.record(any(output.isfinite().any() for output in usual.outputs.values()))
