"""Workers for code that the user has not asked to run: offline, within limits, and unable to change any file."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from gradspec._authoring.memory import memory_limit
from gradspec._authoring.protection import protect_files_for_good
from gradspec._authoring.search_device import search_device, search_on
from gradspec._backends.process_state import restoring_process_state
from gradspec._backends.registry import CPU, SPOILED, device_named, using_device
from gradspec._core.errors import summarize
from gradspec._workers.limits import usable_cores
from gradspec._workers.pool import Pool, Retiring, Slot, Task
from gradspec._workers.post_mortem import Crashed

# Enough for any sample that is small enough to be checked. A wrong guess at a size may ask for far more.
_MOST_BYTES = 2 * 2**30
_MOST_WORKERS = 4
# Each worker imports the user's packages anew, which takes about as long as this many tasks.
_TASKS_WORTH_A_WORKER = 8
# With these, libraries use their caches and fail at once, where they would otherwise retry a download.
_OFFLINE_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "offline",
}
_NETWORK_EVENTS = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}


def _reject_connections(event: str, _args: object) -> None:
    if event in _NETWORK_EVENTS:
        raise PermissionError("gradspec has switched downloads off")


def _go_offline() -> None:
    os.environ.update(_OFFLINE_VARIABLES)
    sys.addaudithook(_reject_connections)


def _protect_and_run(setup: Task, scratch: str, writable: Sequence[str], offline: bool) -> Any:
    protect_files_for_good(scratch, writable)
    if offline:
        _go_offline()
    return setup.function(*setup.args)


def protected_setup(setup: Task, scratch: str, writable: Sequence[str] = (), offline: bool = False) -> Task:
    """Return a setup task for a worker, which protects the user's files for good and then does `setup`.

    The caller owns the folder `scratch`, and removes it once its workers have ended.
    """
    return attrs.evolve(setup, function=_protect_and_run, args=(setup, scratch, writable, offline))


def _enter_sandbox(scratch: str, paths: list[str], package: str, device: str) -> None:
    sys.path[:] = paths
    protect_files_for_good(scratch, leaves_folder=True)
    _go_offline()
    if device == CPU.name:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    search_on(device_named(device))
    torch.set_num_threads(1)
    # If the import fails, the first task fails in the same way and reports the reason.
    with restoring_process_state(), contextlib.suppress(Exception, SystemExit):
        importlib.import_module(package)


def _run_within_limits(function: Callable[[Any], Any], item: Any) -> Any:
    device = search_device()
    try:
        with using_device(device), warnings.catch_warnings(), torch.enable_grad(), memory_limit(_MOST_BYTES):
            warnings.simplefilter("ignore")
            answer = function(item)
    except (Exception, SystemExit) as error:
        answer = Crashed(summarize(error))
    if device.name in SPOILED:
        # Every attempt after the failed kernel has raised, so the answer would blame samples that are valid.
        return Retiring(Crashed(f"a kernel failed on {device.name}: {SPOILED[device.name]}"))
    return answer


class Sandbox(contextlib.ExitStack):
    """A pool of protected workers, as a context manager.

    Args:
        paths: The folders that the workers import from.
        seconds: The time limit for one task.
        package: A module that each worker imports first, outside the limits on time and memory.
        device: The device on which the workers try samples. With the CPU, GPUs are hidden from them.
    """

    def __init__(self, paths: Sequence[str], seconds: float, package: str = "torch", device: str = "cpu") -> None:
        super().__init__()
        scratch = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        setup = Task(_enter_sandbox, (scratch, list(map(os.path.abspath, paths)), package, device))
        count = 1 if device_named(device).has_one_owner() else min(usable_cores(), _MOST_WORKERS)
        self._slots = [Slot(setup=setup) for _ in range(count)]
        self._seconds = seconds

    def answers(
        self, function: Callable[[Any], Any], items: Sequence[Any], seconds: float | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each item with `function(item)`, as they finish. An exception, a crash or a hang gives a Crashed.

        `seconds` replaces the time limit for these items.
        """
        pool = Pool(self._slots[: 1 + len(items) // _TASKS_WORTH_A_WORKER])
        self.callback(pool.close)
        tasks = [Task(_run_within_limits, (function, item), timeout=seconds or self._seconds) for item in items]
        for task, answer in pool.answers(tasks):
            yield task.args[1], answer
