"""A sample's reference, and whether it is independent of the code that it is meant to judge."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from gradspec._backends.autograd import custom_nodes, function_of
from gradspec._core.calls import FunctionInput, call_tensors, copy_call
from gradspec._core.errors import CheckFailed
from gradspec._core.tensors import same_values
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, OUTPUT, Observation
from gradspec._engine.variants.values import same_form
from gradspec._engine.variants.variant import FORWARD_ONLY, Variant
from gradspec._modules.attributes import plain_values
from gradspec._spec.samples import reference_call


class OwnCall(NamedTuple):
    call: FunctionInput
    #: Whatever else chooses the code that runs.
    switches: list[object]


def _switches(module: nn.Module) -> list[object]:
    return [plain_values(module), [layer.training for layer in module.modules()], torch.is_grad_enabled()]


@contextmanager
def recording_own_calls(module: nn.Module) -> Iterator[list[OwnCall]]:
    """Collects the module's calls. Unlike a hook, it also sees `module.forward(x)`."""
    calls: list[OwnCall] = []
    own = vars(module).get("forward")
    forward = module.forward

    def recording(*args: Any, **kwargs: Any) -> Any:
        calls.append(OwnCall(copy_call(FunctionInput(*args, **kwargs)), _switches(module)))
        return forward(*args, **kwargs)

    vars(module)["forward"] = recording
    try:
        yield calls
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own


def repeats_call(calls: Iterable[OwnCall], module: nn.Module, call: FunctionInput) -> bool:
    """Whether one of the calls is this very one. To call the module in another way or mode is a fair test."""
    return any(
        own.switches == _switches(module)
        and same_form(own.call, call)
        and all(map(same_values, call_tensors(own.call), call_tensors(call)))
        for own in calls
    )


def _own_functions(seen: Observation) -> set[Any]:
    return {function_of(node) for node in custom_nodes(seen.raw_outputs())}


def independent_gradients(trial: Trial, dtype: torch.dtype) -> Observation | None:
    """Returns the reference's outputs and its gradients by autograd, in this dtype.

    It returns None if the reference gives no gradient, or runs the module or its autograd Functions.
    """
    if trial.sample.reference_fn is None or trial.case.custom_gradients:
        return None
    trial = trial.on_cpu
    own_functions = _own_functions(trial.step(FORWARD_ONLY))
    cast = trial.varied(Variant(dtype=dtype))
    try:
        with recording_own_calls(cast.module) as calls:
            seen = cast.observe(cast.module, run=reference_call(trial.sample, cast.module))
    except CheckFailed:
        return None
    if calls or own_functions & _own_functions(seen):
        trial.note("the reference runs the code under test, so its gradient shows nothing")
        return None
    is_whole = not seen.missing and all(gradient.isfinite().all() for gradient in seen.gradients.values())
    return seen.only(OUTPUT, GRADIENT) if is_whole and seen.outputs else None
