"""The harness's own time and memory for each case, at 1,000 and at 10,000 cases that do next to nothing.

A run of 10 cases is the baseline: it holds the cost of starting, and is subtracted. Time is the CPU time of
the command and its worker, which varies less than the clock.
"""

import os
import tempfile
from pathlib import Path

from measuring import measured_run

ENTRIES = """
import torch, gradspec
options = dict(inputs=gradspec.randn(1), dtypes="float32")
entries = [gradspec.ModuleInfo(torch.nn.Identity, name=f"e{{at}}", **options) for at in range({})]
"""


def once(target, count):
    before = os.times()
    report, _, own, worker = measured_run(str(target), "--check", "repr", "--device", "cpu", "-n", "1")
    assert len(report.results) == count and report.ok
    return os.times().children_user - before.children_user, own, worker


def measure(count):
    with tempfile.TemporaryDirectory() as folder:
        (target := Path(folder, "idle.py")).write_text(ENTRIES.format(count))
        return [min(column) for column in zip(*(once(target, count) for _ in range(3)), strict=True)]


if __name__ == "__main__":
    start = measure(10)
    for count in (1_000, 10_000):
        seconds, own, worker = (
            1000 * (value - base) / (count - 10) for value, base in zip(measure(count), start, strict=True)
        )
        print(f"{count} cases, for each: {seconds:.1f} ms, {own:.1f} kB in the command, {worker:.1f} kB in the worker")
