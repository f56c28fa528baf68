"""PyTorch's own database of modules runs through the adapter."""

import subprocess
import sys

import pytest
from helpers import clean_environment

pytestmark = pytest.mark.slow

PROGRAM = """
import gradspec, torch
from torch.testing._internal.common_modules import module_db
torch.set_num_threads(1)  # The samples are tiny. On a busy machine, more threads only wait for each other.
results = gradspec.run(map(gradspec.from_torch, module_db), checks=["forward", "grad"], devices="cpu").results
ran = [result for result in results if result.status != "skipped"]
assert len(ran) > 3000 and any("PyTorch's database" in result.message for result in results)
assert not [result for result in ran if result.status == "error"]
decided = [result for result in ran if result.kind != "nothing_compared"]
assert len(decided) >= 0.98 * len(ran)
assert sum(result.status == "passed" for result in decided) >= 0.99 * len(decided)
"""


def test_pytorchs_own_database_runs_through_the_adapter():
    # In a process of its own, since the import freezes the flags of torch.backends. It has no time limit, because how
    # long thousands of cases take depends on what else the machine is doing.
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, env=clean_environment())
    assert done.returncode == 0, done.stderr
