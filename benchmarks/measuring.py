"""Runs the gradspec command, and watches the memory of its processes. Linux only."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradspec import Report


def _descendants(pid):
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield child
                yield from _descendants(child)


def _peak_megabytes(pid):
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return 0


def measured_run(*words):
    """The report, the seconds on the clock, and the peak megabytes of the command and of its largest worker."""
    with tempfile.TemporaryDirectory() as folder:
        path, start, own, worker = f"{folder}/report.json", time.perf_counter(), 0, 0
        command = [sys.executable, "-m", "gradspec", "run", *words, "--json", path]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
            while running.poll() is None:
                own = max(own, _peak_megabytes(running.pid))
                worker = max([worker, *map(_peak_megabytes, _descendants(running.pid))])
                time.sleep(0.1)
        return Report.load(path), time.perf_counter() - start, own, worker
