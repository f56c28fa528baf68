"""The samples that differ from a hand-written one in an option, an argument or a shape. `explore` runs them."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._authoring.sampling.attempts import built
from gradspec._authoring.sampling.interface import Interface
from gradspec._authoring.sampling.option_values import Sizes
from gradspec._authoring.sampling.varied_samples import variation_of
from gradspec._authoring.stand_ins import looks_like_mask, spec_like
from gradspec._core.calls import FunctionInput, map_arguments
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tensors import is_plain
from gradspec._run.samples import samples_of
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.samples import ModuleInput, sample_names
from gradspec._spec.short_form import ShortForm


def written_samples(entry: ModuleInfo) -> dict[str, ModuleInput]:
    """Return an entry's samples by name, with their specs and ranges if it was written with any."""
    if not isinstance(entry.module_inputs_func, ShortForm):
        return samples_of(entry, entry.dtypes[0], True, 0)
    samples = entry.module_inputs_func.samples
    return dict(zip(sample_names([sample.desc for sample in samples]), samples, strict=True))


def _with_specs(call: FunctionInput) -> FunctionInput:
    """Replace activations by specs, whose shapes can be changed. Masks and indices mean something, and stay."""
    specs: dict[int, Any] = {}

    def replaced(leaf: Any) -> Any:
        is_activation = isinstance(leaf, Tensor) and leaf.requires_grad and is_plain(leaf) and not looks_like_mask(leaf)
        return specs.setdefault(id(leaf), spec_like(leaf)) if is_activation else leaf

    return map_arguments(replaced, call)


@functools.lru_cache(maxsize=8)
def neighbours_of(entry: ModuleInfo, name: str) -> dict[str, ModuleInput]:
    """Return the varied forms of a sample by name: first those that crash, then those that reach the most new code.

    They have no reference, since the sample's own was written for its own options.
    """
    sample = written_samples(entry)[name]
    if sample.forward_input is None:
        return {}
    dtype = torch.float32 if torch.float32 in entry.dtypes else entry.dtypes[0]
    with freeze_rng_state(), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        try:
            kind = type(built(entry.module_cls, sample.constructor_input, dtype))
        except Exception:  # The sample's own case reports it.
            return {}
        interface = Interface(kind, entry.module_cls)
        base = interface.guess_from(sample.constructor_input, _with_specs(sample.forward_input))
        variation = variation_of(interface, base, Sizes(), dtype)
    if variation is None:
        return {}
    working = sorted(variation.working, key=lambda tried: -len(tried.attempt.features - variation.base.features))
    neighbours = {}
    for tried in (*variation.findings.values(), *working):
        guess = tried.attempt.guess
        neighbours[tried.change.name] = attrs.evolve(
            sample,
            constructor_input=interface.init_call(guess),
            forward_input=interface.forward_call(guess),
            desc=tried.change.name,
            reference_fn=None,
            # Another option may rightly mix the rows, as batch statistics do.
            batched=False,
            quick=not tried.attempt.works,
        )
    return neighbours
