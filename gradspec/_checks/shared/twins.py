"""An entry's twin, run on the module's own weights, so that both give gradients under the same names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, UsageError, entry_code, listed, within
from gradspec._core.tensors import peak
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Peer, Trial, difference
from gradspec._engine.observation import EXTRA, GRADIENT, OUTPUT, WRITTEN, Key, Observation, replaying
from gradspec._engine.variants.variant import FORWARD_ONLY, IN_FLOAT64, NO_GRAD, PLAIN, RECORDING, Variant, under
from gradspec._modules.attributes import tensor_places
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import clone_module
from gradspec._modules.saved_state import SavedState
from gradspec._spec.twin import StateDict, Twin


def _construct(trial: Trial, declared: Twin) -> nn.Module:
    if isinstance(declared.factory, nn.Module):
        return clone_module(declared.factory)
    try:
        return attrs.evolve(trial.subject.constructor, maker=declared.factory, remarks={}, unfilled={}).build()
    except (UsageError, CheckFailed) as error:
        raise UsageError(f"the twin cannot be made: {error}") from error


def _tensors_of_state(module: nn.Module) -> StateDict:
    return {name: each for name, each in module.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}


def _require_fit(given: Mapping[str, Tensor], wanted: StateDict) -> None:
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


def _stays_finite(truth: Observation, peer: Observation | None) -> bool:
    """Whether the twin has no NaN, and overflows in the narrow dtype nowhere."""
    for key, (_, value) in truth.parts.items():
        if isinstance(value, Tensor) and is_inexact(value.dtype):
            narrow = value if peer is None or key not in peer.parts else peer.parts[key].value.to(value.device)
            if math.isfinite(peak(value) + peak(narrow)):
                continue
            if value.isnan().any() or (value.isfinite() & ~narrow.isfinite()).any():
                return False
    return True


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
        with entry_code("the twin's weights function"):
            weights = self._map(_tensors_of_state(module))
            if not isinstance(weights, Mapping) or not all(isinstance(each, Tensor) for each in weights.values()):
                raise UsageError(f"the twin's weights function must return a dict of tensors, not {weights!r:.80}")
        return weights

    def loaded(self) -> nn.Module:
        """A twin of its own that holds the weights."""
        twin = clone_module(self.twin)
        twin.load_state_dict(dict(self._weights_from(self.trial.module)), strict=False)
        return twin

    def _run(self, module: nn.Module, call: FunctionInput) -> Any:
        self._start.restore()
        weights = self._weights_from(module)
        self._last_state = {
            name: weights[name].clone() if name in self._buffers else weights[name] for name in self._places
        }
        return torch.func.functional_call(self.twin, self._last_state, call.args, call.kwargs, tie_weights=False)

    def _labelled_buffers(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {f"buffer '{name}'": state[name] for name in self._buffers}


class TwinComparison:
    """Holds a module to its twin in float64, by the yardstick of the twin's own error in the case's dtype."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.truth = TwinOf(trial.where_float64_is.varied(IN_FLOAT64))
        self.peer = TwinOf(trial.probing)
        narrowing = FindNarrowing(torch.float64)
        seen = self.truth.trial.attempt(self.truth.in_place, FORWARD_ONLY, under(lambda: narrowing))
        # A twin that calls `.float()` is no truth until that is lifted.
        widened = PLAIN if narrowing.coarsest == torch.float64 else under(Widen)
        # Recording costs as much as the twin itself.
        recording = RECORDING if seen is None or seen.drew else PLAIN
        self.as_truth = self.truth.trial.varied(self.truth.in_place, widened, recording)
        self._peaks_at_sample: dict[Key, float] = {}

    def require(self, call: FunctionInput, is_sample: bool = False) -> None:
        """Other calls than the sample count only where the twin runs, and stays finite and well conditioned."""
        trial = self.trial
        calling = Variant(call=call)
        try:
            truth = self.as_truth.step(calling).only(OUTPUT, GRADIENT, EXTRA, WRITTEN)
        except CheckFailed as failure:
            if not is_sample:
                return
            raise UsageError(f"the twin does not run in float64: {failure}") from failure.__cause__
        if is_sample:
            tensors = {key: part.value for key, part in truth.parts.items() if isinstance(part.value, Tensor)}
            self._peaks_at_sample = {key: peak(each) for key, each in tensors.items() if is_inexact(each.dtype)}
        if truth.drew and not self.as_truth.variant.records_draws:
            return
        peer = self.peer.trial.attempt(self.peer.in_place, calling, replaying(truth))
        if not is_sample and not _stays_finite(truth, peer):
            return
        as_module = self.truth.as_module | calling | replaying(truth)
        actual = trial.step(as_module)
        self._judge(actual, truth, peer, is_sample)
        if trial.entry.differentiable and not trial.device.lazy and truth.outputs:
            with within("without gradients"):  # A kernel often runs only then.
                inferred = trial.step(as_module, NO_GRAD)
                if difference(inferred.only(OUTPUT), actual.only(OUTPUT), Fixed(exact)):
                    self._judge(inferred, truth.only(OUTPUT), peer, is_sample)

    def _judge(self, actual: Observation, truth: Observation, peer: Observation | None, is_sample: bool) -> None:
        trial = self.trial
        peaks = None if is_sample else self._peaks_at_sample
        allowance = Peer(actual, truth, peer, trial.device.matmul_precision(trial.dtype), trial.case.tolerance, peaks)
        trial.judge(actual, truth, allowance, ("the module", "the twin"), exact_dtype=False)
