"""Runs a draft from its source, keeps the samples that work, and adds the facts that hold on them."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import torch
from torch import nn

from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.facts import Use, declarations_of, facts_of
from gradspec._authoring.portable import evaluated
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call
from gradspec._core.errors import summarize
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import seed_globals
from gradspec._core.tensors import dense
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import copy_constructor_call
from gradspec._modules.uninitialized_weights import constructed_with_values
from gradspec._spec.short_form import materialize

Maker = Callable[..., nn.Module]
# One draw may miss the values at which the output is not finite.
_DRAWS = 3
_MOST_SAMPLES = 3
# In elements of weights and inputs. A larger sample is kept only if there is no other, and is run as little as can be.
_SMALL = 200_000
# In characters. Likewise for a sample with a longer mask.
_SHORT = 600


def built(maker: Maker, init: FunctionInput, dtype: torch.dtype) -> nn.Module:
    arguments = materialize(init, "cpu", dtype, requires_grad=False)
    module, _, _ = constructed_with_values(lambda: invoke(maker, copy_constructor_call(arguments)), seed=0)
    return cast_module(module, dtype)


def _is_small(module: nn.Module, call: FunctionInput) -> bool:
    return weight_count(module) + sum(each.numel() for each in call_tensors(call)) <= _SMALL


def working_use(maker: Maker, init: FunctionInput, inputs: FunctionInput, dtype: torch.dtype) -> Use:
    """It raises unless the outputs are finite in both modes, on several draws."""
    seed_globals(0)
    module = built(maker, init, dtype)
    call = materialize(inputs, "cpu", dtype, requires_grad=True)
    for training in (False, True) * (_DRAWS if _is_small(module, call) else 1):
        module.train(training)
        outputs = trees.tensors(invoke(module, map_call(torch.clone, materialize(inputs, "cpu", dtype, True))))
        if not any(each.numel() for each in outputs):
            raise ValueError("the output holds no tensor, or only empty ones")
        if not all(dense(each).isfinite().all() for each in outputs):
            raise ValueError("the output is not finite")
    return module, call


def _is_unwieldy(sample: Sample) -> bool:
    return sample.size > _SMALL or len(sample.inputs.flat()) > _SHORT


def _working(maker: Maker, draft: Draft, dtype: torch.dtype) -> Draft:
    """With a few distinct samples, each in the first form that works; or else with the first problem."""
    kept: dict[tuple[str, str], Sample] = {}
    uses = []
    problem = ""
    for sample in draft.samples:
        if len(kept) == _MOST_SAMPLES or (kept and _is_unwieldy(sample)):
            break
        for inputs in (sample.inputs, *(() if kept else sample.fallbacks)):  # The others may be much larger.
            try:
                uses.append(working_use(maker, evaluated(sample.init), evaluated(inputs), dtype))
                kept[sample.init.flat(), inputs.flat()] = Sample(sample.init, inputs, declarations_of(uses[-1][0]))
                break
            except Exception as error:
                problem = problem or summarize(error)
    if not kept:
        return attrs.evolve(draft, problem=problem)
    options = {} if dtype == torch.float32 else {"dtypes": dtype}
    facts = facts_of(uses, seeks_batch=_is_small(*uses[0]))
    return attrs.evolve(draft, samples=list(kept.values()), options=options | facts, problem="")


def rehearsed(draft: Draft) -> Draft:
    """In float32, or else in the dtype that was seen. The smallest samples come first."""
    subject = evaluated(draft.subject)
    maker = FunctionMaker(subject) if draft.is_function else subject
    draft = attrs.evolve(draft, samples=sorted(draft.samples, key=lambda each: (_is_unwieldy(each), each.size)))
    seen = draft.samples[0]
    for dtype in dict.fromkeys([seen.dtype if seen.dtype.is_complex else torch.float32, seen.dtype]):
        if not (draft := _working(maker, draft, dtype)).problem:
            return draft
    if seen.device == "cpu":
        return draft
    # A kernel may run nowhere else, so it stays as it was seen.
    as_seen = Sample(seen.init, [seen.inputs, *seen.fallbacks][-1])
    return attrs.evolve(draft, samples=[as_seen], options={"dtypes": seen.dtype}, problem="")
