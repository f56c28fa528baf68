"""`inplace`, `train_eval` and `grad_mode`: switches that must not change the result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradspec._checks.registry import register_check
from gradspec._checks.shared.eval_state import training_operation_in_eval, warns_of_moving_state
from gradspec._checks.shared.facts import lacks_module
from gradspec._checks.shared.failures import failure_in
from gradspec._checks.shared.inputs import changed_inputs, draws_numbers
from gradspec._checks.shared.leniency import report_explained
from gradspec._checks.shared.torch_bugs import run_naming_fast_path_bugs
from gradspec._core.errors import CheckFailed, NotApplicable, within
from gradspec._core.faults import Kind
from gradspec._core.tolerances import exact, same_algorithm
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import BUFFER, GRADIENT, OUTPUT, observed
from gradspec._engine.variants.variant import EVAL_MODE, FORWARD_ONLY, NO_GRAD, Variant, changing, forward_under
from gradspec._modules.attributes import changed_state, copied_state, registered_tensors

_CALLS = 3
# A module that draws numbers may use them rarely, as stochastic depth does.
_CALLS_IF_RANDOM = 60


def _with_and_without_inplace(trial: Trial) -> tuple[nn.Module, nn.Module]:
    """Builds the module twice, with its `inplace` argument or attribute on and off."""
    if trial.constructor.takes("inplace"):
        return trial.build(inplace=True), trial.build(inplace=False)
    inplace, plain = trial.build(), trial.build()
    if not isinstance(getattr(plain, "inplace", None), bool):
        raise NotApplicable("the module has no inplace option")
    vars(inplace)["inplace"] = True
    vars(plain)["inplace"] = False
    return inplace, plain


@register_check(
    "inplace", group="contract", devices="eager", dtypes="full_precision", weights="moved", lacks=lacks_module
)
def check_inplace(trial: Trial) -> None:
    """`inplace=True` gives the same values and gradients, and `inplace=False` leaves the input alone.

    Catches: a module that ignores its `inplace` option, and always writes.

    Message:

        with inplace=False, forward changed its input 'x'

    Fix: Pass the option on to the operation.
    """
    inplace, plain = _with_and_without_inplace(trial)
    trial = trial.with_layout(inputs=torch.clone)
    expected = trial.recording_draws().observe(plain)
    if changed := changed_inputs(trial, expected):
        raise failure_in(changed, f"with inplace=False, forward changed its input {changed[0]!r}")
    with within("with inplace=True"):
        actual = trial.replaying(expected).observe(inplace)
        trial.compare(actual, expected.only(OUTPUT, GRADIENT, BUFFER), ("in place", "out of place"))
    if not changed_inputs(trial, actual):
        trial.note("with inplace=True, the input stayed as it was")


@contextmanager
def _advising(advice: str, option: str) -> Iterator[None]:
    """Adds the option that declares this behaviour to any failure inside but an exception."""
    try:
        yield
    except CheckFailed as failure:
        if failure.kind is not Kind.EXCEPTION:
            failure.advise(advice, option)
        raise


def _require_steady_eval(trial: Trial) -> None:
    """Fails if calls in eval mode change a parameter or a buffer, or give different outputs."""
    module = trial.build()
    state = copied_state(module)
    calls = _CALLS_IF_RANDOM if draws_numbers(trial) else _CALLS
    first = trial.advance(module, FORWARD_ONLY).only(OUTPUT)
    for seed in range(calls):
        # InstanceNorm writes its statistics back in eval mode, rounded.
        rewritten = changed_state(module, state)
        now = registered_tensors(module)
        moved = [
            name for name in rewritten if difference(observed(name, now[name]), observed(name, state[name]), Fixed())
        ]
        if moved:
            raise failure_in(moved, f"a call in eval mode changed {moved[0]!r}")
        is_exact = trial.device.is_deterministic and not rewritten
        allowance = Fixed(exact if is_exact else same_algorithm, trial.case.tolerance)
        again = trial.advance(module, FORWARD_ONLY, Variant(seed=seed))
        with within("eval mode does not repeat"):
            trial.judge(again, first, allowance, ("later", "first"))


def _report_unsteady_eval(trial: Trial, failure: CheckFailed) -> None:
    """Raises the failure, unless the entry is lenient and its eval mode is stateful or random by design."""
    if failure.kind is Kind.EXCEPTION:
        raise failure
    if operation := training_operation_in_eval(trial):
        name, source = operation
        failure.details.append(f"{name} still runs as in train mode")
        failure.locate(source=source)
        raise failure
    if warns_of_moving_state(trial):
        return
    if failure.kind is Kind.BROKEN_CONTRACT and trial.module.state_dict().keys().isdisjoint(failure.tensors):
        return trial.fail_unless_lenient(failure)  # A cache or a counter. `training_loop` finds a stale one.
    if failure.kind is Kind.BROKEN_CONTRACT or not draws_numbers(trial.varied(EVAL_MODE)):
        failure.cause = f"{trial.entry.name}: state moves in eval mode"
        raise failure
    explanation = "it draws random numbers in eval mode, as a sampler or an augmentation does"
    report_explained(trial, failure, explanation, cause=f"{trial.entry.name}: random in eval mode")


def _require_equal_modes(trial: Trial, evaluating: Trial) -> None:
    """Compares train mode with eval mode, under many seeds if the module is random."""
    for seed in range(_CALLS_IF_RANDOM if draws_numbers(trial) else 1):
        expected = evaluating.step(Variant(seed=seed)).only(OUTPUT, GRADIENT)
        trial.compare(trial.step(Variant(seed=seed)), expected, ("train", "eval"))


def _require_training_to_resume(trial: Trial) -> None:
    """Fails if a call in eval mode changes what train mode computes afterwards."""
    training = trial.varied(changing(lambda module: module.train()))
    if (expected := training.attempt(FORWARD_ONLY)) is None:  # The sample is for eval mode alone.
        return
    module = trial.varied(EVAL_MODE).build()
    trial.advance(module, NO_GRAD)
    module.train()
    with within("in train mode after a call in eval mode"):
        actual = trial.observe(module, order=None)
        if expected.drew and not actual.drew:
            raise CheckFailed("it no longer draws random numbers (is dropout switched off for good?)")
        trial.compare(actual, expected.only(OUTPUT), ("then", "before"))


@register_check("train_eval", group="contract", devices="eager", dtypes="one", weights="moved", locate=True)
def check_train_eval(trial: Trial) -> None:
    """Eval mode repeats, changes no state, and leaves train mode as it was.

    With `train_and_eval_differ=False`, the two modes must also agree. For a lenient entry, sampling or a moving state
    in eval mode is a warning. Dropout that stays on, and running statistics that keep moving, still fail.

    Catches: `F.dropout` without `training=self.training`.

    Message:

        eval mode does not repeat: output differs: worst at [0, 2], later 2.05, first 0 (allowed 0; 14 of 20 elements)

    Fix: Pass the mode on. Declare an eval mode that is random or stateful on purpose with `deterministic_eval=False`.
    """
    evaluating = trial.varied(EVAL_MODE)
    is_claimed = trial.entry.train_and_eval_differ is False
    if trial.entry.deterministic_eval:
        try:
            with _advising("if that is on purpose,", "deterministic_eval=False"):
                _require_steady_eval(evaluating)
        except CheckFailed as failure:
            _report_unsteady_eval(trial, failure)
        if not warns_of_moving_state(trial):  # Such state carries over into train mode too.
            _require_training_to_resume(trial)
    elif not is_claimed:
        raise NotApplicable("deterministic_eval=False, and the modes are not claimed to agree")
    if is_claimed:
        with _advising("eval mode is never tested:", "train_and_eval_differ=True"):
            _require_equal_modes(trial, evaluating)


@register_check("grad_mode", group="contract", devices="eager", dtypes="full_precision", weights="moved", locate=True)
def check_grad_mode(trial: Trial) -> None:
    """Outputs are the same under `no_grad` and `inference_mode`, and training works afterwards.

    Catches: a tensor made from a weight that is cached on a first call under `no_grad`, so that the weight never
    trains.

    Message:

        after a call under no_grad: gradient of parameter 'weight' differs: worst at [1, 4], then 0, otherwise -6.952

    Fix: Do not cache while gradients may be needed, and make a fast path equal the plain one.
    """
    run_naming_fast_path_bugs(trial, _require_same_without_gradients)


def _require_same_without_gradients(trial: Trial) -> None:
    """Compares a call under each mode, and a training step after it, with the same calls made with gradients on."""
    baseline = trial.build()
    expected = trial.observe(baseline, order=None, keep_state=True)
    later = trial.observe(baseline)
    can_train = all(layer.training for layer in baseline.modules())
    if not can_train:
        with contextlib.suppress(CheckFailed):  # A sample made for eval mode may not fit train mode.
            baseline.train()
            later = trial.observe(baseline)
            can_train = True
    for name, mode in (("no_grad", torch.no_grad), ("inference_mode", torch.inference_mode)):
        module = trial.build()
        with within(f"under {name}"):
            actual = trial.varied(forward_under(mode)).observe(module, order=0, keep_state=True)
            try:
                trial.compare(actual, expected, (name, "with grad"))
            except CheckFailed as failure:
                if not trial.training or not expected.drew or actual.drew:
                    raise
                explanation = "in train mode it draws random numbers only while gradients are on"
                report_explained(trial, failure, explanation, cause=f"{trial.entry.name}: {explanation}")
        if can_train:
            module.train()
        with within(f"after a call under {name}"):
            trial.compare(trial.advance(module), later, ("then", "otherwise"))
