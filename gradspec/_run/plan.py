"""The one expansion of entries into tests, with stable names. It makes no tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._backends.registry import available_devices, device_named, require_device
from gradspec._backends.xla import Xla
from gradspec._checks.registry import Check, below_64_bits, select_checks, widest_of_each_kind
from gradspec._core.dtypes import Dtypes, as_dtypes, dtype_name
from gradspec._core.errors import UsageError
from gradspec._run.rule_validation import validate_entry, validate_shared_rules
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Address, Rule
from gradspec._spec.validation import as_tuple, is_int, must_be

NO_XLA = "XLA was not tested, since torch_xla is not installed; " + Xla.install_hint


def _names(given: Any) -> tuple[Any, ...] | None:
    return None if given is None else tuple(dict.fromkeys(as_tuple(given)))


def _device_names(given: Any) -> tuple[Any, ...] | None:
    return (
        None
        if given is None
        else _names([each.type if isinstance(each, torch.device) else each for each in as_tuple(given)])
    )


@attrs.frozen(kw_only=True)
class Options:
    """None selects the default. `rules` come from outside the entries."""

    checks: tuple[str, ...] | None = attrs.field(default=None, converter=_names)
    devices: tuple[str, ...] | None = attrs.field(default=None, converter=_device_names)
    dtypes: Dtypes | None = attrs.field(default=None, converter=attrs.converters.optional(as_dtypes))
    seed: int = attrs.field(default=0, validator=must_be("a whole number", is_int))
    rules: tuple[Rule, ...] = ()
    forbid_fallback: bool = False
    #: Runs what is skipped or declared unsupported, and ignores tolerances.
    audit: bool = False
    #: The words of a command that finds the entries again.
    command: tuple[str, ...] = ()

    def selected_devices(self) -> list[Device]:
        return available_devices() if self.devices is None else [require_device(name) for name in self.devices]

    def notes(self) -> list[str]:
        return [NO_XLA] if self.devices is None and not device_named("xla").is_available() else []


def method_name(
    stem: str, entry: ModuleInfo | None, training: bool | None, device: str, dtype: torch.dtype | None
) -> str:
    mode = None if training is None else "train_mode" if training else "eval_mode"
    return "_".join(filter(None, (stem, entry.name if entry else "", mode, device, dtype_name(dtype) if dtype else "")))


@attrs.frozen(eq=False)
class Test:
    """One check on all samples of an entry. Each sample makes a case."""

    __test__ = False

    entry: ModuleInfo
    check: Check
    device: str
    dtype: torch.dtype
    training: bool
    test_class: str = "TestModule"

    @property
    def name(self) -> str:
        mode = self.training if self.entry.train_and_eval_differ else None
        return method_name(f"test_{self.check.name}", self.entry, mode, self.device, self.dtype)

    def address(self, sample: str | None) -> Address:
        check = self.check
        return Address(
            self.entry.name, check.name, check.group, self.device, self.dtype, self.training, self.test_class, sample
        )


def as_entries(given: Any) -> list[ModuleInfo]:
    entries = list(dict.fromkeys(each if isinstance(each, ModuleInfo) else _refuse(each) for each in as_tuple(given)))
    if not entries:
        raise UsageError("there are no entries")
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise UsageError(f"{count} entries are named {name}; give each its own name=")
    return entries


def _refuse(thing: object) -> ModuleInfo:
    advice = "; adapt it with gradspec.from_torch" if hasattr(thing, "module_inputs_func") else ""
    raise UsageError(f"{thing!r:.80} is not a gradspec.ModuleInfo{advice}")


def dtypes_on(device: Device, offered: Iterable[torch.dtype], wanted: Dtypes | None) -> Dtypes:
    return tuple(each for each in offered if each not in device.missing_dtypes and (wanted is None or each in wanted))


def _tests_of(entry: ModuleInfo, checks: Sequence[Check], device: Device, wanted: Dtypes | None) -> Iterator[Test]:
    dtypes = dtypes_on(device, entry.supported_dtypes(device.name), wanted)
    for check in checks:
        narrows = wanted is None or check.dtypes in (widest_of_each_kind, below_64_bits)
        for training in (True, False) if entry.train_and_eval_differ else (True,):
            for dtype in (check.dtypes(dtypes) if narrows else dtypes) if check.runs_on(device) else ():
                yield Test(entry, check, device.name, dtype, training)


def expand(entries: Sequence[ModuleInfo], options: Options, devices: Sequence[Device]) -> list[Test]:
    """Possibly none."""
    checks = select_checks(options.checks)
    validate_shared_rules([*options.rules, *(rule for device in devices for rule in device.rules)])
    for entry in entries:
        validate_entry(entry)
    tests = [
        test for entry in entries for device in devices for test in _tests_of(entry, checks, device, options.dtypes)
    ]
    for name, count in Counter(test.name for test in tests).items():
        if count > 1:
            raise UsageError(f"{count} tests would be named {name}; give an entry another name=")
    return tests


def nothing_selected(entries: Sequence[ModuleInfo], options: Options, devices: Sequence[Device]) -> UsageError:
    checks, names = (
        select_checks(options.checks),
        ", ".join(entry.name for entry in entries[:3]) + (", ..." if entries[3:] else ""),
    )
    if not checks or not devices:
        cause = f"no {'device' if checks else 'check'} is chosen"
    elif not any(check.runs_on(device) for check in checks for device in devices):
        cause = (
            f"{', '.join(check.name for check in checks)} cannot run on {', '.join(device.name for device in devices)}"
        )
        cause += "".join(f"; {note}" for note in options.notes())
    else:
        cause = (
            f"no entry has the dtype {' or '.join(map(dtype_name, options.dtypes or ())) or 'that the device needs'}"
        )
    return UsageError(f"nothing is selected for {names}: {cause}")


def plan(entries: Any, options: Options) -> list[Test]:
    entries, devices = as_entries(entries), options.selected_devices()
    if tests := expand(entries, options, devices):
        return tests
    raise nothing_selected(entries, options, devices)
