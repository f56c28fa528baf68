"""Calls a function in a pooled worker, from any process: the command, pytest, a notebook or another worker."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from gradspec._core.errors import UsageError, summarize
from gradspec._core.user_code import users_modules
from gradspec._workers.pool import DEFAULT_TIMEOUT, Pool, Slot, Task
from gradspec._workers.post_mortem import Crashed

Value = TypeVar("Value")
_SLOTS: dict[frozenset[tuple[str, str]], Slot] = {}


class _ByFile:
    """Test runners import files that no entry of `sys.path` leads to."""

    files: ClassVar[dict[str, str]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name in cls.files:
            return importlib.util.spec_from_file_location(name, cls.files[name])
        if any(known.startswith(f"{name}.") for known in cls.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def _load_and_call(path: list[str], files: dict[str, str], work: bytes) -> Any:
    if _ByFile not in sys.meta_path:
        sys.meta_path.append(_ByFile)
    _ByFile.files.update(files)
    sys.path[:] = path
    function, args = pickle.loads(work)
    return function(*args)


def slot_for(variables: Mapping[str, str]) -> Slot:
    """There is one for each set of variables. Closing it ends its worker, and the next call starts another."""
    return _SLOTS.setdefault(frozenset(variables.items()), Slot())


def call_in_worker(
    function: Callable[..., Value], *args: Any, variables: Mapping[str, str], timeout: float = DEFAULT_TIMEOUT
) -> Value:
    """`function(*args)`, in a process that started with these variables and is kept for the next such call.

    Calls with different variables may be made at once, from threads. A crash or a hang raises Crashed. What cannot
    be sent or loaded there, or raises there, is a UsageError. After either, the next call gets a new process.
    """
    import cloudpickle

    try:
        work = cloudpickle.dumps((function, args))
    except Exception as error:
        raise UsageError(f"pickling raised {summarize(error)}") from None
    answer = slot_for(variables).run(Task(_load_and_call, (sys.path, users_modules(), work), variables, timeout))
    if isinstance(answer, Crashed):
        raise answer
    return answer


atexit.register(lambda: Pool(list(_SLOTS.values())).close())
