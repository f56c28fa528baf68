"""Detects the samples for which eval mode differs from train mode, where the entry does not say.

Those samples get cases in eval mode as well. The probe runs the module in both modes, with gradients on and off, and
compares exactly. An exception, a crash or a hang in eval mode alone is a difference too, so its cases report it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import torch

from gradspec._backends.registry import device_named
from gradspec._checks.registry import STORED_GROUP, known_checks
from gradspec._checks.shared.inputs import draws_numbers
from gradspec._checks.stored.snapshot import samples_in_eval_mode
from gradspec._core.errors import UsageError, facts_of
from gradspec._core.faults import Facts
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import freeze_python_generators
from gradspec._core.tolerances import exact
from gradspec._engine import Fixed, Trial, difference
from gradspec._engine.observation import Observation
from gradspec._engine.variants.variant import EVAL_MODE, FORWARD_ONLY, MOVED_WEIGHTS, NO_GRAD, PLAIN, Variant, under
from gradspec._modules.cloning import CopyOf
from gradspec._run.cases import ALL_SAMPLES, PlannedCase, cases_of, samples_for
from gradspec._run.plan import Options, Test, dtypes_on
from gradspec._run.rule_matching import expects_crash, rules_for_entry
from gradspec._run.trials import running_case, trial_for
from gradspec._spec.entry import ModuleInfo
from gradspec._workers.calls import call_in_worker
from gradspec._workers.post_mortem import Crashed

#: The samples that get cases in eval mode. Each maps to the one check that it gets there, or to ALL_CHECKS.
EvalSamples = dict[str, str]
ALL_CHECKS = "*"
#: The steps that the probe can take. Inference fast paths are taken only with gradients off.
_STEPS: dict[str, Variant] = {
    "forward": FORWARD_ONLY,
    "no_grad": NO_GRAD,
    "inference_mode": NO_GRAD | under(torch.inference_mode),
    "backward": PLAIN,
}


class Probe(NamedTuple):
    """One part of the probe, to run alone after the whole has crashed."""

    #: With None, nothing runs, and the answer lists every sample that could get cases in eval mode.
    sample: str | None = None
    step: str = "forward"
    #: With False, the step runs in train mode only, to see whether that survives.
    with_eval_mode: bool = True


def _observation_or_error(trial: Trial, step: str) -> Observation | Facts:
    try:
        return trial.step(_STEPS[step])
    except (Exception, SystemExit) as error:
        return facts_of(error)


def _is_same(in_train: Observation | Facts, in_eval: Observation | Facts) -> bool:
    """Return whether both modes give the same results, or raise the same exception at the same statement."""
    if isinstance(in_train, Facts) or isinstance(in_eval, Facts):
        return in_train == in_eval
    has_same_parts = in_train.parts.keys() == in_eval.parts.keys() and in_train.missing == in_eval.missing
    return has_same_parts and in_train.drew == in_eval.drew and not difference(in_eval, in_train, Fixed(exact))


def _modes_differ(trial: Trial, probe: Probe | None) -> bool:
    # Initial weights can hide a difference, as a zero gate in front of a dropout does.
    training = trial.varied(MOVED_WEIGHTS).probing
    evaluating = training.varied(EVAL_MODE)
    if probe is not None and not probe.with_eval_mode:
        _observation_or_error(training, probe.step)
        return False
    for step in [probe.step] if probe else _STEPS:
        in_train = _observation_or_error(training, step)
        if not _is_same(in_train, _observation_or_error(evaluating, step)):
            return True
        # A module that draws random numbers in train mode alone differs, even if it rarely uses them.
        has_run = step == "forward" and isinstance(in_train, Observation)
        if has_run and draws_numbers(training) != draws_numbers(evaluating):
            return True
    return False


def has_undeclared_modes(entry: ModuleInfo) -> bool:
    """Return whether the entry leaves it to the probe. An instance keeps its own mode, and a function has none."""
    return entry.train_and_eval_differ is None and not isinstance(entry.module_cls, (CopyOf, FunctionMaker))


def finds_out_modes(test: Test) -> bool:
    """Return whether the probe decides which of the test's samples also run in eval mode."""
    return has_undeclared_modes(test.entry) and test.check.samples == "inputs"


def samples_with_two_modes(test: Test, options: Options, probe: Probe | None = None) -> EvalSamples:
    """Run the probe, or one part of it, in this process. One answer serves all checks of an entry on a device."""
    return _probe_entry(test.entry, test.device, options.index_of(test.device), options.seed, probe)


def _probing_test(entry: ModuleInfo, device: str) -> Test:
    """Return the test whose samples the probe runs.

    The CPU stands in for a lazy device, where each step would compile, and for one that needs a process of its own.
    """
    check = known_checks()["train_eval"]
    own = device_named(device)
    # A device-side assert during the probe would end the whole run before any case could report it.
    avoids_assert = own.asserts_asynchronously and bool(entry.supported_dtypes("cpu"))
    if own.lazy or avoids_assert or own.environment_for(check.name) is not None:
        device = "cpu"
    offered = dtypes_on(device_named(device), entry.supported_dtypes(device), None)
    dtype = next(iter(check.chosen_dtypes(offered, False)), entry.dtypes[0])
    return Test(entry, check, device, dtype, training=True)


@functools.lru_cache(maxsize=64)
def _probe_entry(entry: ModuleInfo, device: str, index: int, seed: int, probe: Probe | None) -> EvalSamples:
    test = _probing_test(entry, device)
    options = Options(seed=seed, devices=[f"{test.device}:{index}"])
    try:
        samples = samples_for(test, seed)
        eval_samples = samples_for(attrs.evolve(test, training=False), seed)
    except UsageError:  # The sample function raises, which the cases in train mode report.
        return {}
    # The CPU cannot stand in for an entry that has no dtypes there, so all its samples get both modes.
    cannot_probe = test.device != device and not entry.supported_dtypes(test.device)
    found: EvalSamples = {}
    for name, sample in samples.items():
        if name not in eval_samples or sample.forward_input is None:
            continue
        if sample.quick:  # Running `forward` once more costs less than probing would.
            found[name] = "forward"
        elif cannot_probe or (probe is not None and probe.sample is None):
            found[name] = ALL_CHECKS
        elif probe is None or probe.sample == name:
            # An exception here comes from what both modes share, such as the device, so train mode reports it.
            with contextlib.suppress(Exception, SystemExit), freeze_python_generators():
                trial = trial_for(PlannedCase(test, name), options)
                with running_case(trial):
                    if _modes_differ(trial, probe):
                        found[name] = ALL_CHECKS
    return found


def probe_in_workers(ask: Callable[[Probe | None], EvalSamples | Crashed]) -> EvalSamples:
    """Run the probe through `ask`, which calls `samples_with_two_modes` in a worker and returns a crash or a hang.

    After a crash, each sample is probed again one step at a time. If train mode survives the step that crashed, the
    sample gets cases in eval mode, which report the crash. No sample costs more than one further crash or timeout.
    """
    whole = ask(None)
    if not isinstance(whole, Crashed):
        return whole
    candidates = ask(Probe())
    if isinstance(candidates, Crashed):
        return {}

    def differs(sample: str) -> bool:
        for step in _STEPS:
            if isinstance(ask(Probe(sample, step, with_eval_mode=False)), Crashed):
                return False
            answer = ask(Probe(sample, step))
            if isinstance(answer, Crashed) or sample in answer:
                return True
        return False

    return {sample: checks for sample, checks in candidates.items() if checks != ALL_CHECKS or differs(sample)}


@functools.lru_cache(maxsize=64)
def _probe_crashing_entry(entry: ModuleInfo, device: str, index: int, seed: int) -> EvalSamples:
    def ask(probe: Probe | None) -> EvalSamples | Crashed:
        try:
            return call_in_worker(_probe_entry, entry, device, index, seed, probe, variables={})
        except Crashed as crash:
            return crash
        except UsageError:  # The entry cannot be sent to a worker, which its cases report.
            return {}

    return probe_in_workers(ask)


def eval_samples_of(entry: ModuleInfo, device: str, options: Options) -> EvalSamples:
    """Run the probe for a front end that has no workers. It still uses one if a rule expects the entry to crash."""
    arguments = (entry, device, options.index_of(device), options.seed)
    if any(map(expects_crash, rules_for_entry(entry.name, options.rules))):
        return _probe_crashing_entry(*arguments)
    return _probe_entry(*arguments, None)


def forget_modes() -> None:
    """Drop the probe's cached answers, since the module's code may change before the next run."""
    _probe_entry.cache_clear()
    _probe_crashing_entry.cache_clear()


def with_eval_mode(
    cases: Iterable[PlannedCase], options: Options, probe: Callable[[Test], EvalSamples]
) -> list[PlannedCase]:
    """Return the cases, and one in eval mode for each whose sample `probe(test)` names or has such a snapshot."""
    all_cases = []
    for test, group in itertools.groupby(cases, lambda case: case.test):
        train_cases = list(group)
        all_cases += train_cases
        if not finds_out_modes(test):
            continue
        if test.check.group == STORED_GROUP and options.against:
            names = [case.sample for case in train_cases]
            stored = samples_in_eval_mode(options.against, test.entry.name, names, test.dtype)
            eval_samples = dict.fromkeys(stored, ALL_CHECKS)
        else:
            eval_samples = dict(probe(test))
        eval_test = attrs.evolve(test, training=False)
        for case in train_cases:
            if eval_samples.get(case.address.sample or ALL_SAMPLES) in (ALL_CHECKS, test.check.name):
                all_cases.append(PlannedCase(eval_test, case.sample))
    return all_cases


def cases_in_both_modes(test: Test, options: Options) -> list[PlannedCase]:
    """Return the cases of a test, with those in eval mode, for a front end that has no workers."""
    cases = cases_of(test, options.seed)
    return with_eval_mode(cases, options, lambda test: eval_samples_of(test.entry, test.device, options))
