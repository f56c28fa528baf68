"""`inplace`, `train_eval` and `grad_mode`: switches that must not change the result."""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from gradspec._checks.registry import built_in, full_precision, one_dtype
from gradspec._checks.values import changed_inputs
from gradspec._core.compare import Tolerance, differences
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.rng import fingerprint, seed_globals
from gradspec._core.tensors import same_values
from gradspec._harness.attributes import registered_tensors
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial

# A module that draws numbers may use them rarely, as stochastic depth does.
_CALLS, _CALLS_IF_RANDOM = 3, 60


@built_in(dtypes=full_precision)
def check_inplace(trial: Trial) -> None:
    if trial.builder.takes("inplace"):
        plain, inplace = trial.build(inplace=False), trial.build(inplace=True)
    else:
        plain = trial.build()
        if not isinstance(getattr(plain, "inplace", None), bool):
            raise NotApplicable("the module has no inplace option")
        inplace = clone_module(plain)
        vars(plain)["inplace"], vars(inplace)["inplace"] = False, True
    expected = trial.observe(plain, input_layout=torch.clone, replayable=True)
    if changed := changed_inputs(trial, plain, expected):
        raise CheckFailed(f"with inplace=False, forward changed its input {changed[0]!r}")
    with within("with inplace=True"):
        actual = trial.observe(inplace, input_layout=torch.clone, draws_of=expected)
        trial.compare(actual, expected, ("in place", "out of place"))
    if not changed_inputs(trial, inplace, actual):
        trial.note("with inplace=True, the input stayed as it was")


def _seeds(trial: Trial, module: nn.Module) -> range:
    seed_globals(trial.seed)
    untouched = fingerprint()
    drew = trial.observe(module, backward=False).drew or fingerprint() != untouched
    return range(_CALLS_IF_RANDOM if drew else _CALLS)


def _outputs(seen: Observation) -> dict[str, object]:
    return dict(seen.of_kind(OUTPUT).values())


def _require_steady_eval(trial: Trial, module: nn.Module) -> None:
    state = {name: each.detach().clone() for name, each in registered_tensors(module).items()}
    seeds, exact = _seeds(trial, module), trial.surroundings.tolerance or Tolerance()
    first = trial.observe(module, backward=False, keep_state=True)
    for seed in seeds:
        now = registered_tensors(module)
        for name, before in state.items():
            if name in now and not same_values(before, now[name].detach()):
                raise CheckFailed(f"a call in eval mode changed {name!r}")
        again = _outputs(trial.observe(module, backward=False, keep_state=True, seed=seed))
        for label, value in _outputs(first).items():
            for line in differences(again.get(label), value, label, lambda *_: exact, ("later", "first")):
                raise CheckFailed(f"eval mode does not repeat: {line}")


@built_in(dtypes=one_dtype, locates=True)
def check_train_eval(trial: Trial) -> None:
    module, entry = trial.build(), trial.entry
    evaluating = clone_module(module)
    evaluating.eval()
    compares_modes = not entry.train_and_eval_differ and not trial.builder.is_instance
    if entry.deterministic_eval:
        try:
            _require_steady_eval(trial, clone_module(evaluating))
        except CheckFailed as failure:
            if failure.__cause__ is None:
                failure.add_line("if that is on purpose, set deterministic_eval=False on the entry")
            raise
    elif not compares_modes:
        raise NotApplicable("deterministic_eval=False, and the modes are declared to differ")
    if compares_modes:
        seeds = _seeds(trial, module)
        for seed in seeds if len(seeds) > _CALLS else seeds[:1]:
            expected = trial.observe(evaluating, seed=seed).only(OUTPUT, GRADIENT)
            actual = trial.observe(module, seed=seed)
            try:
                trial.compare(actual, expected, ("train", "eval"))
            except CheckFailed as failure:
                failure.add_line("eval mode is never tested: set train_and_eval_differ=True on the entry")
                raise


@built_in(dtypes=full_precision, locates=True)
def check_grad_mode(trial: Trial) -> None:
    pristine = trial.build()
    baseline = clone_module(pristine)
    expected = trial.observe(baseline, backward=False, keep_state=True)
    switches, later = False, trial.observe(baseline)
    with contextlib.suppress(CheckFailed):  # A sample made for eval mode may not fit train mode.
        baseline.train()
        switches, later = True, trial.observe(baseline)
    for name, mode in (("no_grad", torch.no_grad), ("inference_mode", torch.inference_mode)):
        module = clone_module(pristine)
        with within(f"under {name}"):
            actual = trial.observe(module, order=0, keep_state=True, forward_context=mode)
            trial.compare(actual, expected, (name, "with grad"))
        if switches:
            module.train()
        with within(f"after a call under {name}"):
            trial.compare(trial.observe(module, keep_state=True), later, ("then", "otherwise"))
