"""A process that calls functions for this one."""

from __future__ import annotations

import abc
import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gradspec._core.errors import UsageError
from gradspec._workers.fork_server import ForkedProcess, ForkServer
from gradspec._workers.post_mortem import post_mortem
from gradspec._workers.serving import serve

Value = TypeVar("Value")
_LOG_TAIL = 200_000
# A worker ends itself when its time is up. This much later it is killed, in case it could not.
_GRACE_SECONDS = 10
_SECONDS_BETWEEN_LOOKS = 0.5
# Variables with these prefixes are read when a device starts, so a fork can still set them.
_READ_LATE = ("XLA_", "CPU_NUM_DEVICES", "GRADSPEC_")


def _set_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


class Worker(abc.ABC):
    @abc.abstractmethod
    def exchange(self, request: bytes, timeout: float) -> bytes:
        """Raises Crashed if there is no answer. The worker is then closed."""

    @abc.abstractmethod
    def close(self) -> None:
        """At once, from any thread, and with the processes that it started."""

    def is_outdated(self) -> bool:
        """Whether a new one would start with modules that this one has still to import."""
        return False

    def call(self, function: Callable[..., Value], *args: Any, timeout: float) -> Value:
        """An exception over there is a UsageError here."""
        has_returned, value = pickle.loads(self.exchange(pickle.dumps((function, args)), timeout))
        if not has_returned:
            raise UsageError(value)
        return value


class LocalWorker(Worker):
    """A fork of `server`, or a new interpreter if there is none or if it must start with other variables."""

    def __init__(self, environment: Mapping[str, str], server: ForkServer | None = None) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the process)
        self._lock = threading.Lock()
        self._status: int | None = None
        self._deadline = math.inf
        self._process: Any
        if server is not None and all(name.startswith(_READ_LATE) for name in environment):
            self._process = ForkedProcess(server, self._log.fileno())
        else:
            self._process = self._new_interpreter(environment)
        threading.Thread(target=self._enforce_deadlines, daemon=True).start()
        if isinstance(self._process, ForkedProcess):
            self.call(_set_variables, dict(environment), timeout=_GRACE_SECONDS)

    def _new_interpreter(self, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        own_folder = str(Path(__file__).parents[2])
        program = f"import sys; sys.path.append({own_folder!r}); from {serve.__module__} import serve; serve()"
        # Linux ends the worker with the thread that started it, and the caller's thread may end first.
        self._parent_thread = ThreadPoolExecutor(max_workers=1)
        return self._parent_thread.submit(
            subprocess.Popen,
            [sys.executable, "-c", f"import sys; del sys.path[0]; {program}"],
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        ).result()

    def _enforce_deadlines(self) -> None:
        """One thread for the worker's life, since a timer for each request takes as long as a quick case."""
        while self._status is None:
            if time.monotonic() > self._deadline:
                self.close()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def exchange(self, request: bytes, timeout: float) -> bytes:
        start = time.monotonic()
        self._deadline = start + timeout + _GRACE_SECONDS
        try:
            self._log.truncate(0)
            self._log.seek(0)  # The worker shares this position.
            pickle.dump((request, timeout), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            was_overdue = time.monotonic() - start > timeout
            self.close()
            raise post_mortem(self._log_tail(), self._status or 0, timeout, was_overdue) from None
        finally:
            self._deadline = math.inf

    def is_outdated(self) -> bool:
        return isinstance(self._process, ForkedProcess) and self._process.is_outdated()

    def _log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        with self._lock:
            if self._status is not None:
                return
            with contextlib.suppress(OSError, AttributeError):  # Windows has no process groups.
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._process.kill()
            self._status = self._process.wait()

    def __del__(self) -> None:
        for stream in (self._log, self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                stream.close()
