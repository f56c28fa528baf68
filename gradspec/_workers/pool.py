"""Spreads tasks over workers, and replaces those that crash or wear out."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._workers.post_mortem import Crashed
from gradspec._workers.worker import Worker

Environment = tuple[tuple[str, str], ...]
#: Starts a worker with these variables.
Starter = Callable[[Mapping[str, str]], Worker]
DEFAULT_TIMEOUT = 600.0
# Helping with a special environment's tasks costs a new process, which this many of them pay for.
# The plain environment always gets help, since a few of its tasks may be most of a run.
_TASKS_WORTH_A_PROCESS = 40


@attrs.frozen(eq=False)
class Task:
    """`function(*args)`, in a process that started with the variables of `environment`."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    environment: Environment = ()
    #: Tasks of one group go faster in one process, whose caches they share.
    group: Hashable = None


@attrs.frozen
class Retiring:
    """A task's answer, from a process that should do no further work."""

    answer: Any


class _Slot:
    """A place for one worker at a time."""

    def __init__(self, starter: Starter, setup: Task, timeout: float) -> None:
        self._starter = starter
        self._setup = setup
        self._timeout = timeout
        self._worker: Worker | None = None
        self.environment: Environment | None = None
        self.is_stopped = False

    def prepare(self, environment: Environment) -> Worker:
        if self._worker is not None and environment == self.environment and not self._worker.is_outdated():
            return self._worker
        self.close()
        self.environment = environment
        try:
            self._worker = worker = self._starter(dict(environment))
            # Importing the user's code may rightly take longer than a case may.
            worker.call(self._setup.function, *self._setup.args, timeout=max(self._timeout, DEFAULT_TIMEOUT))
        except (Crashed, UsageError, OSError) as error:
            self.close()
            raise UsageError(f"the workers did not start: {error}") from None
        return worker

    def run(self, task: Task) -> Any:
        """The answer, or the exception Crashed."""
        try:
            answer = self.prepare(task.environment).call(task.function, *task.args, timeout=self._timeout)
        except Crashed as crash:
            self.close()
            return crash
        if isinstance(answer, Retiring):
            self.close()
            return answer.answer
        return answer

    def close(self) -> None:
        worker = self._worker
        self._worker = None
        if worker is not None:
            worker.close()


class _Queues:
    """Hands out tasks in order, and keeps each slot to one group, then to one environment, for as long as it can.

    The small environments are begun early, so that a run ends with tasks that all slots can share.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Environment, dict[Hashable, deque[Task]]] = {}
        self._served: set[Environment] = set()
        self._begun: set[tuple[Environment, Hashable]] = set()
        for task in tasks:
            self._waiting.setdefault(task.environment, {}).setdefault(task.group, deque()).append(task)

    def tasks_for(self, environment: Environment | None) -> Iterator[Task]:
        """For one slot, whose worker has this environment already."""
        task = self._first(environment)
        while task is not None:
            yield task
            task = self._after(task)

    def _first(self, environment: Environment | None) -> Task | None:
        with self._lock:
            left = self._left()
            unserved = [each for each in left if each not in self._served]
            choices = unserved or list(left)
            if environment in choices:
                return self._take(environment)
            return self._take(choices[0]) if choices else None

    def _after(self, task: Task) -> Task | None:
        with self._lock:
            if self._waiting[task.environment]:
                return self._take(task.environment, task.group)
            left = self._left()
            unserved = [each for each in left if each not in self._served]
            worth_helping = [each for each in left if each == () or left[each] >= _TASKS_WORTH_A_PROCESS]
            choices = unserved or worth_helping
            return self._take(max(choices, key=left.__getitem__)) if choices else None

    def _left(self) -> dict[Environment, int]:
        return {each: sum(map(len, groups.values())) for each, groups in self._waiting.items() if groups}

    def _take(self, environment: Environment, group: Hashable = None) -> Task:
        groups = self._waiting[environment]
        if group not in groups:
            untouched = (each for each in groups if (environment, each) not in self._begun)
            group = next(untouched, next(iter(groups)))
        self._served.add(environment)
        self._begun.add((environment, group))
        task = groups[group].popleft()
        if not groups[group]:
            del groups[group]
        return task


class Pool:
    """`setup` runs first in each new worker."""

    def __init__(self, starters: Iterable[Starter], setup: Task, timeout: float) -> None:
        self._setup = setup
        self._timeout = timeout
        self._slots: list[_Slot] = []
        self.grow(starters)

    def __len__(self) -> int:
        return len(self._slots)

    def grow(self, starters: Iterable[Starter]) -> None:
        self._slots += [_Slot(starter, self._setup, self._timeout) for starter in starters]

    def start_first(self) -> None:
        self._slots[0].prepare(())

    def call(self, task: Task) -> Any:
        """The answer, or the exception Crashed."""
        return self._slots[0].run(task)

    def answers(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Any]]:
        """Each task with its answer, as they finish."""
        queues = _Queues(tasks)
        finished: queue.SimpleQueue[tuple[Task | None, Any]] = queue.SimpleQueue()

        def work(slot: _Slot) -> None:
            try:
                for task in queues.tasks_for(slot.environment):
                    if slot.is_stopped:
                        break
                    finished.put((task, slot.run(task)))
                finished.put((None, None))
            except BaseException as error:
                finished.put((None, error))

        for slot in self._slots:
            threading.Thread(target=work, args=(slot,), daemon=True).start()
        working = len(self._slots)
        while working:
            task, answer = finished.get()
            if task is not None:
                yield task, answer
            elif answer is not None:
                raise answer
            else:
                working -= 1

    def close(self) -> None:
        for slot in self._slots:
            slot.is_stopped = True
            slot.close()
