"""Which rules apply to a case, and what they make of its outcome."""

from __future__ import annotations

from collections.abc import Sequence

from gradspec._backends.registry import device_named
from gradspec._spec.rules import Address, AllowList, ExpectedFailure, Rule, Skip, rules_of


def barring_allow_list(at: Address, rules: Sequence[Rule]) -> Rule | None:
    """Where the device has an allow-list and the case is not on it, the list's first rule."""
    lists = rules_of(AllowList, [*device_named(at.device).rules, *rules])
    own = [rule for rule in lists if rule.covers_device(at.device, at.is_eager) and rule.fits_release()]
    return own[0] if own and not any(rule.applies(at) for rule in own) else None


def rules_for(at: Address, own: Sequence[Rule], shared: Sequence[Rule]) -> list[Rule]:
    """Those that apply."""
    applying = [rule for rule in (*own, *device_named(at.device).rules, *shared) if rule.applies(at)]
    if barring := barring_allow_list(at, [*own, *shared]):
        applying.append(Skip(reason=f"not on the allow-list: {barring.reason}"))
    return applying


def expecting(rules: Sequence[Rule], failure: BaseException) -> Rule | None:
    return next((rule for rule in rules_of(ExpectedFailure, rules) if rule.expects(failure)), None)


def unexpected_pass(rules: Sequence[Rule]) -> str | None:
    rule = next(iter(rules_of(ExpectedFailure, rules)), None)
    return None if rule is None else f"it was expected to fail, but passed; remove or narrow {rule}"
