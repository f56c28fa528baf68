"""Turns results into unittest's outcomes."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Sequence
from typing import Any, NoReturn

from gradspec._core.plain_text import one_line
from gradspec._frontends.python_warnings import show_warnings
from gradspec._report import github, wording
from gradspec._report.results import Result, Status
from gradspec._report.stored_results import to_json

__unittest = True  # Keeps these frames out of tracebacks.


class CaseError(RuntimeError):
    """The entry is broken, or the case crashed."""


class _WithExpectedFailures:
    """Wraps unittest's result object, and reports a marked skip as an expected failure.

    unittest must know before a test runs whether it is expected to fail. For ours, that is known only afterwards.
    """

    def __init__(self, result: Any) -> None:
        vars(self)["_result"] = result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._result, name, value)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if not isinstance(test, GeneratedTest) or not test.has_failed_as_expected:
            return self._result.addSkip(test, reason)
        try:
            raise AssertionError(f"expected failure: {reason}")
        except AssertionError:
            why = [reason] if test.is_under_pytest else []
            return self._result.addExpectedFailure(test, sys.exc_info(), *why)


class GeneratedTest(unittest.TestCase):
    """A base of every class that `instantiate_device_type_tests` makes."""

    has_failed_as_expected = False
    is_under_pytest = False

    def run(self, result: Any = None) -> Any:
        if result is None:
            return super().run()
        self.has_failed_as_expected = False
        self.is_under_pytest = type(result).__module__.startswith("_pytest")
        self._gradspec_runner = result
        super().run(_WithExpectedFailures(result))  # type: ignore[arg-type]
        return result

    def fail_as_expected(self, reason: str) -> NoReturn:
        self.has_failed_as_expected = True
        raise unittest.SkipTest(one_line(reason))

    def end_with(self, result: Result) -> None:
        """Fail, skip or pass the running test or subtest as the result says."""
        __tracebackhide__ = True
        if not result.ok:
            text = github.inert("\n  ".join([wording.headline(result), *wording.details(result)]))
            raise (CaseError if result.status is Status.ERROR else AssertionError)(text)
        reason = github.inert(one_line(wording.first_line(result)))
        if result.status is Status.XFAILED:
            self.fail_as_expected(reason)
        if result.status is Status.SKIPPED:
            raise unittest.SkipTest(reason)
        if result.status not in (Status.PASSED, Status.WARNING):
            raise unittest.SkipTest(f"{result.status}: {reason}")

    def conclude(self, results: Sequence[Result]) -> None:
        """End the test with the outcome of its worst sample. Other samples that need a look become subtests."""
        __tracebackhide__ = True
        if not results:
            raise unittest.SkipTest("every sample is quick, and does not get this check")
        if self.is_under_pytest:  # The plugin takes them from the test's item, for its summary and its reports.
            self._gradspec_runner.gradspec_results = list(map(to_json, results))
        else:
            show_warnings(list(results))
        worst = _worst(results)
        for result in results:
            # pytest would show a skipped subtest as a skip of the whole test. The plugin's summary counts it instead.
            is_shown = not result.ok or (result.status is Status.INCONCLUSIVE and not self.is_under_pytest)
            if is_shown and result is not worst:
                with self.subTest(sample=result.sample):
                    self.end_with(result)
        self.end_with(worst)


def _worst(results: Sequence[Result]) -> Result:
    """Return the result that decides the test. A test is skipped only if none of its samples was verified."""
    if red := [result for result in results if not result.ok]:
        return red[-1]
    order = (Status.XFAILED, Status.WARNING, Status.PASSED, Status.INCONCLUSIVE, Status.UNSUPPORTED, Status.SKIPPED)
    return min(results, key=lambda result: order.index(result.status))
