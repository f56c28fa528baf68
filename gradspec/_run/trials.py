"""The trial of a planned case, and the surroundings in which it runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from gradspec._backends.modes import sparing_compilations
from gradspec._backends.registry import device_named, using_device
from gradspec._checks.registry import STORED_GROUP
from gradspec._core.errors import NotApplicable, UsageError
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._core.tensors import has_other_default_device, on_cpu_by_default
from gradspec._engine import Trial
from gradspec._engine.case import Case
from gradspec._run.cases import PlannedCase, samples_for
from gradspec._run.plan import Options, Test
from gradspec._spec.rules import Rule, widest_tolerance
from gradspec._spec.samples import ErrorModuleInput


def _samples(test: Test, seed: int, draw: int = 0, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Returns the test's samples by name, for another seed, draw or dtype if one is given."""
    return samples_for(attrs.evolve(test, dtype=dtype or test.dtype), seed, draw)


def _sample_seed(case: PlannedCase, options: Options) -> int | None:
    """Returns the seed that all checks of the sample share for their weights.

    A snapshot stores only its case's seed, and must rebuild from that what the state_dict does not hold.
    """
    if case.test.check.group == STORED_GROUP:
        return None
    return derive_seed(options.seed, case.test.entry.name, case.address.sample)


def trial_for(case: PlannedCase, options: Options, rules: Sequence[Rule] = ()) -> Trial:
    """Returns the trial of a planned case. Its seeds depend on the run's seed and the case's id alone."""
    test = case.test
    samples = samples_for(test, options.seed)
    if not samples:
        raise NotApplicable("the entry has no sample for this dtype and mode")
    name = case.address.sample
    if name not in samples:
        raise UsageError("the sample function gives other names from one call to the next")
    sample = samples[name]
    error = sample if isinstance(sample, ErrorModuleInput) else None
    return Trial.of(
        Case(
            entry=test.entry,
            sample=sample if error is None else error.module_error_input,
            device=device_named(test.device),
            device_index=options.index_of(test.device),
            dtype=test.dtype,
            training=test.training,
            seed=derive_seed(options.seed, case.id),
            sample_seed=_sample_seed(case, options),
            tolerance=widest_tolerance(rules),
            sample_name=name,
            samples=functools.partial(_samples, test, seed=options.seed),
            part=case.address.variant,
            error=error,
            snapshots=options.against,
            forbid_fallback=options.forbid_fallback,
            sets_default_device=has_other_default_device(),
        )
    )


@contextmanager
def running_case(trial: Trial) -> Iterator[None]:
    """Surrounds one case: it starts seeded, with gradients on and warnings off, and leaves the process as it was."""
    on_device = using_device(trial.device, trial.case.device_index)
    # In this order, since inference_mode resets what a device may set.
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        on_device,
        on_cpu_by_default(),
        sparing_compilations(),
    ):
        warnings.simplefilter("ignore")
        seed_globals(trial.seed)
        yield
