"""The pytest plugin. It imports neither gradspec nor torch, so projects that do not use them pay nothing."""

from __future__ import annotations

import importlib.util
import os
import re
from typing import Any

import pytest

_OPTIONS = {
    "check": "checks or groups to run, separated by commas",
    "device": "devices to run on, separated by commas",
    "dtype": "dtypes to run in, separated by commas",
    "seed": "the seed of the run",
    "rules": "an expectations file",
}
_GENERATED = re.compile(r"CPU::test\w*_cpu(_\w+)?$")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradspec")
    for name, text in _OPTIONS.items():
        group.addoption(f"--gradspec-{name}", action="append", metavar=name.upper(), help=text)


def pytest_configure(config: pytest.Config) -> None:
    """Test classes are made while their file is imported, and read the options from the environment."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in _OPTIONS:
        if values := config.getoption(f"gradspec_{name}"):
            separator = os.pathsep if name == "rules" else ","
            patch.setenv(f"GRADSPEC_{name.upper()}", values[-1] if name == "seed" else separator.join(values))


def _is_generated(item: pytest.Item) -> bool:
    return getattr(getattr(item, "cls", None), "_gradspec_generated", False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    narrowed = [name for name in ("check", "device", "dtype") if os.environ.get(f"GRADSPEC_{name.upper()}")]
    if narrowed and not session.testsfailed and not any(map(_is_generated, items)):
        chosen = ", ".join(f"{name} {os.environ[f'GRADSPEC_{name.upper()}']}" for name in narrowed)
        report = pytest.CollectReport("gradspec", "failed", f"nothing is selected by {chosen}", [])
        session.config.hook.pytest_collectreport(report=report)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [
        report
        for listed in terminalreporter.stats.values()
        for report in listed
        if isinstance(report, pytest.TestReport)
    ]
    reasons = [str(report.longrepr[2]) for report in reports if report.skipped and isinstance(report.longrepr, tuple)]
    counts = {
        status: sum(reason.removeprefix("Skipped: ").startswith(f"{status}: ") for reason in reasons)
        for status in ("inconclusive", "unsupported")
    }
    if any(counts.values()):
        listed = " and ".join(f"{count} {status}" for status, count in counts.items() if count)
        terminalreporter.write_line(f"gradspec: the skipped cases include {listed}; -rs says why")
    is_default = not os.environ.get("GRADSPEC_DEVICE") and any(_GENERATED.search(report.nodeid) for report in reports)
    if is_default and importlib.util.find_spec("torch_xla") is None:
        terminalreporter.write_line(
            "gradspec: XLA was not tested, since torch_xla is not installed; install the extra 'xla'"
        )
