"""The harness's own time and memory for each case, at 1,000 and at 10,000 cases that do next to nothing.

A run of 10 cases is the baseline: it holds the cost of starting, and is subtracted.
"""

import tempfile
from pathlib import Path

from measuring import measured_run

ENTRIES = """
import torch, gradspec
options = dict(inputs=gradspec.randn(1), dtypes="float32")
entries = [gradspec.ModuleInfo(torch.nn.Identity, name=f"e{{at}}", **options) for at in range({})]
"""


def measure(count):
    with tempfile.TemporaryDirectory() as folder:
        (target := Path(folder, "idle.py")).write_text(ENTRIES.format(count))
        runs = [measured_run(str(target), "--check", "repr", "--device", "cpu", "-n", "1") for _ in range(3)]
    assert all(len(report.results) == count and report.ok for report, *_ in runs)
    return [min(column) for column in list(zip(*runs, strict=True))[1:]]


if __name__ == "__main__":
    start = measure(10)
    for count in (1_000, 10_000):
        seconds, own, worker = (
            1000 * (value - base) / (count - 10) for value, base in zip(measure(count), start, strict=True)
        )
        print(f"{count} cases, for each: {seconds:.1f} ms, {own:.1f} kB in the command, {worker:.1f} kB in the worker")
