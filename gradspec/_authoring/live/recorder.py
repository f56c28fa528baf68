"""Keeps a few distinct calls of each module class and custom function, while a program runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.constructions import Constructions, LiveWriter, reason_of, without_defaults
from gradspec._authoring.live.resizing import copies_to_try
from gradspec._authoring.portable import importable_name
from gradspec._authoring.source import Group, Inexpressible
from gradspec._authoring.stand_ins import GIVEN_DATA, looks_continuous
from gradspec._backends.interception import is_transformed, operator_home, operator_name
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.signatures import signature_of
from gradspec._core.tensors import is_plain
from gradspec._modules.casting import own_dtype

# For each class or function. Later calls cost one look-up, and no memory.
_MOST_KEPT = 24
_MOST_WEIGHTS = 10_000_000
_MOST_EXACT_VALUES = 128
_NOT_RECORDED = ("torch", "torch_xla", "functorch", "gradspec")


@attrs.define
class _Uses:
    """Those of one class or function."""

    draft: Draft
    #: A sample, or why there is none, under its constructor's arguments and the form of its call.
    kept: dict[object, Sample | str] = attrs.Factory(dict)
    #: The forms of call that each instance has been seen with.
    forms: Any = attrs.Factory(WeakIdKeyDictionary)

    def keep(self, subject: Any, init: str, form: object, sample: Sample | str) -> None:
        self.kept.setdefault((init, form), sample)
        self.forms.setdefault(subject, set()).add(form)

    def finished(self) -> Draft:
        samples = [each for each in self.kept.values() if isinstance(each, Sample)]
        problem = "" if samples else str(next(iter(self.kept.values())))
        return self.draft if self.draft.problem else attrs.evolve(self.draft, samples=samples, problem=problem)


def _form(value: Any) -> object:
    """Without sizes and numbers, which may change with every step."""
    if isinstance(value, Tensor):
        return value.dim(), value.is_floating_point()
    return value if type(value) in (bool, str) else type(value).__name__


def _want_gradients(forward: Any, call: FunctionInput) -> None:
    """Where the program took no gradient, the entry asks for those of the activations."""
    floating = {name: each for name, each in named_tensors(forward, call).items() if is_inexact(each.dtype)}
    for at, (name, tensor) in enumerate(floating.items()):
        if not GIVEN_DATA.search(name) and (at == 0 or looks_continuous(tensor)):
            tensor.requires_grad_()


class Recorder:
    """With `is_example`, the sizes and indices that it sees are only hints, as those of a docstring are."""

    def __init__(self, is_example: bool = False) -> None:
        self._is_example = is_example
        self._constructions = Constructions()
        self._uses: dict[tuple[str, str], _Uses | None] = {}

    def drafts(self) -> list[Draft]:
        return [uses.finished() for uses in list(self._uses.values()) if uses and uses.kept]

    def built(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._constructions.add(module, args, kwargs)

    def copied(self, module: nn.Module) -> None:
        with contextlib.suppress(Exception):  # It may be only half built.
            self._constructions.add_original(module)

    def calling(self, subject: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        uses = self._uses_of(subject)
        if uses is None or len(uses.kept) >= _MOST_KEPT:
            return None
        form = (*map(_form, args), *kwargs, *map(_form, kwargs.values()))
        if form in uses.forms.get(subject, ()) or is_transformed():
            return None
        if not isinstance(subject, nn.Module) and not trees.tensors((args, kwargs)):
            return None
        try:
            init = self._constructions.source_of(subject)
            known = uses.kept.get((init.flat(), form))
            sample = known or self._sample(subject, init, FunctionInput(*args, **kwargs))
        except Exception as error:  # Nothing that goes wrong here may reach the program.
            return functools.partial(uses.keep, subject, reason_of(error), form, reason_of(error))
        return functools.partial(uses.keep, subject, init.flat(), form, sample)

    def _uses_of(self, subject: Any) -> _Uses | None:
        kind = subject if isinstance(subject, type) else type(subject)
        operator = operator_name(subject)
        key = kind.__module__, operator or kind.__qualname__
        if key not in self._uses:
            home = operator_home(operator) if operator else kind.__module__
            is_recorded = home.partition(".")[0] not in _NOT_RECORDED
            self._uses[key] = _Uses(self._draft(kind, operator, home)) if is_recorded else None
        return self._uses[key]

    def _draft(self, kind: type, operator: str | None, home: str) -> Draft:
        is_function = not issubclass(kind, nn.Module)
        name = operator.partition(".")[2].replace(".", "_") if operator else kind.__name__
        writer = LiveWriter(self._constructions)
        try:
            if operator:
                subject = f"{writer.imported(importable_name(home))}{writer.imported('torch')}torch.ops.{operator}"
            else:
                subject = writer.named(kind) + (".apply" if is_function else "")
        except Exception as error:
            return Draft(name, home, "", [], problem=reason_of(error))
        return Draft(name, home, subject, [], is_function=is_function)

    def _forms(self, calls: list[FunctionInput]) -> list[Group]:
        """The source of each, and of the last with its very values too, for inputs such as ordered boxes."""
        is_small = sum(each.numel() for each in call_tensors(calls[-1])) <= _MOST_EXACT_VALUES
        forms: list[Group] = []
        reasons = []
        for call, keeps_values in [*((each, False) for each in calls), *([(calls[-1], True)] if is_small else [])]:
            writer = LiveWriter(self._constructions)
            writer.keeps_values = keeps_values
            writer.most_indices = 1 if self._is_example and not keeps_values else writer.most_indices
            try:
                kwargs = writer.keywords_with_source(call.kwargs, {})
                writer.variables.clear()
                forms.append(writer.function_input(FunctionInput(*call.args, **kwargs)))
            except Inexpressible as reason:
                reasons.append(str(reason))
        if not forms:
            raise Inexpressible(reasons[0])
        return forms

    def _sample(self, subject: Any, init: Group, call: FunctionInput) -> Sample:
        module = subject if isinstance(subject, nn.Module) else nn.Module()
        if (weights := weight_count(module)) > _MOST_WEIGHTS:
            raise Inexpressible(f"it has {weights:,} weights; record a smaller configuration")
        tensors = call_tensors(call)
        if not all(map(is_plain, tensors)):
            raise Inexpressible("a sparse, nested or quantized tensor has no source")
        defaults = {name: each.default for name, each in signature_of(module.forward).parameters.items()}
        call = FunctionInput(*call.args, **without_defaults(call.kwargs, defaults))
        takes_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        with torch.inference_mode(False), torch.no_grad():
            copies = list(copies_to_try(call, module, keeps_small=not self._is_example))
            if not copies:
                raise Inexpressible("its inputs are too large")
            for copy in () if takes_gradients else copies:
                _want_gradients(module.forward, copy)
            inputs, *fallbacks = self._forms(copies)
        size = weights + sum(each.numel() for each in call_tensors(copies[0]))
        device = tensors[0].device.type if tensors else "cpu"
        return Sample(init, inputs, fallbacks=fallbacks, size=size, dtype=own_dtype(module, call), device=device)
