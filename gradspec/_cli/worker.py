"""The pytest plugin inside each xdist worker of `gradspec run`. An item is one case, so a crash loses no other."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import math
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import pytest

RETIRED = "retired"
_CASES_BETWEEN_LOOKS = 50
_RUNNER = pytest.StashKey["_Runner"]()


class _Runner:
    def __init__(self, job: dict[str, Any], worker: str) -> None:
        self.job, self.failure, self.done = job, "", 0
        self.first_size = math.inf
        folder = Path(job["logs"])
        # On another machine the folder does not exist, and a crash is reported without its last words.
        self.log = (folder / worker).open("a") if folder.is_dir() else tempfile.TemporaryFile("a")  # noqa: SIM115
        os.dup2(self.log.fileno(), 2)
        os.dup2(self.log.fileno(), 1)
        faulthandler.enable(self.log)
        try:
            self._load()
        except Exception as error:
            self.failure = f"worker {worker} could not load the entries: {error}"

    def _load(self) -> None:
        import torch

        from gradspec._cli.targets import entries_of
        from gradspec._run.isolation import die_with_parent
        from gradspec._run.settings import Settings

        die_with_parent()
        torch.set_num_threads(1)  # So that results do not depend on the number of workers.
        settings = Settings(**self.job["settings"])
        self.entries = {entry.name: entry for entry in entries_of(settings.targets)}
        self.options = settings.options()

    def is_worn(self) -> bool:
        """Compilers keep what they made for good, so a long run needs new processes now and then."""
        self.done += 1
        if self.done % _CASES_BETWEEN_LOOKS:
            return False
        gc.collect()
        gc.freeze()  # Walking torch's million objects again and again costs a seventh of each compilation.
        if not (status := Path("/proc/self/statm")).exists():
            return False
        resident = int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        self.first_size = min(self.first_size, resident)
        return resident > max(self.job["memory"], 1.5 * self.first_size)

    def run(self, position: int) -> dict[str, Any]:
        from gradspec._checks.registry import known_checks
        from gradspec._core.dtypes import as_dtypes
        from gradspec._report.results import to_json
        from gradspec._run.plan import Test
        from gradspec._run.runner import Case, run_case

        if self.failure:
            return {"failure": self.failure}
        entry, check, device, dtype, training, sample = self.job["cases"][position]
        test = Test(self.entries[entry], known_checks()[check], device, as_dtypes(dtype)[0], training)
        self.log.truncate(0)
        # It fires from a thread of its own that needs no interpreter lock, so it also ends native code.
        faulthandler.dump_traceback_later(self.job["settings"]["timeout"], exit=True, file=self.log)
        try:
            return to_json(run_case(Case(test, sample), self.options))
        finally:
            faulthandler.cancel_dump_traceback_later()


class _Item(pytest.Item):
    def runtest(self) -> None:
        raise NotImplementedError("pytest_runtest_protocol runs it")


def pytest_addoption(parser: pytest.Parser) -> None:
    """pytest and xdist read these, and the terminal plugin that defines them is off."""
    parser.addoption("--verbosity", dest="verbose", type=int, default=0)


def pytest_collection(session: pytest.Session) -> bool | None:
    given = getattr(session.config, "workerinput", None)
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The controller decides what an interrupt means.
    job = json.loads(given["gradspec"])
    session.config.stash[_RUNNER] = _Runner(job, given["workerid"])
    session.items = [_Item.from_parent(session, name=str(at), nodeid=str(at)) for at in range(len(job["cases"]))]
    session.config.hook.pytest_collection_finish(session=session)
    return True


def pytest_runtest_protocol(item: pytest.Item) -> bool:
    runner = item.config.stash[_RUNNER]
    outcome = {RETIRED: True} if runner.is_worn() else runner.run(int(item.nodeid))
    report = pytest.TestReport(item.nodeid, ("", None, ""), {}, "passed", None, "call", gradspec=json.dumps(outcome))
    item.ihook.pytest_runtest_logreport(report=report)
    if RETIRED in outcome:
        os._exit(0)  # xdist starts another, and the controller gives it this case.
    return True
