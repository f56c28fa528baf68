"""The module of a case, as a variant wants it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import attrs
from torch import nn

from gradspec._backends.registry import CPU
from gradspec._core.dtypes import at_precision, is_inexact
from gradspec._core.errors import must_work
from gradspec._engine.case import Case
from gradspec._engine.observation import Observation
from gradspec._engine.step.step import step
from gradspec._engine.subject.construction import Constructor
from gradspec._engine.subject.weights import Weights, degenerate_tensors, search_moves
from gradspec._engine.variants.variant import Variant
from gradspec._modules.casting import cast_module
from gradspec._modules.cpu_inputs import keep_on_cpu
from gradspec._modules.saved_state import SavedState


def move(case: Case, module: nn.Module) -> nn.Module:
    """From the CPU to the case's device, in place."""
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
            case.entry.module_cls, case.sample, case.dtype, case.training, case.seed, weights.remarks
        )
        #: Known once a module has been built.
        self.signature: Callable[..., Any] | None = None

    def _move_weights(self, module: nn.Module) -> None:
        """Moves are tried where the case runs, or on the CPU in place of a lazy device."""
        weights = self.weights
        if weights.moves is None and weights.degenerate and self._case.sample.forward_input is not None:
            case = attrs.evolve(self._case, device=CPU if weights.device.lazy else weights.device)
            probed = module if case.device is CPU else move(case, self.constructor.build())
            probe = functools.partial(self.observe, probed, case=case)
            weights.moves = search_moves(probed, weights.degenerate, probe, case.seed)
        if weights.moves is not None:
            weights.moves.apply(module)

    def _needs_cast(self) -> bool:
        own = self._case.dtype
        wanted = self._variant.dtype
        if wanted is None:
            return False
        return self.constructor.is_instance or not is_inexact(own) or at_precision(own, wanted) != own

    def build(self, number: int = 0, **overrides: Any) -> nn.Module:
        """Each `number` gives other weights. Only those of the first are moved."""
        module = self.constructor.build(number, **overrides)
        self.signature = _signature_of(module)
        if self.weights.degenerate is None:
            self.weights.degenerate = list(degenerate_tensors(module))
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
