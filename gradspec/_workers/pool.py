"""Spreads tasks over workers, and replaces those that crash or wear out."""

from __future__ import annotations

import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from gradspec._core.errors import UsageError
from gradspec._workers.gateway import RemoteWorker
from gradspec._workers.post_mortem import Crashed
from gradspec._workers.worker import LocalWorker

Worker = LocalWorker | RemoteWorker
DEFAULT_TIMEOUT = 600.0
#: A task with only this variable can run in an ordinary worker, but leaves it unfit for ordinary tasks. Such tasks
#: come last, so that no worker has to be replaced, and load the user's code again, for their sake.
ALTERS_WORKER = "GRADSPEC_ALTERS_WORKER"


@attrs.frozen(eq=False)
class Task:
    """`function(*args)`, in a process that started with these environment variables."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    variables: Mapping[str, str] = attrs.Factory(dict)
    timeout: float = DEFAULT_TIMEOUT
    #: Tasks of one group go faster in one process, whose caches they share.
    group: Hashable = None

    @property
    def alters_worker(self) -> bool:
        return set(self.variables) == {ALTERS_WORKER}


@attrs.frozen
class Retiring:
    """A task's answer, from a process that should do no further work."""

    answer: Any


def _answer_from(worker: Worker, task: Task) -> Any:
    """Run the task in the worker. Return its answer, or raise its exception."""
    has_returned, value = pickle.loads(worker.exchange(pickle.dumps((task.function, task.args)), task.timeout))
    if not has_returned:
        raise value
    return value


@attrs.define(eq=False)
class Slot:
    """A place for one worker at a time. `setup` runs first in each new one."""

    start: Callable[[Mapping[str, str]], Worker] = LocalWorker
    setup: Task | None = None
    running: Task | None = None
    _worker: Worker | None = None
    _variables: Mapping[str, str] | None = None

    def _worker_for(self, task: Task) -> Worker:
        """Return the running worker if it suits the task, and otherwise replace it."""
        is_suitable = task.variables == self._variables or (task.alters_worker and not self._variables)
        self._variables = task.variables
        if self._worker is not None and is_suitable:
            return self._worker
        self.close()
        try:
            self._worker = worker = self.start(task.variables)
            if self.setup is not None:
                _answer_from(worker, self.setup)
        except (Crashed, UsageError, OSError) as error:
            raise UsageError(f"the workers did not start: {error}") from None
        return worker

    def run(self, task: Task) -> Any:
        """Run the task, and return its answer, or the exception Crashed if the worker died.

        An exception in the worker is raised here as a UsageError.
        """
        self.running = task
        try:
            answer = _answer_from(self._worker_for(task), task)
        except Crashed as crash:
            answer = Retiring(crash)
        except BaseException:
            self.close()
            raise
        finally:
            self.running = None
        if isinstance(answer, Retiring):
            self.close()
            return answer.answer
        return answer

    def close(self) -> None:
        """End the worker. The next task starts another."""
        worker = self._worker
        self._worker = None
        if worker is not None:
            worker.close()


class _Backlog:
    """Hands out tasks in order. A slot keeps to its group, then begins another, and in the end helps the others."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._lock = threading.Lock()
        self._groups: dict[Hashable, deque[Task]] = {}
        self._last = deque(task for task in tasks if task.alters_worker)
        for task in tasks:
            if not task.alters_worker:
                self._groups.setdefault(task.group, deque()).append(task)
        self._not_begun = deque(self._groups.values())

    def for_one_slot(self) -> Iterator[Task]:
        """Yield tasks until none is left. Each slot has an iterator of its own."""
        own: deque[Task] = deque()
        while True:
            with self._lock:
                if not own and self._not_begun:
                    own = self._not_begun.popleft()
                if not own:
                    own = max(self._groups.values(), key=len, default=own) or self._last
                if not own:
                    return
                task = own.popleft()
            yield task


@attrs.define
class Pool:
    slots: list[Slot]
    _is_closed: bool = False

    def answers(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its answer, as they finish. A slot that gets no worker leaves the rest to others."""
        backlog = _Backlog(tasks)
        finished: queue.SimpleQueue[tuple[Task, Any] | None] = queue.SimpleQueue()

        def work(slot: Slot) -> None:
            try:
                for task in backlog.for_one_slot():
                    if not self._is_closed:
                        finished.put((task, slot.run(task)))
            except Exception as error:
                finished.put((task, Crashed(str(error))))
            finally:
                finished.put(None)

        for slot in self.slots:
            threading.Thread(target=work, args=(slot,), daemon=True).start()
        for _ in self.slots:
            yield from iter(finished.get, None)

    def close(self) -> None:
        self._is_closed = True
        for slot in self.slots:
            slot.close()
