"""The pytest plugin. It imports gradspec and torch only for a run that has tests of gradspec's."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

_SETTINGS = {
    "check": "checks or groups to run, separated by commas",
    "device": "devices to run on, separated by commas",
    "dtype": "dtypes to run in, separated by commas",
    "seed": "the seed of the run",
    "rules": "an expectations file",
    "require": "checks or groups that must prove something, separated by commas",
}
_FORMS = {"json": "JSON", "html": "one HTML page"}
_NARROWING = ("check", "device", "dtype")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradspec")
    for name, text in _SETTINGS.items():
        group.addoption(f"--gradspec-{name}", action="append", metavar=name.upper(), help=text)
    for name, form in _FORMS.items():
        group.addoption(f"--gradspec-{name}", metavar="FILE", help=f"write gradspec's report as {form}")
    group.addoption("--gradspec-record", metavar="FILE", help="write entries for the modules that the tests use")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A recording starts before conftest.py, which may import the project and build modules."""
    if output := early_config.known_args_namespace.gradspec_record:
        is_fresh_process = "torch" not in sys.modules
        from gradspec._cli.pytest_recording import RecordingPlugin

        early_config.pluginmanager.register(RecordingPlugin(early_config, output, is_fresh_process))


def pytest_configure(config: pytest.Config) -> None:
    """Test classes are made while their file is imported, and read the options from the environment."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in _SETTINGS:
        if values := config.getoption(f"gradspec_{name}"):
            separator = os.pathsep if name == "rules" else ","
            patch.setenv(f"GRADSPEC_{name.upper()}", values[-1] if name == "seed" else separator.join(values))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Results(config))


def _is_generated(item: pytest.Item) -> bool:
    return getattr(getattr(item, "cls", None), "_gradspec_generated", False)


def _has_left_templates_empty() -> bool:
    classes = sys.modules.get("gradspec._frontends.classes")
    return classes is not None and bool(classes.EMPTY_TEMPLATES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    """A selection that leaves none of gradspec's tests must not look green."""
    if _has_left_templates_empty() and not session.testsfailed and not any(map(_is_generated, items)):
        chosen = {name: os.environ.get(f"GRADSPEC_{name.upper()}") for name in _NARROWING}
        described = ", ".join(f"{name} {value}" for name, value in chosen.items() if value) or "[tool.gradspec]"
        report = pytest.CollectReport("gradspec", "failed", f"nothing is selected by {described}", [])
        session.config.hook.pytest_collectreport(report=report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    """On the report, the results also travel from an xdist worker."""
    report = yield
    if call.when == "teardown" and hasattr(item, "gradspec_results"):
        report.gradspec_results = item.gradspec_results
    return report


class _Results:
    """Collects the results of gradspec's cases, for the summary and the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.results: list[dict[str, Any]] = []
        self.files = None
        paths = {form: config.getoption(f"gradspec_{form}") for form in _FORMS}
        if any(paths.values()):
            from gradspec._core.errors import UsageError
            from gradspec._report.files import ReportFiles

            try:
                self.files = ReportFiles(**paths)
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.results += getattr(report, "gradspec_results", ())

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.files is None:
            return
        from gradspec._report.report import Report, environment
        from gradspec._report.stored_results import from_json
        from gradspec._run.settings import load_settings

        results = sorted(map(from_json, self.results), key=lambda result: result.entry)
        described = environment(load_settings().seed, list(dict.fromkeys(result.device for result in results)))
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        self.files.write(Report(results, described, has_ended))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = Counter(result["status"] for result in self.results)
        if unproved := [f"{counts[status]} {status}" for status in ("inconclusive", "unsupported") if counts[status]]:
            line = f"gradspec: the skipped cases include {' and '.join(unproved)}; -rs or --gradspec-html says why"
            terminalreporter.write_line(line)
        if self.results and not os.environ.get("GRADSPEC_DEVICE") and importlib.util.find_spec("torch_xla") is None:
            line = "gradspec: XLA was not tested, since torch_xla is not installed; install the extra 'xla'"
            terminalreporter.write_line(line)
