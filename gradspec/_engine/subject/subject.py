"""Builds the module of a case as a variant wants it, runs steps on it, and puts its state back."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import attrs
from torch import nn

from gradspec._backends.registry import CPU
from gradspec._backends.work import CountWork
from gradspec._core.dtypes import at_precision, is_inexact
from gradspec._core.errors import CheckFailed, NoResult, must_work
from gradspec._engine.case import Case
from gradspec._engine.observation import Observation
from gradspec._engine.step.step import step
from gradspec._engine.subject.construction import Constructor
from gradspec._engine.subject.degeneracy import degenerate_tensors
from gradspec._engine.subject.memory import COPIES_FOR_ONE_CALL, LARGE, element_count, require_memory
from gradspec._engine.subject.perturbation import Moves, Probe, search_moves
from gradspec._engine.subject.weights import Weights
from gradspec._engine.variants.variant import NO_GRAD, PROBING, Variant, under
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import CopyOf
from gradspec._modules.cpu_inputs import keep_on_cpu
from gradspec._modules.isolation import ProtectOriginal
from gradspec._modules.saved_state import SavedState


def move(case: Case, module: nn.Module) -> nn.Module:
    """Moves the module to the case's device in place, and returns it."""
    if case.device is not CPU:
        with must_work(f"moving the module to {case.device.name}"):
            module.to(case.place)
        if case.entry.cpu_inputs:
            keep_on_cpu(module, case.entry.cpu_inputs, case.call)
    return module


def _signature_of(module: nn.Module) -> Callable[..., Any]:
    """Returns something with the signature of the module's forward that does not keep the module alive."""
    function = getattr(module.forward, "__func__", None)
    return module.forward if function is None else types.MethodType(function, object())


def _constructor_for(case: Case, weights: Weights) -> Constructor:
    """Returns the constructor of the case's module."""
    return Constructor(
        case.entry.module_cls,
        case.sample,
        case.dtype,
        case.training,
        case.weights_seed,
        weights.remarks,
        may_stay_on="cpu" if case.device.lazy else case.place.type,
        has_valid_arguments=case.entry.lenient,  # Our tools write those entries, from calls that worked.
    )


def _users_instance(case: Case) -> nn.Module | None:
    """Returns the user's own module, if the case's modules are copies of one."""
    maker = case.entry.module_cls
    return maker.module if isinstance(maker, CopyOf) and not case.is_internal_copy else None


class _Scout:
    """Finds out the facts that all checks of a sample share.

    It always uses a new module, the original sample and the seed of the weights, so that what it finds does not depend
    on the check that asks. A lazy device would compile each probe, so the CPU stands in for it.
    """

    def __init__(self, weights: Weights) -> None:
        case = weights.case
        self._case = attrs.evolve(case, device=CPU if case.device.lazy else case.device, seed=case.weights_seed)
        self._weights = weights

    def new_module(self) -> nn.Module:
        """Returns the module at its initial weights."""
        return _constructor_for(self._case, self._weights).build()

    def _probe_of(self, module: nn.Module) -> Probe:
        """Returns a function that takes a step under a variant, and puts the module's state back."""
        move(self._case, module)

        def probe(variant: Variant) -> Observation:
            start = SavedState(module)  # Each time, since the search writes to the weights in between.
            try:
                return step(self._case, module, variant | PROBING, module.forward, None)
            finally:
                start.restore()

        return probe

    def search_moves(self, names: list[str]) -> Moves:
        """Returns perturbed values for the named tensors, at which the module still works."""
        module = self.new_module()
        return search_moves(module, names, self._probe_of(module), self._case.seed)

    def first_call(self) -> int:
        """Runs one forward, and returns the number of elements in the tensors that it makes, if the case is large.

        Raises a UsageError if a copy of the user's instance would run the instance itself.
        """
        variant = NO_GRAD | PROBING
        work = CountWork()
        if (self._weights.count or 0) >= LARGE:
            variant |= under(lambda: work)
        instance = _users_instance(self._case)
        if instance is not None:
            protection = ProtectOriginal(instance)
            variant |= under(lambda: protection)
        with contextlib.suppress(CheckFailed):  # The check itself will report that.
            module = move(self._case, self.new_module())
            step(self._case, module, variant, module.forward, None)
        return work.made


class Subject:
    """Builds new modules. It also keeps one, and one copy of its state, for all steps that need no other."""

    def __init__(self, case: Case, variant: Variant, weights: Weights) -> None:
        self._case = case
        self._variant = variant
        self.weights = weights
        self.constructor = _constructor_for(case, weights)
        #: Has the signature of forward. It is known once a module has been built.
        self.signature: Callable[..., Any] | None = None

    def _require_memory(self, module: nn.Module) -> None:
        """Raises NoResult if the case does not fit in memory. It looks once for each width that a check goes up to."""
        weights = self.weights
        weights.count = weights.count or element_count(self._case, module)
        dtype = self._variant.dtype or self._case.dtype
        if weights.count < LARGE or dtype.itemsize <= weights.affordable_width:
            return
        held = weights.copies * weights.count
        require_memory(self._case, dtype, held)  # Counting the activations needs a copy too.
        require_memory(self._case, dtype, held, activations=self._first_call())
        weights.affordable_width = dtype.itemsize

    def _first_call(self) -> int:
        """Returns what `_Scout.first_call` does. It runs once for the sample."""
        return self.weights.facts.get("first call", lambda: _Scout(self.weights).first_call())

    def settle_for_one_call(self, refusal: NoResult) -> None:
        """Lifts the limit on memory, for a module that is built only to see what its layers get.

        Raises `refusal` if even that does not fit.
        """
        needed = COPIES_FOR_ONE_CALL * (self.weights.count or 0) * self._case.dtype.itemsize
        if needed > self._case.device.free_memory():
            raise refusal
        self.weights.affordable_width = math.inf

    @property
    def is_large(self) -> bool:
        """Whether the module's own passes cost more than the Python around them."""
        if self.weights.count is None:
            module = self.constructor.maker.module if self.constructor.is_instance else self.module
            self.weights.count = element_count(self._case, module)
        return self.weights.count >= LARGE

    def _find_degenerate(self, module: nn.Module, is_plain_build: bool) -> None:
        """Records which weights start at or near one value. `module` serves if it is the sample's ordinary one."""

        def find() -> list[str]:
            is_ordinary = is_plain_build and self._case.sample is self.weights.case.sample
            return list(degenerate_tensors(module if is_ordinary else _Scout(self.weights).new_module()))

        if self.weights.degenerate is None:
            self.weights.degenerate = self.weights.facts.get("degenerate", find)

    def _perturb_weights(self, module: nn.Module) -> None:
        """Gives the module's degenerate weights their perturbed values."""
        weights = self.weights
        names = weights.degenerate
        if weights.moves is None and names and self._case.sample.forward_input is not None:
            weights.moves = weights.facts.get("moves", lambda: _Scout(weights).search_moves(names))
        if weights.moves is not None:
            weights.moves.apply(module)

    def _cast_for_variant(self, module: nn.Module) -> None:
        """Casts the module to the variant's dtype. An instance may mix dtypes, so it is cast even to its own."""
        own = self._case.dtype
        wanted = self._variant.dtype
        if wanted is None:
            return
        if self.constructor.is_instance or not is_inexact(own) or at_precision(own, wanted) != own:
            cast_module(module, wanted)

    def build(self, number: int = 0, **overrides: Any) -> nn.Module:
        """Returns a new module under the variant. Each `number` gives other weights, and only 0 gets them perturbed."""
        if self.constructor.is_instance:
            self._require_memory(self.constructor.maker.module)  # Its size is known before anything is copied.
        if _users_instance(self._case) is not None:
            self._first_call()  # It must not reach the user's own.
        module = self.constructor.build(number, **overrides)
        self._require_memory(module)
        self.signature = _signature_of(module)
        self._find_degenerate(module, is_plain_build=not number and not overrides)
        if self._variant.moved and not number:
            self._perturb_weights(module)
        self._cast_for_variant(module)
        move(self._case, module)
        for change in self._variant.changes:
            change(module)
        return module

    @functools.cached_property
    def module(self) -> nn.Module:
        """The module that steps share."""
        return self.build()

    @functools.cached_property
    def _start(self) -> SavedState:
        return SavedState(self.module)

    def observe(self, module: nn.Module, variant: Variant) -> Observation:
        """Takes a step, and puts the module's state back."""
        is_shared_module = module is vars(self).get("module")
        start = self._start if is_shared_module else SavedState(module)
        try:
            return step(self._case, module, variant, self.signature or module.forward, start)
        finally:
            start.restore()

    def advance(self, module: nn.Module, variant: Variant, is_repeatable: bool) -> Observation:
        """Takes a step whose effects the module keeps. Only a repeatable step can have its rounding measured."""
        start = SavedState(module) if is_repeatable else None
        return step(self._case, module, variant, self.signature or module.forward, start)
