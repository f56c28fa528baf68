"""The cost of the database: collection beside importing torch, the eager checks, the default run, and each check."""

import subprocess
import sys
import time
from collections import Counter

from measuring import measured_run

COLLECT = (
    "import gradspec, modules_db; gradspec.instantiate_device_type_tests(gradspec.suite(modules_db.module_db), {})"
)


def seconds_for(code):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - start


def show(title, *words):
    report, seconds, _, worker = measured_run(*words)
    print(f"{title}: {seconds:.0f} s, largest worker {worker:.0f} MB; {repr(report).splitlines()[-1]}", flush=True)
    return report


if __name__ == "__main__":
    bare, collected = (min(seconds_for(code) for _ in range(3)) for code in ("import torch", COLLECT))
    print(f"importing torch: {bare:.1f} s; with collection: {collected:.1f} s", flush=True)
    show("eager checks", "--device", "cpu", "--check", "values,gradients,contract")
    report, seconds, counts = show("default run"), Counter(), Counter()
    for result in report.results:
        seconds[result.check, result.device] += result.seconds
        counts[result.check, result.device] += 1
    for (check, device), total in seconds.most_common():
        print(f"  {check} on {device}: {total:.0f} s, {1000 * total / counts[check, device]:.0f} ms a case")
    if not report.ok:
        print(report)
