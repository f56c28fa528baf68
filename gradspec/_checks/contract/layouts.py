"""`noncontiguous` and `memory_format`: the same values, laid out otherwise in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.modes import FunctionMode
from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import is_inplace
from gradspec._checks.shared.torch_bugs import LAYOUT_BUGS, run_naming_torch_bugs
from gradspec._core.calls import call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable
from gradspec._core.faults import Kind
from gradspec._core.tensors import contiguous, copy_tensor, is_plain, transposed, with_gaps
from gradspec._engine import Trial
from gradspec._engine.locate import fails, trial_of
from gradspec._engine.variants.variant import FORWARD_ONLY, Layout, Variant, changing, under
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


def _weights_in(layout: Layout, skipped: Collection[str] = ()) -> Variant:
    """Gives this layout to every parameter whose name is not among `skipped`."""

    def rearrange(module: nn.Module) -> None:
        for name, parameter in module.named_parameters():
            if is_plain(parameter) and name not in skipped:
                parameter.data = layout(parameter.data)

    return changing(rearrange)


def _laid_out(adjective: str, noun: str, variant: Variant) -> Variant:
    """Names the variant for messages, as in "with strided inputs"."""
    return variant | Variant(label=f"with {adjective} {noun}", side=adjective)


class _ViewAsReshape(FunctionMode):
    """Runs `reshape` in place of a `view` that the strides do not allow."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not _is_failed_view(error) or func not in (Tensor.view, Tensor.view_as):
                raise
            return func(args[0].contiguous(), *args[1:], **(kwargs or {}))


def _is_failed_view(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and "view size is not compatible" in str(error)


def _require_unchanged(trial: Trial, variant: Variant) -> None:
    """Requires the plain results from inputs or parameters in another layout.

    An exception misleads nobody, and callers can add a `contiguous()`, so for a lenient entry it is a warning. A wrong
    number always fails, even behind a `view` that raises first.
    """
    try:
        trial.invariant_under(variant)
    except CheckFailed as failure:
        if failure.kind is not Kind.EXCEPTION or not trial.entry.lenient or trial.attempt() is None:
            raise
        if _is_failed_view(failure.__cause__):
            failure.cause = f"view at {failure.place.source}"
        trial.warn(failure)
        try:
            trial.invariant_under(variant | under(_ViewAsReshape))
        except CheckFailed as behind:
            if behind.kind is not Kind.EXCEPTION:
                raise


def _parameters_of_wrong_torch_layers(trial: Trial) -> list[str]:
    """Returns the parameters of the torch.nn layers in the module that fail this check on their own."""
    module = trial.build()
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if name and type(layer).__module__.startswith("torch.nn.") and not any(layer.children())
    }
    with recording_calls_of(layers) as calls:
        trial.observe(module, order=None)
    wrong = [name for name, call, _ in calls if fails(trial_of(trial, layers[name], call), _require_any_strides)]
    return [parameter for name in dict.fromkeys(wrong) for parameter, _ in layers[name].named_parameters(name)]


def _is_rejection_of_strides(error: BaseException | None) -> bool:
    """Whether an operator says which strides it takes, as grouped_mm does. A failed `view` is the module's doing."""
    return isinstance(error, RuntimeError) and "strides" in str(error) and "view" not in str(error)


def _rejected_parameters(trial: Trial, layout: Layout) -> list[str]:
    """Returns the parameters for which, each tried alone, an operator rejects this layout."""
    names = [name for name, _ in trial.module.named_parameters()]
    rejected = []
    for name in names:
        try:
            trial.step(_weights_in(layout, skipped=set(names) - {name}))
        except CheckFailed as failure:
            if _is_rejection_of_strides(failure.__cause__):
                rejected.append(name)
    return rejected


def _require_parameters(trial: Trial, adjective: str, layout: Layout) -> None:
    """Gives all parameters this layout, except those whose kernel the module's author cannot change."""
    try:
        trial.invariant_under(_laid_out(adjective, "parameters", _weights_in(layout)))
        return
    except CheckFailed as raised:
        failure = raised
    skipped = []
    # The module made these parameters itself, and nothing is silently wrong.
    if _is_rejection_of_strides(failure.__cause__) and (rejected := _rejected_parameters(trial, layout)):
        reason = f"an operator refuses {adjective} parameters: {failure.summary}"
        trial.waive("strides_rejected", reason, tensors=[f"parameter {name!r}" for name in rejected])
        skipped += rejected
    if wrong := _parameters_of_wrong_torch_layers(trial):
        reason = f"one of torch's own layers in it is wrong with {adjective} parameters"
        trial.waive("torch_layer_strides", reason, tensors=[f"parameter {name!r}" for name in wrong])
        skipped += wrong
    _require_unchanged(trial, _laid_out(adjective, "parameters", _weights_in(layout, skipped)))


def _require_expanded(trial: Trial) -> None:
    """Tries cotangents and inputs whose rows share memory, as `sum().backward()` and `expand` make them."""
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
        _require_unchanged(equal_rows, _laid_out("expanded", "inputs", Variant(input_layout=lambda tensor: tensor)))


def _require_any_strides(trial: Trial) -> None:
    """Compares contiguous inputs, cotangents and parameters with strided, transposed and expanded ones."""
    trial = trial.varied(_CONTIGUOUS)
    for adjective, layout in (("strided", with_gaps), ("transposed", transposed)):
        _require_unchanged(trial, _laid_out(adjective, "inputs", Variant(input_layout=layout)))
        # No caller chooses the layout of a cotangent, so an exception for one is a crash in ordinary use.
        trial.invariant_under(_laid_out(adjective, "cotangents", Variant(cotangent_layout=layout)))
        if next(trial.module.parameters(), None) is not None:
            _require_parameters(trial, adjective, layout)
    _require_expanded(trial)


@register_check("noncontiguous", group="contract", devices="eager", weights="moved", locate=True)
def check_noncontiguous(trial: Trial) -> None:
    """Strided, transposed and expanded inputs, cotangents and parameters change nothing.

    A strided parameter is waived if an operator rejects it, or if it belongs to a torch.nn layer that fails on its own.
    For a lenient entry, an exception for an input or a parameter is a warning. Wrong numbers always fail.

    Catches: `view` on an input that may be transposed.

    Message:

        with transposed inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape`, or call `contiguous()` on each tensor that a kernel reads as dense.
    """
    run_naming_torch_bugs(trial, _require_any_strides, LAYOUT_BUGS)


def _require_channels_last(outputs: list[Tensor], ranks: set[int]) -> None:
    """Fails if an output with one of these numbers of axes is not channels-last."""
    for output in outputs:
        if output.dim() in ranks and not output.is_contiguous(memory_format=_CHANNELS_LAST[output.dim()]):
            raise CheckFailed(
                f"the output has strides {output.stride()}, not channels-last, though inputs and parameters are "
                "and the entry sets module_memformat_affects_out"
            )


@register_check("memory_format", group="contract", devices="eager", weights="moved", locate=True)
def check_memory_format(trial: Trial) -> None:
    """Channels-last inputs, cotangents and weights change no value.

    With `module_memformat_affects_out=True`, the output must then be channels-last too. For a lenient entry, an
    exception for an input or a parameter is a warning.

    Catches: flattening an image with `view`.

    Message:

        with channels-last inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape` or `flatten`, or call `contiguous()` before a kernel.
    """
    run_naming_torch_bugs(trial, _require_any_memory_format, LAYOUT_BUGS)


def _require_any_memory_format(trial: Trial) -> None:
    """Compares contiguous inputs, cotangents and parameters with channels-last ones."""
    trial = trial.varied(_CONTIGUOUS)
    input_ranks = {tensor.dim() for tensor in call_tensors(trial.call) if is_plain(tensor)} & _CHANNELS_LAST.keys()
    weight_ranks = {parameter.dim() for parameter in trial.module.parameters()} & _CHANNELS_LAST.keys()
    if not input_ranks and not weight_ranks:
        raise NotApplicable("no input or parameter has four or five axes")
    inputs = Variant(input_layout=_channels_last)
    weights = _weights_in(_channels_last)
    _require_unchanged(trial, _laid_out("channels-last", "inputs", inputs))
    trial.invariant_under(_laid_out("channels-last", "cotangents", Variant(cotangent_layout=_channels_last)))
    if weight_ranks:
        _require_unchanged(trial, _laid_out("channels-last", "parameters", weights))
        _require_unchanged(trial, _laid_out("channels-last", "inputs and parameters", inputs | weights))
    if trial.entry.module_memformat_affects_out and weight_ranks and input_ranks >= weight_ranks:
        _require_channels_last(trial.step(inputs, weights, FORWARD_ONLY).raw_outputs(), weight_ranks)
