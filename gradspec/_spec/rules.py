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
from gradspec._core.errors import CheckFailed, Exceptions, UsageError, causes, facts_of, listed, unknown
from gradspec._core.faults import Facts, Kind
from gradspec._core.tolerances import Tolerance
from gradspec._spec import validation as v

#: As a rule's device: every one that is not lazy.
EAGER = "eager"
Names = str | Iterable[str] | None
DtypeNames = torch.dtype | str | Iterable[torch.dtype | str] | None


@attrs.frozen(kw_only=True)
class Address:
    """The fields of a case that rules select on. `check` names a check, or a user's test without `test_`."""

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


class Registries:
    """Look-ups in the tables of checks and devices, which rules need to match a group or the device "eager".

    Those tables import this module, so it cannot import them. `_run.rule_matching` installs the look-ups instead, and
    is loaded together with every public name.
    """

    #: Returns the group of a check, or "" for an unknown name.
    group_of: ClassVar[Callable[[str], str]]
    #: Returns whether a device is eager. An unknown one counts as eager.
    is_eager: ClassVar[Callable[[str], bool]]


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
    #: The file and the rule's number, if it was read from a file.
    source: str = ""
    #: Whether letter case matters in the entry and sample names of a rule from a file. In other rules it always does.
    exact_case: bool = attrs.field(default=False, validator=v.boolean)
    #: Written for PyTorch's suite, so it may name tests, devices and dtypes that do not exist here.
    borrowed: bool = False
    #: Made by a `DecorateInfo` or `SkipInfo`, which may name a dtype that the entry lacks, or any device of torch's.
    is_translated: bool = False

    def _lists(self, name: str | None, names: tuple[str, ...]) -> bool:
        """Return whether a selector matches the name. An empty selector matches every name."""
        if not names or name in names:
            return True
        ignores_case = bool(self.source) and not self.exact_case
        return ignores_case and name is not None and name.casefold() in map(str.casefold, names)

    def covers_device(self, name: str, is_eager: bool) -> bool:
        return not self.device or name in self.device or (is_eager and EAGER in self.device)

    def selects(self, address: Address) -> bool:
        """Return whether the selectors match. A rule for one sample does not match the address of a whole test."""
        checks = {name.removeprefix("test_") for name in self.checks}
        # PyTorch's rules name its class TestModule, which stands for the built-in checks in a class of any name.
        test_classes = (None, address.test_class, "TestModule" if address.group else None)
        with_variant = f"{address.sample}:{address.variant}"
        return (
            (not checks or address.check in checks or address.group in checks)
            and self.test_class in test_classes
            and self._lists(address.entry, self.entry)
            and self.covers_device(address.device, address.is_eager)
            and (not self.dtype or address.dtype in self.dtype)
            and (self._lists(address.sample, self.sample) or self._lists(with_variant, self.sample))
            and self.mode in (None, "train" if address.training else "eval")
        )

    def fits_release(self) -> bool:
        """Return whether the rule is for the installed version of torch."""
        return self.torch is None or Version(torch.__version__).base_version in self.torch

    def applies(self, address: Address) -> bool:
        """Return whether the rule selects the case, is for this version of torch, and is active."""
        if not self.selects(address) or not self.fits_release():
            return False
        if callable(self.active_if):
            case = {"device": address.device, "dtype": address.dtype, "training": address.training}
            return bool(self.active_if(case))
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

    # The fields below come from expectation files, where `gradspec draft` writes them.
    #: "warning" to expect only a warning, or "error" to expect an error. By default a failure or a warning is expected.
    status: str | None = attrs.field(default=None, validator=v.among((None, "warning", "error")))
    kind: Kind | None = None
    #: All wrong tensors. One more, or one fewer, is another failure.
    tensors: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    #: The start of `Facts.exception`, such as the exception's type alone.
    exception: str = ""
    raised_at: str = ""

    def mismatch(self, status: str, kind: Kind | None, facts: Facts, message: str) -> str:
        """Say how a failure, warning or error differs from the one that is expected. Return "" if it does not."""
        accepted_statuses = (self.status,) if self.status else ("failed", "warning")
        if status not in accepted_statuses:
            return f"it expects the status {self.status or 'failed'}"
        if self.kind not in (None, kind):
            return f"it expects the kind {self.kind}, not {kind}"
        if self.tensors:
            if new := sorted(set(facts.tensors) - set(self.tensors)):
                return f"it does not cover {listed(new)}"
            if fixed := sorted(set(self.tensors) - set(facts.tensors)):
                return f"it also expects a wrong {listed(fixed)}"
        if self.exception and not re.match(rf"{re.escape(self.exception)}(?!\w)", facts.exception):
            return f"it expects {self.exception}"
        if self.raised_at and self.raised_at != facts.raised_at:
            return f"it expects it at {self.raised_at}"
        if re.search(self.match, message) is None:
            return f"it expects a message that matches {self.match!r}"
        return ""

    def mismatch_with(self, failure: BaseException, status: str = "failed") -> str:
        """Like `mismatch`, for a failure or warning that is still an exception object."""
        if self.raises and not any(isinstance(cause, self.raises) for cause in causes(failure)):
            return f"it expects {listed(exception.__name__ for exception in self.raises)}"
        kind = failure.kind if isinstance(failure, CheckFailed) else Kind.EXCEPTION
        return self.mismatch(status, kind, facts_of(failure), str(failure))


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
    """A test decorator that cannot be translated to another rule. The case runs inside it."""

    action = "decorate"

    decorator: Callable[..., Any]


Chosen = TypeVar("Chosen", bound=Rule)


def rules_of(kind: type[Chosen], rules: Iterable[Rule]) -> list[Chosen]:
    """Return the rules of one class, in order."""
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
    """Return the largest `atol` and `rtol` among the tolerance rules, or None if there is no such rule."""
    found = None
    for rule in rules_of(WiderTolerance, rules):
        found = rule.bounds.widened(found)
    return found
