"""Runs today's module on the weights, inputs and random numbers of a snapshot, and compares the two."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import attrs
from torch import Tensor, nn

from gradspec._backends.draws import Draw, OtherDraws
from gradspec._backends.registry import CPU
from gradspec._checks.stored.capture import initial_state, numeric, storable_inputs, trainable_names
from gradspec._checks.stored.checkpoints import KeyMap, load_weights, saved_tensors
from gradspec._checks.stored.initial_weights import Distribution, digest, distributions, is_same_distribution
from gradspec._checks.stored.snapshot_files import Snapshot
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, map_call
from gradspec._core.dtypes import at_precision, is_inexact
from gradspec._core.errors import CheckFailed, Inconclusive, NotRepeatable, UsageError, listed, within
from gradspec._core.faults import Kind
from gradspec._core.layouts import stored_values, with_stored_values
from gradspec._core.tensors import same_values
from gradspec._core.tolerances import same_algorithm
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import (
    BUFFER,
    GRADIENT,
    OUTPUT,
    Key,
    Observation,
    Part,
    Parts,
    derived,
    gradient_key,
    replaying,
)
from gradspec._engine.variants.variant import NO_GRAD, RECORDING, Variant, changing

WITHOUT_GRADIENTS = "without gradients"
_MOST_NAMED = 4


def _stored_call(module: nn.Module, call: FunctionInput, stored: dict[str, Tensor]) -> FunctionInput:
    """Return the call with the snapshot's values. Tensors are matched in order, since arguments may be renamed."""
    inputs = storable_inputs(module, call)
    if inputs.keys() != stored.keys() and len(inputs) == len(stored):
        stored = dict(zip(inputs, stored.values(), strict=True))
    shapes = [{name: tuple(stored_values(tensor).shape) for name, tensor in side.items()} for side in (inputs, stored)]
    if shapes[0] != shapes[1]:
        raise UsageError(f"the sample has changed: its inputs are {shapes[0]}, and the snapshot's {shapes[1]}")
    values = {id(tensor): with_stored_values(tensor, stored[name]).detach() for name, tensor in inputs.items()}
    return map_call(lambda tensor: values.get(id(tensor), tensor).requires_grad_(tensor.requires_grad), call)


def _with_rounding_of(current: Observation, stored: Parts) -> Observation:
    """Return the stored results as an observation. They cannot be run again, so they borrow today's rounding."""

    def shifted(rerun: Observation) -> Parts:
        parts = dict(stored)
        if rerun is current:
            return parts
        for key in stored.keys() & current.parts.keys() & rerun.parts.keys():
            label, value = stored[key]
            now, perturbed = current.parts[key].value, rerun.parts[key].value
            if is_inexact(value.dtype) and getattr(perturbed, "shape", None) == value.shape == now.shape:
                parts[key] = Part(label, value + (perturbed - now).cpu())
        return parts

    return derived(shifted, current)


def _distributions_of(draws: Sequence[Draw]) -> Counter[tuple[object, ...]]:
    return Counter(tuple(draw.distribution) for draw in draws)


def _described(draws: Sequence[Draw]) -> str:
    names: dict[str, None] = {}
    for (family, *parameters), values in draws:
        names[f"{values.numel()} of {family}({', '.join(map(str, parameters))})"] = None
    return listed(names, _MOST_NAMED) or "none"


def _differ_under_one_seed(now: Sequence[Draw], before: Sequence[Draw]) -> bool:
    """Return whether the same sequence of draws gave other values.

    A parameter that is a tensor, as in `torch.bernoulli(p)`, must then have changed. Replaying would hide that.
    """
    forms = [
        [(tuple(distribution), values.shape, values.stride(), values.dtype) for distribution, values in draws]
        for draws in (now, before)
    ]
    pairs = zip(now, before, strict=False)
    return forms[0] == forms[1] and not all(same_values(new.values, old.values) for new, old in pairs)


def _given_tensors(call: FunctionInput) -> list[Tensor]:
    """Return the tensors that a constructor is given, also those of the layers that it is given."""
    tensors: list[Tensor] = []
    for leaf in trees.leaves((call.args, call.kwargs)):
        if isinstance(leaf.value, nn.Module):
            tensors += saved_tensors(leaf.value).values()
    return tensors


class Replay:
    """Today's module under the conditions of a snapshot. `source` is what messages call the snapshot's origin.

    `is_same_torch` says that this installation of torch took the snapshot, so that a seed gives the same numbers.
    """

    def __init__(self, trial: Trial, snapshot: Snapshot, source: str, is_same_torch: bool) -> None:
        self._is_same_torch = is_same_torch
        self._snapshot = snapshot
        self._source = source
        self._initial = trial
        loading = changing(functools.partial(load_weights, snapshot=snapshot))
        loaded = trial.varied(loading, Variant(cotangents=snapshot.cotangents))
        self.module = loaded.probing.module
        self.keys = KeyMap(self.module, snapshot, trial.on_cpu.constructor.build)
        #: Under the old weights and inputs. `trial` also replays the old random numbers.
        self.drawing_anew = loaded
        if trial.sample.forward_input is not None:
            self.drawing_anew = loaded.varied(Variant(call=_stored_call(self.module, trial.call, snapshot.inputs)))
        drew = bool(snapshot.draws) and trial.device is not CPU
        self.trial = self.drawing_anew.varied(replaying(Observation({}, drew=drew, draws=snapshot.draws)))

    # Outputs, gradients and buffers

    def _input_names(self) -> dict[str, str]:
        """Return the old name of each input tensor, by its new name."""
        names = list(storable_inputs(self.module, self.trial.call))
        if set(names) == self._snapshot.inputs.keys():
            return dict(zip(names, names, strict=True))
        return dict(zip(names, self._snapshot.inputs, strict=True))

    def _under_old_names(self, seen: Observation) -> Parts:
        """Return the numeric parts of an observation, with the snapshot's names for weights and inputs."""
        parts = numeric(seen).parts
        first_names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        gradients = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):  # Tied ones have several names.
            if (key := gradient_key("parameter", first_names[id(parameter)])) in parts:
                gradients[name] = parts[key].value
        buffers = {key[1]: part.value for key, part in parts.items() if key[0] == BUFFER}
        values: dict[Key, Tensor] = {}
        values |= {gradient_key("parameter", name): value for name, value in self.keys.all_as_old(gradients).items()}
        values |= {(BUFFER, name): value for name, value in self.keys.all_as_old(buffers).items()}
        for new_name, old_name in self._input_names().items():
            if (key := gradient_key("input", new_name)) in parts:
                values[gradient_key("input", old_name)] = parts[key].value
        stored = self._snapshot.results
        return parts | {key: Part(stored[key].label, value) for key, value in values.items() if key in stored}

    def _comparable(self, seen: Observation, stored: Parts) -> Observation:
        """Rename an observation's parts. Leave out plain numbers that a snapshot of an early release did not store."""
        unstored = []
        if self._snapshot.details is None:
            numbers = {key: part for key, part in seen.of_kind(OUTPUT).items() if not isinstance(part.value, Tensor)}
            unstored = [key for key, part in numbers.items() if key not in stored and part.value is not None]
        if labels := [seen.parts[key].label for key in unstored]:
            reason = f"not in the snapshot, so not compared: {listed(labels)}"
            self.trial.waive("not_in_snapshot", reason, tensors=labels, leaves_unchecked=True)
        renamed = derived(self._under_old_names, seen)
        return renamed.where(lambda key: key not in unstored)

    def _stored_results(self) -> Parts:
        """Return the stored results, less those of weights that a load hook has converted beyond recognition."""
        lost = {key for name in self.keys.lost for key in (gradient_key("parameter", name), (BUFFER, name))}
        stored = self._snapshot.results
        if labels := [stored[key].label for key in stored if key in lost]:
            reason = f"a load hook converts the values, so these were not compared: {listed(labels, _MOST_NAMED)}"
            self.trial.waive("converted_by_load_hook", reason, tensors=labels, leaves_unchecked=True)
        return {key: part for key, part in stored.items() if key not in lost}

    def _compare(self, trial: Trial, stored: Parts) -> None:
        current = self._comparable(trial.probing.step(), stored)
        # A later release records which parameters train. In an early snapshot, only a new gradient shows a change.
        kinds = (OUTPUT, GRADIENT) if self._snapshot.details is None else (OUTPUT,)
        if added := [part.label for key, part in current.of_kind(*kinds).items() if key not in stored]:
            failure = CheckFailed(f"{self._source} has no {listed(added)}", kind=Kind.WRONG_STRUCTURE, tensor=added[0])
            failure.tensors = tuple(added)
            raise failure
        actual = current
        if trial.device.lazy:
            actual = self._comparable(trial.observe(trial.build(), keep_state=True), stored)
        expected = _with_rounding_of(current, stored)
        if self._snapshot.details is not None:
            expected = attrs.evolve(expected, missing=set(self._snapshot.details.without_gradient))
        trial.compare(actual, expected, ("now", self._source))

    def _compare_with_own_draws(self, stored: Parts) -> None:
        """Judge a module that draws other random numbers than before. Its draws cannot be replayed."""
        before = self._snapshot.draws
        now = self.drawing_anew.probing.step(RECORDING).draws
        try:
            self._compare(self.drawing_anew, stored)  # The seed is the same, so the results may well be.
        except CheckFailed as failure:
            old_families, new_families = ({draw.distribution[0] for draw in side} for side in (before, now))
            change = f"it draws other random numbers: now {_described(now)}, {self._source} {_described(before)}"
            # `bernoulli_(p)` in place of `rand() < p` is the same distribution, and no comparison of values shows that.
            if old_families - new_families and new_families - old_families:
                raise Inconclusive(f"{change}; the results cannot be compared") from None
            failure.details.append(change)
            raise

    def _draws_alike(self) -> bool:
        """Return whether the module still draws from the distributions whose values the snapshot holds."""
        if not self._snapshot.draws or self._snapshot.details is None or self.trial.device is not CPU:
            return True
        now = self.drawing_anew.step(RECORDING).draws
        if self._is_same_torch and _differ_under_one_seed(now, self._snapshot.draws):
            return False
        return _distributions_of(now) == _distributions_of(self._snapshot.draws)

    def _require_repeatable(self) -> None:
        """Raise if today's code differs from itself, in which case a difference from the snapshot means nothing."""
        trial = self.drawing_anew.probing
        first, second = (trial.observe(trial.build()) for _ in range(2))
        if difference(first, second, Fixed(same_algorithm)):
            raise NotRepeatable("two runs with the same weights and seed differ, so the results cannot be compared")

    def compare_results(self) -> None:
        """Compare outputs, gradients and buffers, and in eval mode also the outputs without gradients."""
        if self.trial.sample.forward_input is None and self._snapshot.weights:
            return self.trial.proved()  # The state is all that there is to compare.
        stored = self._stored_results()
        try:
            if not self._draws_alike():
                return self._compare_with_own_draws(stored)
            try:
                self._compare(self.trial, stored)
            except OtherDraws:
                if self.trial.device is not CPU:
                    raise
                return self._compare_with_own_draws(stored)
            if self._snapshot.inference:
                with within(WITHOUT_GRADIENTS):
                    self._compare(self.trial.varied(NO_GRAD), self._snapshot.inference)
        except CheckFailed as failure:
            if failure.kind in (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT):
                self._require_repeatable()
            raise

    # The state

    def compare_trainable(self) -> None:
        """Fail if a parameter that trained is now frozen, or the other way round."""
        if self._snapshot.details is None:
            return
        trained = set(self._snapshot.details.trainable)
        trains = set(trainable_names(self.module))
        changes = {}
        for name in self._snapshot.weights:
            for new_name in self.keys.new_names(name):
                if (name in trained) != (new_name in trains):
                    now, before = ("is frozen", "trained") if name in trained else ("trains", "froze")
                    changes[f"parameter '{new_name}'"] = f"{new_name!r} {now} now, and {self._source} {before} it"
        if changes:
            summary = f"other parameters train: {listed(changes.values(), _MOST_NAMED)}"
            failure = CheckFailed(summary, kind=Kind.WRONG_STRUCTURE, tensor=next(iter(changes)))
            failure.tensors = tuple(changes)
            raise failure

    def _names_with_other_initial_values(self) -> list[str]:
        """Return the tensors that differ under the same seed, except those of layers that the constructor is given."""
        assert self._snapshot.details is not None
        old = self._snapshot.details.initial_digests
        state = self.keys.all_as_old(initial_state(self._initial))
        given = _given_tensors(self._initial.sample.constructor_input)
        given_digests = {digest(tensor.to(at_precision(tensor.dtype, self._initial.dtype))) for tensor in given}
        return [name for name in state if name in old and digest(state[name]) not in {old[name], *given_digests}]

    def compare_initial_weights(self, old_distributions: Callable[[], dict[str, Distribution]]) -> None:
        """Fail if the constructor draws a tensor from another distribution, or sets it to other values."""
        if self._snapshot.details is None or not (names := self._names_with_other_initial_values()):
            return
        old = old_distributions()
        new = distributions(lambda number: self.keys.all_as_old(initial_state(self._initial, number)))
        dtype = self._initial.dtype
        wrong = [name for name in names if name in old and not is_same_distribution(old[name], new[name], dtype)]
        if wrong:
            first, *others = wrong
            failure = CheckFailed(
                f"the initial values of {first!r} differ: now {new[first]}; {self._source} {old[first]}",
                *([f"also: {listed(map(repr, others), _MOST_NAMED)}"] if others else []),
                kind=Kind.WRONG_VALUE,
                tensor=f"initial parameter '{self.keys.new_names(first)[0]}'",
            )
            failure.tensors = tuple(f"initial parameter '{self.keys.new_names(name)[0]}'" for name in wrong)
            raise failure
