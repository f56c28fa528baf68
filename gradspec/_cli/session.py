"""A command's job, and the workers that do it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from gradspec._authoring.protection import protected_files
from gradspec._authoring.sandbox import protected_setup
from gradspec._backends import dynamo
from gradspec._backends.registry import device_named
from gradspec._checks.stored.old_worker import end_worker
from gradspec._cli.job import Job, call_on_job, key_of, load_in_worker
from gradspec._core.errors import UsageError
from gradspec._report.results import Result, Status
from gradspec._report.stored_results import from_json
from gradspec._run.cases import PlannedCase
from gradspec._run.outcomes import Outcome, result_of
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
    given = {name: getattr(arguments, name, None) for name in attrs.fields_dict(Settings)}
    return attrs.evolve(load_settings(), **{name: value for name, value in given.items() if value not in (None, [])})


def is_slow(case: PlannedCase) -> bool:
    return case.test.check.slow or case.test.device != "cpu"


def preload_compilers() -> None:
    with contextlib.suppress(Exception):  # A case that needs them will say why it fails.
        dynamo.preload()


def _workers_worth_starting(cases: Sequence[PlannedCase]) -> int:
    if any(device_named(name).has_one_owner() for name in {case.test.device for case in cases}):
        return 1
    cost = sum(_COST_OF_A_SLOW_CASE if is_slow(case) else 1 for case in cases)
    return max(1, min(usable_cores(), cost // _CASES_WORTH_A_WORKER))


class Session:
    """Loads a command's entries, and runs their cases in workers. With `workers=0`, everything runs in this process.

    With `protects_files`, the user's code cannot change any file. With `offline`, workers cannot download anything.
    """

    def __init__(
        self, settings: Settings, gateways: Sequence[str] = (), protects_files: bool = False, offline: bool = False
    ) -> None:
        self.settings = settings = attrs.evolve(settings, baseline=settings.find_baseline())
        self._protects_files = protects_files
        self._cleanup = contextlib.ExitStack()
        self._gateways = [gateway for spec in gateways for gateway in open_gateways(spec)]
        self._lost: dict[ModuleInfo, Outcome] = {}
        self._waiting: dict[Task, PlannedCase] = {}
        with self._protection():
            self.job = Job(settings)
        require_known_project_names()
        # Importing the user's code may rightly take longer than a case may.
        self._setup = Task(load_in_worker, (settings,), timeout=max(settings.timeout, DEFAULT_TIMEOUT))
        if protects_files and not self._gateways:
            scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._setup = protected_setup(self._setup, scratch, offline=offline)
        self._pool = Pool([Slot(functools.partial(RemoteWorker, gateway=each), self._setup) for each in self._gateways])
        self._spare = Slot(setup=self._setup)
        self._grow_to(1)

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
        while not self._gateways and self.settings.workers != 0 and len(self._pool.slots) < count:
            self._pool.slots.append(self._spare)
            self._spare = Slot(setup=self._setup)

    def _task(self, case: PlannedCase | None, function: Callable[..., Any], *args: Any) -> Task:
        variables = dict((case and environment_of(case)) or {})
        group = frozenset(variables.items()) or (case and (case.test.entry, case.test.device))
        return Task(call_on_job, (function, *args), variables, self.settings.timeout, group)

    def import_compilers(self) -> None:
        """Once, for all workers that start from now on."""
        if ForkServer.running and not self._gateways and self._pool.slots:
            ForkServer.running.call(preload_compilers)

    def call(self, function: Callable[..., Any], *args: Any, like: PlannedCase | None = None) -> Any:
        """`function(job, *args)`, in a process that suits the case `like`. A crash is returned, not raised."""
        if not self._pool.slots:
            with self._protection():
                return function(self.job, *args)
        return self._pool.slots[0].run(self._task(like, function, *args))

    def call_aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """For what runs a module before any case. If no worker starts after its crash, the first is still there."""
        try:
            if self._gateways or not self._pool.slots or len(self.job.entries) == 1:
                return self.call(function, *args)
            return self._spare.run(self._task(None, function, *args))
        except UsageError as error:
            return Crashed(str(error))

    def environment(self, devices: list[str]) -> dict[str, Any]:
        """That of the machine on which the cases run."""
        remote = self.call(Job.environment, devices) if self._gateways else None
        return remote if isinstance(remote, dict) else self.job.environment(devices)

    def lose(self, entry: ModuleInfo, crash: Crashed) -> None:
        """Makes every case of the entry an error, without another crash for each."""
        self._lost[entry] = Outcome(Status.ERROR, f"in the sample function, {crash}", crash.kind)

    def is_lost(self, entry: ModuleInfo) -> bool:
        return entry in self._lost

    def result_from(self, case: PlannedCase, answer: dict[str, Any] | Crashed) -> Result:
        if isinstance(answer, Crashed):
            return result_of(case, self.job.options, Outcome.of_error(answer))
        return from_json(answer)

    def running(self) -> list[str]:
        """The ids of the cases that the workers are at."""
        return [self._waiting[task].id for slot in self._pool.slots if (task := slot.running) in self._waiting]

    def results(self, cases: Sequence[PlannedCase]) -> Iterator[Result]:
        """As they finish."""
        waiting = self._waiting = {}
        for case in cases:
            if known := outcome_without_running(case, self.job.options) or self._lost.get(case.test.entry):
                yield result_of(case, self.job.options, known)
            elif not self._pool.slots:
                yield from_json(self.call(Job.run, key_of(case.test), case.sample))
            else:
                waiting[self._task(case, Job.run, key_of(case.test), case.sample)] = case
        self._grow_to(self.settings.workers or _workers_worth_starting(list(waiting.values())))
        self._spare.close()
        # Those that need a process of their own go first, so that the run ends with work that all workers can share.
        for task, answer in self._pool.answers(sorted(waiting, key=lambda task: not task.variables)):
            yield self.result_from(waiting[task], answer)


def open_session(arguments: argparse.Namespace, protects_files: bool = False) -> Session:
    return Session(settings_from(arguments), getattr(arguments, "gateways", None) or (), protects_files)
