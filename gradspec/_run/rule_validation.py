"""Rejects rules that can match nothing, since their author would otherwise believe that they work."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradspec._backends.registry import known_devices
from gradspec._checks.registry import known_checks, known_groups, select_checks
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError, unknown
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import EAGER, Rule
from gradspec._spec.torch_rules import is_torch_device_type

#: Users' own tests, without `test_`. `modules` adds to it as test files are imported.
USERS_TESTS: set[str] = set()


def _is_built_in(name: str) -> bool:
    return name in known_checks() or name in known_groups()


def _unknown_name(rule: Rule, late: bool) -> str | None:
    """Return the error for an unknown check or device in a rule, or for a check that never runs on its devices.

    A user's test may be defined below the entry, so a name that starts with `test_` is rejected only if `late`.
    """
    for given in rule.checks:
        name = given.removeprefix("test_")
        may_be_defined_later = name != given and (not late or rule.test_class not in (None, "TestModule"))
        if not (_is_built_in(name) or name in USERS_TESTS or may_be_defined_later):
            return unknown("check", name, [*known_checks(), *known_groups(), *sorted(USERS_TESTS)])
    for name in rule.device:
        if name not in (*known_devices(), EAGER) and not (rule.is_translated and is_torch_device_type(name)):
            return unknown("device", name, [*known_devices(), EAGER])
    names = [name.removeprefix("test_") for name in rule.checks]
    if names and rule.device and all(_is_built_in(name) and name not in USERS_TESTS for name in names):
        devices = [device for device in known_devices().values() if rule.covers_device(device.name, not device.lazy)]
        runs_somewhere = any(check.runs_on(device) for check in select_checks(names) for device in devices)
        if rule.test_class is None and not runs_somewhere:
            return f"it can match nothing: {', '.join(names)} never runs on {', '.join(rule.device)}"
    return None


def _never_matches(rule: Rule, entry: ModuleInfo) -> str | None:
    """Return the error for a rule whose dtype, mode or entry name rules out every case of its own entry."""
    dtypes = {dtype for name in rule.device or known_devices() for dtype in entry.supported_dtypes(name)}
    if rule.dtype and not dtypes.intersection(rule.dtype) and not rule.is_translated:
        return f"it can match nothing: the entry's dtypes lack {', '.join(map(dtype_name, rule.dtype))}"
    is_for_checks = all(_is_built_in(name.removeprefix("test_")) for name in rule.checks)
    if rule.mode == "eval" and entry.train_and_eval_differ is False and is_for_checks:
        return "it can match nothing: eval mode does not run with train_and_eval_differ=False"
    if rule.entry and entry.name not in rule.entry:
        return f"it can match nothing: it is for {', '.join(rule.entry)}"
    return None


def validate_shared_rules(rules: Iterable[Rule]) -> None:
    """Raise a UsageError for a rule from outside the entries that names an unknown check or device."""
    # A drafted file has thousands of rules, and only a few combinations of these selectors.
    seen = set()
    for rule in rules:
        selectors = (rule.checks, rule.device, rule.test_class, rule.is_translated)
        if selectors not in seen and (cause := _unknown_name(rule, late=False)):
            raise UsageError(f"{rule}: {cause}")
        seen.add(selectors)


def validate_entry(entry: ModuleInfo, late: bool = False) -> None:
    """Raise a UsageError for an entry's unknown device or useless rule. `late` means that all tests are defined."""
    for name in entry.device_dtypes:
        if name not in known_devices() and not is_torch_device_type(name):
            raise UsageError(f"entry {entry.name}: in its dtypes, {unknown('device', name, known_devices())}")
    for rule in entry.rules:
        if not rule.borrowed and (cause := _unknown_name(rule, late) or _never_matches(rule, entry)):
            raise UsageError(f"entry {entry.name}: {rule}: {cause}")


def validate_sample_names(entry: ModuleInfo, names: Collection[str]) -> None:
    """Raise a UsageError if a rule of the entry names a sample that is not among `names`."""
    for rule in entry.rules:
        for name in rule.sample:
            if name not in names and name.rpartition(":")[0] not in names:
                raise UsageError(f"entry {entry.name}: {rule}: {unknown('sample', name, names)}")
