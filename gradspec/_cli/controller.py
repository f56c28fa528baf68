"""Runs cases in pytest-xdist workers, and turns a crash or a hang into a result."""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import pytest

from gradspec._cli.selection import Selection
from gradspec._cli.worker import RETIRED
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError, summarize
from gradspec._report.results import Result, Status, from_json
from gradspec._run.isolation import last_words
from gradspec._run.runner import Verdict, result_of

# A worker takes seconds to start: about as long as this many eager cases.
_CASES_WORTH_A_WORKER = 300
_COST_OF_COMPILING = 20
_LOG_TAIL = 20_000
_WORKER_BYTES = 1.7e9


def default_workers(selection: Selection) -> int:
    devices = {case.test.device for case in selection.cases}
    if devices - {"cpu", "xla"} or ("xla" in devices and os.environ.get("PJRT_DEVICE", "CPU") != "CPU"):
        return 1  # An accelerator has one owner.
    compiling = sum(
        case.test.device != "cpu" or case.test.check.group in ("jit", "thorough") for case in selection.cases
    )
    cost = len(selection.cases) + _COST_OF_COMPILING * compiling
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, cost // _CASES_WORTH_A_WORKER))


class _Controller:
    def __init__(self, selection: Selection, logs: Path, deliver: Callable[[Result], None]) -> None:
        self.selection, self.logs, self.deliver = selection, logs, deliver
        self.local_workers: dict[str, int] = {}
        self.retired: set[str] = set()
        self.trouble, self.interrupted = "", False
        cases = [
            (
                case.test.entry.name,
                case.test.check.name,
                case.test.device,
                dtype_name(case.test.dtype),
                case.test.training,
                case.sample,
            )
            for case in selection.cases
        ]
        self.job = json.dumps(
            {"settings": attrs.asdict(selection.settings), "cases": cases, "logs": str(logs), "memory": _WORKER_BYTES}
        )

    def fail(self, position: int, message: str) -> None:
        case = self.selection.cases[position]
        self.deliver(result_of(case, self.selection.options, Verdict(Status.ERROR, message)))

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["gradspec"] = self.job

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if gateway.spec.popen:
            self.local_workers[gateway.id] = gateway.remote_exec("import os; channel.send(os.getpid())").receive()

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.local_workers.pop(node.gateway.id, None)
        self.trouble = f"worker {node.gateway.id}: {str(error).strip().splitlines()[-1]}" if error else self.trouble

    def pytest_runtest_logreport(self, report: Any) -> None:
        position, outcome = int(report.nodeid), json.loads(getattr(report, "gradspec", "{}"))
        if "id" in outcome:
            self.deliver(from_json(outcome))
        elif RETIRED in outcome:
            self.retired.add(report.node.gateway.id)
        elif outcome:
            self.fail(position, outcome["failure"])
        elif report.node.gateway.id not in self.retired:
            log = self.logs / report.node.gateway.id
            tail = log.read_bytes()[-_LOG_TAIL:].decode(errors="replace") if log.exists() else None
            self.fail(
                position, "the process crashed or timed out on another machine" if tail is None else last_words(tail)
            )

    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        if report.node.gateway.id in self.retired:
            sched.mark_test_pending(crashitem)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True
        self.stop_workers()

    def pytest_internalerror(self, excinfo: Any) -> bool:
        self.trouble = summarize(excinfo.value)
        self.stop_workers()
        return True

    def stop_workers(self) -> None:
        """At once: xdist would wait ten seconds for one that is busy."""
        while self.local_workers:
            with contextlib.suppress(OSError):
                os.kill(self.local_workers.popitem()[1], getattr(signal, "SIGKILL", signal.SIGTERM))


def _session(selection: Selection, places: list[str], deliver: Callable[[Result], None]) -> _Controller:
    plugins = [
        "xdist.plugin",
        "gradspec._cli.worker",
        "no:terminal",
        "no:cacheprovider",
        "no:faulthandler",
        "no:warnings",
    ]
    arguments = [
        *("-c", os.devnull, "--rootdir", ".", "--noconftest", "--assert=plain", "--capture=no"),
        *(word for plugin in plugins for word in ("-p", plugin)),
        *(word for place in places for word in ("--tx", place)),
        *("--dist", "load", "--maxschedchunk", "40", f"--max-worker-restart={2 * len(selection.cases)}"),
    ]
    with tempfile.TemporaryDirectory(prefix="gradspec-") as logs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            patch.delenv(name, raising=False)
        controller = _Controller(selection, Path(logs), deliver)
        try:
            with contextlib.redirect_stderr(said := io.StringIO()):
                pytest.main(arguments, plugins=[controller])
        finally:
            controller.stop_workers()
    if controller.interrupted:
        raise KeyboardInterrupt
    controller.trouble = controller.trouble or (said.getvalue().strip().splitlines() or ["no worker answered"])[-1]
    return controller


def run_in_workers(
    selection: Selection, workers: int, gateways: Sequence[str], deliver: Callable[[Result], None]
) -> None:
    """Raises KeyboardInterrupt if interrupted. If xdist itself gives up, the rest gets a new session."""
    waiting = {case.id: case for case in selection.cases}

    def once(result: Result) -> None:
        if waiting.pop(result.id, None) is not None:
            deliver(result)

    while before := len(waiting):
        places = list(gateways) or [f"{min(workers, before)}*popen"]
        controller = _session(attrs.evolve(selection, cases=list(waiting.values())), places, once)
        if len(waiting) == len(selection.cases):
            raise UsageError(f"the workers did not start: {controller.trouble}")
        for position in range(before) if len(waiting) == before else ():
            controller.fail(position, f"it was never run: {controller.trouble}")
