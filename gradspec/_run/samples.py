"""Draws an entry's samples. They depend on the run's seed, the entry, the dtype and the mode alone."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch

from gradspec._backends.xla import without_patches
from gradspec._core.calls import call_layers, convert_layers, copy_call
from gradspec._core.errors import UsageError, entry_code
from gradspec._core.rng import derive_seed, freeze_rng_state, seed_globals
from gradspec._core.tensors import on_cpu_by_default
from gradspec._engine.subject.sharing import forget_facts
from gradspec._modules.cloning import CopyOf
from gradspec._run.rule_validation import validate_entry, validate_sample_names
from gradspec._spec.entry import ModuleInfo, call_sample_function
from gradspec._spec.samples import ErrorModuleInput, ModuleInput, sample_names


def _with_layers_prepared(sample: ModuleInput, dtype: torch.dtype, training: bool) -> ModuleInput:
    """Returns the sample with each layer that is an argument of forward in the case's dtype and mode."""
    if sample.forward_input is None or not call_layers(sample.forward_input):
        return sample
    call = convert_layers(copy_call(sample.forward_input), None, dtype)
    if not training:
        for layer in call_layers(call):
            layer.eval()
    return attrs.evolve(sample, forward_input=call)


@functools.lru_cache(maxsize=64)
def samples_of(
    entry: ModuleInfo, dtype: torch.dtype, training: bool, seed: int, draw: int = 0, errors: bool = False
) -> dict[str, Any]:
    """Returns the entry's samples by name, or with `errors` its error samples. They are shared, so never change them.

    Each `draw` gives other random values.
    """
    field = "module_error_inputs_func" if errors else "module_inputs_func"
    kind = ErrorModuleInput if errors else ModuleInput
    with (
        entry_code(field),
        freeze_rng_state(),
        without_patches(),
        on_cpu_by_default(),
        torch.inference_mode(False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        seed_globals(derive_seed(seed, entry.name, str(dtype), training, draw))
        try:
            made = call_sample_function(getattr(entry, field), entry, dtype, training)
            samples = list(made) if isinstance(made, Iterable) else [made]
        except SystemExit as error:
            raise UsageError(f"{field} raised SystemExit({error.code!r})") from error
    for sample in samples:
        if not isinstance(sample, kind):
            raise UsageError(f"{field} must return {kind.__name__} records, not {sample!r:.80}")
    if not errors and not isinstance(entry.module_cls, CopyOf):
        samples = [_with_layers_prepared(sample, dtype, training) for sample in samples]
    return dict(zip(sample_names([sample.desc for sample in samples]), samples, strict=True))


def forget_samples() -> None:
    """Empties the caches after a run. A sample function may read state that changes, and samples hold memory."""
    samples_of.cache_clear()
    forget_facts()
    require_sound_entry.cache_clear()


def _all_sample_names(entry: ModuleInfo, seed: int) -> Iterator[str]:
    """Yields the names of the entry's samples in every dtype and mode, making them only as they are needed."""
    dtypes = dict.fromkeys(dtype for listed in (entry.dtypes, *entry.device_dtypes.values()) for dtype in listed)
    for errors in (False, True) if entry.module_error_inputs_func else (False,):
        for dtype in dtypes:
            for training in entry.modes:
                yield from samples_of(entry, dtype, training, seed, 0, errors)


@functools.lru_cache(maxsize=1024)
def require_sound_entry(entry: ModuleInfo, seed: int) -> None:
    """Raises a UsageError if the entry has no samples, or if a rule names a sample that it does not have.

    A sample function that raises is left for its tests to report.
    """
    validate_entry(entry, late=True)
    wanted = {name for rule in entry.rules for name in rule.sample}
    names: dict[str, None] = {}
    try:
        for name in _all_sample_names(entry, seed):
            names[name] = None
            if wanted <= names.keys():
                return
    except UsageError:
        return
    if not names:
        raise UsageError(f"entry {entry.name}: it has no samples")
    validate_sample_names(entry, names)
