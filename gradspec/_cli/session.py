"""A command's job, and the workers that do it."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from gradspec._backends import dynamo
from gradspec._backends.registry import device_named
from gradspec._cli.job import Job, call_in_worker, key_of, load_in_worker
from gradspec._cli.quick_exit import skip_native_teardown
from gradspec._report.results import Result, Status
from gradspec._report.stored_results import from_json
from gradspec._run.cases import PlannedCase
from gradspec._run.outcomes import Outcome, result_of
from gradspec._run.plan import Test
from gradspec._run.runner import environment_of, outcome_without_running
from gradspec._run.settings import Settings, load_settings, require_known_project_names
from gradspec._spec.entry import ModuleInfo
from gradspec._workers.fork_server import ForkServer
from gradspec._workers.gateway import RemoteWorker, expand_specs, open_gateway
from gradspec._workers.pool import Pool, Starter, Task
from gradspec._workers.post_mortem import Crashed
from gradspec._workers.worker import LocalWorker

# Starting a worker and its compilers takes about as long as this many eager cases, or a twentieth as many slow ones.
_CASES_WORTH_A_WORKER = 300
_COST_OF_A_SLOW_CASE = 20


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in attrs.fields_dict(Settings)}
    return attrs.evolve(load_settings(), **{name: value for name, value in given.items() if value not in (None, [])})


def is_slow(case: PlannedCase) -> bool:
    return case.test.check.slow or case.test.device != "cpu"


def _goes_first(case: PlannedCase) -> bool:
    """These need none of the compilers' modules, so the first worker can run them while those are imported."""
    return case.test.check.group == "values" and not is_slow(case)


def _workers_worth_starting(cases: Sequence[PlannedCase]) -> int:
    if any(device_named(name).has_one_owner() for name in {case.test.device for case in cases}):
        return 1
    cost = sum(_COST_OF_A_SLOW_CASE if is_slow(case) else 1 for case in cases)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, cost // _CASES_WORTH_A_WORKER))


class Session:
    """With `workers=0`, everything runs in this process."""

    def __init__(self, settings: Settings, server: ForkServer | None, gateways: Sequence[str] = ()) -> None:
        self.settings = settings
        self._server = server
        self._local: Starter = functools.partial(LocalWorker, server=server)
        self._gateways = [open_gateway(spec) for spec in expand_specs(gateways)]
        self._pool: Pool | None = None
        self._lost: dict[ModuleInfo, Outcome] = {}
        self.job = Job(settings)
        require_known_project_names()
        starters: list[Starter] = [functools.partial(RemoteWorker, gateway=each) for each in self._gateways]
        if starters or settings.workers != 0:
            self._pool = Pool(starters or [self._local], Task(load_in_worker, (settings,)), settings.timeout)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()
        for gateway in self._gateways:
            gateway.exit()

    def _task(self, case: PlannedCase | None, function: Callable[..., Any], *args: Any) -> Task:
        if case is None:
            return Task(call_in_worker, (function, *args))
        environment = tuple(sorted((environment_of(case) or {}).items()))
        group = case.test.entry, case.test.device, _goes_first(case)
        return Task(call_in_worker, (function, *args), environment, group)

    def prepare_for(self, tests: Iterable[Test]) -> None:
        """Has the compilers imported, if these tests need them, while the first worker does other work."""
        if self._server is not None and self._pool is not None and any(test.check.slow for test in tests):
            self._pool.start_first()
            self._server.preload(dynamo.LOADED_LATE)

    def call(self, function: Callable[..., Any], *args: Any, like: PlannedCase | None = None) -> Any:
        """`function(job, *args)`, in a process that suits the case `like`. A crash is returned, not raised."""
        if self._pool is None:
            return function(self.job, *args)
        return self._pool.call(self._task(like, function, *args))

    def environment(self, devices: list[str]) -> dict[str, Any]:
        """That of the machine on which the cases run."""
        remote = self.call(Job.environment, devices) if self._gateways else None
        return remote if isinstance(remote, dict) else self.job.environment(devices)

    def lose(self, entry: ModuleInfo, crash: Crashed) -> None:
        """Makes every case of the entry an error, without another crash for each."""
        self._lost[entry] = Outcome(Status.ERROR, f"in the sample function, {crash}", crash.kind)

    def _grow_for(self, cases: Sequence[PlannedCase], pool: Pool) -> None:
        if not self._gateways:
            wanted = min(self.settings.workers or _workers_worth_starting(cases), len(cases))
            pool.grow([self._local] * (wanted - len(pool)))

    def result_from(self, case: PlannedCase, answer: dict[str, Any] | Crashed) -> Result:
        if isinstance(answer, Crashed):
            return result_of(case, self.job.options, Outcome.of_error(answer))
        return from_json(answer)

    def _results_of(self, cases: Sequence[PlannedCase]) -> Iterator[Result]:
        if self._pool is None:
            yield from (from_json(self.job.run(key_of(case.test), case.sample)) for case in cases)
            return
        tasks = {self._task(case, Job.run, key_of(case.test), case.sample): case for case in cases}
        for task, answer in self._pool.answers(list(tasks)):
            yield self.result_from(tasks[task], answer)

    def results(self, cases: Sequence[PlannedCase]) -> Iterator[Result]:
        """As they finish. The quick cases go first, so that a failure shows soon, and then the longest."""
        waiting = []
        for case in cases:
            if known := outcome_without_running(case, self.job.options) or self._lost.get(case.test.entry):
                yield result_of(case, self.job.options, known)
            else:
                waiting.append(case)
        if self._pool is not None:
            self._grow_for(waiting, self._pool)
        self.prepare_for(case.test for case in waiting)
        seconds = defaultdict(list)
        quick = [case for case in waiting if not is_slow(case)]
        for result in self._results_of(sorted(quick, key=_goes_first, reverse=True)):
            seconds[result.entry].append(result.seconds)
            yield result
        # An entry whose quick cases take long has a large module, which the compilers take long over too.
        size = {entry: statistics.median(each) for entry, each in seconds.items()}
        slow = filter(is_slow, waiting)
        yield from self._results_of(sorted(slow, key=lambda case: -size.get(case.test.entry.name, 0)))


def fork_server_for(arguments: argparse.Namespace, settings: Settings) -> ForkServer | None:
    """With a server no case runs in this process, which may then end without torch's teardown."""
    can_fork = sys.platform == "linux" and arguments.is_fresh_process
    if not can_fork or settings.workers == 0 or getattr(arguments, "gateways", None):
        return None
    server = ForkServer()
    skip_native_teardown()
    return server


def open_session(arguments: argparse.Namespace) -> Session:
    settings = settings_from(arguments)
    return Session(settings, fork_server_for(arguments, settings), getattr(arguments, "gateways", None) or ())
