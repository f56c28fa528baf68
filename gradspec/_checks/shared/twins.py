"""An entry's twin, run on the module's own weights, so that both give gradients under the same names."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._checks.shared.first_difference import Difference, first_difference, locate_at, path_of_wrong_tensor
from gradspec._checks.shared.layer_trace import tracing_layers
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError, entry_code, listed, within
from gradspec._core.tensors import computable, peak
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Peer, Trial, difference
from gradspec._engine.observation import (
    EXTRA,
    GRADIENT,
    OUTPUT,
    WRITTEN,
    Key,
    Observation,
    Part,
    Parts,
    derived,
    replaying,
)
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, NO_GRAD, PLAIN, RECORDING, Variant, under
from gradspec._modules.attributes import tensor_places
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import clone_module
from gradspec._modules.saved_state import SavedState
from gradspec._spec.twin import StateDict, Twin


def _construct(trial: Trial, declared: Twin) -> nn.Module:
    """Build the twin from the sample's constructor arguments."""
    if isinstance(declared.factory, nn.Module):
        return clone_module(declared.factory)
    try:
        return attrs.evolve(trial.constructor, maker=declared.factory, remarks={}, unfilled={}).build()
    except (UsageError, CheckFailed) as error:
        raise UsageError(f"the twin cannot be made: {error}") from error


def _tensors_of_state(module: nn.Module) -> StateDict:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _require_fit(given: Mapping[str, Tensor], wanted: StateDict) -> None:
    """Raise UsageError unless the module's weights have the names and shapes that the twin needs."""
    shared = [name for name in wanted if name in given]
    problems = {
        "the twin has no": [repr(name) for name in given if name not in wanted],
        "nothing is given for its": [repr(name) for name in wanted if name not in given],
        "shapes differ for": [
            f"{name!r} ({tuple(given[name].shape)} given, {tuple(wanted[name].shape)} wanted)"
            for name in shared
            if given[name].shape != wanted[name].shape
        ],
    }
    if described := [f"{problem} {listed(names)}" for problem, names in problems.items() if names]:
        raise UsageError(
            f"the twin's weights do not fit: {'; '.join(described)}. Map them with Twin(factory, weights=)"
        )


def _floating_tensors(seen: Observation) -> dict[Key, Tensor]:
    tensors = {key: part.value for key, part in seen.parts.items() if isinstance(part.value, Tensor)}
    return {key: tensor for key, tensor in tensors.items() if is_inexact(tensor.dtype)}


def _has_nan(tensor: Tensor) -> bool:
    return not math.isfinite(peak(tensor)) and bool(tensor.isnan().any())


def _without_nan_rows(seen: Observation, rows: Mapping[Key, Tensor]) -> Observation:
    """Return the observation with zeros where the masks in `rows` are true."""

    def zeroed(observation: Observation) -> Parts:
        parts = dict(observation.parts)
        for key in rows.keys() & parts.keys():
            label, value = parts[key]
            if getattr(value, "shape", None) == rows[key].shape:
                parts[key] = Part(label, torch.where(rows[key].to(value.device), 0, computable(value)))
        return parts

    return derived(zeroed, seen) if rows else seen


class _Comparable:
    """Works out which of the twin's results are a valid reference, for a call other than the sample.

    `nan_at_sample` names the tensors that hold NaN at the sample too, as the rows of a fully masked attention do. Of
    those, only the rows with NaN are left out. Any other NaN means that the call is outside the twin's domain.
    """

    def __init__(self, truth: Observation, peer: Observation | None, nan_at_sample: Collection[Key]) -> None:
        self._nan_rows: dict[Key, Tensor] = {}
        self.invalid: set[Key] = set()
        narrow_tensors = _floating_tensors(peer) if peer is not None else {}
        for key, wide in _floating_tensors(truth).items():
            narrow = narrow_tensors.get(key, wide).to(wide.device)
            if math.isfinite(peak(wide) + peak(narrow)):
                continue
            wide, narrow = computable(wide), computable(narrow)
            overflows = wide.isfinite() & ~narrow.isfinite()
            if overflows.any() or (_has_nan(wide) and key not in nan_at_sample):
                self.invalid.add(key)
            elif _has_nan(wide):
                self._nan_rows[key] = wide.isnan().any(-1, keepdim=True).expand_as(wide) if wide.dim() else wide.isnan()
        # Backward starts from all outputs, so one that is invalid reaches every gradient.
        if any(key[0] == OUTPUT for key in self.invalid):
            self.invalid.update(truth.of_kind(GRADIENT))
        self.labels = [part.label for key, part in truth.parts.items() if key in self.invalid or key in self._nan_rows]

    def of(self, seen: Observation) -> Observation:
        """Return the part of an observation that can be compared."""
        if not self.labels:
            return seen
        return _without_nan_rows(seen, self._nan_rows).where(lambda key: key not in self.invalid)


class TwinOf:
    """The twin of a trial's module, on its device and in its dtype."""

    def __init__(self, trial: Trial) -> None:
        assert trial.entry.twin is not None
        self.trial = trial
        self._map = trial.entry.twin.weights or dict
        self.twin = cast_module(_construct(trial, trial.entry.twin), trial.dtype).to(trial.case.place)
        self.twin.train(trial.module.training)
        wanted = _tensors_of_state(self.twin)
        _require_fit(self._weights_from(trial.module), wanted)
        self._places = tensor_places(self.twin).keys() & wanted.keys()
        self._buffers = [name for name, _ in self.twin.named_buffers() if name in wanted]
        self._last_state: StateDict = {}
        self._start = SavedState(self.twin, trainable=False)
        #: Runs the twin in the module's place.
        self.in_place = Variant(run=self._run, extras=lambda *_: self._labelled_buffers(self._last_state))
        #: Runs the module itself, and observes its buffers as the twin would hold them.
        self.as_module = Variant(extras=lambda module, _: self._labelled_buffers(self._weights_from(module)))

    def _weights_from(self, module: nn.Module) -> Mapping[str, Tensor]:
        """Return the module's weights under the twin's names. They stay in the module's autograd graph."""
        with entry_code("the twin's weights function"):
            weights = self._map(_tensors_of_state(module))
            if not isinstance(weights, Mapping) or not all(isinstance(value, Tensor) for value in weights.values()):
                raise UsageError(f"the twin's weights function must return a dict of tensors, not {weights!r:.80}")
        return weights

    def loaded(self) -> nn.Module:
        """Return a separate copy of the twin, into which the module's weights are loaded."""
        twin = clone_module(self.twin)
        twin.load_state_dict(dict(self._weights_from(self.trial.module)), strict=False)
        return twin

    def _run(self, module: nn.Module, call: FunctionInput) -> Any:
        self._start.restore()
        weights = self._weights_from(module)
        self._last_state = {
            name: weights[name].clone() if name in self._buffers else weights[name] for name in self._places
        }
        # The step has chosen kernels for the module, and the twin may need others.
        with self.trial.device.kernels_for(self.twin):
            return torch.func.functional_call(self.twin, self._last_state, call.args, call.kwargs, tie_weights=False)

    def _labelled_buffers(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {f"buffer '{name}'": state[name] for name in self._buffers}


class TwinComparison:
    """Compares a module with its twin in float64. The tolerance comes from the twin's own error in the case's dtype."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.truth = TwinOf(trial.where_float64_is.varied(IN_FLOAT64))
        self.peer = TwinOf(trial.probing)
        narrowing = FindNarrowing(torch.float64)
        seen = self.truth.trial.attempt(self.truth.in_place, FORWARD_ONLY, under(lambda: narrowing))
        # A twin that calls `.float()` is no float64 reference until that cast is undone.
        widened = PLAIN if narrowing.coarsest == torch.float64 else under(Widen)
        # Recording random numbers costs as much as the twin itself, so it is done only if there are any.
        recording = RECORDING if seen is None or seen.drew else PLAIN
        self.as_truth = self.truth.trial.varied(self.truth.in_place, widened, recording)
        self._peaks_at_sample: dict[Key, float] = {}
        self._nan_at_sample: set[Key] = set()
        #: For each failure so far, the variant that repeats its step.
        self._failing_steps: dict[CheckFailed, Variant] = {}

    def _truth_for(self, calling: Variant, is_sample: bool) -> Observation | None:
        """Run the twin in float64. Return None if it rejects a call other than the sample."""
        try:
            truth = self.as_truth.step(calling)
            if truth.drew and not self.as_truth.variant.records_draws:  # It drew nothing at the sample.
                truth = self.as_truth.step(calling, RECORDING)
        except CheckFailed as failure:
            if is_sample:
                raise UsageError(f"the twin does not run in float64: {failure}") from failure.__cause__
            self.trial.waive("twin_rejects_call", "not compared at the sizes and magnitudes that the twin rejects")
            return None
        return truth.only(OUTPUT, GRADIENT, EXTRA, WRITTEN)

    def require(self, call: FunctionInput, is_sample: bool = False) -> None:
        """Fail unless the module matches the twin on a call, with gradients and without.

        For a call other than the sample, the tensors in which the twin itself overflows or gives NaN are left out.
        """
        trial = self.trial
        calling = Variant(call=call)
        truth = self._truth_for(calling, is_sample)
        if truth is None:
            return
        calling |= replaying(truth)
        peer = self.peer.trial.attempt(self.peer.in_place, calling)
        if is_sample:
            tensors = _floating_tensors(truth)
            self._peaks_at_sample = {key: peak(tensor) for key, tensor in tensors.items()}
            self._nan_at_sample = {key for key, tensor in tensors.items() if _has_nan(tensor)}
        # At the sample, everything is compared.
        comparable = _Comparable(Observation({}) if is_sample else truth, peer, self._nan_at_sample)
        if comparable.labels:
            reason = "not compared at the sizes and magnitudes where the twin itself overflows or gives NaN"
            trial.waive("twin_not_finite", reason, tensors=comparable.labels)
        truth = comparable.of(truth)
        peer = peer and comparable.of(peer)
        if comparable.invalid and not truth.parts:
            return
        as_module = self.truth.as_module | calling
        actual = comparable.of(trial.step(as_module))
        self._judge(actual, truth, peer, is_sample, calling)
        if trial.entry.differentiable and not trial.device.lazy and truth.outputs:
            with within("without gradients"):  # A kernel often runs only then.
                inferred = comparable.of(trial.step(as_module, NO_GRAD))
                if difference(inferred.only(OUTPUT), actual.only(OUTPUT), Fixed(exact)):
                    self._judge(inferred, truth.only(OUTPUT), peer, is_sample, calling | NO_GRAD)

    def _judge(
        self, actual: Observation, truth: Observation, peer: Observation | None, is_sample: bool, step: Variant
    ) -> None:
        trial = self.trial
        peaks = None if is_sample else self._peaks_at_sample
        allowance = Peer(actual, truth, peer, trial.device.matmul_precision(trial.dtype), trial.case.tolerance, peaks)
        try:
            trial.judge(actual, truth, allowance, ("the module", "the twin"), exact_dtype=False)
        except CheckFailed as failure:
            self._failing_steps[failure] = step
            raise

    def locate(self, failure: CheckFailed) -> None:
        """Name the first layer that differs from the twin's, in a failure that `require` has raised."""
        module = self.trial.probing.module
        step = self._failing_steps.get(failure)
        if step is None or not list(module.children()):
            return
        is_gradient = failure.tensor.startswith(GRADIENT)
        # A slight difference can drown in the rounding of the case's dtype, and float64 then still shows it.
        found = _first_differing_layer(self.peer, step, is_gradient)
        found = found or _first_differing_layer(self.truth, step, is_gradient)
        if found is not None:
            failure.details.append(_described(found))
            locate_at(failure, module, found.layer.path)
        else:
            locate_at(failure, module, path_of_wrong_tensor(module, failure) or "")


def _first_differing_layer(twin_of: TwinOf, step: Variant, in_backward: bool) -> Difference | None:
    """Trace the module and its twin. Return None if no submodule is to blame, or if either does not run so."""
    trial = twin_of.trial.varied(step)
    traces = []
    try:
        for model in (trial.build(), twin_of.loaded()):
            with tracing_layers(model) as calls:
                trial.observe(model)
            traces.append(calls)
    except (CheckFailed, NoVerdict):
        return None
    found = first_difference(traces[0], traces[1], trial.dtype, in_backward)
    return found if found is not None and found.layer.path else None


def _described(found: Difference) -> str:
    """Say how a layer differs from the twin's."""
    counterpart = f"the twin's {found.counterpart.path!r} ({found.counterpart.class_name})"
    if found.is_in_backward:
        return f"{found.layer.path!r} gets the same gradient as {counterpart}, and passes another one on"
    return f"{found.layer.path!r} gets the same input as {counterpart}, and gives another output"
