"""Rules: skips, strict expected failures and tolerances, each with a reason."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

import attrs
import torch
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version
from typing_extensions import Unpack

from gradspec._core.dtypes import Dtypes, as_dtypes
from gradspec._core.errors import Exceptions, UsageError, causes, unknown
from gradspec._core.tolerances import Tolerance
from gradspec._spec import validation as v

#: As a rule's device: every one that is not lazy.
EAGER = "eager"
Names = str | Iterable[str] | None
DtypeNames = torch.dtype | str | Iterable[torch.dtype | str] | None


@attrs.frozen(kw_only=True)
class Address:
    """Where a case is. `check` is a check's name, or the name of a user's test without `test_`."""

    entry: str
    check: str
    group: str = ""
    device: str
    dtype: torch.dtype
    training: bool
    is_eager: bool = True
    test_class: str = "TestModule"
    sample: str | None = None
    #: For a check with several cases on one sample, such as one for each law.
    variant: str | None = None


def _as_versions(given: str | SpecifierSet | None) -> SpecifierSet | None:
    try:
        return None if given is None else SpecifierSet(str(given), prereleases=True)
    except InvalidSpecifier:
        raise UsageError(f"torch must be a version specifier such as '==2.9.*' or '<2.13', not {given!r}") from None


def _optional_dtypes(given: object) -> Dtypes:
    return () if given is None else as_dtypes(given)


@attrs.frozen(kw_only=True)
class Rule:
    """What `skip`, `xfail` and `tolerance` return. Its fields are their arguments.

    Examples:
        >>> rule = skip("jit", device="cpu", reason="never compiled")
        >>> isinstance(rule, Rule), rule.action, rule.checks
        (True, 'skip', ('jit',))
    """

    action: ClassVar[str]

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
    #: The file and the rule's number, if it was read from one. Its names then match in any letter case,
    source: str = ""
    #: unless it says this.
    exact_case: bool = attrs.field(default=False, validator=v.boolean)
    #: Written for PyTorch's suite, so it may name tests, devices and dtypes that do not exist here.
    borrowed: bool = False
    #: Made by a `DecorateInfo` or `SkipInfo`, which may name a dtype that the entry lacks, or any device of torch's.
    is_translated: bool = False

    def _lists(self, name: str | None, names: tuple[str, ...]) -> bool:
        if self.source and not self.exact_case and name is not None:
            return not names or name.casefold() in map(str.casefold, names)
        return not names or name in names

    def covers_device(self, name: str, is_eager: bool) -> bool:
        return not self.device or name in self.device or (is_eager and EAGER in self.device)

    def selects(self, at: Address) -> bool:
        """Whether the selectors match. A rule for one sample does not match a whole test."""
        names = {name.removeprefix("test_") for name in self.checks}
        return (
            (not names or at.check in names or at.group in names)
            and self.test_class in (None, at.test_class, "TestModule" if at.group else None)
            and self._lists(at.entry, self.entry)
            and self.covers_device(at.device, at.is_eager)
            and (not self.dtype or at.dtype in self.dtype)
            and (self._lists(at.sample, self.sample) or self._lists(f"{at.sample}:{at.variant}", self.sample))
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

    def __str__(self) -> str:
        arguments = [*map(repr, self.checks), f"reason={self.reason!r}"]
        return self.source or f"{self.action}({', '.join(arguments)})"


@attrs.frozen(kw_only=True)
class Skip(Rule):
    action = "skip"


@attrs.frozen(kw_only=True)
class ExpectedFailure(Rule):
    action = "xfail"

    raises: Exceptions = attrs.field(default=(), converter=v.as_tuple, validator=v.exception_types)
    match: str = attrs.field(default="", validator=v.pattern)

    def expects(self, failure: BaseException) -> bool:
        """Whether the failure is the one that this rule describes."""
        is_kind = not self.raises or any(isinstance(cause, self.raises) for cause in causes(failure))
        return is_kind and re.search(self.match, str(failure)) is not None


@attrs.frozen(kw_only=True)
class WiderTolerance(Rule):
    action = "tolerance"

    bounds: Tolerance


@attrs.frozen(kw_only=True)
class AllowList(Rule):
    """Where a device has such rules, its cases that match none of them are skipped."""

    action = "only"


@attrs.frozen(kw_only=True)
class Decoration(Rule):
    """A test decorator whose meaning is not known. It is put around the case."""

    action = "decorate"

    decorator: Callable[..., Any]


Chosen = TypeVar("Chosen", bound=Rule)


def rules_of(kind: type[Chosen], rules: Iterable[Rule]) -> list[Chosen]:
    return [rule for rule in rules if isinstance(rule, kind)]


class Selectors(TypedDict, total=False):
    entry: Names
    device: Names
    dtype: DtypeNames
    mode: Literal["train", "eval"] | None
    sample: Names
    torch: str | None


def _rule(kind: type[Rule], checks: tuple[Names, ...], selectors: Selectors, **fields: Any) -> Rule:
    for key in selectors.keys() - Selectors.__optional_keys__:
        raise UsageError(f"{kind.action}: {unknown('selector', key, sorted(Selectors.__optional_keys__))}")
    return kind(checks=[name for given in checks for name in v.as_tuple(given)], **selectors, **fields)


def skip(*checks: Names, reason: str, **selectors: Unpack[Selectors]) -> Rule:
    """A rule that keeps the cases that match from running.

    Args:
        *checks: Checks or groups; by default all.
        reason: Why.
        **selectors: `entry`, `device`, `dtype`, `sample`, `mode` ("train" or "eval") and `torch` (a version specifier).
            What is left out matches everything. The device "eager" stands for every one that is not lazy.

    Examples:
        >>> entry = ModuleInfo(nn.Tanh, inputs=randn(3), skips=skip("jit", reason="never compiled"))
        >>> run(entry, checks="export", devices="cpu").results[0].status
        'skipped'
    """
    return _rule(Skip, checks, selectors, reason=reason)


def xfail(
    *checks: Names,
    reason: str,
    raises: type[BaseException] | Exceptions | None = None,
    match: str = "",
    **selectors: Unpack[Selectors],
) -> Rule:
    """A rule that expects each case that matches to fail. One that passes then fails, and an `error` stays one.

    Args:
        *checks: Checks or groups; by default all.
        reason: Why.
        raises: The exception that must be the cause.
        match: A regular expression that the message must hold.
        **selectors: As for `skip`.

    Examples:
        >>> known = xfail("grad", match="gives no gradient", reason="it detaches")
        >>> entry = FunctionInfo(torch.detach, inputs=randn(3), skips=known)
        >>> run(entry, checks="grad", devices="cpu").results[0].status
        'xfailed'
    """
    return _rule(ExpectedFailure, checks, selectors, reason=reason, raises=raises, match=match)


def tolerance(
    *checks: Names, reason: str, atol: float = 0.0, rtol: float = 0.0, **selectors: Unpack[Selectors]
) -> Rule:
    """A rule that allows at least `atol + rtol * |expected|` for each element, in the cases that match.

    Args:
        *checks: Checks or groups; by default all.
        reason: Why.
        atol: The absolute part.
        rtol: The relative part.
        **selectors: As for `skip`.

    Examples:
        >>> rule = tolerance("forward", atol=1e-3, reason="an approximation")
        >>> exact = lambda module, params, x: nn.functional.gelu(x)
        >>> entry = ModuleInfo(nn.GELU, init="tanh", inputs=randn(9), reference_fn=exact, skips=rule)
        >>> run(entry, checks="forward", devices="cpu").ok
        True
    """
    return _rule(WiderTolerance, checks, selectors, reason=reason, bounds=as_bounds(atol, rtol))


def as_bounds(atol: float, rtol: float) -> Tolerance:
    if not all(isinstance(bound, (int, float)) and bound >= 0 for bound in (atol, rtol)) or not (atol or rtol):
        raise UsageError(f"tolerance needs a positive atol or rtol, not atol={atol!r} and rtol={rtol!r}")
    return Tolerance(atol, rtol)


def widest_tolerance(rules: Iterable[Rule]) -> Tolerance | None:
    found = None
    for rule in rules_of(WiderTolerance, rules):
        found = rule.bounds.widened(found)
    return found
