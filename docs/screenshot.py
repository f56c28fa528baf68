"""Remakes the README's picture of the HTML report: python docs/screenshot.py. It needs Chromium on the PATH."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
ENTRIES = """
import torch
from gradspec import Causal, FunctionInfo, randn
from modules_db import block_db

def blocked_silu(x):
    whole = max(16, len(x) // 16 * 16)
    return torch.cat([torch.nn.functional.silu(x[:whole]), 0 * x[whole:]])

def centred_average(x):
    return torch.nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT

entries = [
    FunctionInfo(blocked_silu, inputs=randn(16, 30), dtypes="float32", batch_dim=0, twin=lambda x: x * x.sigmoid()),
    FunctionInfo(centred_average, inputs=randn(2, 8, 4), batch_dim=0, laws=Causal(dim=1)),
    *block_db,
]
"""


def main():
    browser = shutil.which("chromium") or shutil.which("google-chrome") or sys.exit("Chromium is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entries.py").write_text(ENTRIES)
        selection = ["--check", "values,gradients,contract,kernels,laws", "--device", "cpu", "--dtype", "float32"]
        command = [sys.executable, "-m", "gradspec", "run", "entries.py", *selection, "--html", "report.html"]
        subprocess.run(command, cwd=folder, check=False, stdout=subprocess.DEVNULL)
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        flags += [f"--user-data-dir={folder}/profile", "--window-size=1360,820", f"--screenshot={DOCS / 'report.png'}"]
        subprocess.run([browser, *flags, Path(folder, "report.html").as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main()
