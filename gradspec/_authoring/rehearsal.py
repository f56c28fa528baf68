"""Runs a draft from its source, keeps the samples that work, and adds the facts that hold on them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.facts import batch_dim_of, padding_rows
from gradspec._authoring.portable import PortableWriter, evaluated
from gradspec._authoring.source import Source
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call
from gradspec._core.errors import summarize
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import seed_globals
from gradspec._core.tensors import dense
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import copy_constructor_call
from gradspec._modules.uninitialized_weights import constructed_with_values
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ModuleInput
from gradspec._spec.short_form import ShortForm

Maker = Callable[..., nn.Module]
# One draw may miss the values at which the output is not finite.
_DRAWS = 3
_MOST_SAMPLES = 3
# In elements of weights and inputs. A larger sample is kept only if there is no other, and is run as little as can be.
_SMALL = 200_000
# In characters. A sample with a longer mask is likewise kept only if there is no other.
_SHORT = 600
_NO_BACKWARD = re.compile(
    r"no autograd formula|derivative for .* is not implemented|must implement either the backward"
)


def drawn(maker: Maker, init: FunctionInput, inputs: FunctionInput, dtype: torch.dtype) -> tuple[FunctionInput, ...]:
    """The two calls, with tensors for their specs."""
    (sample,) = ShortForm((ModuleInput(init, inputs),))(ModuleInfo(maker, inputs=inputs), "cpu", dtype, True)
    assert sample.forward_input is not None
    return sample.constructor_input, sample.forward_input


def built(maker: Maker, init: FunctionInput, dtype: torch.dtype) -> nn.Module:
    module, *_ = constructed_with_values(lambda: invoke(maker, copy_constructor_call(init)), seed=0)
    return cast_module(module, dtype)


def finite_outputs(module: nn.Module, call: FunctionInput) -> list[Tensor]:
    outputs = trees.tensors(invoke(module, map_call(torch.clone, call)))
    if not any(each.numel() for each in outputs):
        raise ValueError("the output holds no tensor, or only empty ones")
    if not all(dense(each).isfinite().all() for each in outputs):
        raise ValueError("the output is not finite")
    return outputs


def _is_small(module: nn.Module, call: FunctionInput) -> bool:
    return weight_count(module) + sum(each.numel() for each in call_tensors(call)) <= _SMALL


def working_use(
    maker: Maker, init: FunctionInput, inputs: FunctionInput, dtype: torch.dtype
) -> tuple[nn.Module, FunctionInput]:
    """The module and a call. It raises unless the outputs are finite in both modes, on several draws."""
    seed_globals(0)
    module = built(maker, drawn(maker, init, inputs, dtype)[0], dtype)
    call = drawn(maker, init, inputs, dtype)[1]
    for training in (False, True) * (_DRAWS if _is_small(module, call) else 1):
        module.train(training)
        finite_outputs(module, call := drawn(maker, init, inputs, dtype)[1])
    return module, call


def _has_no_backward(module: nn.Module, call: FunctionInput) -> bool:
    """Only where torch says so. An output that is merely detached may be a fault."""
    try:
        outputs = [each for each in finite_outputs(module, call) if each.requires_grad]
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    except Exception as error:
        return isinstance(error, NotImplementedError) or bool(_NO_BACKWARD.search(str(error)))
    return False


def _working_form(maker: Maker, sample: Sample) -> tuple[Sample, tuple[nn.Module, FunctionInput]]:
    """The sample in the first form and dtype that work."""
    dtypes = dict.fromkeys([sample.dtype] if sample.dtype.is_complex else [torch.float32, sample.dtype])
    errors = []
    for dtype in dtypes:
        for inputs in (sample.inputs, *sample.fallbacks):
            try:
                use = working_use(maker, evaluated(sample.init), evaluated(inputs), dtype)
            except Exception as error:
                errors.append(error.with_traceback(None))
                continue
            declared = {"custom_gradients": PortableWriter().value(rows)} if (rows := padding_rows(use[0])) else {}
            return attrs.evolve(sample, inputs=inputs, dtype=dtype, options=declared), use
    raise errors[-1]


def _facts(uses: list[tuple[nn.Module, FunctionInput]], dtype: torch.dtype) -> dict[str, Source]:
    facts: dict[str, Any] = {} if dtype == torch.float32 else {"dtypes": dtype}
    if all(_has_no_backward(*use) for use in uses):
        facts["differentiable"] = False
    elif _is_small(*uses[0]) and (batch_dim := batch_dim_of(uses)) is not None:
        facts["batch_dim"] = batch_dim
    return {name: PortableWriter().value(value) for name, value in facts.items()}


def _is_long(sample: Sample) -> bool:
    return len(sample.inputs.flat()) > _SHORT


def rehearsed(draft: Draft) -> Draft:
    """With a few of its smallest samples that work, or else with the problem of the smallest."""
    subject = evaluated(draft.subject)
    maker = FunctionMaker(subject) if draft.is_function else subject
    ordered = sorted(draft.samples, key=lambda sample: (_is_long(sample), sample.size))
    kept: list[Sample] = []
    uses = []
    problem = ""
    for sample in ordered:
        if len(kept) == _MOST_SAMPLES or (kept and (sample.size > _SMALL or _is_long(sample))):
            break
        try:
            # The other forms may be much larger.
            working, use = _working_form(maker, attrs.evolve(sample, fallbacks=()) if kept else sample)
        except Exception as error:
            problem = problem or summarize(error)
            continue
        is_new = all((each.init, each.inputs) != (working.init, working.inputs) for each in kept)
        if not kept or (is_new and _is_small(*use) and working.dtype == kept[0].dtype):
            kept.append(working)
            uses.append(use)
    if kept:
        return attrs.evolve(draft, samples=kept, options=_facts(uses, kept[0].dtype))
    if (first := ordered[0]).device != "cpu":  # A kernel may run nowhere else, so it stays as it was seen.
        as_seen = attrs.evolve(first, inputs=[first.inputs, *first.fallbacks][-1])
        options = {"dtypes": PortableWriter().value(first.dtype)}
        return attrs.evolve(draft, samples=[as_seen], options=options)
    return attrs.evolve(draft, samples=[first], problem=problem)
