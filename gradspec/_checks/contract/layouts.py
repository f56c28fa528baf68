"""`noncontiguous` and `memory_format`: the same values, laid out otherwise in memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import is_inplace
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._core.tensors import contiguous, copy_tensor, is_plain, transposed, with_gaps
from gradspec._harness.instances import recording_calls_of
from gradspec._harness.locate import fails, trial_of
from gradspec._harness.observation import Observation
from gradspec._harness.observer import Layout
from gradspec._harness.trial import Trial
from gradspec._modules.cloning import clone_module

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=_CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format))


def _expanded(tensor: Tensor) -> Tensor:
    """Its first row, seen many times through a stride of zero."""
    if not is_plain(tensor) or tensor.dim() == 0 or tensor.numel() == 0:
        return copy_tensor(tensor)
    return tensor.detach()[:1].clone().expand(tensor.shape).requires_grad_(tensor.requires_grad)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _with_parameters_in(layout: Layout, module: nn.Module, torchs_too: bool = True) -> nn.Module:
    copied = clone_module(module)
    for owner in copied.modules():
        if torchs_too or not _is_torchs(owner):
            for parameter in filter(is_plain, owner.parameters(recurse=False)):
                parameter.data = layout(parameter.data)
    return copied


class _Baseline:
    """An observation with everything contiguous, to hold other layouts to."""

    def __init__(
        self, trial: Trial, module: nn.Module, call: FunctionInput | None = None, cotangents: Layout | None = None
    ) -> None:
        self.call = call
        trial = trial.with_layout(inputs=contiguous)
        self.expected = trial.with_layout(cotangents=cotangents).recording_draws().observe(module, call)
        self.trial = trial.replaying(self.expected)

    def require(self, adjective: str, noun: str, module: nn.Module, **layouts: Layout) -> Observation:
        with within(f"with {adjective} {noun}"):
            actual = self.trial.with_layout(**layouts).observe(module, self.call)
            self.trial.compare(actual, self.expected, (adjective, "contiguous"))
        return actual


def _fails_in_torchs_own_layer(trial: Trial, module: nn.Module) -> bool:
    """Whoever uses a layer of torch's does not choose the strides of its weights, and cannot mend its kernel."""
    if _is_torchs(module) and not any(module.children()):
        return False
    layers = {name: each for name, each in module.named_modules() if _is_torchs(each) and not any(each.children())}
    with recording_calls_of(layers) as calls:
        trial.observe(module, order=None)
    return any(fails(trial_of(trial, layers[name], call), check_noncontiguous) for name, call, _ in calls)


def _is_refusal_of_strides(error: BaseException | None) -> bool:
    """An operator that says which strides it takes, as grouped_mm does. A failed `view` is the module's own doing."""
    return isinstance(error, RuntimeError) and "strides" in str(error) and "view" not in str(error)


def _require_parameters(trial: Trial, baseline: _Baseline, module: nn.Module, name: str, layout: Layout) -> None:
    try:
        baseline.require(name, "parameters", _with_parameters_in(layout, module))
    except CheckFailed as failure:
        if _is_refusal_of_strides(failure.__cause__):  # The module made its parameters, and nothing is silently wrong.
            trial.note(f"an operator refuses {name} parameters: {failure.summary}")
            return
        if not _fails_in_torchs_own_layer(trial, module):
            raise
        baseline.require(name, "parameters", _with_parameters_in(layout, module, torchs_too=False))
        trial.note(f"one of torch's own layers in it is wrong with {name} parameters")


def _require_expanded(trial: Trial, module: nn.Module) -> None:
    if not trial.entry.backward.overwrites_cotangent:
        baseline = _Baseline(trial, module, cotangents=lambda tensor: contiguous(_expanded(tensor)))
        baseline.require("expanded", "cotangents", module, cotangents=_expanded)
    if is_inplace(trial, module) or not trial.entry.backward.repeatable:  # It may write to its input.
        return
    call = map_call(lambda tensor: _expanded(tensor) if tensor.requires_grad else copy_tensor(tensor), trial.call)
    try:
        baseline = _Baseline(trial, module, call)
    except CheckFailed:  # Equal rows are outside the module's domain.
        return
    baseline.require("expanded", "inputs", module, inputs=lambda tensor: tensor)


@register_check(
    "noncontiguous", group="contract", devices="eager", dtypes="full_precision", weights="moved", locate=True
)
def check_noncontiguous(trial: Trial) -> None:
    """Strided, transposed and expanded inputs, cotangents and parameters change nothing.

    With strided parameters, it is a note if an operator refuses them aloud, or if only a torch.nn layer inside fails.

    Catches: `view` on an input that may be transposed.

    Message:

        with transposed inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape`, or call `contiguous()` on each tensor that a kernel reads as dense.
    """
    module = trial.build()
    baseline = _Baseline(trial, module)
    for name, layout in (("strided", with_gaps), ("transposed", transposed)):
        baseline.require(name, "inputs", module, inputs=layout)
        baseline.require(name, "cotangents", module, cotangents=layout)
        if next(module.parameters(), None) is not None:
            _require_parameters(trial, baseline, module, name, layout)
    _require_expanded(trial, module)


def _require_channels_last(outputs: list[Tensor], ranks: set[int]) -> None:
    for output in outputs:
        if output.dim() in ranks and not output.is_contiguous(memory_format=_CHANNELS_LAST[output.dim()]):
            raise CheckFailed(
                f"the output has strides {output.stride()}, not channels-last, though inputs and parameters are "
                "and the entry sets module_memformat_affects_out"
            )


@register_check(
    "memory_format", group="contract", devices="eager", dtypes="full_precision", weights="moved", locate=True
)
def check_memory_format(trial: Trial) -> None:
    """Channels-last inputs, cotangents and weights change no value.

    With `module_memformat_affects_out=True`, the output must then be channels-last too.

    Catches: flattening an image with `view`.

    Message:

        with channels-last inputs: forward raised RuntimeError: view size is not compatible with input tensor's size and
        stride ...

    Fix: Use `reshape` or `flatten`, or call `contiguous()` before a kernel.
    """
    module = trial.build()
    input_ranks = {tensor.dim() for tensor in call_tensors(trial.call) if is_plain(tensor)} & _CHANNELS_LAST.keys()
    weight_ranks = {parameter.dim() for parameter in module.parameters()} & _CHANNELS_LAST.keys()
    if not input_ranks and not weight_ranks:
        raise NotApplicable("no input or parameter has four or five axes")
    baseline = _Baseline(trial, module)
    baseline.require("channels-last", "inputs", module, inputs=_channels_last)
    baseline.require("channels-last", "cotangents", module, cotangents=_channels_last)
    if not weight_ranks:
        return
    with must_work("converting the module"):
        converted = _with_parameters_in(_channels_last, module)
    baseline.require("channels-last", "parameters", converted)
    both = baseline.require("channels-last", "inputs and parameters", converted, inputs=_channels_last)
    if trial.entry.module_memformat_affects_out and input_ranks >= weight_ranks:
        _require_channels_last(both.raw_outputs(), weight_ranks)
