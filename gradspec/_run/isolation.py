"""For a run in this process: cases that need a process-wide mode go to a worker, kept until exit."""

from __future__ import annotations

import atexit
import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from gradspec._backends.registry import known_devices
from gradspec._core.errors import Unavailable, UsageError, summarize
from gradspec._core.user_code import is_users_file
from gradspec._workers.pool import DEFAULT_TIMEOUT
from gradspec._workers.worker import LocalWorker

Value = TypeVar("Value")
_WORKERS: dict[tuple[tuple[str, str], ...], LocalWorker] = {}


@atexit.register
def close_workers() -> None:
    while _WORKERS:
        _WORKERS.popitem()[1].close()


class _ByFile(importlib.abc.MetaPathFinder):
    """Test runners import files that no entry of `sys.path` leads to."""

    files: ClassVar[dict[str, str]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name])
        if any(known.startswith(f"{name}.") for known in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def _users_modules() -> dict[str, str]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and "site-packages" not in file and is_users_file(file)
    }


def _load_and_call(path: list[str], files: dict[str, str], work: bytes) -> Any:
    if not _ByFile.files:
        sys.meta_path.append(_ByFile())
    _ByFile.files.update(files)
    sys.path[:] = path
    function, args, devices = pickle.loads(work)
    known = known_devices()
    known |= {kind.name: kind() for kind in devices if type(known.get(kind.name)) is not kind}
    return function(*args)


def call_with_environment(environment: Mapping[str, str], function: Callable[..., Value], *args: Any) -> Value:
    import cloudpickle

    needs = "the check needs a process of its own, and the entry"
    try:
        work = cloudpickle.dumps((function, args, [type(device) for device in known_devices().values()]))
    except Exception as error:
        raise Unavailable(f"{needs} cannot be sent there: {summarize(error)}") from None
    key = tuple(sorted(environment.items()))
    if key not in _WORKERS:
        _WORKERS[key] = LocalWorker(environment)
    try:
        return _WORKERS[key].call(_load_and_call, sys.path, _users_modules(), work, timeout=DEFAULT_TIMEOUT)
    except UsageError as error:
        raise Unavailable(f"{needs} does not load there: {error}") from None
    except BaseException:
        _WORKERS.pop(key).close()
        raise
