"""Finds out for which samples eval mode differs from train mode, where the entry does not say."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable

import attrs

from gradspec._backends.registry import device_named
from gradspec._checks.registry import STORED_GROUP, known_checks
from gradspec._checks.shared.inputs import draws_numbers
from gradspec._checks.stored.snapshot_files import read_manifest, snapshot_name
from gradspec._core.errors import UsageError
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import freeze_python_generators
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import Observation
from gradspec._engine.variants.variant import EVAL_MODE, MOVED_WEIGHTS, Variant
from gradspec._modules.cloning import CopyOf
from gradspec._run.cases import PlannedCase, cases_of, samples_for
from gradspec._run.plan import Options, Test, dtypes_on
from gradspec._run.trials import running_case, trial_for
from gradspec._spec.entry import ModuleInfo


def _is_same(train: Observation, evaluated: Observation) -> bool:
    has_same_parts = train.parts.keys() == evaluated.parts.keys() and train.missing == evaluated.missing
    return has_same_parts and train.drew == evaluated.drew and not difference(evaluated, train, Fixed(exact))


def _modes_differ(trial: Trial) -> bool:
    """A module that draws in train mode alone differs, even if it rarely uses what it draws."""
    trial = trial.varied(MOVED_WEIGHTS).probing
    evaluating = trial.varied(EVAL_MODE)
    for order in (1, None):
        train, evaluated = (each.attempt(Variant(order=order)) for each in (trial, evaluating))
        if train and evaluated:
            return not _is_same(train, evaluated) or draws_numbers(trial) != draws_numbers(evaluating)
        if train or evaluated:
            return True
    return False


def finds_out_modes(test: Test) -> bool:
    """An instance is checked in the mode that it has."""
    is_built = not isinstance(test.entry.module_cls, (CopyOf, FunctionMaker))
    return test.entry.train_and_eval_differ is None and is_built and test.check.samples == "inputs"


def samples_with_two_modes(test: Test, options: Options) -> list[str]:
    """One answer serves all checks of an entry on a device."""
    return _with_two_modes(test.entry, test.device, options.index_of(test.device), options.seed)


@functools.lru_cache(maxsize=64)
def _with_two_modes(entry: ModuleInfo, device: str, index: int, seed: int) -> list[str]:
    check = known_checks()["train_eval"]
    device = "cpu" if device_named(device).lazy else device
    (dtype,) = check.chosen_dtypes(dtypes_on(device_named(device), entry.supported_dtypes(device), None), False)
    test = Test(entry, check, device, dtype, training=True)
    options = Options(seed=seed, devices=[f"{device}:{index}"])
    found = []
    # Whatever goes wrong here goes wrong in the cases of train mode too, which report it.
    with contextlib.suppress(Exception, SystemExit), freeze_python_generators():
        in_eval_mode = samples_for(attrs.evolve(test, training=False), seed)
        for name in filter(in_eval_mode.__contains__, samples_for(test, seed)):
            trial = trial_for(PlannedCase(test, name), options)
            with contextlib.suppress(Exception), running_case(trial):
                found += [name] if _modes_differ(trial) else []
    return found


forget_modes = _with_two_modes.cache_clear


def _stored_in_eval_mode(test: Test, names: Iterable[str], folder: str) -> list[str]:
    with contextlib.suppress(UsageError):  # The cases of train mode report a folder that cannot be read.
        stored = read_manifest(folder)["snapshots"]
        return [name for name in names if snapshot_name(test.entry.name, name, test.dtype, training=False) in stored]
    return []


def with_eval_mode(
    cases: Iterable[PlannedCase], options: Options, differing: Callable[[Test], Collection[str]]
) -> list[PlannedCase]:
    """The cases, and one in eval mode for each whose sample is among `differing(test)`, or has such a snapshot."""
    found = []
    for test, group in itertools.groupby(cases, lambda case: case.test):
        own = list(group)
        if not finds_out_modes(test):
            names: Collection[str] = ()
        elif test.check.group == STORED_GROUP and options.against:
            names = _stored_in_eval_mode(test, (case.sample for case in own), options.against)
        else:
            names = differing(test)
        evaluating = attrs.evolve(test, training=False)
        found += [*own, *(PlannedCase(evaluating, case.sample) for case in own if case.address.sample in names)]
    return found


def cases_in_both_modes(test: Test, options: Options) -> list[PlannedCase]:
    return with_eval_mode(cases_of(test, options.seed), options, lambda test: samples_with_two_modes(test, options))
