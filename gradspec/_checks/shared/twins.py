"""An entry's twin, run on the module's own weights, so that both give gradients under the same names."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._checks.shared.accuracy import Accuracy, stays_finite
from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, UsageError, entry_code, listed
from gradspec._harness.builder import Builder
from gradspec._harness.observation import EXTRA, GRADIENT, OUTPUT, Observation
from gradspec._harness.trial import Trial
from gradspec._modules.attributes import tensor_places
from gradspec._modules.casting import cast_call, cast_module
from gradspec._modules.cloning import clone_module
from gradspec._modules.saved_state import SavedState
from gradspec._spec.twin import StateDict, Twin


def _construct(trial: Trial, declared: Twin) -> nn.Module:
    if isinstance(declared.factory, nn.Module):
        return clone_module(declared.factory).cpu()
    builder = Builder(declared.factory, trial.sample, trial.dtype, trial.training, trial.seed)
    try:
        return builder.build()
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


class TwinOf:
    """The twin of a module that is on the CPU. With `dtype`, both are cast to it."""

    def __init__(self, trial: Trial, module: nn.Module, dtype: torch.dtype | None = None) -> None:
        assert trial.entry.twin is not None
        self._map = trial.entry.twin.weights or dict
        self._dtype = dtype
        self.owner = clone_module(module)
        self.twin = cast_module(_construct(trial, trial.entry.twin), dtype or trial.dtype)
        self.twin.train(module.training)
        if dtype is not None:
            cast_module(self.owner, dtype)
        wanted = _tensors_of_state(self.twin)
        _require_fit(self._weights_from(self.owner), wanted)
        self._places = tensor_places(self.twin).keys() & wanted.keys()
        self._buffers = [name for name, _ in self.twin.named_buffers() if name in wanted]
        self._last_state: StateDict = {}
        self._start = SavedState(self.twin, trainable=False)
        self._is_narrowing: bool | None = None

    def move(self, trial: Trial) -> None:
        trial.move(self.owner)
        self._start = SavedState(self.twin.to(trial.place), trainable=False)

    def _weights_from(self, module: nn.Module) -> Mapping[str, Tensor]:
        with entry_code("the twin's weights function"):
            weights = self._map(_tensors_of_state(module))
            if not isinstance(weights, Mapping) or not all(isinstance(each, Tensor) for each in weights.values()):
                raise UsageError(f"the twin's weights function must return a dict of tensors, not {weights!r:.80}")
        return weights

    def loaded(self) -> nn.Module:
        """A twin of its own that holds the weights."""
        twin = clone_module(self.twin)
        twin.load_state_dict(dict(self._weights_from(self.owner)), strict=False)
        return twin

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self._start.restore()
        weights = self._weights_from(self.owner)
        self._last_state = {
            name: weights[name].clone() if name in self._buffers else weights[name] for name in self._places
        }
        return torch.func.functional_call(self.twin, self._last_state, args, kwargs, tie_weights=False)

    def _labelled_buffers(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {f"buffer '{name}'": state[name] for name in self._buffers}

    def observe(self, trial: Trial, call: FunctionInput) -> Observation:
        trial = trial.with_extras(lambda _: self._labelled_buffers(self._last_state))
        if self._dtype is not None:
            call = cast_call(call, self._dtype)
            trial = trial.under(Widen) if self._narrows(trial, call) else trial
        return trial.observe(self.owner, call, run=self.run).only(OUTPUT, GRADIENT, EXTRA)

    def _narrows(self, trial: Trial, call: FunctionInput) -> bool:
        """A twin that calls `.float()` is no truth until that is lifted."""
        if self._is_narrowing is None:
            narrowing = FindNarrowing(torch.float64)
            with contextlib.suppress(CheckFailed):
                trial.under(lambda: narrowing).observe(self.owner, call, run=self.run, order=None)
            self._is_narrowing = narrowing.coarsest != torch.float64
        return self._is_narrowing

    def observe_module(self, trial: Trial, module: nn.Module, call: FunctionInput) -> Observation:
        """The module itself, with its buffers as the twin would hold them."""
        if self._buffers:
            trial = trial.with_extras(lambda _: self._labelled_buffers(self._weights_from(module)))
        return trial.observe(module, call)


class TwinComparison:
    """Holds a module to its twin in float64, by the yardstick of the twin's own error in the case's dtype."""

    def __init__(self, trial: Trial, module: nn.Module) -> None:
        """`module` is on the CPU, and stays there."""
        self.trial = trial
        self.truth = TwinOf(trial, module, torch.float64)
        self.peer = TwinOf(trial, module)
        self.peer.move(trial.probing)
        self.module = trial.move(clone_module(module))
        self._draws = trial.on_cpu.recording_draws()

    def require(self, call: FunctionInput, is_sample: bool = False) -> None:
        """Other calls than the sample count only where the twin runs, and stays finite and well conditioned."""
        try:
            truth = self.truth.observe(self._draws, call)
        except CheckFailed as failure:
            if not is_sample:
                return
            raise UsageError(f"the twin does not run in float64: {failure}") from failure.__cause__
        if not truth.drew:
            self._draws = self.trial.on_cpu  # Recording costs as much as the twin itself.
        elif not self._draws.conditions.records_draws:
            return
        peer = None
        with contextlib.suppress(CheckFailed):
            peer = self.peer.observe(self.trial.probing.replaying(truth), call)
        if not is_sample and not stays_finite(truth, peer):
            return
        actual = self.truth.observe_module(self.trial.replaying(truth), self.module, call)
        Accuracy(self.trial, actual, truth, peer, is_sample).judge()
