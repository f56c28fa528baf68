"""Finds the facts that hold for a module on one call: its batch axis, gradients to declare, and laws to suggest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch import nn

from gradspec._core.calls import FunctionInput, argument_names, call_tensors, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._engine.variants.discrete import is_mask
from gradspec._modules.instances import instance_entry
from gradspec._report.results import Status
from gradspec._run.cases import cases_of
from gradspec._run.plan import Options, plan
from gradspec._run.runner import run_cases
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.laws import AnyLaw, Causal, Padding

_SEQUENCE_AXES = 3


def _holds(check: str, module: nn.Module, call: FunctionInput, **options: Any) -> bool:
    entry = instance_entry(module, call, **options)
    options_ = Options(checks=check, devices="cpu")
    (test,) = plan(entry, options_)
    # Where a fact fails, nobody asks in which submodule.
    test = attrs.evolve(test, training=module.training, check=attrs.evolve(test.check, locate=False))
    return all(result.status is Status.PASSED for result in run_cases(cases_of(test, 0), options_))


def batch_dim_of(uses: Sequence[tuple[nn.Module, FunctionInput]]) -> int | None:
    """The first axis along which, in every use, rows know nothing of each other."""
    # Only a sequence has its batch second. The channels of an image may be as independent, and are no batch.
    is_sequence = all(each.dim() <= _SEQUENCE_AXES for _, call in uses for each in call_tensors(call)[:1])
    for dim in (0, 1) if is_sequence else (0,):
        if all(_holds("batch_independence", module, call, batch_dim=dim) for module, call in uses):
            return dim
    return None


def padding_rows(module: nn.Module) -> list[CustomGradient]:
    return [
        CustomGradient(wrt=f"{name}.weight".lstrip("."), reason="the row padding_idx gets no gradient")
        for name, each in module.named_modules()
        if isinstance(each, nn.Embedding) and each.padding_idx is not None
    ]


def _candidates(module: nn.Module, call: FunctionInput, dim: int) -> Iterator[AnyLaw]:
    tensors = named_tensors(module.forward, call)
    first = next(iter(tensors.values()))
    # A floating matrix is rows of features, and has no positions.
    if not is_plain(first) or first.dim() < (3 if is_inexact(first.dtype) else 2):
        return
    if not _holds("batch_independence", module, call, batch_dim=dim):  # Else it is causal, but only trivially.
        yield Causal(dim=dim)
    for name in argument_names(module.forward, call)[1:]:
        if name in tensors and tensors[name].dim() == 2 and is_mask(tensors[name]):
            yield from (Padding(name, dim=dim, real=real) for real in (True, False))


def laws_that_hold(uses: Sequence[tuple[nn.Module, FunctionInput]], batch_dim: int | None) -> list[AnyLaw]:
    checks = {Causal: "causality", Padding: "padding"}
    module, call = uses[0]
    if not call_tensors(call):
        return []
    candidates = _candidates(module, call, dim=0 if batch_dim == 1 else 1)
    return [law for law in candidates if all(_holds(checks[type(law)], *use, laws=law) for use in uses)]
