"""The pool of worker processes, on plain functions."""

import os
import sys
import threading
import time

import pytest
from helpers import python

from gradspec._workers.pool import Pool, Task
from gradspec._workers.worker import LocalWorker


@pytest.fixture
def pool():
    pool = Pool([LocalWorker] * 2, Task(os.getpid), timeout=60)
    yield pool
    pool.close()


def test_a_worker_outlives_the_thread_that_started_it():
    started = []

    def start():
        started.append(LocalWorker({}))
        started.append(started[0].call(os.getpid, timeout=60))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    worker, pid = started
    worker.call(time.sleep, 0.2, timeout=60)
    assert worker.call(os.getpid, timeout=60) == pid
    worker.close()


def test_each_worker_keeps_to_a_group_until_it_is_done(pool, tmp_path):
    def meet(own, other):
        """Each waits for the other, so that neither worker gets ahead."""
        return (
            f"import os, time\nopen({str(tmp_path / own)!r}, 'w').write(str(os.getpid()))\n"
            f"while not os.path.exists({str(tmp_path / other)!r}): time.sleep(0.01)"
        )

    pairs = [(f"{own}{at}", f"{other}{at}") for own, other in ("ab", "ba") for at in range(3)]
    tasks = [Task(exec, (meet(own, other), {}), group=own[0]) for own, other in pairs]
    assert [answer for _, answer in pool.answers(tasks)] == [None] * 6
    pids = [{path.read_text() for path in tmp_path.glob(f"{group}?")} for group in "ab"]
    assert list(map(len, pids)) == [1, 1] and pids[0] != pids[1]


def test_a_worker_without_a_group_of_its_own_helps_with_another(pool):
    slow_pid = "__import__('time').sleep(0.2) or __import__('os').getpid()"
    tasks = [Task(eval, (slow_pid, {}), group="a") for _ in range(4)]
    assert len({pid for _, pid in pool.answers(tasks)}) == 2


def waiting_for(path, group=None):
    return Task(exec, (f"import os, time\nwhile not os.path.exists({path!r}): time.sleep(0.01)", {}), group=group)


def test_a_small_environment_does_not_wait_for_the_large_one(pool, tmp_path):
    """The tasks that come first end only after the last, which needs another process."""
    signal = str(tmp_path / "signal")
    large = [waiting_for(signal, group=name) for name in "abc"]
    small = Task(os.mkdir, (signal,), environment=(("GRADSPEC_OTHER", "1"),))
    assert [answer for _, answer in pool.answers([*large, small])] == [None] * 4


def test_a_worker_comes_back_from_a_small_environment_to_help_with_a_few_long_tasks(pool, tmp_path):
    """The first task ends only after the second, so one worker alone cannot do both."""
    signal = str(tmp_path / "signal")
    small = Task(os.getpid, environment=(("GRADSPEC_OTHER", "1"),))
    answers = dict(pool.answers([waiting_for(signal), Task(os.mkdir, (signal,)), small]))
    assert isinstance(answers.pop(small), int)
    assert list(answers.values()) == [None, None]


PRELOADING = """
import functools, os, time
from gradspec._workers.fork_server import ForkServer
from gradspec._workers.pool import Pool, Task
from gradspec._workers.worker import LocalWorker

server = ForkServer()
pool = Pool([functools.partial(LocalWorker, server=server)], Task(os.getpid), timeout=60)
look = Task(eval, ("__import__('os').getpid(), 'wave' in __import__('sys').modules", {}))
first, had = pool.call(look)
server.preload(["os"])
LocalWorker({}, server).close()  # A fork waits for the imports.
print(had, pool.call(look) == (first, False))
server.preload(["wave"])
LocalWorker({}, server).close()
second, has = pool.call(look)
print(has, second != first, pool.call(look) == (second, True))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")
def test_a_worker_is_replaced_once_when_the_fork_server_has_imported_more():
    assert python("-c", PRELOADING).stdout.split() == ["False", "True", "True", "True", "True"]
