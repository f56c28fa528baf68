"""Workers for code that nobody has vouched for: in an empty folder, offline, and within limits."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradspec._authoring.memory import memory_limit
from gradspec._backends.process_state import restoring_process_state
from gradspec._core.errors import summarize
from gradspec._workers.pool import Pool, Slot, Task
from gradspec._workers.post_mortem import Crashed

_MOST_BYTES = 2 * 2**30
_MOST_WORKERS = 4
# Each worker imports the user's packages anew.
_TASKS_WORTH_A_WORKER = 40
_VARIABLES = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_DATASETS_OFFLINE"), "1"),
    "WANDB_MODE": "offline",
    "CUDA_VISIBLE_DEVICES": "",
}
_NETWORK_EVENTS = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}


def _refuse_connections(event: str, _args: object) -> None:
    if event in _NETWORK_EVENTS:
        raise PermissionError("gradspec has switched downloads off")


def _enter(folder: str, paths: list[str], package: str) -> None:
    os.chdir(folder)
    os.environ.update(_VARIABLES)
    sys.path[:] = paths
    sys.addaudithook(_refuse_connections)
    torch.set_num_threads(1)
    with contextlib.suppress(Exception, SystemExit):  # A task will say why.
        importlib.import_module(package)


def _confined(function: Callable[[Any], Any], item: Any) -> Any:
    with restoring_process_state(), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        os.chdir(tempfile.mkdtemp(dir=os.getcwd()))
        try:
            with memory_limit(_MOST_BYTES):
                return function(item)
        except (Exception, SystemExit) as error:
            return Crashed(summarize(error))


class Sandbox(contextlib.ExitStack):
    """Its workers import from `paths`. They import `package` first, outside the limits."""

    def __init__(self, paths: Sequence[str], seconds: float, package: str = "torch") -> None:
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        setup = Task(_enter, (folder, list(map(os.path.abspath, paths)), package))
        self._slots = [Slot(setup=setup) for _ in range(min(os.cpu_count() or 1, _MOST_WORKERS))]
        self._seconds = seconds

    def answers(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Each item with `function(item)`, as they finish. An exception, a crash or a hang gives a Crashed."""
        pool = Pool(self._slots[: 1 + len(items) // _TASKS_WORTH_A_WORKER])
        self.callback(pool.close)
        for task, answer in pool.answers([Task(_confined, (function, item), timeout=self._seconds) for item in items]):
            yield task.args[1], answer
