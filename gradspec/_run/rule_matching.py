"""Finds the rules that apply to a case, and the rule that expects a given failure."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from gradspec._backends.registry import device_named, known_devices
from gradspec._checks.registry import known_checks
from gradspec._core.faults import Kind
from gradspec._spec.rules import Address, AllowList, ExpectedFailure, Registries, Rule, Skip, rules_of

#: Stands in the index for a selector that was left out, and so matches every name.
_ANY = "*"
# Below this many rules, trying each one is faster than the look-ups in an index.
_FEWEST_RULES_TO_INDEX = 16


def _group_of(check: str) -> str:
    return known_checks()[check].group if check in known_checks() else ""


def _is_eager(device: str) -> bool:
    return device not in known_devices() or not device_named(device).lazy


Registries.group_of = _group_of
Registries.is_eager = _is_eager


class _RuleIndex:
    """Files rules under their entries, checks and samples, so that a case tries only those that may select it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        self.allow_lists = [rule for rule in rules_of(AllowList, rules) if rule.fits_release()]
        self.by_entry: dict[str, list[Rule]] = {}
        self._positions: dict[tuple[str, ...], list[int]] = {}
        for position, rule in enumerate(self.rules):
            entries = [name.casefold() for name in rule.entry] or [_ANY]
            checks = [name.removeprefix("test_") for name in rule.checks] or [_ANY]
            samples = [name.casefold() for name in rule.sample] or [_ANY]
            for entry in entries:
                self.by_entry.setdefault(entry, []).append(rule)
            for key in itertools.product(entries, checks, samples):
                self._positions.setdefault(key, []).append(position)

    def candidates(self, address: Address) -> list[Rule]:
        """Return the rules that may select the case, in their original order."""
        entries = (_ANY, address.entry.casefold())
        checks = (_ANY, address.check, address.group)
        samples = (_ANY, str(address.sample).casefold(), f"{address.sample}:{address.variant}".casefold())
        positions: set[int] = set()
        for key in itertools.product(entries, checks, samples):
            positions.update(self._positions.get(key, ()))
        return [self.rules[position] for position in sorted(positions)]


class _ByIdentity:
    """A cache key for a sequence of rules. Hashing the rules themselves would take as long as trying them all."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._key = (id(rules), len(rules))  # A device's list of rules may grow.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self._key == other._key


@functools.lru_cache(maxsize=64)
def _index_of(key: _ByIdentity) -> _RuleIndex:
    return _RuleIndex(key.rules)


def candidate_rules(address: Address, rules: Sequence[Rule]) -> Sequence[Rule]:
    """Return those of the rules that may select the case. The time does not grow with the number of other rules."""
    if len(rules) < _FEWEST_RULES_TO_INDEX:
        return rules
    return _index_of(_ByIdentity(rules)).candidates(address)


def rules_for_entry(name: str, rules: Sequence[Rule]) -> list[Rule]:
    """Return those of the rules that may select a case of the entry."""
    by_entry = _index_of(_ByIdentity(rules)).by_entry
    return by_entry.get(_ANY, []) + by_entry.get(name.casefold(), [])


def _allow_lists(rules: Sequence[Rule]) -> Sequence[Rule]:
    if len(rules) < _FEWEST_RULES_TO_INDEX:
        return [rule for rule in rules_of(AllowList, rules) if rule.fits_release()]
    return _index_of(_ByIdentity(rules)).allow_lists


def barring_allow_list(address: Address, *rule_lists: Sequence[Rule]) -> Rule | None:
    """Return the first rule of the device's allow-list, if it has such a list and the case is not on it."""
    first = None
    for rules in (device_named(address.device).rules, *rule_lists):
        for_device = (rule for rule in _allow_lists(rules) if rule.covers_device(address.device, address.is_eager))
        first = first or next(for_device, None)
        if first and any(rule.applies(address) for rule in rules_of(AllowList, candidate_rules(address, rules))):
            return None
    return first


def rules_for(address: Address, own: Sequence[Rule], shared: Sequence[Rule]) -> list[Rule]:
    """Return the rules that apply to a case: those of its entry, then of its device, then of the run."""
    applying: list[Rule] = []
    for rules in (own, device_named(address.device).rules, shared):
        applying += [rule for rule in candidate_rules(address, rules) if rule.applies(address)]
    if barring := barring_allow_list(address, own, shared):
        applying.append(Skip(reason=f"not on the allow-list: {barring.reason}"))
    return applying


def expecting(rules: Sequence[Rule], failure: BaseException, status: str = "failed") -> Rule | None:
    """Return the first rule that expects this failure, or this warning if `status` is "warning"."""
    for rule in rules_of(ExpectedFailure, rules):
        if not rule.mismatch_with(failure, status):
            return rule
    return None


def expects_crash(rule: Rule) -> bool:
    """Return whether the rule expects an error that can end or block the process, so that a worker must run it."""
    if not isinstance(rule, ExpectedFailure) or rule.status != "error":
        return False
    return rule.kind in (None, Kind.CRASH, Kind.TIMEOUT)


def unexpected_pass(rules: Sequence[Rule]) -> str | None:
    """Return the message for a case that passed, if one of its rules expected it to fail."""
    expected_failures = rules_of(ExpectedFailure, rules)
    if not expected_failures:
        return None
    return f"it was expected to fail, but passed; remove or narrow {expected_failures[0]}"
