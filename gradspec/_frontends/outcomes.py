"""Turns results into unittest's outcomes."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Sequence
from typing import Any, NoReturn

from gradspec._report import wording
from gradspec._report.results import RED, Result, Status

__unittest = True  # Keeps these frames out of tracebacks.
_EXPECTED = "expected failure: "


class CaseError(RuntimeError):
    """The entry is broken, or the case crashed."""


class _ExpectedFailures:
    """unittest fixes before a test whether it must fail. Ours is known afterwards, and arrives here as a skip."""

    def __init__(self, result: Any) -> None:
        vars(self)["_result"] = result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._result, name, value)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if not reason.startswith(_EXPECTED):
            return self._result.addSkip(test, reason)
        try:
            raise AssertionError(reason)
        except AssertionError:
            says_why = type(self._result).__module__.startswith("_pytest")
            return self._result.addExpectedFailure(test, sys.exc_info(), *[reason.removeprefix(_EXPECTED)][:says_why])


class ReportsExpectedFailures(unittest.TestCase):
    def run(self, result: Any = None) -> Any:
        if result is None:
            return super().run()
        super().run(_ExpectedFailures(result))  # type: ignore[arg-type]
        return result


def expected_failure(reason: str) -> NoReturn:
    raise unittest.SkipTest(_EXPECTED + wording.one_line(reason))


def _raise(result: Result) -> None:
    __tracebackhide__ = True
    if result.status in RED:
        text = "\n  ".join([wording.headline(result), *wording.details(result)])
        raise (AssertionError if result.status is Status.FAILED else CaseError)(text)
    reason = result.message.partition("\n")[0]
    if result.status is Status.XFAILED:
        expected_failure(reason)
    if result.status is not Status.PASSED:
        raise unittest.SkipTest(
            wording.one_line(reason if result.status is Status.SKIPPED else f"{result.status}: {reason}")
        )


def conclude(test: unittest.TestCase, results: Sequence[Result]) -> None:
    """Each of several samples is a subtest. The test itself passes only if one of them did."""
    __tracebackhide__ = True
    statuses = [result.status for result in results]
    is_red = any(status in RED for status in statuses)
    whole = None
    if len(results) == 1 or is_red:  # So that the test is never shown as passed beside its failed subtests.
        whole = next((result for result in reversed(results) if result.status in RED), results[0])
    elif Status.XFAILED in statuses or Status.PASSED not in statuses:
        whole = results[statuses.index(Status.XFAILED) if Status.XFAILED in statuses else 0]
    for result in results:
        is_told = (
            whole is not None and result.status is whole.status and result.status not in (*RED, Status.INCONCLUSIVE)
        )
        if result is not whole and result.status is not Status.XFAILED and not is_told:
            with test.subTest(sample=result.sample):
                _raise(result)
    if whole is not None:
        _raise(whole)
