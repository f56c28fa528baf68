"""Which rules apply to a case, and what they make of its outcome."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from gradspec._backends.registry import device_named, known_devices
from gradspec._checks.registry import known_checks
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Address, AllowList, ExpectedFailure, Rule, Skip, rules_of
from gradspec._spec.torch_rules import CHECK_FOR_TEST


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


def skips_whole_test(entry: ModuleInfo, test_class: str, test: str, device: str, dtype: torch.dtype) -> bool:
    check = CHECK_FOR_TEST.get(test, test).removeprefix("test_")
    at = Address(
        entry=entry.name,
        check=check,
        group=known_checks()[check].group if check in known_checks() else "",
        device=device,
        dtype=dtype,
        training=True,
        is_eager=device not in known_devices() or not device_named(device).lazy,
        test_class=test_class,
    )
    addresses = [attrs.evolve(at, training=mode) for mode in entry.modes]
    return all(any(rule.applies(each) for rule in rules_of(Skip, entry.rules)) for each in addresses)


def expecting(rules: Sequence[Rule], failure: BaseException) -> Rule | None:
    return next((rule for rule in rules_of(ExpectedFailure, rules) if rule.expects(failure)), None)


def unexpected_pass(rules: Sequence[Rule]) -> str | None:
    rule = next(iter(rules_of(ExpectedFailure, rules)), None)
    return None if rule is None else f"it was expected to fail, but passed; remove or narrow {rule}"
