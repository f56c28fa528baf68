"""The exception for misuse, the exceptions that give a check's verdict, and helpers for their messages."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import attrs

from gradspec._core.faults import ErrorMap, Facts, Kind, Place
from gradspec._core.user_code import SourceLine, users_frames

_LONGEST_SUMMARY = 300
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory|bad_alloc|RESOURCE_EXHAUSTED")
# Sizes, addresses, generated names and temporary paths change from run to run.
_VARYING_WORD = re.compile(r"[\w.~-]*(?:[/\\][\w.-]+){2,}|-?\b\w*\d(?:[\w.+-]*\w)?")
_SEVERAL_NUMBERS = re.compile(r"#(?:, #)+")
# Long enough to tell torch's errors apart. What follows is mostly advice or a dump of arguments.
_LONGEST_EXCEPTION_FACT = 120
_FEWEST_DIGITS = 4
_MOST_DIGITS = 17  # Enough to tell any two float64 values apart.


class UsageError(ValueError):
    """An entry, a rule or a selection is wrong. It is a ValueError, and its message names the cause.

    Examples:
        >>> try:
        ...     ModuleInfo(nn.Tanh, inputs=randn(3), batch_dims=0)
        ... except UsageError as error:
        ...     print(error)
        entry nn_Tanh: unknown option 'batch_dims'; did you mean 'batch_dim'?
    """


class CheckFailed(AssertionError):
    """Fails a case because the module or the backend is wrong. Any AssertionError does too, but carries no details.

    Args:
        summary: What is wrong, in one line.
        *details: Further lines, such as the likely cause.
        kind: The result's `kind`.
        tensor: The label of the wrong tensor.
        suggestion: The option of an entry that would declare this behaviour.

    Examples:
        >>> print(CheckFailed("the output is negative", "an abs() is missing?"))
        the output is negative
        an abs() is missing?
    """

    def __init__(
        self,
        summary: str,
        *details: str,
        kind: Kind = Kind.BROKEN_CONTRACT,
        tensor: str = "",
        suggestion: str = "",
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.details = list(details)
        self.kind = kind
        self.tensor = tensor
        self.suggestion = suggestion
        #: The labels of all wrong tensors, where the check knows of more than `tensor`.
        self.tensors: tuple[str, ...] = ()
        #: Names the root cause. Failures of a run with the same text here are one finding, whatever their kinds.
        self.cause = ""
        #: Describes the exception behind the failure. Unlike `__cause__`, it survives the trip from another process.
        self.raised: Facts | None = None
        #: The circumstances, such as "with strided inputs", the outermost first.
        self.circumstances: list[str] = []
        self.place = Place()
        self.error_map: ErrorMap | None = None
        self.allowance_used: float | None = None
        #: Something smaller than the module that shows the bug, for a script that reproduces it.
        self.witness: Any = None
        #: The trial of the submodule that it was found in, if not in the whole.
        self.part: Any = None

    def locate(self, **fields: Any) -> None:
        """Set fields of `place`, and keep the others."""
        self.place = attrs.evolve(self.place, **fields)

    def advise(self, advice: str, option: str) -> None:
        """Add a line that names the entry's option, such as `inplace=True`, that declares this behaviour."""
        self.details.append(f"{advice} set {option} on the entry")
        self.suggestion = option

    @property
    def headline(self) -> str:
        """The first line of the message: the circumstances, and then the summary."""
        return ": ".join([*self.circumstances, self.summary])

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.details, *self.place.lines()])


class NoResult(Exception):
    """Ends a case as an `error`: it could not go on, which says nothing about the module. No check catches it."""

    def __init__(self, message: str, kind: Kind = Kind.INTERNAL) -> None:  # Pickle needs the default.
        super().__init__(message)
        self.kind = kind


class NoVerdict(Exception):
    """The base of the exceptions that end a check which neither passed nor failed."""

    kind: ClassVar[Kind]


class Inconclusive(NoVerdict):
    """Ends a case as `inconclusive`: the check could not decide. Say in the message what would help.

    Examples:
        >>> @register_check("needs_rows")
        ... def check_rows(trial):
        ...     if len(trial.call.args[0]) < 2:
        ...         raise Inconclusive("one row shows nothing; give two or more")
    """

    kind = Kind.UNDECIDED


class NothingCompared(Inconclusive):
    """Everything that was compared was zero, not finite or empty."""

    kind = Kind.NOTHING_COMPARED


class NotRepeatable(Inconclusive):
    """Two evaluations from the same state differ, so no other difference means anything."""


class Unsupported(NoVerdict):
    """Ends a case as `unsupported`: a backend does not support the module. If the entry claims support, the case fails.

    Examples:
        >>> @register_check("on_my_chip")
        ... def check_chip(trial):
        ...     if trial.dtype == torch.float64:
        ...         raise Unsupported("the chip has no float64")
    """

    kind = Kind.REFUSAL
    refutes_claim = True


class Unavailable(Unsupported):
    """The backend is not installed or usable here, which says nothing about the module."""

    refutes_claim = False


class NotApplicable(NoVerdict):
    """Ends a case as `skipped`: the check has nothing to test on this sample.

    Examples:
        >>> @register_check("needs_weights")
        ... def check_weights(trial):
        ...     if not list(trial.build().parameters()):
        ...         raise NotApplicable("the module has no parameter")
    """

    kind = Kind.NOT_APPLICABLE


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name, which suggests the nearest known one or else lists the choices."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices) or 'none'}"
    return f"unknown {kind} {name!r}; {advice}"


def listed(names: Iterable[object], most: int = 6) -> str:
    """Join the first `most` names with commas, and add an ellipsis if there are more."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (", ..." if texts[most:] else "")


def number(value: complex, beside: complex | None = None) -> str:
    """Format a number with four digits, or with as many as it takes to tell it from `beside`."""
    if isinstance(value, int):
        return str(value)
    # Adding 0 turns a negative zero into a positive one.
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS):
        if beside is None or f"{value:.{digits}g}" != f"{beside:.{digits}g}":
            return f"{value + 0:.{digits}g}"
    return f"{value + 0:.{_FEWEST_DIGITS}g}"


def summarize(error: BaseException) -> str:
    """Return an exception's type and the first line of its text."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    if "TorchScript interpreter" in lines[0]:  # A traceback follows; the cause comes last.
        lines = [lines[-1].removeprefix("RuntimeError: ")]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if len(text) > _LONGEST_SUMMARY:
        text = text[: _LONGEST_SUMMARY - 3] + "..."
    return f"{type(error).__name__}: {text}"


def _last_users_line(error: BaseException) -> str:
    frames = users_frames(error)
    return f"{frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}" if frames else ""


def describe(error: BaseException) -> str:
    """Return an exception's summary and, on a second line, the innermost user code in its traceback."""
    line = _last_users_line(error)
    return f"{summarize(error)}\nat {line}" if line else summarize(error)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception, and then each that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)  # The second is torch.compile's way.


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}") is not None


def failure_from(error: BaseException, lead: str = "", kind: Kind = Kind.EXCEPTION) -> CheckFailed:
    """Turn an exception into a failure at the user's line. The message starts with `lead`."""
    failure = CheckFailed(f"{lead} {summarize(error)}".lstrip(), kind=kind)
    failure.locate(source=_last_users_line(error))
    failure.__cause__ = error
    failure.raised = _exception_facts(error)
    return failure


def _exception_facts(error: BaseException) -> Facts:
    """Describe an exception and the innermost user statement that it passed through."""
    name, colon, text = summarize(error).partition(":")
    text = _SEVERAL_NUMBERS.sub("#", _VARYING_WORD.sub("#", text))
    exception = " ".join(f"{name}{colon}{text}".split())[:_LONGEST_EXCEPTION_FACT].strip()
    line = SourceLine.parse(_last_users_line(error))
    return Facts(exception=exception, raised_at=line.statement() if line else "")


def facts_of(error: BaseException) -> Facts:
    """Return what identifies a failure, or an exception that ended a case."""
    facts = Facts()
    for link in causes(error):
        if isinstance(link, CheckFailed) and link.raised is not None:
            facts = link.raised
            break
        if not isinstance(link, (CheckFailed, NoVerdict, NoResult, UsageError)):
            facts = _exception_facts(link)
            break
    if not isinstance(error, CheckFailed):
        return facts
    tensors = sorted({error.tensor, *error.tensors} - {""})
    return attrs.evolve(facts, tensors=tensors, cause=error.cause)


@contextmanager
def must_work(action: str) -> Iterator[None]:
    """Turn an exception inside the block into a failure, since the module or the backend caused it."""
    try:
        yield
    except (CheckFailed, NoVerdict, NoResult, UsageError):
        raise
    except Exception as error:
        if any(map(is_out_of_memory, causes(error))):
            raise NoResult(f"{action} ran out of memory: {summarize(error)}", Kind.OUT_OF_MEMORY) from error
        raise failure_from(error, f"{action} raised") from error


@contextmanager
def entry_code(action: str) -> Iterator[None]:
    """Turn an exception inside the block into a UsageError, since the entry's own code caused it."""
    try:
        yield
    except (CheckFailed, NoVerdict, NoResult, UsageError):
        raise
    except Exception as error:
        raise UsageError(f"{action} raised {describe(error)}") from error


@contextmanager
def within(circumstance: str) -> Iterator[None]:
    """Put a circumstance, such as "with strided inputs", in front of any failure raised inside the block."""
    try:
        yield
    except CheckFailed as failure:
        if circumstance:
            failure.circumstances.insert(0, circumstance)
        raise


@contextmanager
def explaining(*details: str) -> Iterator[None]:
    """Add lines, such as the likely cause, to any failure raised inside the block."""
    try:
        yield
    except CheckFailed as failure:
        failure.details += details
        raise


Exceptions = tuple[type[BaseException], ...]
