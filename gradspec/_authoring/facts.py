"""Finds the facts that hold for a module on one call: its batch axis, what to declare, and laws to suggest."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.search_device import random_state, search_device
from gradspec._backends.modes import FunctionMode
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, argument_names, call_tensors, copy_call, invoke, map_call, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tensors import is_plain
from gradspec._engine.variants.discrete import is_mask
from gradspec._modules.casting import own_dtype
from gradspec._modules.cloning import clone_module
from gradspec._modules.instances import instance_entry
from gradspec._report.results import Status
from gradspec._run.cases import cases_of
from gradspec._run.plan import Options, plan
from gradspec._run.runner import run_cases
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.laws import AnyLaw, Causal, Padding

#: A module, and one call of it.
Use = tuple[nn.Module, FunctionInput]
_SEQUENCE_AXES = 3
_CHECK_OF_LAW: dict[type, str] = {Causal: "causality", Padding: "padding"}
_DROPOUT_FUNCTION = re.compile(r"dropout|attention|rrelu|bernoulli_")
_DROPOUT_LAYER = re.compile(r"Drop|StochasticDepth|Nois[ey]")
_NO_BACKWARD = re.compile(r"no autograd formula|derivative for .* not implemented|must implement either the backward")


def _holds(check: str, module: nn.Module, call: FunctionInput, **options: Any) -> bool:
    """Return whether a check passes on the module and the call, with these options on the entry."""
    device = search_device().name
    if device != "cpu":
        options["device_dtypes"] = {"cpu": ()}
    try:
        entry = instance_entry(module, call, **options)
    except Exception:  # The module cannot be copied, which the check `deepcopy` reports.
        return False
    run_options = Options(checks=check, devices=device)
    (test,) = plan(entry, run_options)
    # Where a fact fails, nobody asks in which submodule.
    test = attrs.evolve(test, training=module.training, check=attrs.evolve(test.check, locate=False))
    results = run_cases(cases_of(test, 0), run_options, is_in_place=True)
    return all(result.status is Status.PASSED for result in results)


def _batch_dim_of(uses: Sequence[Use]) -> int | None:
    """Return the first axis along which the rows are independent in every use."""
    # Only a sequence has its batch second. The channels of an image may be as independent, and are no batch.
    is_sequence = all(each.dim() <= _SEQUENCE_AXES for _, call in uses for each in call_tensors(call)[:1])
    for dim in (0, 1) if is_sequence else (0,):
        if all(has_batch_axis(use, dim) for use in uses):
            return dim
    return None


def _has_no_backward(module: nn.Module, call: FunctionInput) -> bool:
    """Return whether torch says that an operation has no derivative. A merely detached output may be a bug."""
    try:
        with freeze_rng_state(), torch.enable_grad():
            outputs = trees.tensors(invoke(clone_module(module), map_call(torch.clone, copy_call(call))))
            torch.autograd.backward([each.abs().sum() for each in outputs if each.requires_grad])
    except Exception as error:
        return isinstance(error, NotImplementedError) or bool(_NO_BACKWARD.search(str(error)))
    return False


class _FindDraws(FunctionMode):
    """Keeps the names of the functions that draw random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = random_state()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(before, random_state()):
            self.names.append(getattr(func, "__name__", ""))
        return result


def is_random_on_purpose(module: nn.Module, call: FunctionInput) -> bool:
    """Return whether eval mode is random as an augmentation or a sampler is. A dropout in eval mode may be a bug."""
    draws = _FindDraws()
    with contextlib.suppress(Exception), freeze_rng_state(), torch.no_grad(), draws:
        invoke(clone_module(module).eval(), copy_call(call))
    layers = [type(layer).__name__ for layer in module.modules() if not type(layer).__module__.startswith("torch.")]
    is_dropout = any(map(_DROPOUT_FUNCTION.search, draws.names)) or any(map(_DROPOUT_LAYER.search, layers))
    return bool(draws.names) and not is_dropout


def declarations_of(module: nn.Module) -> dict[str, Any]:
    """Return the options that a sample of this module needs, such as for an embedding's padding row."""
    rows = [
        CustomGradient(wrt=f"{name}.weight".lstrip("."), reason="the row padding_idx gets no gradient")
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None
    ]
    return {"custom_gradients": rows} if rows else {}


def _candidates(module: nn.Module, call: FunctionInput, dim: int) -> Iterator[AnyLaw]:
    """Yield the laws that are worth trying on a call whose positions lie along `dim`."""
    tensors = named_tensors(module.forward, call)
    first = next(iter(tensors.values()))
    # A floating matrix is rows of features, and has no positions.
    if not is_plain(first) or first.dim() < (3 if is_inexact(first.dtype) else 2):
        return
    if not has_batch_axis((module, call), dim):  # Else it is causal, but only trivially.
        yield Causal(dim=dim)
    for name in argument_names(module.forward, call)[1:]:
        if name in tensors and tensors[name].dim() == 2 and is_mask(tensors[name]):
            yield from (Padding(name, dim=dim, real=real) for real in (True, False))


def _laws_that_hold(uses: Sequence[Use], batch_dim: int | None) -> list[AnyLaw]:
    """Return the laws that the first use suggests, and that hold on all."""
    module, call = uses[0]
    if not call_tensors(call):
        return []
    candidates = _candidates(module, call, dim=0 if batch_dim == 1 else 1)
    return [law for law in candidates if not any(broken_laws(use, [law]) for use in uses)]


def facts_of(uses: Sequence[Use], is_small: bool = True) -> dict[str, Any]:
    """Return the options of an entry that hold on all of these uses. Every way of writing entries infers them here.

    The batch axis and the laws take several passes to find, so they are sought only for a small module.
    """
    facts: dict[str, Any] = {}
    if any(is_random_on_purpose(*use) for use in uses):
        facts["deterministic_eval"] = False
    if all(_has_no_backward(*use) for use in uses):
        facts["differentiable"] = False
    elif is_small:
        if (batch_dim := _batch_dim_of(uses)) is not None:
            facts["batch_dim"] = batch_dim
        if laws := _laws_that_hold(uses, batch_dim):
            facts["laws"] = laws
    return facts | {"lenient": True}


def has_batch_axis(use: Use, batch_dim: int) -> bool:
    """Return whether the rows along this axis are independent of each other."""
    return _holds("batch_independence", *use, batch_dim=batch_dim)


def broken_laws(use: Use, laws: Sequence[AnyLaw]) -> list[str]:
    """Return the names of the checks whose laws do not hold on this use."""
    return [_CHECK_OF_LAW[type(law)] for law in laws if not _holds(_CHECK_OF_LAW[type(law)], *use, laws=law)]


def suggestions_for(uses: Sequence[Use]) -> dict[str, Any]:
    """Return the facts, with the dtypes that were seen."""
    return {"dtypes": tuple(dict.fromkeys(own_dtype(*use) for use in uses))} | facts_of(uses)
