"""Checks a module that does not fit in memory a submodule at a time, on the activations that it really gets."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Hashable

from torch import nn

from gradspec._core.errors import CheckFailed, NoResult, NotApplicable, NothingCompared, listed, within
from gradspec._core.faults import Kind
from gradspec._engine.locate import parts_of
from gradspec._engine.proving import CheckFunction
from gradspec._engine.trial import Trial
from gradspec._engine.variants.values import form_of

_POSITION = re.compile("idx|index|layer_(id|num)")
_SETTINGS = (bool, int, float, str, type, types.FunctionType, types.BuiltinFunctionType, types.NoneType)


def _design(part: Trial) -> Hashable:
    """Equal for blocks that repeat each other: they differ in their weights' values and their position alone."""
    module: nn.Module = part.subject.constructor.maker.module
    described: list[object] = [form_of(part.call), [(name, each.shape) for name, each in module.named_parameters()]]
    for owner in module.modules():
        own = {name: each for name, each in vars(owner).items() if not _POSITION.search(name)}
        settings = {
            name: each.__self__ if inspect.ismethod(each) else each for name, each in own.items()
        }  # `apply` stands for its class.
        described += [
            (name, id(each) if callable(each) else each)
            for name, each in settings.items()
            if isinstance(each, _SETTINGS)
        ]
        described.append(id(type(owner)))
    return repr(described)


class _Walk:
    def __init__(self, proof: CheckFunction) -> None:
        self.proof = proof
        self.designs: set[Hashable] = set()
        self.proved: list[str] = []
        self.repeats: list[str] = []
        self.unproved: list[str] = []

    def through(self, trial: Trial, refusal: NoResult) -> None:
        has_parts = False
        for part, _ in parts_of(trial):
            has_parts = True
            if (design := _design(part)) in self.designs:
                self.repeats.append(part.case.path)
            else:
                self.designs.add(design)
                self._prove(part)
        if not has_parts:
            raise refusal

    def _prove(self, part: Trial) -> None:
        path = part.case.path
        try:
            if part.attempt() is None:
                raise NotApplicable("it does not run alone")
            with within(f"in {path!r}"):
                self.proof(part)
            return self.proved.append(path)
        except CheckFailed as failure:
            failure.part = failure.part or part
            raise
        except (NotApplicable, NothingCompared):
            return self.unproved.append(path)
        except NoResult as stop:
            if stop.kind is not Kind.OUT_OF_MEMORY:
                raise
            refusal = NoResult(f"{path!r} cannot be divided further: {stop}", stop.kind)
        part.subject.settle_for_one_call(refusal)
        self.through(part, refusal)


def prove_by_parts(trial: Trial, proof: CheckFunction, refusal: NoResult, is_valid: Callable[[Trial], bool]) -> None:
    """Raises the refusal if that proves nothing."""
    trial.subject.settle_for_one_call(refusal)
    if not is_valid(trial):
        raise refusal
    walk = _Walk(proof)
    walk.through(trial, refusal)
    if not walk.proved:
        raise refusal
    trial.proved()
    trial.note(f"checked a submodule at a time, since {str(refusal).partition(';')[0]}: {listed(walk.proved)}")
    trial.note("not checked: what forward does between its submodules")
    for reason, paths in (("repeat an earlier one", walk.repeats), ("show nothing alone", walk.unproved)):
        if paths:
            trial.note(f"not checked, since they {reason}: {listed(paths)}")
