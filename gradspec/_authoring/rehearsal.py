"""Finishes a draft: runs its samples from their source, adds varied ones, and infers the facts that hold on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring import facts
from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.facts import Use
from gradspec._authoring.portable import PortableWriter, evaluated
from gradspec._authoring.sampling.attempts import built, require_finite_outputs
from gradspec._authoring.sampling.interface import Interface
from gradspec._authoring.sampling.option_values import Sizes
from gradspec._authoring.sampling.varied_samples import VariedSamples, varied_samples
from gradspec._authoring.search_device import drawn
from gradspec._backends.devices import has_bfloat16_kernels, is_missing_half_kernel
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call
from gradspec._core.errors import summarize
from gradspec._core.function_module import FunctionMaker

Maker = Callable[..., nn.Module]
# One draw may miss the values at which the output is not finite.
_DRAWS = 3
_MOST_SAMPLES = 3
# In elements of weights and inputs. A larger sample is kept only if there is no other, and is run as little as can be.
_SMALL = 200_000
# In characters. Likewise for a sample with a longer mask.
_SHORT = 600


def _is_small(module: nn.Module, call: FunctionInput) -> bool:
    return weight_count(module) + sum(tensor.numel() for tensor in call_tensors(call)) <= _SMALL


def _working_use(maker: Maker, sample: Sample, dtype: torch.dtype, draws: int = _DRAWS) -> Use:
    """Build and call the module from a sample's source. It raises unless the outputs are finite in both modes."""
    assert sample.inputs is not None
    inputs = evaluated(sample.inputs)
    module = built(maker, evaluated(sample.init), dtype)
    call = drawn(inputs, dtype)
    for training in (False, True) * (draws if _is_small(module, call) else 1):
        module.train(training)
        new_call = map_call(torch.clone, drawn(inputs, dtype))
        require_finite_outputs(trees.tensors(invoke(module, new_call)))
    return module, call


def _unused_copy(maker: Maker, sample: Sample, use: Use, dtype: torch.dtype) -> Use:
    """Return the use with a module that has not been called, since a call may leave state that cannot be copied."""
    module = built(maker, evaluated(sample.init), dtype)
    return use if any(map(nn.parameter.is_lazy, module.parameters())) else (module, use[1])


def _is_unwieldy(sample: Sample) -> bool:
    return sample.size > _SMALL or (sample.inputs is not None and len(sample.inputs.flat()) > _SHORT)


def _working(maker: Maker, samples: Iterable[Sample], dtype: torch.dtype) -> tuple[list[tuple[Sample, Use]], str]:
    """Return a few distinct samples that work, each in the first form that does, and the first problem that came."""
    kept: dict[tuple[str, str], tuple[Sample, Use]] = {}
    problem = ""
    for sample in samples:
        if len(kept) == _MOST_SAMPLES or (kept and _is_unwieldy(sample)):
            break
        # The other forms may be much larger, so they are tried only while nothing works.
        for inputs in filter(None, (sample.inputs, *(() if kept else sample.fallbacks))):
            try:
                use = _working_use(maker, Sample(sample.init, inputs), dtype)
            except Exception as error:
                problem = problem or summarize(error)
            else:
                kept[sample.init.flat(), inputs.flat()] = (
                    Sample(sample.init, inputs, facts.declarations_of(use[0])),
                    use,
                )
                break
    return list(kept.values()), problem


def _lacks_bfloat16_kernel(maker: Maker, sample: Sample) -> bool:
    """Return whether torch cannot run the sample in bfloat16. Any other error is left for the checks to report."""
    try:
        _working_use(maker, sample, torch.bfloat16, draws=1)
    except Exception as error:
        return is_missing_half_kernel(str(error))
    return False


def _dtype_options(maker: Maker, samples: Iterable[Sample], dtype: torch.dtype) -> dict[str, Any]:
    """Return the entry's `dtypes`, unless they are the default ones."""
    if dtype != torch.float32:
        return {"dtypes": dtype}
    if not has_bfloat16_kernels() or any(_lacks_bfloat16_kernel(maker, sample) for sample in samples):
        return {}
    return {"dtypes": ("float32", "float64", "bfloat16")}


def _with_options(sample: Sample, options: dict[str, Any]) -> Sample:
    return attrs.evolve(sample, options=sample.options | options)


def _with_varied(draft: Draft, maker: Maker, varied: VariedSamples, dtype: torch.dtype) -> Draft:
    """Add the varied samples that also work from their source, and exempt each from the facts that it lacks."""
    samples = list(draft.samples)
    options = dict(draft.options)
    exempt: dict[str, list[str]] = {}
    for sample in varied.working:
        try:
            use = _working_use(maker, sample, dtype)
        except Exception:  # It worked on one draw of its inputs only.
            continue
        if not sample.options.get("quick"):
            use = _unused_copy(maker, sample, use, dtype)
            sample = _with_options(sample, facts.declarations_of(use[0]))
            if "batch_dim" in options and not facts.has_batch_axis(use, options["batch_dim"]):
                sample = _with_options(sample, {"batched": False})
            if facts.is_random_on_purpose(*use):
                options["deterministic_eval"] = False
            for check in facts.broken_laws(use, options.get("laws", ())):
                exempt.setdefault(check, []).append(sample.options["desc"])
        samples.append(sample)
    writer = PortableWriter()
    reason = "the law was inferred from the first sample, and does not hold with these options"
    skips = [writer.call(writer.own("skip"), [check], {"sample": exempt[check], "reason": reason}) for check in exempt]
    options |= _dtype_options(maker, samples, dtype) | ({"skips": skips} if skips else {})
    return attrs.evolve(
        draft,
        samples=[*samples, *varied.crashing],
        options=options,
        notes=varied.notes,
        remarks=[*draft.remarks, *varied.remarks],
        reach=varied.reach,
        inner_classes=varied.inner_classes,
    )


def _finished(draft: Draft, maker: Maker, kept: list[tuple[Sample, Use]], dtype: torch.dtype, sizes: Sizes) -> Draft:
    samples = [sample for sample, _ in kept]
    uses = [_unused_copy(maker, sample, use, dtype) for sample, use in kept]
    options = facts.facts_of(uses, is_small=_is_small(*uses[0]))
    draft = attrs.evolve(draft, samples=samples, options=options, problem="")
    varied = VariedSamples()
    if not draft.is_function:
        interface = Interface(type(uses[0][0]), maker)
        guesses = [interface.guess_from(evaluated(s.init), evaluated(s.inputs)) for s in samples if s.inputs]
        # An entry with its first samples alone is still worth having.
        with contextlib.suppress(MemoryError):
            varied = varied_samples(interface, guesses, sizes, dtype)
    return _with_varied(draft, maker, varied, dtype)


def without_cpu(draft: Draft, device: str, problem_on_cpu: str) -> Draft:
    """Return the draft of a class that works on this device alone, with no cases on the CPU."""
    remark = f"it works on {device}, and has no cases on the CPU, where it fails with: {problem_on_cpu}"
    options = draft.options | {"device_dtypes": {"cpu": ()}}
    return attrs.evolve(draft, options=options, remarks=[*draft.remarks, remark])


def rehearsed(draft: Draft, sizes: Sizes | None = None) -> Draft:
    """Return the finished draft, or the draft with a `problem` if none of its samples works.

    The samples are tried in float32, and then in the dtype that was seen. The smallest come first. `sizes` are those
    that the samples were guessed from, if they were.
    """
    subject = evaluated(draft.subject)
    maker = FunctionMaker(subject) if draft.is_function else subject
    samples = sorted(draft.samples, key=lambda sample: (_is_unwieldy(sample), sample.size))
    seen = samples[0]
    for dtype in dict.fromkeys([seen.dtype if seen.dtype.is_complex else torch.float32, seen.dtype]):
        kept, problem = _working(maker, samples, dtype)
        if kept:
            return _finished(draft, maker, kept, dtype, sizes or Sizes())
    if seen.device == "cpu":
        return attrs.evolve(draft, samples=samples, problem=problem)
    # A kernel may run nowhere else, so it stays as it was seen.
    as_seen = Sample(seen.init, [seen.inputs, *seen.fallbacks][-1])
    draft = attrs.evolve(draft, samples=[as_seen], options={"dtypes": seen.dtype, "lenient": True}, problem="")
    return without_cpu(draft, seen.device, problem)
