"""The module of a case, as a variant wants it."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any, TypeVar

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
from gradspec._engine.subject.memory import LARGE, element_count, require_memory
from gradspec._engine.subject.weights import Moves, Probe, Weights, degenerate_tensors, search_moves
from gradspec._engine.variants.variant import NO_GRAD, Variant, under
from gradspec._modules.casting import cast_module
from gradspec._modules.cpu_inputs import keep_on_cpu
from gradspec._modules.saved_state import SavedState

Found = TypeVar("Found")
_COPIES_FOR_ONE_CALL = 2


def move(case: Case, module: nn.Module) -> nn.Module:
    """To the case's device, in place."""
    if case.device is not CPU:
        with must_work(f"moving the module to {case.device.name}"):
            module.to(case.place)
        if case.entry.cpu_inputs:
            keep_on_cpu(module, case.entry.cpu_inputs, case.call)
    return module


def _signature_of(module: nn.Module) -> Callable[..., Any]:
    """Its forward, without keeping the module alive."""
    function = getattr(module.forward, "__func__", None)
    return module.forward if function is None else types.MethodType(function, object())


class Subject:
    """Builds new modules. It also keeps one, and one copy of its state, for all steps that need no other."""

    def __init__(self, case: Case, variant: Variant, weights: Weights) -> None:
        self._case = case
        self._variant = variant
        self.weights = weights
        self.constructor = Constructor(
            case.entry.module_cls,
            case.sample,
            case.dtype,
            case.training,
            case.seed,
            weights.remarks,
            may_stay_on="cpu" if case.device.lazy else case.place.type,
        )
        #: Known once a module has been built.
        self.signature: Callable[..., Any] | None = None

    def known(self, name: str, find: Callable[[], Found]) -> Found:
        """The checks of an instance all have the same weights, so the first finds it out for the others."""
        if not self.constructor.is_instance:
            return find()
        case = self.weights.case
        known = self.constructor.maker.known
        key = name, case.device.name, case.dtype, case.training, case.sample_seed
        if key not in known:
            known[key] = find()
        return known[key]

    @property
    def _weights_seed(self) -> int:
        return self.weights.case.weights_seed if self.constructor.is_instance else self.weights.case.seed

    def _probe(self, module: nn.Module) -> Probe:
        """Things are tried on the case's own sample and device, or on the CPU in place of a lazy one."""
        case = self.weights.case
        case = attrs.evolve(case, device=CPU if case.device.lazy else case.device, seed=self._weights_seed)
        return functools.partial(self.observe, move(case, module), case=case)

    def _search_moves(self, module: nn.Module, names: list[str]) -> Moves:
        case = self.weights.case
        probed = module if case.device is self._case.device or case.device.lazy else self.constructor.build()
        return search_moves(probed, names, self._probe(probed), self._weights_seed)

    def _move_weights(self, module: nn.Module) -> None:
        weights = self.weights
        if weights.moves is None and weights.degenerate and self._case.sample.forward_input is not None:
            weights.moves = self.known("moves", functools.partial(self._search_moves, module, weights.degenerate))
        if weights.moves is not None:
            weights.moves.apply(module)

    def _count_activations(self) -> int:
        work = CountWork()
        probe = self._probe(self.constructor.build())
        with contextlib.suppress(CheckFailed):
            probe(NO_GRAD | under(lambda: work))
        return work.made

    def _require_memory(self, module: nn.Module) -> None:
        """Once for each width that a check goes up to."""
        weights = self.weights
        weights.count = weights.count or element_count(self._case, module)
        dtype = self._variant.dtype or self._case.dtype
        if weights.count >= LARGE and dtype.itemsize > weights.affordable_width:
            require_memory(self._case, dtype, weights.count)
            require_memory(self._case, dtype, weights.count, self.known("activations", self._count_activations))
            weights.affordable_width = dtype.itemsize

    def settle_for_one_call(self, refusal: NoResult) -> None:
        """From now on it is built only to see what its layers get, which needs far less than a check."""
        if (
            _COPIES_FOR_ONE_CALL * (self.weights.count or 0) * self._case.dtype.itemsize
            > self._case.device.free_memory()
        ):
            raise refusal
        self.weights.affordable_width = math.inf

    @property
    def is_large(self) -> bool:
        if self.weights.count is None:
            module = self.constructor.maker.module if self.constructor.is_instance else self.module
            self.weights.count = element_count(self._case, module)
        return self.weights.count >= LARGE

    def _needs_cast(self) -> bool:
        own = self._case.dtype
        wanted = self._variant.dtype
        if wanted is None:
            return False
        return self.constructor.is_instance or not is_inexact(own) or at_precision(own, wanted) != own

    def build(self, number: int = 0, **overrides: Any) -> nn.Module:
        """Each `number` gives other weights. Only those of the first are moved."""
        if self.constructor.is_instance:  # Its size is known before anything is copied.
            self._require_memory(self.constructor.maker.module)
        module = self.constructor.build(number, **overrides)
        self._require_memory(module)
        self.signature = _signature_of(module)
        if self.weights.degenerate is None:
            self.weights.degenerate = self.known("degenerate", lambda: list(degenerate_tensors(module)))
        if self._variant.moved and not number:
            self._move_weights(module)
        if self._variant.dtype is not None and self._needs_cast():
            cast_module(module, self._variant.dtype)
        move(self._case, module)
        for change in self._variant.changes:
            change(module)
        return module

    @functools.cached_property
    def module(self) -> nn.Module:
        return self.build()

    @functools.cached_property
    def _start(self) -> SavedState:
        return SavedState(self.module)

    def observe(self, module: nn.Module, variant: Variant, case: Case | None = None) -> Observation:
        """A step, after which the module is put back."""
        start = self._start if module is vars(self).get("module") else SavedState(module)
        try:
            return step(case or self._case, module, variant, self.signature or module.forward, start)
        finally:
            start.restore()

    def advance(self, module: nn.Module, variant: Variant, is_repeatable: bool) -> Observation:
        """A step whose effects the module keeps."""
        start = SavedState(module) if is_repeatable else None
        return step(self._case, module, variant, self.signature or module.forward, start)
