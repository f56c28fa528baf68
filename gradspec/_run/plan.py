"""Expands entries into tests with stable names. Every front end uses this plan, and making it creates no tensor."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._backends.registry import available_devices, device_named, require_device, split_index
from gradspec._backends.xla import Xla
from gradspec._checks.registry import STORED_GROUP, Check, select_checks
from gradspec._core.dtypes import Dtypes, as_dtypes, dtype_name
from gradspec._core.errors import UsageError, listed
from gradspec._modules.cloning import CopyOf
from gradspec._run.rule_validation import validate_entry, validate_shared_rules
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Address, Rule
from gradspec._spec.validation import as_tuple, boolean, is_int, must_be

NO_XLA = "XLA was not tested, since torch_xla is not installed; " + Xla.install_hint


def _names(given: Any) -> tuple[Any, ...] | None:
    return None if given is None else tuple(dict.fromkeys(as_tuple(given)))


def _device_names(given: Any) -> tuple[Any, ...] | None:
    """Convert the devices that a user gave to names. Reject two devices of one type."""
    if given is not None:
        given = [str(device) if isinstance(device, torch.device) else device for device in as_tuple(given)]
    names = _names(given)
    for kind, count in Counter(kind for kind, _ in set(map(split_index, names or ()))).items():
        if count > 1:
            raise UsageError(f"a run takes one {kind} device; its cases would have the same ids on another")
    return names


@attrs.frozen(kw_only=True)
class Options:
    """What a run selects, and how it judges. None selects the default."""

    checks: tuple[str, ...] | None = attrs.field(default=None, converter=_names)
    devices: tuple[str, ...] | None = attrs.field(default=None, converter=_device_names)
    dtypes: Dtypes | None = attrs.field(default=None, converter=attrs.converters.optional(as_dtypes))
    seed: int = attrs.field(default=0, validator=must_be("a whole number", is_int))
    #: The rules that do not belong to an entry, such as those of an expectations file.
    rules: tuple[Rule, ...] = ()
    #: Checks or groups whose cases must reach a verdict.
    require: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    #: Whether a warning fails the run.
    strict: bool = attrs.field(default=False, validator=boolean)
    #: The folder with the snapshots or the exported revision to compare with.
    against: str | None = None
    forbid_fallback: bool = False
    #: Runs what is skipped or declared unsupported, and ignores tolerances.
    audit: bool = False
    #: The words of a command that finds the entries again.
    command: tuple[str, ...] = ()

    def selected_devices(self) -> list[Device]:
        if self.devices is None:
            return available_devices()
        return [require_device(kind) for kind in dict(map(split_index, self.devices))]

    def index_of(self, device: str) -> int:
        """Return the index that the user gave for a type of device, as in "cuda:1", or 0."""
        return dict(map(split_index, self.devices or ())).get(device, 0)

    def selected_checks(self) -> list[Check]:
        """Return the chosen checks. With something to compare against, `snapshot` is always among them."""
        chosen = select_checks(self.checks)
        return list(dict.fromkeys(chosen + select_checks(STORED_GROUP))) if self.against else chosen

    def requires(self, check: Check) -> bool:
        return check.name in self.require or check.group in self.require

    def notes(self) -> list[str]:
        """Return the notice that XLA is missing, if the user named a check that needs it and could not run."""
        xla = device_named("xla")
        if self.devices is not None or self.checks is None or xla.is_available():
            return []
        for name in self.checks:
            checks = select_checks(name)
            runs_here = any(check.runs_on(device) for check in checks for device in available_devices())
            if not runs_here and any(check.runs_on(xla) for check in checks):
                return [NO_XLA]
        return []


def method_name(
    stem: str, entry: ModuleInfo | None, training: bool | None, device: str, dtype: torch.dtype | None
) -> str:
    """Return a test's name, such as `test_grad_Block_eval_mode_cpu_float32`. Parts that are None are left out."""
    parts = [stem]
    if entry is not None:
        parts.append(entry.name)
    if training is not None:
        parts.append("train_mode" if training else "eval_mode")
    parts.append(device)
    if dtype is not None:
        parts.append(dtype_name(dtype))
    return "_".join(filter(None, parts))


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

    @functools.cached_property
    def name(self) -> str:
        """The name has the mode if the entry declares two modes, or if this is an eval mode that the probe added."""
        is_probed = self.entry.train_and_eval_differ is None and not isinstance(self.entry.module_cls, CopyOf)
        names_mode = self.entry.train_and_eval_differ or (is_probed and not self.training)
        mode = self.training if names_mode else None
        return method_name(f"test_{self.check.name}", self.entry, mode, self.device, self.dtype)

    @property
    def variants(self) -> Sequence[str]:
        return self.check.variants(self.entry) if self.check.variants else ()

    def address(self, sample: str | None, variant: str | None = None) -> Address:
        return Address(
            entry=self.entry.name,
            check=self.check.name,
            group=self.check.group,
            device=self.device,
            dtype=self.dtype,
            training=self.training,
            test_class=self.test_class,
            is_eager=not device_named(self.device).lazy,
            sample=sample,
            variant=variant,
        )


def as_entries(given: Any) -> list[ModuleInfo]:
    """Return one entry or several as a list without repeats. Raise UsageError unless their names are distinct."""
    for entry in (items := as_tuple(given)):
        if not isinstance(entry, ModuleInfo):
            advice = "; adapt it with gradspec.from_torch" if hasattr(entry, "module_inputs_func") else ""
            raise UsageError(f"{entry!r:.80} is not a gradspec.ModuleInfo{advice}")
    entries = list(dict.fromkeys(items))
    if not entries:
        raise UsageError("there are no entries")
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise UsageError(f"{count} entries are named {name}; give each its own name=")
    return entries


def dtypes_on(device: Device, offered: Iterable[torch.dtype], wanted: Dtypes | None) -> Dtypes:
    """Return those of the offered dtypes that the device has and, unless `wanted` is None, that the user wants."""
    available = [dtype for dtype in offered if dtype not in device.missing_dtypes]
    return tuple(dtype for dtype in available if wanted is None or dtype in wanted)


def _tests_of(entry: ModuleInfo, checks: Sequence[Check], device: Device, wanted: Dtypes | None) -> Iterator[Test]:
    dtypes = dtypes_on(device, entry.supported_dtypes(device.name), wanted)
    for check in checks:
        if check.runs_for(entry, device):
            for training, dtype in itertools.product(entry.modes, check.chosen_dtypes(dtypes, wanted is not None)):
                yield Test(entry, check, device.name, dtype, training)


def expand(entries: Sequence[ModuleInfo], options: Options, devices: Sequence[Device]) -> list[Test]:
    """Return a test for each entry, device, check, mode and dtype. The list may be empty."""
    checks = options.selected_checks()
    select_checks(options.require)  # Raises for an unknown name.
    validate_shared_rules([*options.rules, *(rule for device in devices for rule in device.rules)])
    for entry in entries:
        validate_entry(entry)
    tests = [
        test for entry in entries for device in devices for test in _tests_of(entry, checks, device, options.dtypes)
    ]
    # A check that needs something which the entry does not declare, such as a twin, is left out. It is reported as
    # skipped only if it was asked for by name, or if nothing else is left.
    named = options.checks or ()
    tests = [test for test in tests if test.check.name in named or not test.check.missing_fact(test.entry)] or tests
    for name, count in Counter(test.name for test in tests).items():
        if count > 1:
            raise UsageError(f"{count} tests would be named {name}; give an entry another name=")
    return tests


def nothing_selected(entries: Sequence[ModuleInfo], options: Options, devices: Sequence[Device]) -> UsageError:
    """Return the error for a selection that leaves no test."""
    names = listed((entry.name for entry in entries), 3)
    return UsageError(f"nothing is selected for {names}: {_why_nothing(options, devices)}")


def _why_nothing(options: Options, devices: Sequence[Device]) -> str:
    checks = select_checks(options.checks)
    if not checks or not devices:
        return f"no {'device' if checks else 'check'} is chosen"
    if not any(check.runs_on(device) for check in checks for device in devices):
        check_names = ", ".join(check.name for check in checks)
        device_names = ", ".join(device.name for device in devices)
        return "; ".join([f"{check_names} cannot run on {device_names}", *options.notes()])
    if options.dtypes:
        return f"no entry has the dtype {' or '.join(map(dtype_name, options.dtypes))}"
    return "no entry has the dtype that the device needs"


def plan(entries: Any, options: Options) -> list[Test]:
    """Return the tests of a run. Raise UsageError if there is none, or if a required check has none."""
    entries = as_entries(entries)
    devices = options.selected_devices()
    if not (tests := expand(entries, options, devices)):
        raise nothing_selected(entries, options, devices)
    require_planned(options.require, tests)
    return tests


def require_planned(required: Sequence[str], tests: Iterable[Test]) -> None:
    """Raise UsageError if a required check or group has no test that can run."""
    active = [test for test in tests if required and not test.check.missing_fact(test.entry)]
    planned = {name for test in active for name in (test.check.name, test.check.group)}
    if absent := [name for name in required if name not in planned]:
        advice = "select it and give an entry what it needs, such as laws= or twin=, or else do not require it"
        raise UsageError(f"{listed(absent)} is required, but has no case in this run; {advice}")
