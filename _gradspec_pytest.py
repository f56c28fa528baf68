"""The pytest plugin. It imports gradspec and torch only for a run that has tests of gradspec's."""

from __future__ import annotations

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
    "require": "checks or groups that must reach a verdict, separated by commas",
}
_FORMS = {"json": "JSON", "html": "one HTML page"}
_NARROWING = ("check", "device", "dtype")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradspec")
    for name, text in _SETTINGS.items():
        group.addoption(f"--gradspec-{name}", action="append", metavar=name.upper(), help=text)
    for name, form in _FORMS.items():
        group.addoption(f"--gradspec-{name}", metavar="FILE", help=f"write gradspec's report as {form}")
    group.addoption("--gradspec-strict", action="store_true", help="treat gradspec's warnings as failures")
    group.addoption(
        "--gradspec-against", metavar="REV", help="also compare with a git revision, or with a folder of snapshots"
    )
    group.addoption("--gradspec-record", metavar="FILE", help="write entries for the modules that the tests use")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start a recording before conftest.py is loaded, since that may import the project and build modules."""
    if output := early_config.known_args_namespace.gradspec_record:
        needs_server = "torch" not in sys.modules and "PYTEST_XDIST_WORKER" not in os.environ
        from gradspec._cli.pytest_recording import RecordingPlugin
        from gradspec._workers.fork_server import ForkServer

        if needs_server:
            ForkServer.start()
        early_config.pluginmanager.register(RecordingPlugin(early_config, output))


def pytest_configure(config: pytest.Config) -> None:
    """Pass the options on as environment variables, which test classes read while their file is imported."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in _SETTINGS:
        if values := config.getoption(f"gradspec_{name}"):
            separator = os.pathsep if name == "rules" else ","
            patch.setenv(f"GRADSPEC_{name.upper()}", values[-1] if name == "seed" else separator.join(values))
    if config.getoption("gradspec_strict"):
        patch.setenv("GRADSPEC_STRICT", "1")
    if against := config.getoption("gradspec_against"):
        patch.setenv("GRADSPEC_AGAINST", against)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Results(config))


def _is_generated(item: pytest.Item) -> bool:
    return getattr(getattr(item, "cls", None), "_gradspec_generated", False)


def _has_left_templates_empty() -> bool:
    classes = sys.modules.get("gradspec._frontends.classes")
    return classes is not None and bool(classes.EMPTY_TEMPLATES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    """Fail the collection if the selection leaves none of gradspec's tests, so that the run does not look green."""
    if _has_left_templates_empty() and not session.testsfailed and not any(map(_is_generated, items)):
        chosen = {name: os.environ.get(f"GRADSPEC_{name.upper()}") for name in _NARROWING}
        described = ", ".join(f"{name} {value}" for name, value in chosen.items() if value) or "[tool.gradspec]"
        report = pytest.CollectReport("gradspec", "failed", f"nothing is selected by {described}", [])
        session.config.hook.pytest_collectreport(report=report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Function, call: Any) -> Generator[None, Any, Any]:
    """Attach a test's results to its report, which is how they get from an xdist worker to the main process."""
    report = yield
    if call.when == "teardown" and hasattr(item, "gradspec_results"):
        report.gradspec_results = item.gradspec_results
    if report.failed and _is_generated(item) and not hasattr(item, "gradspec_results"):
        report.gradspec_lost_results = hasattr(vars(item.cls).get(item.name), "_gradspec_gives_results")
    return report


def _environment(devices: list[str]) -> dict[str, Any]:
    from gradspec._report.report import environment
    from gradspec._run.settings import load_settings

    return environment(load_settings().seed, list(dict.fromkeys(devices)))


class _Results:
    """Collects the results of gradspec's cases, for the summary and the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.results: list[dict[str, Any]] = []
        self.has_lost_results = False
        self.required_but_not_run: list[str] = []
        self.files = None
        self.report: Any = None
        paths = {form: config.getoption(f"gradspec_{form}") for form in _FORMS}
        if "-" in paths.values():
            raise pytest.UsageError("pytest needs standard output for itself; give gradspec's report a file")
        if any(paths.values()) and not config.option.collectonly:
            from gradspec._core.errors import UsageError
            from gradspec._report.files import ReportFiles

            try:
                self.files = ReportFiles(**paths)
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None

    def pytest_sessionstart(self) -> None:
        if self.files is not None:
            self.files.begin(_environment([]))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.has_lost_results |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        has_crashed = report.when not in ("setup", "call", "teardown")  # That is how xdist reports a lost worker.
        self.has_lost_results |= has_crashed or getattr(report, "gradspec_lost_results", False)
        if results := getattr(report, "gradspec_results", ()):
            self.results += results
            if self.files is not None:
                self.files.append(results)

    def _apply_requirements(self, results: list[Any]) -> tuple[list[Any], bool]:
        """Judge the results by `--gradspec-require`. Return them, and whether every required check was selected."""
        from gradspec._report.results import held_to
        from gradspec._run.settings import load_settings
        from gradspec._run.toml_files import check_names

        required = check_names("require", load_settings().require)
        selected = {name for result in results for name in (result.check, result.group)}
        tried = {name for result in results if result.status != "skipped" for name in (result.check, result.group)}
        # A check that only pyproject.toml requires may be deselected by hand, as with -k.
        demanded = required if os.environ.get("GRADSPEC_REQUIRE") else selected.intersection(required)
        self.required_but_not_run = sorted(set(demanded) - tried)
        return held_to(required, results), selected.issuperset(demanded)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.files is None and not self.results:
            return
        from gradspec._report.report import Report
        from gradspec._report.stored_results import from_json
        from gradspec._run.baseline_notes import baseline_notes

        results = sorted(map(from_json, self.results), key=lambda result: result.entry)
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        is_complete = has_ended and not self.has_lost_results
        if is_complete and any(result.required or os.environ.get("GRADSPEC_REQUIRE") for result in results):
            results, is_complete = self._apply_requirements(results)
        if self.required_but_not_run:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        environment = _environment([result.device for result in results])
        self.report = Report(results, environment, is_complete, baseline_notes(results))
        if self.files is not None:
            self.files.write(self.report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.report is not None and self.report.results:
            from gradspec._report.pytest_summary import summary_lines

            for line in [*summary_lines(self.report), *(f"gradspec: {note}" for note in self.report.notes)]:
                terminalreporter.write_line(line)
        for name in self.required_but_not_run:
            terminalreporter.write_line(f"gradspec: {name} is required, but no case ran", red=True)
        counts = Counter(result["status"] for result in self.results)
        if undecided := [f"{counts[status]} {status}" for status in ("inconclusive", "unsupported") if counts[status]]:
            line = f"gradspec: the skipped cases include {' and '.join(undecided)}; -rs or --gradspec-html says why"
            terminalreporter.write_line(line)
