"""`noncontiguous` and `memory_format`: the same values, laid out otherwise in memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import is_inplace
from gradspec._core.calls import call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable
from gradspec._core.tensors import contiguous, copy_tensor, is_plain, transposed, with_gaps
from gradspec._engine import Trial
from gradspec._engine.locate import fails, trial_of
from gradspec._engine.variants.variant import FORWARD_ONLY, Layout, Variant, changing
from gradspec._modules.instances import recording_calls_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONTIGUOUS = Variant(input_layout=contiguous, records_draws=True, side="contiguous")


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=_CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format))


def _expanded(tensor: Tensor) -> Tensor:
    """Its first row, seen many times through a stride of zero."""
    if not is_plain(tensor) or tensor.dim() == 0 or tensor.numel() == 0:
        return copy_tensor(tensor)
    return tensor.detach()[:1].clone().expand(tensor.shape).requires_grad_(tensor.requires_grad)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _weights_in(layout: Layout, torchs_too: bool = True) -> Variant:
    def rearrange(module: nn.Module) -> None:
        for owner in module.modules():
            if torchs_too or not _is_torchs(owner):
                for parameter in filter(is_plain, owner.parameters(recurse=False)):
                    parameter.data = layout(parameter.data)

    return changing(rearrange)


def _laid_out(adjective: str, noun: str, variant: Variant) -> Variant:
    return variant | Variant(label=f"with {adjective} {noun}", side=adjective)


def _fails_in_torchs_own_layer(trial: Trial) -> bool:
    """Whoever uses a layer of torch's does not choose the strides of its weights, and cannot mend its kernel."""
    module = trial.build()
    layers = {
        name: each for name, each in module.named_modules() if name and _is_torchs(each) and not any(each.children())
    }
    with recording_calls_of(layers) as calls:
        trial.observe(module, order=None)
    return any(fails(trial_of(trial, layers[name], call), check_noncontiguous) for name, call, _ in calls)


def _is_refusal_of_strides(error: BaseException | None) -> bool:
    """An operator that says which strides it takes, as grouped_mm does. A failed `view` is the module's own doing."""
    return isinstance(error, RuntimeError) and "strides" in str(error) and "view" not in str(error)


def _require_parameters(trial: Trial, name: str, layout: Layout) -> None:
    try:
        trial.invariant_under(_laid_out(name, "parameters", _weights_in(layout)))
    except CheckFailed as failure:
        if _is_refusal_of_strides(failure.__cause__):  # The module made its parameters, and nothing is silently wrong.
            trial.note(f"an operator refuses {name} parameters: {failure.summary}")
            return
        if not _fails_in_torchs_own_layer(trial):
            raise
        trial.invariant_under(_laid_out(name, "parameters", _weights_in(layout, torchs_too=False)))
        trial.note(f"one of torch's own layers in it is wrong with {name} parameters")


def _require_expanded(trial: Trial) -> None:
    if not trial.entry.backward.overwrites_cotangent:
        equal_rows = trial.with_layout(cotangents=lambda tensor: contiguous(_expanded(tensor)))
        equal_rows.invariant_under(_laid_out("expanded", "cotangents", Variant(cotangent_layout=_expanded)))
    if is_inplace(trial) or not trial.entry.backward.repeatable:  # It may write to its input.
        return
    if not any(tensor.requires_grad for tensor in call_tensors(trial.call)):
        return
    call = map_call(lambda tensor: _expanded(tensor) if tensor.requires_grad else copy_tensor(tensor), trial.call)
    equal_rows = trial.varied(Variant(call=call))
    if not fails(equal_rows, lambda trial: trial.plain):  # Equal rows may be outside the module's domain.
        equal_rows.invariant_under(_laid_out("expanded", "inputs", Variant(input_layout=lambda tensor: tensor)))


@register_check("noncontiguous", group="contract", devices="eager", weights="moved", locate=True)
def check_noncontiguous(trial: Trial) -> None:
    """Strided, transposed and expanded inputs, cotangents and parameters change nothing.

    With strided parameters, it is a note if an operator refuses them aloud, or if only a torch.nn layer inside fails.

    Catches: `view` on an input that may be transposed.

    Message:

        with transposed inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape`, or call `contiguous()` on each tensor that a kernel reads as dense.
    """
    trial = trial.varied(_CONTIGUOUS)
    for name, layout in (("strided", with_gaps), ("transposed", transposed)):
        trial.invariant_under(
            _laid_out(name, "inputs", Variant(input_layout=layout)),
            _laid_out(name, "cotangents", Variant(cotangent_layout=layout)),
        )
        if next(trial.module.parameters(), None) is not None:
            _require_parameters(trial, name, layout)
    _require_expanded(trial)


def _require_channels_last(outputs: list[Tensor], ranks: set[int]) -> None:
    for output in outputs:
        if output.dim() in ranks and not output.is_contiguous(memory_format=_CHANNELS_LAST[output.dim()]):
            raise CheckFailed(
                f"the output has strides {output.stride()}, not channels-last, though inputs and parameters are "
                "and the entry sets module_memformat_affects_out"
            )


@register_check("memory_format", group="contract", devices="eager", weights="moved", locate=True)
def check_memory_format(trial: Trial) -> None:
    """Channels-last inputs, cotangents and weights change no value.

    With `module_memformat_affects_out=True`, the output must then be channels-last too.

    Catches: flattening an image with `view`.

    Message:

        with channels-last inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape` or `flatten`, or call `contiguous()` before a kernel.
    """
    trial = trial.varied(_CONTIGUOUS)
    input_ranks = {tensor.dim() for tensor in call_tensors(trial.call) if is_plain(tensor)} & _CHANNELS_LAST.keys()
    weight_ranks = {parameter.dim() for parameter in trial.module.parameters()} & _CHANNELS_LAST.keys()
    if not input_ranks and not weight_ranks:
        raise NotApplicable("no input or parameter has four or five axes")
    inputs = Variant(input_layout=_channels_last)
    weights = _weights_in(_channels_last)
    changes = {"inputs": inputs, "cotangents": Variant(cotangent_layout=_channels_last)}
    if weight_ranks:
        changes |= {"parameters": weights, "inputs and parameters": inputs | weights}
    trial.invariant_under(*(_laid_out("channels-last", noun, change) for noun, change in changes.items()))
    if trial.entry.module_memformat_affects_out and weight_ranks and input_ranks >= weight_ranks:
        _require_channels_last(trial.step(inputs, weights, FORWARD_ONLY).raw_outputs(), weight_ranks)
