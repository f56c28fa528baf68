"""Rules: skips, strict expected failures and tolerances, each with a reason."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

import attrs
import torch
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version
from typing_extensions import Unpack

from gradspec._core.compare import Tolerance
from gradspec._core.dtypes import Dtypes, as_dtypes
from gradspec._core.errors import UsageError, unknown
from gradspec._spec import validation as v
from gradspec._spec.samples import is_pattern

Names = str | Iterable[str] | None


@attrs.frozen
class Address:
    """Where a case is. `check` is a check's name, or the name of a user's test without `test_`."""

    entry: str
    check: str
    group: str
    device: str
    dtype: torch.dtype
    training: bool
    test_class: str = "TestModule"
    sample: str | None = None


def _as_versions(given: str | SpecifierSet | None) -> SpecifierSet | None:
    try:
        return None if given is None else SpecifierSet(str(given), prereleases=True)
    except InvalidSpecifier:
        raise UsageError(f"torch must be a version specifier such as '==2.9.*' or '<2.13', not {given!r}") from None


def _optional_dtypes(given: object) -> Dtypes:
    return () if given is None else as_dtypes(given)


@attrs.frozen(kw_only=True)
class Rule:
    """Made by `skip`, `xfail` and `tolerance`. A selector that is empty matches everything."""

    action: Literal["skip", "xfail", "tolerance", "only", "decorate"]
    reason: str = attrs.field(validator=v.explanation)
    checks: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    entry: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    device: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    sample: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    dtype: Dtypes = attrs.field(default=(), converter=_optional_dtypes)
    mode: str | None = attrs.field(
        default=None, validator=v.must_be("'train' or 'eval'", lambda value: value in (None, "train", "eval"))
    )
    torch: SpecifierSet | None = attrs.field(default=None, converter=_as_versions)
    test_class: str | None = None
    active_if: bool | Callable[[dict[str, Any]], bool] = True
    raises: tuple[type[BaseException], ...] = attrs.field(
        default=(),
        converter=v.as_tuple,
        validator=v.must_be("exception classes", lambda kinds: all(map(v.is_exception_type, kinds))),
    )
    match: str = attrs.field(default="", validator=v.must_be("a regular expression", is_pattern))
    bounds: Tolerance | None = None
    decorator: Callable[..., Any] | None = None
    #: The file and the rule's number, if it was read from one. Its names then match in any letter case.
    source: str = ""
    #: Taken over from another suite, so it may name tests and devices that do not exist here.
    borrowed: bool = False

    def _names(self, name: str | None, listed: tuple[str, ...]) -> bool:
        if self.source and name is not None:
            return not listed or name.casefold() in map(str.casefold, listed)
        return not listed or name in listed

    def selects(self, at: Address) -> bool:
        """Whether the selectors match. A rule for one sample does not match a whole test."""
        names = {name.removeprefix("test_") for name in self.checks}
        return (
            (not names or at.check in names or at.group in names)
            and self.test_class in (None, at.test_class, "TestModule" if at.group else None)
            and self._names(at.entry, self.entry)
            and (not self.device or at.device in self.device)
            and (not self.dtype or at.dtype in self.dtype)
            and self._names(at.sample, self.sample)
            and self.mode in (None, "train" if at.training else "eval")
        )

    def fits_release(self) -> bool:
        return self.torch is None or Version(torch.__version__).base_version in self.torch

    def applies(self, at: Address) -> bool:
        if not self.selects(at) or not self.fits_release():
            return False
        if callable(self.active_if):
            return bool(self.active_if({"device": at.device, "dtype": at.dtype, "training": at.training}))
        return bool(self.active_if)

    def expects(self, message: str, causes: Iterable[type[BaseException]]) -> bool:
        """Whether a failure is the one that this expected failure describes."""
        is_kind = not self.raises or any(issubclass(cause, self.raises) for cause in causes)
        return is_kind and re.search(self.match, message) is not None

    def __str__(self) -> str:
        return (
            self.source
            or f"{self.action}({', '.join(map(repr, self.checks))}{', ' if self.checks else ''}reason={self.reason!r})"
        )


class Selectors(TypedDict, total=False):
    entry: Names
    device: Names
    dtype: torch.dtype | str | Iterable[torch.dtype | str] | None
    mode: Literal["train", "eval"] | None
    sample: Names
    torch: str | None


def _rule(checks: tuple[Names, ...], selectors: Selectors, **fields: Any) -> Rule:
    for key in selectors.keys() - Selectors.__optional_keys__:
        raise UsageError(f"{fields['action']}: {unknown('selector', key, sorted(Selectors.__optional_keys__))}")
    return Rule(checks=[name for given in checks for name in v.as_tuple(given)], **selectors, **fields)


def skip(*checks: Names, reason: str, **selectors: Unpack[Selectors]) -> Rule:
    """Does not run the cases that match: `skip("compile", device="cpu", reason="...")`."""
    return _rule(checks, selectors, action="skip", reason=reason)


def xfail(
    *checks: Names,
    reason: str,
    raises: type[BaseException] | tuple[type[BaseException], ...] | None = None,
    match: str = "",
    **selectors: Unpack[Selectors],
) -> Rule:
    """Each case that matches must fail: with the exception `raises` and a message that holds `match`, if given."""
    return _rule(checks, selectors, action="xfail", reason=reason, raises=raises, match=match)


def tolerance(
    *checks: Names, reason: str, atol: float = 0.0, rtol: float = 0.0, **selectors: Unpack[Selectors]
) -> Rule:
    """Allows at least `atol + rtol * |expected|` for each element, in the cases that match."""
    if not all(isinstance(bound, (int, float)) and bound >= 0 for bound in (atol, rtol)) or not (atol or rtol):
        raise UsageError(f"tolerance needs a positive atol or rtol, not atol={atol!r} and rtol={rtol!r}")
    return _rule(checks, selectors, action="tolerance", reason=reason, bounds=Tolerance(atol, rtol))


def widest_tolerance(rules: Iterable[Rule]) -> Tolerance | None:
    found = None
    for rule in rules:
        if rule.bounds is not None:
            found = rule.bounds.widened(found)
    return found
