"""The pool of worker processes, on plain functions."""

import importlib.util
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import write

from gradspec import UsageError
from gradspec._workers import worker
from gradspec._workers.calls import call_in_worker, slot_for
from gradspec._workers.pool import Pool, Slot, Task
from gradspec._workers.post_mortem import Crashed

FIRST, SECOND = ({"RANK": rank} for rank in "01")


@pytest.fixture
def pool():
    pool = Pool([Slot(), Slot()])
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    Pool([slot_for(FIRST), slot_for(SECOND)]).close()


def meeting(own, other):
    """Code that leaves its process's id in one file, and waits for the other."""
    return (
        f"import os, time\nopen({str(own)!r}, 'w').write(str(os.getpid()))\n"
        f"while not os.path.exists({str(other)!r}): time.sleep(0.01)"
    )


def test_each_worker_keeps_to_a_group_until_it_is_done(pool, tmp_path):
    pairs = [(f"{own}{at}", f"{other}{at}") for own, other in ("ab", "ba") for at in range(3)]
    tasks = [Task(exec, (meeting(tmp_path / own, tmp_path / other), {}), group=own[0]) for own, other in pairs]
    assert [answer for _, answer in pool.answers(tasks)] == [None] * 6
    pids = [{path.read_text() for path in tmp_path.glob(f"{group}?")} for group in "ab"]
    assert list(map(len, pids)) == [1, 1] and pids[0] != pids[1]


def test_a_worker_without_a_group_of_its_own_helps_with_another(pool, tmp_path):
    tasks = [Task(exec, (meeting(tmp_path / own, tmp_path / other), {}), timeout=60) for own, other in ("ab", "ba")]
    assert [answer for _, answer in pool.answers(tasks)] == [None, None]


def test_a_slot_that_gets_no_worker_costs_one_task(pool, tmp_path):
    def refuse(variables):
        (tmp_path / "refused").touch()
        raise OSError("no more processes")

    pool.slots[1] = Slot(refuse)
    tasks = [Task(exec, (meeting(tmp_path / "own", tmp_path / "refused"), {})) for _ in range(4)]
    assert sorted(isinstance(answer, Crashed) for _, answer in pool.answers(tasks)) == [False, False, False, True]


def test_two_workers_cooperate_and_outlive_the_threads_that_started_them(tmp_path):
    def meet(own, other, variables):
        call_in_worker(exec, meeting(tmp_path / own, tmp_path / other), {}, variables=variables, timeout=60)

    with ThreadPoolExecutor() as threads:
        list(threads.map(meet, "ab", "ba", (FIRST, SECOND)))
    time.sleep(0.1)
    for name, variables in (("a", FIRST), ("b", SECOND)):
        found = call_in_worker(lambda: (os.getpid(), os.environ["RANK"]), variables=variables)
        assert found == (int((tmp_path / name).read_text()), variables["RANK"])


@pytest.mark.slow
def test_a_worker_that_cannot_end_itself_is_killed(pool, monkeypatch):
    monkeypatch.setattr(worker, "_GRACE_SECONDS", 0.1)
    slot = pool.slots[0]
    process = slot.run(Task(os.getpid))
    answer = slot.run(Task(os.kill, (process, signal.SIGSTOP), timeout=0.2))
    assert isinstance(answer, Crashed) and answer.kind.value == "timeout"


def test_a_worker_can_call_another():
    def ask_the_second():
        return os.getpid(), call_in_worker(os.getppid, variables={"RANK": "1"})

    caller, parent_of_called = call_in_worker(ask_the_second, variables=FIRST)
    assert caller == parent_of_called != os.getpid()


def test_classes_arrive_from_a_function_and_from_a_file_off_the_path(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("off.path", write(tmp_path / "off.py", "class Far: size = 2"))
    monkeypatch.setitem(sys.modules, "off", sys)
    monkeypatch.setitem(sys.modules, "off.path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)

    class Near:
        size = 3

    assert call_in_worker(lambda far, near: far.size * near.size, module.Far(), Near(), variables=FIRST) == 6


def test_code_that_is_sent_keeps_its_file_name():
    assert call_in_worker(lambda: sys._getframe().f_code.co_filename, variables=FIRST) == __file__


def test_another_module_of_the_same_name_is_not_mistaken_for_the_first(tmp_path, monkeypatch):
    for size in (1, 2):
        path = write(tmp_path / f"{size}.py", f"def size(): return {size}")
        spec = importlib.util.spec_from_file_location("edited", path)
        monkeypatch.setitem(sys.modules, "edited", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        assert call_in_worker(module.size, variables=FIRST) == size


@pytest.mark.parametrize(("function", "args", "kind"), [(os.abort, (), "crash"), (time.sleep, (60,), "timeout")])
def test_a_lost_worker_is_replaced(function, args, kind):
    before = call_in_worker(os.getpid, variables=FIRST)
    with pytest.raises(Crashed) as crash:
        call_in_worker(function, *args, variables=FIRST, timeout=60 if kind == "crash" else 0.2)
    assert crash.value.kind == kind
    assert call_in_worker(os.getpid, variables=FIRST) != before


@pytest.mark.parametrize(("function", "argument"), [(id, threading.Lock()), (int, "x")])
def test_what_cannot_be_sent_or_raises_there_is_misuse(function, argument):
    with pytest.raises(UsageError):
        call_in_worker(function, argument, variables=FIRST)
