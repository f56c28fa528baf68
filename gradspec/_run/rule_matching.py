"""Which rules apply to a case, and what they make of its outcome."""

from __future__ import annotations

from collections.abc import Sequence

from gradspec._backends.registry import device_named
from gradspec._spec.rules import Address, AllowList, ExpectedFailure, NotOnAllowList, Rule, rules_of


def rules_for(at: Address, own: Sequence[Rule], shared: Sequence[Rule]) -> list[Rule]:
    """Those that apply. Where a device has an allow-list, a case that is not on it gets a skip."""
    rules = [*own, *device_named(at.device).rules, *shared]
    applying = [rule for rule in rules if rule.applies(at)]
    allow_lists = [
        rule
        for rule in rules_of(AllowList, rules)
        if rule.covers_device(at.device, at.is_eager) and rule.fits_release()
    ]
    if allow_lists and not rules_of(AllowList, applying):
        first = allow_lists[0]
        applying.append(NotOnAllowList(reason=f"not on the allow-list: {first.reason}", source=first.source))
    return applying


def expecting(rules: Sequence[Rule], failure: BaseException) -> Rule | None:
    return next((rule for rule in rules_of(ExpectedFailure, rules) if rule.expects(failure)), None)


def unexpected_pass(rules: Sequence[Rule]) -> str | None:
    rule = next(iter(rules_of(ExpectedFailure, rules)), None)
    return None if rule is None else f"it was expected to fail, but passed; remove or narrow {rule}"
