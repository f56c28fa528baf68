"""`forward`: the outputs against the sample's reference."""

from __future__ import annotations

from gradspec._backends.registry import CPU
from gradspec._checks.registry import register_check
from gradspec._checks.shared.inputs import changed_inputs, is_inplace, written_buffers
from gradspec._checks.shared.obstacles import float64_obstacle
from gradspec._checks.shared.on_device import with_draws_of
from gradspec._checks.shared.references import recording_own_calls, repeats_call
from gradspec._core.calls import FunctionInput, call_tensors
from gradspec._core.dtypes import widest
from gradspec._core.errors import CheckFailed, NotApplicable, NothingCompared, UsageError, describe, failure_from
from gradspec._core.faults import Kind
from gradspec._core.tensors import computable, dense, index_label, same_values, writable
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, OUTPUT, Observation, replaying
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, RECORDING
from gradspec._spec.samples import reference_call

_SIDES = ("module", "reference")


def _require_no_nan(call: FunctionInput, seen: Observation) -> None:
    if not all(computable(dense(each.detach())).isfinite().all() for each in call_tensors(call)):
        return
    for label, value in seen.tensors(OUTPUT, BUFFER).items():
        if (bad := value.isnan()).any():
            where = index_label(int(bad.flatten().nonzero()[0]), value.shape)
            raise CheckFailed(
                f"{label}{where} is NaN, from finite inputs ({int(bad.sum())} of {bad.numel()} elements)",
                kind=Kind.NOT_FINITE,
                tensor=label,
            )


def _is_own_result(trial: Trial, seen: Observation) -> bool:
    own = trial.step(FORWARD_ONLY).outputs
    return own.keys() == seen.outputs.keys() and all(map(same_values, own.values(), seen.outputs.values()))


def _reference_outputs(trial: Trial) -> Observation:
    """With the buffers that it has written to, such as running statistics."""
    module = trial.module
    detached = trial.with_layout(inputs=lambda tensor: writable(tensor.detach()))
    try:
        with recording_own_calls(module) as own_calls:
            seen = detached.observe(module, run=reference_call(trial.sample, module), order=None)
    except CheckFailed as failure:
        cause = failure.__cause__ or failure
        if isinstance(cause, AssertionError):
            raise failure_from(cause, "the reference raised") from cause
        raise UsageError(f"the reference raised {describe(cause)}") from cause
    if repeats_call(own_calls, module, trial.call) and _is_own_result(detached, seen):
        raise NothingCompared("the reference calls the module on the same inputs, so their agreement proves nothing")
    written = [] if own_calls else written_buffers(module, seen)
    return seen.where(lambda key: key[0] == OUTPUT or key[1] in written)


def _require_wide_reference(trial: Trial, actual: Observation) -> None:
    drawn = trial.on_cpu.step(RECORDING, FORWARD_ONLY)
    expected = _reference_outputs(trial.on_cpu.varied(IN_FLOAT64, replaying(drawn)))
    trial.compare(actual, expected, _SIDES, exact_dtype=False)


def _require_reference(trial: Trial, actual: Observation) -> None:
    """In a narrow dtype the reference may be the one that rounds badly, or may not run at all."""
    is_narrow = widest(trial.dtype) != trial.dtype
    try:
        expected = _reference_outputs(trial.on_cpu)
        is_from_numpy = not expected.outputs
        trial.compare(actual, expected, _SIDES, exact_dtype=not is_from_numpy)
    except UsageError:
        if not is_narrow:
            raise
        _require_wide_reference(trial, actual)
    except CheckFailed as failure:
        if not is_narrow or failure.kind is Kind.WRONG_STRUCTURE:
            raise
        try:
            _require_wide_reference(trial, actual)
        except (CheckFailed, UsageError):
            raise failure from failure.__cause__


@register_check("forward", group="values", weights="both")
def check_forward(trial: Trial) -> None:
    """The outputs equal those of the sample's reference.

    Finite inputs must give no NaN, and forward must leave its inputs alone. Buffers that the reference writes are
    compared too. Without a reference it cannot judge values, and the message says so.

    Catches: the tanh approximation of GELU, where the reference has the exact one.

    Message:

        output differs: worst at [0, 3], module 1.2803, reference 1.2805 (allowed 2.1e-05; 11 of 20 elements)

    Fix: Correct forward or the reference. Declare an approximation with a `tolerance` rule, and a module that writes to
    its input with `inplace=True`.
    """
    if obstacle := float64_obstacle(trial):
        obstacle.advise("it runs in float32, and not in float64; if that is on purpose,", 'dtypes="float32"')
        raise obstacle
    if trial.device is CPU:
        actual = trial.step(FORWARD_ONLY)
    elif trial.sample.reference_fn is None:
        actual = trial.observe(trial.build(), order=None, keep_state=True)
    else:
        actual = with_draws_of(trial.on_cpu.step(RECORDING, FORWARD_ONLY), trial.varied(FORWARD_ONLY))
    if not is_inplace(trial) and (changed := changed_inputs(trial, actual)):
        failure = CheckFailed(f"forward changed its input {changed[0]!r}", tensor=changed[0])
        failure.advise("if that is on purpose,", "inplace=True")
        raise failure
    if trial.sample.reference_fn is not None:
        _require_reference(trial, actual)
    elif not actual.outputs:
        raise NotApplicable("the module returns no tensor, and the sample has no reference")
    else:
        trial.note("the sample has no reference; checked for NaN and for changed inputs")
        trial.evidence.record(any(output.isfinite().any() for output in actual.outputs.values()))
    _require_no_nan(trial.call, actual)
