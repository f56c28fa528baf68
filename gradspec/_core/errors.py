"""Exceptions for misuse, and those with which a check gives a verdict other than a pass."""

from __future__ import annotations

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from gradspec._core.error_map import ErrorMap

_LIBRARY_FOLDERS = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"))


class UsageError(ValueError):
    """An entry, a rule or a selection is wrong."""


class CheckFailed(AssertionError):
    """The module or the back end is wrong."""

    error_map: ErrorMap | None = None

    def add_line(self, line: str) -> None:
        self.args = (f"{self}\n{line}",)


class NoVerdict(Exception):
    """A check ended without proving anything."""


class Inconclusive(NoVerdict):
    """The numerics could not decide."""


class Unsupported(NoVerdict):
    """A back end declined the module."""

    refutes_claim = True


class Unavailable(Unsupported):
    """The back end does not exist here, which says nothing about the module."""

    refutes_claim = False


class NotApplicable(NoVerdict):
    """The check has nothing to test on this sample."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is no known `kind`, with the nearest one or else the choices."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices) or 'none'}"
    return f"unknown {kind} {name!r}; {advice}"


def summarize(error: BaseException) -> str:
    """An exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    if "TorchScript interpreter" in lines[0]:  # A traceback follows; the cause comes last.
        lines = [lines[-1].removeprefix("RuntimeError: ")]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text if len(text) <= 300 else text[:297] + '...'}"


def is_users_file(filename: str) -> bool:
    if filename.startswith("<") or "torch" in Path(filename).parts:
        return False
    own, standard = _LIBRARY_FOLDERS
    return not filename.startswith(own + "/") and ("site-packages" in filename or not filename.startswith(standard))


def describe(error: BaseException) -> str:
    """An exception in one line, and under it the last place in the user's code that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f"\nat {frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}" if frames else ""
    return summarize(error) + place


@contextmanager
def _raising(kind: type[Exception], action: str) -> Iterator[None]:
    try:
        yield
    except (CheckFailed, NoVerdict, UsageError):
        raise
    except Exception as error:
        raise kind(f"{action} raised {describe(error)}") from error


def must_work(action: str) -> AbstractContextManager[None]:
    """An exception inside is the module's or the back end's fault."""
    return _raising(CheckFailed, action)


def entry_code(action: str) -> AbstractContextManager[None]:
    """An exception inside means that the entry is broken."""
    return _raising(UsageError, action)


@contextmanager
def within(circumstance: str) -> Iterator[None]:
    """Says in front of a failure under what circumstance it happened."""
    try:
        yield
    except CheckFailed as failure:
        failure.args = (f"{circumstance}: {failure}" if circumstance else str(failure),)
        raise


@contextmanager
def may_decline(action: str, only_if: bool = True) -> Iterator[None]:
    """An exception inside is a refusal. A wrong value is still a failure."""
    try:
        yield
    except (NoVerdict, UsageError):
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, CheckFailed) else error
        if cause is None or not only_if:
            raise
        raise Unsupported(f"{action} declined: {summarize(cause)}") from cause
