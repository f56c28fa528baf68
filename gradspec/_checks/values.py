"""`forward`, `precision` and `errors`."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from gradspec._backends.registry import CPU
from gradspec._checks.registry import below_64_bits, built_in, one_dtype
from gradspec._core.calls import FunctionInput, call_tensors, copy_call, map_call, named_tensors
from gradspec._core.dtypes import dtype_name, epsilon, widest
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, UsageError, describe, summarize
from gradspec._core.tensors import dense, index_label, same_values, writable
from gradspec._harness.builder import move
from gradspec._harness.casting import cast_call, cast_module
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import BUFFER, GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial
from gradspec._spec.samples import ModuleErrorEnum, reference_call


def is_inplace(trial: Trial, module: nn.Module) -> bool:
    return trial.entry.inplace or any(getattr(each, "inplace", False) is True for each in module.modules())


def changed_inputs(trial: Trial, module: nn.Module, seen: Observation) -> list[str]:
    """Tensors held by an object, such as a cache, are that object's own state."""
    before, after = named_tensors(module.forward, trial.call), named_tensors(module.forward, seen.arguments)
    names = [name for name in before if name in after and "." not in name.removesuffix(".data")]
    fetched = trial.device.fetch([after[name] for name in names])
    return [name for name, value in zip(names, fetched, strict=True) if not same_values(value, before[name].detach())]


def _require_no_nan(call: FunctionInput, seen: Observation) -> None:
    if not all(dense(each.detach()).isfinite().all() for each in call_tensors(call)):
        return
    for label, value in seen.tensors(OUTPUT, BUFFER).items():
        if (bad := value.isnan()).any():
            where = index_label(int(bad.flatten().nonzero()[0]), value.shape)
            raise CheckFailed(f"{label}{where} is NaN, from finite inputs ({int(bad.sum())} of {bad.numel()} elements)")


def _reference(trial: Trial, module: nn.Module, call: FunctionInput, **how: Any) -> Observation:
    try:
        run = reference_call(trial.sample, module)
        how["input_layout"] = lambda tensor: writable(tensor.detach())
        return trial.observe(module, call, device=CPU, run=run, backward=False, **how).only(OUTPUT)
    except CheckFailed as failure:
        cause = failure.__cause__ or failure
        kind = CheckFailed if isinstance(cause, AssertionError) else UsageError
        raise kind(f"the reference raised {describe(cause)}") from cause


def _require_reference(trial: Trial, module: nn.Module, actual: Observation) -> None:
    sides = ("module", "reference")
    try:
        expected = _reference(trial, module, trial.call)
        from_numpy = not expected.tensors(OUTPUT)
        trial.compare(actual, expected, sides, exact_dtype=not from_numpy)
    except (CheckFailed, UsageError) as verdict:
        # In a narrow dtype the reference may be the one that rounds badly, or may not run at all.
        if widest(trial.dtype) == trial.dtype or " differs in " in str(verdict):
            raise
        try:
            drawn = trial.observe(module, device=CPU, backward=False, replayable=True)
            wide = cast_module(clone_module(module), torch.float64)
            expected = _reference(trial, wide, cast_call(trial.call, torch.float64), draws_of=drawn)
            trial.compare(actual, expected, sides, exact_dtype=False)
        except (CheckFailed, UsageError) as second:
            raise (second if isinstance(verdict, UsageError) else verdict) from None


def _on_device(trial: Trial, module: nn.Module, with_draws_of_cpu: bool) -> Observation:
    def run(draws_of: Observation | None) -> Observation:
        return trial.observe(
            move(clone_module(module), trial.device), backward=False, keep_state=True, draws_of=draws_of
        )

    drawn = trial.observe(module, device=CPU, backward=False, replayable=True) if with_draws_of_cpu else None
    try:
        return run(drawn)
    except CheckFailed:
        if drawn is None or not drawn.draws:
            raise
        run(None)  # Replaying can itself upset a device, so the module must fail without it too.
        raise Inconclusive(
            f"the CPU's random draws cannot be replayed on {trial.device.name}; test eval mode too"
        ) from None


@built_in(where="everywhere")
def check_forward(trial: Trial) -> None:
    module = trial.build(device=CPU)
    has_reference = trial.sample.reference_fn is not None
    actual = trial.observe(module, backward=False) if trial.device is CPU else _on_device(trial, module, has_reference)
    if not is_inplace(trial, module) and (changed := changed_inputs(trial, module, actual)):
        raise CheckFailed(
            f"forward changed its input {changed[0]!r}\nif that is on purpose, set inplace=True on the entry"
        )
    if has_reference:
        _require_reference(trial, module, actual.only(OUTPUT))
    elif not actual.tensors(OUTPUT):
        raise NotApplicable("the module returns no tensor, and the sample has no reference")
    else:
        trial.note("the sample has no reference; checked for NaN and for changed inputs")
    _require_no_nan(trial.call, actual)


@built_in(dtypes=below_64_bits, locates=True)
def check_precision(trial: Trial) -> None:
    if epsilon(trial.dtype) < 1e-10:
        raise NotApplicable(f"there is nothing wider than {dtype_name(trial.dtype)} to compare with")
    module = trial.build(device=CPU)
    wide, call = cast_module(clone_module(module), torch.float64), cast_call(trial.call, torch.float64)
    try:
        expected = trial.observe(wide, call, device=CPU, replayable=True)
    except CheckFailed as failure:
        trial.observe(move(module, trial.device))
        raise NotApplicable(f"it does not run in float64: {summarize(failure.__cause__ or failure)}") from None
    actual = trial.observe(move(module, trial.device), draws_of=expected)
    sides = (dtype_name(trial.dtype), dtype_name(widest(trial.dtype)))
    trial.compare(actual, expected.only(OUTPUT, GRADIENT, BUFFER), sides, exact_dtype=False)


@built_in(where="eager", dtypes=one_dtype)
def check_errors(trial: Trial) -> None:
    declared = trial.surroundings.error
    if declared is None:
        raise NotApplicable("the entry declares no error inputs")
    in_forward = declared.error_on is ModuleErrorEnum.FORWARD_ERROR
    if in_forward and trial.sample.forward_input is None:
        raise UsageError("a forward error needs a forward input")
    module = move(trial.builder.build(materialize=False), trial.device) if in_forward else None
    stage, wanted = "forward" if in_forward else "the constructor", declared.error_type.__name__
    try:
        if module is None:
            trial.builder.construct()
        else:
            call = map_call(lambda tensor: tensor.to(trial.device.torch_device()), copy_call(trial.call))
            module(*call.args, **call.kwargs)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            raise
        if not isinstance(error, declared.error_type):
            raise CheckFailed(f"{stage} must raise {wanted}, but raised {describe(error)}") from error
        if not re.search(declared.error_regex, str(error)):
            raise CheckFailed(f"the message must match {declared.error_regex!r}, but is {summarize(error)}") from error
    else:
        raise CheckFailed(f"{stage} must raise {wanted}, but accepted the input")
