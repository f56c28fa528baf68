"""`noncontiguous` and `memory_format`: the same values, laid out otherwise in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradspec._checks.registry import built_in, full_precision
from gradspec._checks.values import is_inplace
from gradspec._core.calls import call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable, must_work, within
from gradspec._core.tensors import copy_tensor, is_plain, transposed, with_gaps
from gradspec._harness.cloning import clone_module
from gradspec._harness.instances import recording_calls_of
from gradspec._harness.locate import fails, trial_of
from gradspec._harness.observation import Layout, Observation
from gradspec._harness.trial import Trial

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=_CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format))


def _repeated(tensor: Tensor) -> Tensor:
    """Its first row, seen many times through a stride of zero."""
    if not is_plain(tensor) or tensor.dim() == 0 or tensor.numel() == 0:
        return copy_tensor(tensor)
    return tensor.detach()[:1].clone().expand(tensor.shape).requires_grad_(tensor.requires_grad)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _with_parameters_in(layout: Layout, module: nn.Module, torchs_too: bool = True) -> nn.Module:
    twin = clone_module(module)
    for owner in twin.modules():
        for parameter in (
            filter(is_plain, owner.parameters(recurse=False)) if torchs_too or not _is_torchs(owner) else ()
        ):
            parameter.data = layout(parameter.data)
    return twin


def _comparing(trial: Trial, expected: Observation, side: str) -> Callable[..., Observation]:
    def holds(circumstance: str, module: nn.Module, *call: object, **manner: object) -> Observation:
        with within(f"with {circumstance}"):
            manner = {"input_layout": _contiguous, "draws_of": expected, **manner}
            actual = trial.observe(module, *call, **manner)  # type: ignore[arg-type]
            trial.compare(actual, expected, (side, "contiguous"))
        return actual

    return holds


def _only_torchs_kernels_fail(trial: Trial, module: nn.Module) -> bool:
    """Whoever uses a layer of torch's does not choose the strides of its weights, and cannot mend its kernel."""
    if _is_torchs(module) and not any(module.children()):
        return False
    layers = {name: each for name, each in module.named_modules() if _is_torchs(each) and not any(each.children())}
    with recording_calls_of(layers) as calls:
        trial.observe(module, backward=False)
    return any(fails(trial_of(trial, layers[name], call), check_noncontiguous) for name, call in calls)


@built_in(dtypes=full_precision, locates=True)
def check_noncontiguous(trial: Trial) -> None:
    module = trial.build()
    baseline = functools.partial(trial.observe, module, input_layout=_contiguous, replayable=True)
    holds = _comparing(trial, baseline(), "strided")
    for name, layout in (("strided", with_gaps), ("transposed", transposed)):
        holds(f"{name} inputs", module, input_layout=layout)
        holds(f"{name} cotangents", module, cotangent_layout=layout)
        if next(module.parameters(), None) is not None:
            try:
                holds(f"{name} parameters", _with_parameters_in(layout, module))
            except CheckFailed:
                if not _only_torchs_kernels_fail(trial, module):
                    raise
                holds(f"{name} parameters", _with_parameters_in(layout, module, torchs_too=False))
                trial.note(f"one of torch's own layers in it is wrong with {name} parameters")
    expected = baseline(cotangent_layout=lambda tensor: _contiguous(_repeated(tensor)))
    _comparing(trial, expected, "expanded")("expanded cotangents", module, cotangent_layout=_repeated)
    if is_inplace(trial, module):
        return
    call = map_call(lambda tensor: _repeated(tensor) if tensor.requires_grad else copy_tensor(tensor), trial.call)
    try:
        expected = baseline(call)
    except CheckFailed:  # Equal rows are outside the module's domain.
        return
    _comparing(trial, expected, "expanded")("expanded inputs", module, call, input_layout=lambda tensor: tensor)


@built_in(dtypes=full_precision, locates=True)
def check_memory_format(trial: Trial) -> None:
    module = trial.build()
    ranks = {tensor.dim() for tensor in call_tensors(trial.call) if is_plain(tensor)} & _CHANNELS_LAST.keys()
    weight_ranks = {parameter.dim() for parameter in module.parameters()} & _CHANNELS_LAST.keys()
    if not ranks and not weight_ranks:
        raise NotApplicable("no input or parameter has four or five axes")
    holds = _comparing(trial, trial.observe(module, input_layout=_contiguous, replayable=True), "channels-last")
    holds("channels-last inputs", module, input_layout=_channels_last)
    holds("channels-last cotangents", module, cotangent_layout=_channels_last)
    if not weight_ranks:
        return
    with must_work("converting the module"):
        converted = _with_parameters_in(_channels_last, module)
    holds("channels-last parameters", converted)
    both = holds("channels-last inputs and parameters", converted, input_layout=_channels_last)
    for output in both.raw_outputs() if trial.entry.module_memformat_affects_out and ranks >= weight_ranks else ():
        if output.dim() in weight_ranks and not output.is_contiguous(memory_format=_CHANNELS_LAST[output.dim()]):
            raise CheckFailed(
                f"the output has strides {output.stride()}, not channels-last, though inputs and parameters are "
                "and the entry sets module_memformat_affects_out"
            )
