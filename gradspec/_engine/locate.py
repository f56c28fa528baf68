"""Finds the first submodule that fails a check on its own, given the inputs that it really receives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from gradspec._core.calls import FunctionInput
from gradspec._core.errors import CheckFailed, NoResult
from gradspec._core.faults import Kind
from gradspec._engine.case import Case
from gradspec._engine.proving import CheckFunction
from gradspec._engine.trial import Trial
from gradspec._engine.variants.variant import FORWARD_ONLY
from gradspec._modules.attributes import hook_tables
from gradspec._modules.instances import instance_entry, recording_calls_of
from gradspec._spec.declarations import CustomGradient

#: What the entry says about the whole, and holds for each submodule too.
_INHERITED_OPTIONS = (
    "gradcheck_nondet_tol",
    "deterministic_eval",
    "fullgraph",
    "differentiable",
    "supports_forward_ad",
    "backward",
    "allow_cpu_fallback",
    "lenient",
)
_INHERITED_FIELDS = (
    "device",
    "device_index",
    "training",
    "seed",
    "sample_seed",
    "tolerance",
    "forbid_fallback",
    "sets_default_device",
)
# How many submodules the search for one that raises may call. Each try is a single forward.
_MOST_FORWARD_TRIES = 300


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the children with their paths. A container that does nothing itself is replaced by its own children."""
    for name, child in module.named_children():
        is_plain_container = type(child).forward in (nn.Module.forward, nn.Sequential.forward)
        if is_plain_container and not any(hook_tables(child)):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def trial_of(trial: Trial, module: nn.Module, call: FunctionInput, path: str = "", **options: Any) -> Trial:
    """Returns the same case for the submodule at `path`, or for another module. `options` are those of its entry."""
    case = trial.case
    prefix = f"{case.prefix}{path}." if path else case.prefix
    declared = [
        CustomGradient(wrt=prefix + name, reason="declared for the whole")
        for name, _ in module.named_parameters()
        if any(custom.covers_variable(prefix + name, []) for custom in case.custom_gradients)
    ]
    inherited = {name: getattr(case.entry, name) for name in _INHERITED_OPTIONS}
    inherited |= {"supports_gradgrad": case.entry.claim("supports_gradgrad"), "custom_gradients": declared}
    entry = instance_entry(module, call, **inherited | options)
    fields = {name: getattr(case, name) for name in _INHERITED_FIELDS}
    return Trial.of(Case.of_instance(entry, prefix=prefix, is_internal_copy=True, **fields))


def parts_of(trial: Trial) -> Iterator[tuple[Trial, str]]:
    """Yields a trial for each call of a submodule, in order, with the user's line that made the call."""
    module = trial.probing.build()
    layers = dict(_layers(module))
    if not layers:
        return
    with recording_calls_of(layers) as calls, contextlib.suppress(CheckFailed):  # The calls up to then still count.
        trial.probing.observe(module, order=None)
    for path, call, line in calls:
        yield trial_of(trial, layers[path], call, path), line


def failure_of(trial: Trial, check: Callable[[Trial], object]) -> CheckFailed | None:
    """Runs the check, and returns its failure. A check that gives no verdict or breaks down has not failed."""
    try:
        check(trial)
    except CheckFailed as failure:
        return failure.with_traceback(None)
    except NoResult:
        raise
    except Exception:  # A submodule that cannot be checked alone is not the cause.
        return None
    return None


def fails(trial: Trial, check: Callable[[Trial], object]) -> bool:
    """Whether the check fails on this trial."""
    return failure_of(trial, check) is not None


class PartSearch:
    """Goes down from the whole to the innermost submodule that fails. It counts its tries, and never reads a clock."""

    def __init__(self, check: CheckFunction, most_tries: int) -> None:
        self._check = check
        self._most_tries = most_tries
        self._tries = 0
        #: Says where it stopped, if its tries ran out.
        self.unfinished: list[str] = []
        #: The innermost line of the user's that calls the submodule.
        self.calling_line = ""

    def first_failing_part(self, trial: Trial) -> Trial:
        """Returns the trial of the first submodule that fails, or the given one if there is none."""
        for part, line in parts_of(trial):
            self._tries += 1
            if self._tries > self._most_tries:
                stop = f"ended after {self._most_tries} tries, before {part.case.path!r}"
                self.unfinished.append(f"the search for the faulty submodule {stop}")
                break
            if fails(part, self._check):
                self.calling_line = line or self.calling_line
                return self.first_failing_part(part)
        return trial


class _PlainException(NamedTuple):
    """What an ordinary forward on the sample raises, and the submodule that does."""

    summary: str
    submodule: str
    culprit: str


def _call_forward(trial: Trial) -> None:
    trial.step(FORWARD_ONLY)


def _find_plain_exception(trial: Trial) -> _PlainException | None:
    """Calls the module as built and, if it raises, searches for the submodule that does."""
    failure = failure_of(trial, _call_forward)
    if failure is None:
        return None
    part = PartSearch(_call_forward, _MOST_FORWARD_TRIES).first_failing_part(trial)
    return _PlainException(failure.summary, part.case.path, part.entry.name)


def locate_plain_exception(trial: Trial, failure: CheckFailed) -> bool:
    """If the failure is just what an ordinary forward raises, adds the submodule to it and returns True.

    Every check of such a sample fails alike. One search with plain calls serves them all, where each would otherwise
    run itself, a compiler included, on every submodule before the one that raises.
    """
    if failure.kind is not Kind.EXCEPTION or not failure.summary.startswith("forward raised"):
        return False
    found = trial.once_per_sample("plain exception", _find_plain_exception)
    if found is None or found.summary != failure.summary:
        return False
    if found.submodule:
        failure.locate(submodule=found.submodule, culprit=found.culprit)
    return True
