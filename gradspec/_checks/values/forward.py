"""`forward`: the outputs against the sample's reference."""

from __future__ import annotations

from gradspec._backends.devices import is_missing_half_kernel
from gradspec._backends.registry import CPU
from gradspec._checks.registry import register_check
from gradspec._checks.shared.failures import failure_in
from gradspec._checks.shared.inputs import changed_inputs, written_buffers, written_outside_inplace_layers
from gradspec._checks.shared.obstacles import float64_obstacle, half_obstacle
from gradspec._checks.shared.on_device import with_draws_of
from gradspec._checks.shared.references import recording_own_calls, repeats_call
from gradspec._checks.values.nans import require_no_nan
from gradspec._core.dtypes import dtype_name, widest
from gradspec._core.errors import (
    CheckFailed,
    NotApplicable,
    NothingCompared,
    Unavailable,
    UsageError,
    describe,
    failure_from,
    listed,
)
from gradspec._core.faults import Kind
from gradspec._core.tensors import same_values, writable
from gradspec._engine import Trial
from gradspec._engine.observation import OUTPUT, Observation, replaying
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, RECORDING
from gradspec._spec.samples import reference_call

_SIDES = ("module", "reference")


def _require_unchanged_inputs(trial: Trial, seen: Observation) -> None:
    """Fails if forward wrote to an input, unless the entry says so or a layer with `inplace=True` did it."""
    if trial.entry.inplace or not (changed := changed_inputs(trial, seen)):
        return
    if unexpected := written_outside_inplace_layers(trial, changed):
        failure = failure_in(unexpected, f"forward changed its input {unexpected[0]!r}")
        failure.advise("if that is on purpose,", "inplace=True")
        raise failure
    trial.waive("inplace_layer", f"a layer with inplace=True writes to {listed(map(repr, changed))}", tensors=changed)


def _is_own_result(trial: Trial, seen: Observation) -> bool:
    """Whether these outputs are exactly the module's own."""
    own = trial.step(FORWARD_ONLY).outputs
    return own.keys() == seen.outputs.keys() and all(map(same_values, own.values(), seen.outputs.values()))


def _reference_outputs(trial: Trial) -> Observation:
    """Returns the reference's outputs, and the buffers that it has written to, such as running statistics."""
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
        raise NothingCompared("the reference calls the module on the same inputs, so their agreement shows nothing")
    written = [] if own_calls else written_buffers(module, seen)
    return seen.where(lambda key: key[0] == OUTPUT or key[1] in written)


def _require_wide_reference(trial: Trial, actual: Observation) -> None:
    """Compares the outputs with those of the reference in float64."""
    drawn = trial.on_cpu.step(RECORDING, FORWARD_ONLY)
    expected = _reference_outputs(trial.on_cpu.varied(IN_FLOAT64, replaying(drawn)))
    trial.compare(actual, expected, _SIDES, exact_dtype=False)


def _require_reference(trial: Trial, actual: Observation) -> None:
    """Compares the outputs with the reference's, and with those in float64 if it rounds badly or does not run."""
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

    Finite inputs, and masks of -inf, must give no NaN. Forward must leave its inputs alone, except through a layer with
    `inplace=True`. Buffers that the reference writes are compared too. Without a reference it cannot judge values, and
    the message says so. For a lenient entry, running in float32 and not in another dtype is a warning.

    Catches: the tanh approximation of GELU, where the reference has the exact one.

    Message:

        output differs: worst at [0, 3], module 1.2803, reference 1.2805 (allowed 2.1e-05; 11 of 20 elements)

    Fix: Correct forward or the reference. Declare an approximation with a `tolerance` rule, and a module that writes to
    its input with `inplace=True`.
    """
    if obstacle := float64_obstacle(trial):
        obstacle.advise("it runs in float32, and not in float64; if that is on purpose,", 'dtypes="float32"')
        obstacle.cause = f"{trial.entry.name}: no float64"
        return trial.fail_unless_lenient(obstacle)
    if obstacle := half_obstacle(trial):
        dtype = dtype_name(trial.dtype)
        if is_missing_half_kernel(str(obstacle.__cause__)):
            raise Unavailable(f"torch lacks a kernel for {dtype}: {obstacle.summary}")
        obstacle.details.append(f"it runs in float32, and not in {dtype}")
        obstacle.cause = f"{trial.entry.name}: no {dtype}"
        return trial.fail_unless_lenient(obstacle)
    if trial.device is CPU:
        actual = trial.step(FORWARD_ONLY)
    elif trial.sample.reference_fn is None:
        actual = trial.observe(trial.build(), order=None, keep_state=True)
    else:
        actual = with_draws_of(trial.on_cpu.step(RECORDING, FORWARD_ONLY), trial.varied(FORWARD_ONLY))
    _require_unchanged_inputs(trial, actual)
    if trial.sample.reference_fn is not None:
        _require_reference(trial, actual)
    elif not actual.outputs:
        raise NotApplicable("the module returns no tensor, and the sample has no reference")
    else:
        trial.note("the sample has no reference; checked for NaN and for changed inputs")
        trial.evidence.record(any(output.isfinite().any() for output in actual.outputs.values()))
    require_no_nan(trial, actual)
