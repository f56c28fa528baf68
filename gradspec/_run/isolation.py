"""Helper processes for checks that need a process-wide mode. One for each environment, kept until exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import cloudpickle

from gradspec._backends.registry import known_devices
from gradspec._core.errors import Unavailable, is_users_file, summarize

Value = TypeVar("Value")
_PATIENCE_SECONDS = 600
_SET_PARENT_DEATH_SIGNAL = 1


class Crashed(RuntimeError):
    """A process ended, or hung, in the middle of a case."""


def die_with_parent() -> None:
    """So that a process stuck in native code is not left behind. Elsewhere than Linux, a closed pipe ends it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def last_words(log: str) -> str:
    """How a process died, from its standard error and faulthandler's dump in it."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    fatal = next((at for at, line in enumerate(lines) if line.startswith(("Fatal Python error", "Timeout ("))), None)
    if fatal is None:
        return f"the process exited without a result{f': {lines[-1]:.300}' if lines else ''}"
    hung = lines[fatal].startswith("Timeout")
    said = [f"it said: {lines[fatal - 1]:.300}"] if fatal and not hung else []
    frames = [line for line in lines[fatal:] if line.startswith('File "') and is_users_file(line.split('"')[1])]
    frames = [line for line in frames if not any(tool in line for tool in ("execnet", "xdist", "pluggy", "_pytest"))]
    place = [frames[0].replace('File "', "at ").replace('", line ', ":")] if frames else []
    what = (
        f"timed out after {lines[fatal][9:-2]}" if hung else f"the process crashed: {lines[fatal].partition(': ')[2]}"
    )
    return "\n".join([what, *said, *place])


class _Helper:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (it lives as long as the process)
        path = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            env={**os.environ, **environment, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )

    def ask(self, request: Any) -> Any:
        assert self.process.stdin is not None and self.process.stdout is not None
        self.log.truncate(0)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, OSError):
            self.process.wait()
            self.log.seek(0)
            raise Crashed(last_words(self.log.read())) from None

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.process, self.log:
            pass


_HELPERS: dict[tuple[tuple[str, str], ...], _Helper] = {}


@atexit.register
def close_helpers() -> None:
    while _HELPERS:
        _HELPERS.popitem()[1].close()


def _users_modules() -> dict[str, str]:
    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if hasattr(module, "__dict__")
    }
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and "site-packages" not in file and is_users_file(file)
    }


def call(environment: Mapping[str, str], function: Callable[..., Value], *args: Any) -> Value:
    try:
        work = cloudpickle.dumps((function, args, [type(device) for device in known_devices().values()]))
    except Exception as error:
        raise Unavailable(
            f"the check needs a process of its own, and the entry cannot be sent there: {summarize(error)}"
        ) from None
    key = tuple(sorted(environment.items()))
    helper = _HELPERS.pop(key, None) or _Helper(environment)
    try:
        answered, answer = helper.ask((sys.path, _users_modules(), work))
    except BaseException:
        helper.close()
        raise
    _HELPERS[key] = helper
    if not answered:
        raise Unavailable(f"the check needs a process of its own, and the entry does not load there: {answer}")
    return answer


class _ByFile(importlib.abc.MetaPathFinder):
    """Test runners import files that no entry of `sys.path` leads to."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name])
        if any(known.startswith(f"{name}.") for known in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def serve() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a module prints must not get into the answers.
    sys.meta_path.append(finder := _ByFile())
    while requests.peek(1):
        sys.path[:], finder.files, work = pickle.load(requests)
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
        try:
            function, args, devices = pickle.loads(work)
        except Exception as error:
            pickle.dump((False, summarize(error)), answers)
        else:
            known = known_devices()
            known |= {kind.name: kind() for kind in devices if type(known.get(kind.name)) is not kind}
            pickle.dump((True, function(*args)), answers)
        faulthandler.cancel_dump_traceback_later()
        answers.flush()
