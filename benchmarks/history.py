"""Counts how many released bugs of public libraries gradspec finds with no entry written by hand.

    python benchmarks/history.py [WORD ...]

For each bug in history.toml whose target contains one of the words, `gradspec check` runs on the release that has the
bug. The same entries then run on the release that fixed it. The bug counts as found if a case fails or warns only on
the first release, or if only that release's messages name the option at fault.

The environment needs torchvision, timm, transformers, diffusers, peft, kornia, einops and scipy, and Python 3.11 or
later. Each release is installed once, without its dependencies, into build/releases.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tomllib

from gradspec import Report

RELEASES = Path(__file__).parents[1] / "build" / "releases"
CHECKS = ["--check", "values,gradients,contract,kernels,laws", "--device", "cpu"]
# These say something about the run, and nothing about the module.
NO_VERDICT = ("timeout", "internal", "out_of_memory")
OFFLINE = {"HF_HUB_OFFLINE": "1", "LIGHTLY_DID_VERSION_CHECK": "True"}


def folder_with(requirement):
    """Install one release into a folder of its own, unless it is there already."""
    folder = RELEASES / requirement.replace("==", "-")
    if not folder.exists():
        options = ["--quiet", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return folder


def results_on(bug, release, words, folder):
    """Run a gradspec command with one release of the library, and return the results in its report, if any."""
    requirements = [f"{bug['package']}=={release}", *bug.get("needs", [])]
    path = os.pathsep.join(str(folder_with(requirement)) for requirement in requirements)
    report = Path(folder, f"{release}.json")
    command = [sys.executable, "-m", "gradspec", *words, *CHECKS, "--json", report]
    subprocess.run(command, cwd=folder, env=os.environ | OFFLINE | {"PYTHONPATH": path}, capture_output=True)
    return Report.load(report).results if report.exists() else []


def complaints(results):
    return [r for r in results if r.status in ("failed", "error", "warning") and r.kind not in NO_VERDICT]


def outcome_of(bug):
    """Return "failed", "warned", "missed" or "no entry", and the result that shows the bug."""
    buggy, fixed = bug["releases"]
    with tempfile.TemporaryDirectory() as folder:
        before = results_on(bug, buggy, ["check", bug["target"], "-o", "entries.py"], folder)
        if not before:
            return "no entry", None
        after = results_on(bug, fixed, ["run", "entries.py"], folder) if complaints(before) else []
    if not after:
        return "missed", None
    remaining = {(result.id, result.kind) for result in complaints(after)}
    option = bug.get("option")
    is_option_cleared = option and not any(option in result.message for result in complaints(after))
    evidence = [
        result
        for result in complaints(before)
        if (result.id, result.kind) not in remaining or (is_option_cleared and option in result.message)
    ]
    if not evidence:
        return "missed", None
    strongest = min(evidence, key=lambda result: result.status == "warning")
    return "warned" if strongest.status == "warning" else "failed", strongest


def main(words):
    bugs = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]
    counts = Counter()
    for bug in bugs:
        if not words or any(word in bug["target"] for word in words):
            outcome, result = outcome_of(bug)
            counts[outcome] += 1
            detail = f"  {result.check}[{result.sample}]: {result.message.splitlines()[0]}" if result else ""
            print(
                f"{outcome:8} {bug['package']} {bug['releases'][0]} {bug['target'].partition(':')[2]}{detail}",
                flush=True,
            )
    print(f"found {counts['failed'] + counts['warned']} of {counts.total()}: {dict(counts)}")


if __name__ == "__main__":
    main(sys.argv[1:])
