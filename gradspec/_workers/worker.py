"""A process on this machine that answers requests."""

from __future__ import annotations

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
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gradspec._workers.fork_server import ForkedProcess, ForkServer
from gradspec._workers.post_mortem import post_mortem
from gradspec._workers.serving import serve

_LOG_TAIL = 200_000
# A worker ends itself when its time is up. This much later it is killed, in case it could not.
_GRACE_SECONDS = 10
# How often the deadline is checked. It only has to be short beside the grace period.
_WATCH_SECONDS = 0.5
# Variables with these prefixes are read when a device starts, so a fork can still set them.
_READ_LATE = ("XLA_", "CPU_NUM_DEVICES", "GRADSPEC_")


class LocalWorker:
    """A fork of the server, or a new interpreter if there is none or if it must start with other variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the process)
        self._lock = threading.Lock()
        self._status: int | None = None
        self._process: Any
        if ForkServer.running and all(name.startswith(_READ_LATE) for name in variables):
            self._process = ForkedProcess(ForkServer.running, variables, self._log.fileno())
        else:
            self._process = self._new_interpreter(variables)
        self._deadline = math.inf
        # One thread for the worker's life, since starting a timer for each request costs as much as a small case.
        threading.Thread(target=self._close_when_overdue, args=(weakref.ref(self),), daemon=True).start()

    @staticmethod
    def _close_when_overdue(reference: weakref.ref[LocalWorker]) -> None:
        """Watch the deadline of the running request, until the worker is closed or dropped."""
        while (worker := reference()) is not None and worker._status is None:
            if time.monotonic() > worker._deadline:
                worker.close()
            del worker
            time.sleep(_WATCH_SECONDS)

    def _new_interpreter(self, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start a Python that serves requests, and does not import from the working folder."""
        own_folder = str(Path(__file__).parents[2])
        program = f"import sys; sys.path.append({own_folder!r}); from {serve.__module__} import serve; serve()"
        # Linux ends the worker with the thread that started it, and the caller's thread may end first.
        self._parent_thread = ThreadPoolExecutor(max_workers=1)
        return self._parent_thread.submit(
            subprocess.Popen,
            [sys.executable, "-c", f"import sys; del sys.path[0]; {program}"],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        ).result()

    def exchange(self, request: bytes, timeout: float) -> bytes:
        """Send a request and return the answer. If none comes, close the worker and raise Crashed."""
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

    def _log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        """Kill the worker and the processes that it started. Any thread may call it."""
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
