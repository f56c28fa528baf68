"""Calls a function in a pooled worker, from any process: the command, pytest, a notebook or another worker."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from gradspec._core.errors import UsageError, summarize
from gradspec._core.user_code import users_modules
from gradspec._workers.pool import DEFAULT_TIMEOUT, Pool, Slot, Task
from gradspec._workers.post_mortem import Crashed

Value = TypeVar("Value")
_SLOTS: dict[frozenset[tuple[str, str]], Slot] = {}
#: For each slot, the import that each of the user's modules came from when its worker was told of it.
_IMPORTS: dict[Slot, dict[str, object]] = {}


class _ByFile:
    """An import finder for the caller's modules. Test runners import files that no entry of `sys.path` leads to."""

    files: ClassVar[dict[str, str]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name in cls.files:
            return importlib.util.spec_from_file_location(name, cls.files[name])
        if any(known.startswith(f"{name}.") for known in cls.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def _load_and_call(folder: str, path: list[str], files: dict[str, str], work: bytes) -> Any:
    """In the worker: take the caller's working folder and import paths, and then unpickle the call and make it."""
    os.chdir(folder)
    if _ByFile not in sys.meta_path:
        sys.meta_path.append(_ByFile)
    _ByFile.files.update(files)
    sys.path[:] = path
    function, args = pickle.loads(work)
    return function(*args)


def _pickled(work: object) -> bytes:
    """Pickle with cloudpickle, which also takes lambdas and local classes."""
    import cloudpickle

    class KeepingFileNames(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, types.CodeType):  # cloudpickle drops its file name, which messages need.
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    KeepingFileNames(file := io.BytesIO()).dump(work)
    return file.getvalue()


def _close_if_stale(slot: Slot, names: Iterable[str]) -> None:
    """End the slot's worker if one of these modules has been imported anew, since it would run the old code."""
    imports = {name: vars(sys.modules[name]).get("__spec__") for name in names}
    known = _IMPORTS.get(slot, {})
    if any(known.get(name, spec) is not spec for name, spec in imports.items()):
        slot.close()
        known = {}
    _IMPORTS[slot] = known | imports


def slot_for(variables: Mapping[str, str]) -> Slot:
    """Return the slot for this set of variables. Closing it ends its worker, and the next call starts another."""
    return _SLOTS.setdefault(frozenset(variables.items()), Slot())


def call_in_worker(
    function: Callable[..., Value], *args: Any, variables: Mapping[str, str], timeout: float = DEFAULT_TIMEOUT
) -> Value:
    """Return `function(*args)` from a process that started with these variables and is kept for the next such call.

    Calls with different variables may be made at once, from threads. A crash or a hang raises Crashed. What cannot
    be sent or loaded there, or raises there, is a UsageError. After either, the next call gets a new process.
    """
    try:
        work = _pickled((function, args))
    except Exception as error:
        raise UsageError(f"pickling raised {summarize(error)}") from None
    files = users_modules()
    _close_if_stale(slot_for(variables), files)
    answer = slot_for(variables).run(Task(_load_and_call, (os.getcwd(), sys.path, files, work), variables, timeout))
    if isinstance(answer, Crashed):
        raise answer
    return answer


atexit.register(lambda: Pool(list(_SLOTS.values())).close())
