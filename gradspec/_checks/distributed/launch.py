"""Runs a function of a trial on two ranks from the pool, and makes one outcome of theirs."""

from __future__ import annotations

import copy
import gc
import os
import tempfile
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from gradspec._backends import distributed
from gradspec._backends.registry import CPU, using_device
from gradspec._checks.distributed.rank import Abandoned, Rank, last_collectives, lay_pipes
from gradspec._core.errors import CheckFailed, NoResult, NotApplicable, NoVerdict, Unavailable, Unsupported, UsageError
from gradspec._core.faults import Kind
from gradspec._engine import Trial
from gradspec._engine.case import Case
from gradspec._engine.evidence import Evidence
from gradspec._engine.variants.variant import Variant
from gradspec._workers.calls import call_in_worker, slot_for
from gradspec._workers.post_mortem import Crashed

#: How many seconds a rank waits for the other, at least.
PATIENCE = 10.0
VARIABLES = [{"GRADSPEC_RANK": str(number)} for number in range(distributed.RANKS)]
_SECONDS_BETWEEN_KILLS = 0.1
# A step that FSDP breaks off keeps its group's sockets and threads, so the ranks are replaced now and then.
_MOST_OPEN_FILES = 100


class RaisedOnRank(Exception):
    """Holds the traceback, which does not get from one process to another."""


class _Answer(NamedTuple):
    """What a rank sends back: the function's result or its exception, and the evidence."""

    value: Any
    error: Exception | None
    cause: str
    #: What the message says of them.
    weights: dict[str, Any]
    evidence: Evidence
    is_worn: bool = False

    @property
    def is_hang(self) -> bool:
        return isinstance(self.error, CheckFailed) and self.error.kind is Kind.TIMEOUT


@attrs.frozen
class _Job:
    """The work that both ranks get."""

    function: Callable[[Trial, Rank], Any]
    case: Case
    variant: Variant
    folder: Path
    patience: float
    working_folder: Path = attrs.Factory(Path.cwd)

    def _value(self, trial: Trial, number: int) -> Any:
        """Runs the function on this rank. Returns None if the other rank has raised."""
        rank = Rank(number, trial.device.name, self.folder, self.patience)
        try:
            with using_device(trial.device, trial.case.device_index), warnings.catch_warnings(), rank.alone():
                warnings.simplefilter("ignore")
                return self.function(trial, rank)
        except Abandoned:
            return None
        except CheckFailed as failure:
            if distributed.is_refusal(failure):
                raise Unsupported(failure.summary) from None
            raise

    def _answer(self, number: int) -> _Answer:
        """Runs the function on this rank, and packs its outcome so that it can be pickled."""
        place = {"device": CPU} if self.case.device.name == CPU.name else {"device_index": number}
        trial = Trial.of(attrs.evolve(self.case, **place), self.variant)
        value = error = None
        try:
            value = self._value(trial, number)
        except (CheckFailed, NoVerdict, NoResult, UsageError) as raised:
            error = raised
        except Exception as raised:
            error = NoResult(f"on rank {number}, the check ended with {raised!r}")
            error.__cause__ = raised
        cause = "".join(traceback.format_exception(error.__cause__)) if error and error.__cause__ else ""
        weights = {name: getattr(trial.weights, name) for name in ("moves", "remarks")}
        # A copy has no traceback, whose frames hold the module and its group.
        return _Answer(value, copy.copy(error), cause, weights, trial.evidence)

    def run(self, number: int) -> _Answer:
        """The entry point in a rank's process."""
        os.chdir(self.working_folder)
        torch.set_num_threads(1)
        gc.freeze()  # So that a collection looks at this job's objects alone.
        answer = self._answer(number)
        distributed.release_groups()
        return answer._replace(is_worn=len(os.listdir("/dev/fd")) > _MOST_OPEN_FILES)


def _kill(calls: list[Future[_Answer]]) -> None:
    """Ends both ranks. It tries until their calls have returned, since a rank may only be starting."""
    while True:
        for variables in VARIABLES:
            slot_for(variables).close()
        if not wait(calls, _SECONDS_BETWEEN_KILLS).not_done:
            return


def _answers(job: _Job) -> list[_Answer]:
    """Runs the job, and returns the answers of both ranks, or of the first that gave up waiting."""
    with ThreadPoolExecutor(distributed.RANKS) as threads:
        calls = [
            threads.submit(call_in_worker, job.run, number, variables=variables)
            for number, variables in enumerate(VARIABLES)
        ]
        try:
            for call in as_completed(calls):
                if call.result().is_hang:
                    _kill(calls)
                    return [call.result()]
        except BaseException as error:
            _kill(calls)
            if isinstance(error, Crashed):
                lines = [f"on rank {calls.index(call)}: {error}", *last_collectives(job.folder)]
                raise NoResult("\n".join(lines), error.kind) from None
            if isinstance(error, UsageError):
                raise Unavailable(f"the entry does not get to the ranks' processes: {error}") from None
            raise
    if any(call.result().is_worn for call in calls):
        _kill(calls)
    return [call.result() for call in calls]


def on_ranks(trial: Trial, function: Callable[[Trial, Rank], Any]) -> Any:
    """Runs `function(trial, rank)` on both ranks, and returns rank 0's result.

    Each rank starts in a process group of its own.
    """
    if trial.device is not CPU and trial.device.count() < distributed.RANKS:
        raise NotApplicable(f"there is only one {trial.device.name} device")
    if distributed.backend_for(trial.device.name) is None:
        raise Unavailable(f"torch.distributed has no backend for {trial.device.name} here")
    with tempfile.TemporaryDirectory() as name:
        lay_pipes(folder := Path(name))
        answers = _answers(_Job(function, trial.case, trial.variant, folder, PATIENCE))
        whereabouts = last_collectives(folder)
    for field, value in answers[0].weights.items():
        setattr(trial.weights, field, value)
    for answer in answers:
        if isinstance(answer.error, CheckFailed):
            answer.error.details += whereabouts
        if answer.error is not None:
            raise answer.error from (RaisedOnRank(answer.cause) if answer.cause else None)
    for evidence in (answer.evidence for answer in answers):
        trial.evidence.record(evidence.is_informative, evidence.allowance_used)
        for note in evidence.notes:
            trial.note(note)
        for waiver in evidence.waivers:
            trial.evidence.waive(waiver)
        for warning in evidence.warnings:
            trial.warn(warning)
    return answers[0].value
