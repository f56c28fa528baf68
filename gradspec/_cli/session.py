"""A command's job, and the workers that do it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from gradspec._authoring.protection import protected_files
from gradspec._authoring.sandbox import protected_setup
from gradspec._backends import dynamo
from gradspec._backends.registry import device_named
from gradspec._checks.stored.old_worker import end_worker
from gradspec._cli.changes import footprints
from gradspec._cli.changes.last_run import LastRun
from gradspec._cli.job import Job, call_on_job, key_of, load_in_worker
from gradspec._core.errors import UsageError
from gradspec._core.rng import freeze_rng_state, seed_globals
from gradspec._report.results import Result, Status
from gradspec._report.stored_results import from_json
from gradspec._run.cases import PlannedCase
from gradspec._run.outcomes import Outcome, result_of
from gradspec._run.plan import Test
from gradspec._run.runner import environment_of, outcome_without_running
from gradspec._run.settings import Settings, load_settings, require_known_project_names
from gradspec._spec.entry import ModuleInfo
from gradspec._workers.fork_server import ForkServer
from gradspec._workers.gateway import RemoteWorker, open_gateways
from gradspec._workers.limits import usable_cores
from gradspec._workers.pool import DEFAULT_TIMEOUT, Pool, Slot, Task
from gradspec._workers.post_mortem import Crashed

# Starting a worker and its compilers takes about as long as this many eager cases, or a twentieth as many slow ones.
_CASES_WORTH_A_WORKER = 300
_COST_OF_A_SLOW_CASE = 20


def settings_from(arguments: argparse.Namespace) -> Settings:
    """Return the project's settings, overridden by those on the command line."""
    given = {name: getattr(arguments, name, None) for name in attrs.fields_dict(Settings)}
    return attrs.evolve(load_settings(), **{name: value for name, value in given.items() if value not in (None, [])})


def is_slow(case: PlannedCase) -> bool:
    """Return whether a case needs a compiler, or another device than the CPU."""
    return case.test.check.slow or case.test.device != "cpu"


def preload_compilers() -> None:
    with contextlib.suppress(Exception):  # A case that needs them will say why it fails.
        dynamo.preload()


def _workers_worth_starting(cases: Sequence[PlannedCase]) -> int:
    if any(device_named(name).has_one_owner() for name in {case.test.device for case in cases}):
        return 1
    cost = sum(_COST_OF_A_SLOW_CASE if is_slow(case) else 1 for case in cases)
    return max(1, min(usable_cores(), cost // _CASES_WORTH_A_WORKER))


def _depends_on_code_alone(result: dict[str, Any]) -> bool:
    """Return whether `--changed` may reuse a result.

    An error, such as a lack of memory, may have other causes. A missing module is fixed by a new file, not an edit.
    """
    return result["status"] != Status.ERROR and "ModuleNotFoundError" not in result["message"]


class _Question(NamedTuple):
    """A call `function(job, *args)` that concerns one entry, and whose answer `--changed` may reuse."""

    entry: ModuleInfo
    function: Callable[..., Any]
    args: tuple[Any, ...]

    @classmethod
    def for_result(cls, case: PlannedCase) -> _Question:
        return cls(case.test.entry, Job.run, (key_of(case.test), case.sample))

    def __str__(self) -> str:
        return f"{self.function.__name__}{self.args!r}"


class Session:
    """Loads a command's entries, and runs their cases in workers. With `workers=0`, everything runs in this process.

    With `protects_files`, the user's code cannot change any file. With `offline`, workers cannot download anything.
    """

    def __init__(
        self, settings: Settings, gateways: Sequence[str] = (), protects_files: bool = False, offline: bool = False
    ) -> None:
        if settings.changed and gateways:
            raise UsageError("--changed cannot see the files of another machine; leave out --changed or --tx")
        self.settings = settings = attrs.evolve(settings, baseline=settings.find_baseline())
        #: How many results were taken from the last run.
        self.reused_count = 0
        self._protects_files = protects_files
        self._cleanup = contextlib.ExitStack()
        self._gateways = [gateway for spec in gateways for gateway in open_gateways(spec)]
        self._lost: dict[ModuleInfo, Outcome] = {}
        self._waiting: dict[Task, PlannedCase] = {}
        self._last_run: LastRun | None = None
        self.job = self._load_job()
        require_known_project_names()
        # Importing the user's code may take longer than a case is allowed.
        self._setup = Task(load_in_worker, (settings,), timeout=max(settings.timeout, DEFAULT_TIMEOUT))
        if protects_files and not self._gateways:
            scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._setup = protected_setup(self._setup, scratch, offline=offline)
        remote_starts = [functools.partial(RemoteWorker, gateway=gateway) for gateway in self._gateways]
        self._pool = Pool([Slot(start, self._setup) for start in remote_starts])
        #: The slot that joins the pool next. Until then it probes modules, so that a crash spares the first worker.
        self._spare = Slot(setup=self._setup)
        self._grow_to(1)

    def _load_job(self) -> Job:
        if not self.settings.changed:
            with self._protection():
                return Job(self.settings)
        start_ns = time.time_ns()
        with self._protection(), freeze_rng_state(), footprints.recording() as loading:
            # An entry that draws values on import, as with a layer among its arguments, must not look edited each time.
            seed_globals(self.settings.seed % 2**32)
            job = Job(self.settings)
        self._last_run = LastRun(job.entries, job.options, self.settings.timeout, loading, start_ns)
        return job

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()
        self._spare.close()
        for gateway in self._gateways:
            gateway.exit()
        end_worker(self.settings.baseline)
        self._cleanup.close()

    def _protection(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which this process runs the user's code."""
        return protected_files() if self._protects_files else contextlib.nullcontext()

    def _grow_to(self, count: int) -> None:
        """Add local slots to the pool. A slot starts its worker only when it gets a task."""
        while not self._gateways and self.settings.workers != 0 and len(self._pool.slots) < count:
            self._pool.slots.append(self._spare)
            self._spare = Slot(setup=self._setup)

    def _grow_for(self, cases: Sequence[PlannedCase]) -> None:
        self._grow_to(self.settings.workers or _workers_worth_starting(cases))

    def _task(self, case: PlannedCase | None, function: Callable[..., Any], *args: Any) -> Task:
        """Return the task `function(job, *args)`, with the environment variables that the case needs."""
        variables: dict[str, str] = {}
        group: Hashable = None
        if case is not None:
            variables = dict(environment_of(case) or {})
            group = frozenset(variables.items()) or (case.test.entry, case.test.device)
        return Task(call_on_job, (function, *args), variables, self.settings.timeout, group)

    def import_compilers(self) -> None:
        """Import the compilers once, for all workers that start from now on."""
        if ForkServer.running and not self._gateways and self._pool.slots:
            ForkServer.running.call(preload_compilers)

    def start_two_workers(self) -> None:
        """Have the first worker and the spare one load the user's code at the same time, not one after the other."""
        if self._gateways or len(self._pool.slots) != 1 or usable_cores() < 2:
            return
        pool = Pool([*self._pool.slots, self._spare])
        # A worker that does not start is reported by the first real task, so the answers are of no interest.
        list(pool.answers([Task(os.getpid) for _ in pool.slots]))

    def call(self, function: Callable[..., Any], *args: Any, like: PlannedCase | None = None) -> Any:
        """Return `function(job, *args)` from a process that suits the case `like`. A crash is returned, not raised."""
        if not self._pool.slots:
            with self._protection():
                return function(self.job, *args)
        return self._pool.slots[0].run(self._task(like, function, *args))

    def _call_aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Like `call`, but in the spare slot. If no worker starts again after a crash, the first is still there."""
        try:
            if self._gateways or not self._pool.slots or len(self.job.entries) == 1:
                return self.call(function, *args)
            return self._spare.run(self._task(None, function, *args))
        except UsageError as error:
            return Crashed(str(error))

    # What `--changed` remembers

    def is_unchanged(self, entry: ModuleInfo) -> bool:
        """Return whether the last run has answers about the entry that no edit has affected."""
        return self._last_run is not None and self._last_run.knows(entry.name)

    def _earlier_answer(self, question: _Question) -> Any:
        return self._last_run.answer(question.entry.name, str(question)) if self._last_run else None

    def _work_for(self, question: _Question) -> tuple[Any, ...]:
        """Return the function and the arguments to call. Only `--changed` pays for measuring what they run."""
        measuring = () if self._last_run is None else (footprints.call_with_footprint,)
        return *measuring, question.function, *question.args

    def _answer_in(self, reply: Any, question: _Question) -> Any:
        """Return the answer in the reply to `_work_for`, and remember it."""
        if self._last_run is None or isinstance(reply, Crashed):
            return reply
        answer, footprint = reply
        is_lasting = question.function is not Job.run or _depends_on_code_alone(answer)
        self._last_run.remember(question.entry.name, str(question), answer if is_lasting else None, footprint)
        return answer

    def ask(self, entry: ModuleInfo, function: Callable[..., Any], *args: Any, may_crash: bool = False) -> Any:
        """Like `call`, for a question about one entry. `--changed` reuses the answer, so JSON must be able to hold it.

        With `may_crash`, the call goes to a worker that no case depends on.
        """
        question = _Question(entry, function, args)
        if (earlier := self._earlier_answer(question)) is not None:
            return earlier
        call = self._call_aside if may_crash else self.call
        return self._answer_in(call(*self._work_for(question)), question)

    def ask_in_parallel(
        self, function: Callable[..., Any], args_by_test: dict[Test, tuple[Any, ...]], cases: Sequence[PlannedCase]
    ) -> dict[Test, Any]:
        """Like `ask` for several tests at once, on the workers that will run the cases.

        It answers nothing if there is only one worker, and leaves out what `--changed` already knows.
        """
        self._grow_for([case for case in cases if not self.is_unchanged(case.test.entry)])
        if len(self._pool.slots) < 2:
            return {}
        asked = {}
        for test, args in args_by_test.items():
            question = _Question(test.entry, function, args)
            if self._earlier_answer(question) is None:
                asked[self._task(None, *self._work_for(question))] = test, question
        answers = {}
        for task, reply in self._pool.answers(list(asked)):
            test, question = asked[task]
            answers[test] = self._answer_in(reply, question)
        return answers

    def save_for_next_run(self) -> None:
        if self._last_run is not None:
            self._last_run.save()

    # Results

    def environment(self, devices: list[str]) -> dict[str, Any]:
        """Return the report's environment, from the machine on which the cases run."""
        remote = self.call(Job.environment, devices) if self._gateways else None
        return remote if isinstance(remote, dict) else self.job.environment(devices)

    def lose(self, entry: ModuleInfo, crash: Crashed) -> None:
        """Make every case of the entry an error, without another crash for each."""
        self._lost[entry] = Outcome(Status.ERROR, f"in the sample function, {crash}", crash.kind)

    def is_lost(self, entry: ModuleInfo) -> bool:
        return entry in self._lost

    def result_from(self, case: PlannedCase, answer: dict[str, Any] | Crashed) -> Result:
        """Return the result that a worker's answer, or its crash, amounts to."""
        if isinstance(answer, Crashed):
            return result_of(case, self.job.options, Outcome.of_error(answer))
        return from_json(answer)

    def running(self) -> list[str]:
        """Return the ids of the cases that the workers are running now."""
        return [self._waiting[task].id for slot in self._pool.slots if (task := slot.running) in self._waiting]

    def results(self, cases: Sequence[PlannedCase]) -> Iterator[Result]:
        """Run the cases, and yield their results as they finish."""
        waiting = self._waiting = {}
        for case in cases:
            question = _Question.for_result(case)
            if known := outcome_without_running(case, self.job.options) or self._lost.get(case.test.entry):
                yield result_of(case, self.job.options, known)
            elif (earlier := self._earlier_answer(question)) is not None:
                self.reused_count += 1
                yield from_json(earlier)
            elif not self._pool.slots:
                yield from_json(self._answer_in(self.call(*self._work_for(question)), question))
            else:
                waiting[self._task(case, *self._work_for(question))] = case
        self._grow_for(list(waiting.values()))
        self._spare.close()
        # Those that need a process of their own go first, so that the run ends with work that all workers can share.
        for task, reply in self._pool.answers(sorted(waiting, key=lambda task: not task.variables)):
            case = waiting[task]
            yield self.result_from(case, self._answer_in(reply, _Question.for_result(case)))


def open_session(arguments: argparse.Namespace, protects_files: bool = False) -> Session:
    return Session(settings_from(arguments), getattr(arguments, "gateways", None) or (), protects_files)
