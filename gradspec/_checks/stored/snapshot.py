"""`snapshot`: the module still does what it did in a git revision, or when `gradspec snapshot` stored its results."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import attrs
import torch
from torch import nn

from gradspec._checks.registry import STORED_GROUP, register_check
from gradspec._checks.shared.first_difference import (
    first_difference,
    locate_at,
    path_of_raising_layer,
    path_of_wrong_tensor,
    users_class_at,
)
from gradspec._checks.stored.capture import functions_that_run, layer_calls
from gradspec._checks.stored.changed_lines import likeliest_edit
from gradspec._checks.stored.checkpoints import explain_failed_load, load_weights
from gradspec._checks.stored.initial_weights import Distribution
from gradspec._checks.stored.interface import (
    Interface,
    breaking_changes,
    interface_of,
    new_options_in,
    without_new_options,
)
from gradspec._checks.stored.old_worker import NoCodeInRevision, OldRun, run_old_code
from gradspec._checks.stored.replay import WITHOUT_GRADIENTS, Replay
from gradspec._checks.stored.revisions import ACCEPT_TRAILER, Revision, revision_in
from gradspec._checks.stored.snapshot_files import Details, Snapshot, read_manifest, read_snapshot, snapshot_name
from gradspec._core.errors import (
    CheckFailed,
    Inconclusive,
    NotApplicable,
    NoVerdict,
    UsageError,
    failure_from,
    listed,
    within,
)
from gradspec._core.faults import Kind
from gradspec._core.source_files import source_file
from gradspec._engine import Trial
from gradspec._engine.observation import BUFFER, GRADIENT
from gradspec._engine.variants.variant import MOVED_WEIGHTS, NO_GRAD

#: The messages of cases that were not compared for these reasons start with these words.
NEW = "new since"
ACCEPTED = "accepted in a commit message"
#: What messages call a snapshot from a folder.
_STORED = "the snapshot"
# With these, code rejects a choice or a keyword that it does not know.
_REJECTIONS = ("ValueError", "AssertionError", "NotImplementedError", "KeyError", "unexpected keyword argument")


class _Comparison:
    """Compares today's module with a snapshot, and traces a difference to a layer.

    `complete_details` returns the snapshot's details with the trace of the layers and the initial distributions.
    """

    def __init__(self, trial: Trial, snapshot: Snapshot, source: str, complete_details: Callable[[], Details | None]):
        self._trial = trial
        self._snapshot = snapshot
        self._source = source
        self._complete_details = complete_details
        #: Today's module, once it has been built.
        self.module: nn.Module | None = None
        #: Whether the difference lies in what the constructor does, and not in a step.
        self.is_in_constructor = True

    def _build(self) -> nn.Module:
        try:
            return self._trial.probing.build()
        except UsageError as error:
            if self._snapshot.details is None or error.__cause__ is None:
                raise
            # The same sample worked before, so the entry is not to blame.
            raise failure_from(error.__cause__, "the constructor raised") from error.__cause__

    def _require_checkpoint_loads(self, module: nn.Module) -> None:
        try:
            load_weights(module, self._snapshot)
        except CheckFailed as failure:
            explained = explain_failed_load(failure, module, self._snapshot)
            if self._snapshot.details is None and explained is not failure:
                # Rules that were drafted for a snapshot of an early release match this first line.
                failure.details.append(explained.summary)
                raise
            raise explained from explained.__cause__

    def _old_distributions(self) -> dict[str, Distribution]:
        details = self._complete_details()
        return details.initial_distributions if details else {}

    def _path_of_first_difference(self, replay: Replay, failure: CheckFailed) -> str | None:
        if failure.kind is Kind.EXCEPTION:
            return path_of_raising_layer(replay.module, failure.__cause__)
        details = self._complete_details()
        if details is None or failure.tensor.startswith(BUFFER):
            return None
        trial, old_calls = replay.trial.probing, details.layers
        if WITHOUT_GRADIENTS in failure.circumstances:
            trial, old_calls = trial.varied(NO_GRAD), details.inference_layers
        # If the random numbers cannot be replayed, the same seed at least gives the same ones up to the difference.
        calls = layer_calls(trial) or layer_calls(replay.drawing_anew.probing)
        found = first_difference(calls, old_calls, trial.dtype, in_backward=failure.tensor.startswith(GRADIENT))
        return found.layer.path if found else None

    def run(self) -> None:
        self.module = module = self._build()
        replay = None
        try:
            self._require_checkpoint_loads(module)
            replay = Replay(self._trial, self._snapshot, self._source, is_same_torch=self._source != _STORED)
            replay.compare_trainable()
            replay.compare_initial_weights(self._old_distributions)
            self.is_in_constructor = False
            replay.compare_results()
        except CheckFailed as failure:
            path = None
            if replay is not None and not self.is_in_constructor:
                path = self._path_of_first_difference(replay, failure)
            locate_at(failure, module, path or path_of_wrong_tensor(module, failure) or "")
            raise


def _interface_failure(changes: list[str]) -> CheckFailed:
    return CheckFailed(changes[0], *changes[1:], kind=Kind.BROKEN_CONTRACT)


def _compare_with_interface(comparison: _Comparison, changes: list[str]) -> None:
    """Run the comparison. A changed default is the likely cause of its failure, or else a failure of its own."""
    try:
        comparison.run()
    except CheckFailed as failure:
        failure.details += changes
        raise
    except Inconclusive:
        if not changes:
            raise
    if changes:
        comparison.is_in_constructor = True
        raise _interface_failure(changes)


def _changed_class(trial: Trial, module: nn.Module | None, failure: CheckFailed) -> type | None:
    """Return the user's class in which a failure lies."""
    if module is not None:
        return users_class_at(module, failure.place.submodule)
    maker = trial.entry.module_cls
    return maker if isinstance(maker, type) and source_file(maker) else None


def _todays_interface(trial: Trial) -> Interface:
    module = None
    if not isinstance(trial.entry.module_cls, type):  # Only the result of a factory shows its forward.
        with contextlib.suppress(CheckFailed, UsageError):
            module = trial.probing.module
    return interface_of(trial.entry.module_cls, trial.sample, module)


def _check_against_folder(trial: Trial, folder: str) -> None:
    case = trial.case
    snapshot = read_snapshot(folder, snapshot_name(case.entry.name, case.sample_name, case.dtype, case.training))
    details = snapshot.details
    sample = case.samples(seed=snapshot.run_seed)[case.sample_name]
    case = attrs.evolve(case, sample=sample, seed=snapshot.seed, sample_seed=details.weights_seed if details else None)
    trial = Trial.of(case, evidence=trial.evidence)
    comparison = _Comparison(trial, snapshot, _STORED, lambda: details)
    changes = breaking_changes(details.interface, _todays_interface(trial)) if details else []
    try:
        _compare_with_interface(comparison, changes)
    except CheckFailed as failure:
        if cls := _changed_class(trial, comparison.module, failure):
            failure.cause = f"{cls.__module__}.{cls.__qualname__} differs from its snapshot"
        failure.details.append("if the change is intended, take new snapshots with `gradspec snapshot --replace`")
        raise


class _RevisionCheck:
    """Compares one case with the code of a git revision."""

    def __init__(self, trial: Trial, revision: Revision) -> None:
        self._trial = trial
        self._revision = revision
        self._interface = _todays_interface(trial)
        self._comparison: _Comparison | None = None

    def _complete_details(self) -> Details | None:
        snapshot = run_old_code(self._trial, self._revision, self._interface, is_complete=True).snapshot
        return snapshot.details if snapshot else None

    def _skip_if_accepted(self, *names: str) -> None:
        for name in names:
            if name in self._revision.accepted:
                raise NotApplicable(f"{ACCEPTED}: {name}")

    def _skip_if_option_is_new(self, old: OldRun) -> None:
        """End the case if its sample sets a new option.

        The sample may set old options too, which no other sample does. So it is first compared without the new ones.
        """
        case = self._trial.case
        options = new_options_in(case.sample, old.interface, self._interface)
        if not options:
            return
        names = listed(map(repr, options))
        rest = without_new_options(case.sample, old.interface, self._interface)
        if not new_options_in(rest, old.interface, self._interface):
            self._trial = Trial.of(attrs.evolve(case, sample=rest))
            with contextlib.suppress(NoVerdict), within(f"without the new option {names}"):
                self._compare()
        raise NotApplicable(f"{NEW} {self._revision.name}: the option {names} of {case.entry.name}")

    def _raises_today(self) -> bool:
        trial = self._trial.probing.varied(MOVED_WEIGHTS)
        try:
            if trial.sample.forward_input is None:
                trial.build()
            else:
                trial.step()
        except (CheckFailed, UsageError):
            return True
        return False

    def _judge_without_snapshot(self, old: OldRun) -> None:
        """End a case for which the old code gave no results."""
        name = self._revision.name
        if old.lacks:
            raise NotApplicable(f"{NEW} {name}: {old.lacks}")
        if isinstance(old.stop, NoCodeInRevision):
            raise Inconclusive(str(old.stop))
        if old.stop is not None and not old.raised:
            raise old.stop
        if self._raises_today():
            raise NotApplicable(f"the sample raises both now and with {name}, where {old.raised}")
        if old.stop is not None:  # Only the old code imports something that is not there.
            raise old.stop
        if changes := breaking_changes(old.interface, self._interface, compares_names="TypeError" in old.raised):
            raise _interface_failure(changes)
        self._skip_if_option_is_new(old)
        if any(rejection in old.raised for rejection in _REJECTIONS):
            case = self._trial.case
            raise NotApplicable(f"{NEW} {name}: {case.entry.name}[{case.sample_name}]\nwith {name}, {old.raised}")
        raise Inconclusive(f"the sample works now, but there is nothing to compare with: with {name}, {old.raised}")

    def _compare(self) -> None:
        old = run_old_code(self._trial, self._revision, self._interface)
        if old.snapshot is None:
            return self._judge_without_snapshot(old)
        for waiver in old.waivers:
            self._trial.waive(waiver.rule, waiver.reason, leaves_unchecked=waiver.leaves_unchecked)
        details = functools.cache(self._complete_details)
        self._comparison = _Comparison(self._trial, old.snapshot, self._revision.name, details)
        changes = breaking_changes(old.interface, self._interface)
        try:
            _compare_with_interface(self._comparison, changes)
        except CheckFailed:
            if not changes:  # Old code that takes any keyword ignores a new option without raising.
                self._skip_if_option_is_new(old)
            raise

    def _trace_to_edit(self, failure: CheckFailed) -> Iterator[str]:
        """Give a failure the line of the edit and its cause. Yield the names under which it can be accepted."""
        module = self._comparison.module if self._comparison else None
        is_in_constructor = self._comparison is None or self._comparison.is_in_constructor
        cls = _changed_class(self._trial, module, failure)
        functions = functions_that_run(self._trial)
        edit = likeliest_edit(self._revision, functions, module, cls or object, is_in_constructor)
        if edit is not None:
            name, file = edit.owner or edit.function, edit.file
            if not failure.place.source:  # An exception has a line of its own.
                failure.locate(source=f"{edit.file}:{edit.line}")
        elif cls is not None:
            name, file = cls.__name__, source_file(cls) or ""
        else:
            return
        path = os.path.relpath(file, self._revision.checkout)
        failure.cause = f"{name} in {path} has changed since {self._revision.name}"
        yield name
        if cls is not None:
            yield cls.__name__

    def run(self) -> None:
        self._skip_if_accepted(self._trial.entry.name)
        try:
            self._compare()
        except CheckFailed as failure:
            names = [*self._trace_to_edit(failure), self._trial.entry.name]
            self._skip_if_accepted(*names)
            advice = f"add the line `{ACCEPT_TRAILER}: {names[0]}` to a commit message"
            failure.details.append(f"if the change is intended, {advice}")
            raise


def samples_in_eval_mode(folder: str, entry: str, samples: Iterable[str], dtype: torch.dtype) -> list[str]:
    """Return those of the samples that are also compared in eval mode.

    With a revision that is all of them, since the modes may have differed there even if they agree today.
    """
    if revision_in(folder) is not None:
        return list(samples)
    try:
        stored = read_manifest(folder)["snapshots"]
    except UsageError:  # The cases of train mode report a folder that cannot be read.
        return []
    return [sample for sample in samples if snapshot_name(entry, sample, dtype, training=False) in stored]


@register_check("snapshot", group=STORED_GROUP)
def check_snapshot(trial: Trial) -> None:
    """The module still does what it did in a git revision, or when `gradspec snapshot` stored its results.

    It runs with `--against REV` or `--against DIR`. It loads the old weights as a checkpoint, and replays the old
    inputs and random numbers. Then it compares outputs, gradients and buffers, which parameters train, the
    distribution of the initial weights, and the defaults of the options. A failure names the first layer that differs.

    Catches: a refactoring that swaps GELU for its approximation.

    Message:

        output differs: worst at [4, 3], now 2.7504, the snapshot 2.7499 (allowed 5.8e-05; 8 of 20 elements)

    Fix: Undo the change. If it is intended, add the line `Gradspec-Accept: ClassName` to a commit message, or take new
    snapshots with `gradspec snapshot --replace`.
    """
    folder = trial.case.snapshots
    if folder is None:
        raise UsageError("it needs something to compare with: pass --against with a git revision or a folder")
    revision = revision_in(folder)
    if revision is None:
        _check_against_folder(trial, folder)
    else:
        _RevisionCheck(trial, revision).run()
