"""Tells why a guess raised: the library rejected it, it does not fit, or the library has a bug."""

from __future__ import annotations

import dis
import enum
import linecache
import re
import traceback
from types import FrameType, ModuleType, TracebackType

import attrs
from torch import nn

from gradspec._authoring.sampling.hints import is_imported_in_file
from gradspec._authoring.sampling.interface import Guess, Interface
from gradspec._core import trees
from gradspec._core.errors import is_out_of_memory, summarize
from gradspec._core.user_code import is_users_file

_WRONG_CALL = re.compile(
    r"got multiple values for|unexpected keyword argument|missing \d+ required|takes .* positional arguments? but"
)
# Torch raises these where the machine, or the size of the guess, is at fault.
_NOT_THE_MODULE = re.compile(
    r"CUDA|NVIDIA|process group|Expected more than 1 (value|spatial)|too small|can't be greater than|"
    r"[Pp]adding size should be less|must be divisible"
)
# Libraries that raise on behalf of the code that calls them.
_VALIDATORS = ("beartype", "typeguard", "jaxtyping", "pydantic", "huggingface_hub", "attr")
_ASSERTING_FUNCTIONS = ("_assert", "_check_with")
_ABSTRACT_NAME = re.compile(r"Base|Abstract|Mixin|^_")


class Cause(enum.Enum):
    """Why a guess did not work."""

    #: The library's own `raise` or `assert`, a missing dependency, or one of our limits.
    REJECTED = enum.auto()
    #: Any other exception. It is a bug only if the guess is known to be valid.
    ACCIDENT = enum.auto()
    #: An undefined name or a wrong call inside the library, which no sizes or inputs explain.
    MISTAKE = enum.auto()
    NOT_FINITE = enum.auto()


class Unusable(Exception):
    """The module raised nothing, but the guess makes no useful sample."""


class TooLarge(Unusable):
    """The module has more weights than the search allows."""


class NotFinite(Unusable):
    """The output holds NaN or infinity."""


@attrs.frozen
class Crash:
    """An exception, reduced to what the search needs."""

    cause: Cause
    summary: str
    #: The line number in each frame of the user's code, outermost first. A greater trail got further.
    trail: tuple[int, ...] = ()
    #: The words of the message and of the lines that were running.
    words: frozenset[str] = frozenset()
    #: Parameters of inner constructors that the message names, and that `**kwargs` may reach.
    inner_options: tuple[str, ...] = ()
    is_too_large: bool = False


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_raise_statement(last: TracebackType) -> bool:
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_deliberate(error: BaseException, package: str) -> bool:
    """Return whether the package raised the error with `raise` or `assert`, itself or through a validator."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    if frame.f_code.co_name == "__getattr__" or not _is_raise_statement(last):
        return False
    return _package_of(frame) in (package, *_VALIDATORS) or frame.f_code.co_name in _ASSERTING_FUNCTIONS


def _lacks_dependency(error: BaseException, frame: FrameType, line: str) -> bool:
    """Return whether the line uses a name whose optional import has failed, so that it is undefined or None."""
    if isinstance(error, (ImportError, OSError)) or type(error).__name__.endswith("ImportError"):
        return True
    names = [word for word in re.findall(r"(?<![.\w])\w+", line) if word not in frame.f_locals]
    unbound = [name for name in names if frame.f_globals.get(name) is None]
    is_candidate = isinstance(error, NameError) or "NoneType" in str(error)
    return is_candidate and any(is_imported_in_file(frame.f_globals["__name__"], name) for name in unbound)


def _is_missing_attribute(error: AttributeError, interface: Interface) -> bool:
    """Return whether a layer or a Python module lacks an attribute that neither a subclass nor a method supplies."""
    owner = getattr(error, "obj", None)
    if isinstance(owner, ModuleType):
        return True
    if not isinstance(owner, nn.Module):
        return False
    if type(owner) is not interface.kind:
        return True
    is_base_class = bool(interface.kind.__subclasses__() or _ABSTRACT_NAME.search(interface.kind.__name__))
    return not is_base_class and not interface.hints.is_set_after_construction(error.name or "")


def _is_mistake(error: BaseException, interface: Interface, line: str) -> bool:
    if isinstance(error, AttributeError):
        return _is_missing_attribute(error, interface)
    if isinstance(error, TypeError) and _WRONG_CALL.search(str(error)):
        # A call that passes on `*args` or `**kwargs` may merely pass on what the guess lacks.
        return not re.search(r"\*(args|\*\w*kw\w*)", line)
    return isinstance(error, NameError)


def _statement_at(frame: FrameType, number: int) -> str:
    """Return the line, with those that follow until its brackets are closed."""
    lines = linecache.getlines(frame.f_code.co_filename)[max(number - 1, 0) :]
    text = ""
    for line in lines:
        text += line
        if text.count("(") <= text.count(")"):
            break
    return text


def _blames_given_layer(error: BaseException, guess: Guess) -> bool:
    """Return whether the error says that a layer of the guess is not the kind of layer that the class needs."""
    given = [leaf.value for leaf in trees.leaves((guess.init, guess.inputs))]
    kinds = {
        value if isinstance(value, type) else type(value) for value in given if isinstance(value, (nn.Module, type))
    }
    if isinstance(error, AttributeError):
        return type(getattr(error, "obj", None)) in kinds
    return isinstance(error, TypeError) and any(f"{kind.__name__}." in str(error) for kind in kinds)


def _cause(error: BaseException, interface: Interface, guess: Guess, frames: list[tuple[FrameType, int]]) -> Cause:
    if isinstance(error, NotFinite):
        return Cause.NOT_FINITE
    if not frames or isinstance(error, (Unusable, NotImplementedError, SystemExit)) or is_out_of_memory(error):
        return Cause.REJECTED
    frame, number = frames[-1]
    line = _statement_at(frame, number)
    package = interface.kind.__module__.partition(".")[0]
    if _is_deliberate(error, package) or _lacks_dependency(error, frame, line) or _NOT_THE_MODULE.search(str(error)):
        return Cause.REJECTED
    if _blames_given_layer(error, guess):
        return Cause.REJECTED
    return Cause.MISTAKE if _is_mistake(error, interface, line) else Cause.ACCIDENT


def crash_from(error: BaseException, interface: Interface, guess: Guess) -> Crash:
    """Classify an exception that building or calling the module raised."""
    passed = traceback.walk_tb(error.__traceback__)
    frames = [(frame, number) for frame, number in passed if is_users_file(frame.f_code.co_filename)]
    statements = [_statement_at(frame, number) for frame, number in frames]
    words = frozenset(re.findall(r"\w+", " ".join([str(error)[:1000], *statements])))
    inner = re.findall(r"'(\w+)'", str(error)) if "required" in str(error) else []
    for frame, _ in frames[1:]:
        if frame.f_code.co_name == "__init__":
            parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
            inner += [name for name in parameters if name in words and frame.f_locals.get(name, 0) is None]
    return Crash(
        _cause(error, interface, guess, frames),
        summarize(error),
        tuple(number for _, number in frames),
        words,
        tuple(inner),
        is_too_large=isinstance(error, TooLarge) or is_out_of_memory(error),
    )
