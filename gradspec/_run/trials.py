"""The trial of a planned case, and the surroundings in which it runs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from gradspec._backends.registry import device_named, using_device
from gradspec._core.errors import NotApplicable, UsageError
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._harness.trial import CaseContext, Trial
from gradspec._run.cases import PlannedCase, samples_for
from gradspec._run.plan import Options
from gradspec._spec.rules import Rule, widest_tolerance
from gradspec._spec.samples import ErrorModuleInput


def trial_for(case: PlannedCase, options: Options, rules: Sequence[Rule] = ()) -> Trial:
    test = case.test
    samples = samples_for(test, options.seed)
    if not samples:
        raise NotApplicable("the entry has no sample for this dtype and mode")
    name = case.address.sample
    if name not in samples:
        raise UsageError("the sample function gives other names from one call to the next")
    sample = samples[name]
    error = sample if isinstance(sample, ErrorModuleInput) else None
    context = CaseContext(
        tolerance=widest_tolerance(rules),
        draw=lambda draw: list(samples_for(test, options.seed, draw).values()),
        position=list(samples).index(name),
        variant=case.address.variant,
        error=error,
        sample_name=name,
        sample_at=lambda seed: samples_for(test, seed)[name],
        snapshots=options.against,
        forbid_fallback=options.forbid_fallback,
    )
    sample = sample if error is None else error.module_error_input
    seed = derive_seed(options.seed, case.id)
    trial = Trial(test.entry, sample, device_named(test.device), test.dtype, test.training, seed, context)
    return trial.on(trial.device, options.index_of(test.device))


@contextmanager
def running_case(trial: Trial) -> Iterator[None]:
    on_device = using_device(trial.device, trial.conditions.replica)
    # In this order, since inference_mode resets what a device may set.
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad(), on_device:
        warnings.simplefilter("ignore")
        seed_globals(trial.seed)
        yield
