"""The entries and options of a command, loaded in its own process and again in each worker."""

from __future__ import annotations

import gc
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gradspec._backends.registry import SPOILED
from gradspec._checks.registry import known_checks
from gradspec._cli.targets import Targets
from gradspec._core.dtypes import as_dtypes, dtype_name
from gradspec._report.report import environment
from gradspec._report.stored_results import to_json
from gradspec._run.cases import PlannedCase, cases_of
from gradspec._run.modes import EvalSamples, Probe, eval_samples_of, samples_with_two_modes
from gradspec._run.plan import Test
from gradspec._run.runner import run_case
from gradspec._run.samples import require_sound_entry
from gradspec._run.settings import Settings
from gradspec._workers.pool import Retiring
from gradspec._workers.serving import reuse_freed_memory

#: Names a test in plain values: entry, check, device, dtype and mode.
TestKey = tuple[str, str, str, str, bool]
# A worker is replaced once it holds this many bytes, and this many times what it held at the start.
_LARGEST_WORKER = 1.7e9
_LARGEST_GROWTH = 1.5


def key_of(test: Test) -> TestKey:
    return test.entry.name, test.check.name, test.device, dtype_name(test.dtype), test.training


class Job:
    """The loaded entries and options. Its methods take and return plain values, so that a worker can answer them."""

    def __init__(self, settings: Settings) -> None:
        self._targets = Targets(settings.pythonpath, settings.plugins)
        self.entries = self._targets.entries(settings.targets)
        self.options = settings.options()
        self._by_name = {entry.name: entry for entry in self.entries}
        self.is_in_worker = False

    def test(self, key: TestKey) -> Test:
        """Return the test that a key names, and make the modules beside its entry's file importable."""
        name, check, device, dtype, training = key
        self._targets.activate(self._by_name[name])
        return Test(self._by_name[name], known_checks()[check], device, as_dtypes(dtype)[0], training)

    def sample_names(self, keys: list[TestKey]) -> list[list[str]]:
        """Return the names of the samples of each test. The tests are all of one entry."""
        require_sound_entry(self.test(keys[0]).entry, self.options.seed)
        return [[case.sample for case in cases_of(self.test(key), self.options.seed)] for key in keys]

    def samples_with_two_modes(self, key: TestKey, probe: Probe | None = None) -> EvalSamples:
        """Return the samples of the test's entry that get cases in eval mode."""
        test = self.test(key)
        if not self.is_in_worker:  # It then uses a worker itself, if a rule expects the entry to crash.
            return eval_samples_of(test.entry, test.device, self.options)
        return samples_with_two_modes(test, self.options, probe)

    def environment(self, devices: list[str]) -> dict[str, Any]:
        return environment(self.options.seed, devices)

    def run(self, key: TestKey, sample: str) -> dict[str, Any]:
        """Run one case, and return its result as JSON."""
        return to_json(run_case(PlannedCase(self.test(key), sample), self.options, self.is_in_worker))


class _Resident:
    """The job of this worker."""

    job: Job
    least_size = math.inf

    @classmethod
    def is_too_large(cls) -> bool:
        """Return whether the worker has grown too large. Compilers never free what they have made."""
        if sys.platform != "linux":
            return False
        import resource

        # Asking for the peak is much cheaper than reading the present size, and this runs after every case.
        peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if peak_size < _LARGEST_WORKER and cls.least_size < math.inf:
            return False
        if not (status := Path("/proc/self/statm")).exists():
            return False
        size = int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        cls.least_size = min(cls.least_size, size)
        return size > max(_LARGEST_WORKER, _LARGEST_GROWTH * cls.least_size)


def load_in_worker(settings: Settings) -> None:
    """Load the job in a new worker."""
    torch.set_num_threads(1)  # So that results do not depend on the number of workers.
    reuse_freed_memory()
    _Resident.job = Job(settings)
    _Resident.job.is_in_worker = True
    gc.freeze()  # The imports stay for good, and every full collection would walk them.


def call_on_job(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(job, *args)` in a worker, and ask for a new worker if this one is no longer fit."""
    answer = function(_Resident.job, *args)
    return Retiring(answer) if SPOILED or _Resident.is_too_large() else answer
