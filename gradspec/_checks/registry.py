"""The table of checks, with what the plan and the runner must know of each."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._core.dtypes import Dtypes, epsilon, is_double, is_half, is_inexact
from gradspec._core.errors import CheckFailed, UsageError, entry_code, unknown
from gradspec._core.plugins import entry_points
from gradspec._core.signatures import signature_of
from gradspec._engine import Trial
from gradspec._engine.proving import WeightChoice
from gradspec._spec import validation as v
from gradspec._spec.entry import CLAIMS, ModuleInfo

Function = TypeVar("Function", bound=Callable[[Trial], None])
DeviceChoice = Literal["all", "cpu", "cpu_alone", "eager", "accelerators", "lazy", "xla"]
DtypeChoice = Literal["each", "one", "one_of_each_kind", "widest_of_each_kind", "full_precision", "below_64_bits"]
STORED_GROUP = "stored"
#: Their checks run only when asked for.
OPT_IN_GROUPS = ("thorough", "distributed", "deploy", STORED_GROUP)
# An entry asks for these by declaring their fact.
_ASKED_FOR_BY_ENTRIES = ("parallel",)
_GROUPS = ("values", "gradients", "contract", "kernels", "laws", "jit", "device", *OPT_IN_GROUPS)

#: Each choice in words, and which devices it takes.
_DEVICES: dict[str, tuple[str, Callable[[Device], bool]]] = {
    "all": ("on every device", lambda device: True),
    "cpu": ("on the CPU", lambda device: device.name == "cpu"),
    "cpu_alone": ("on the CPU", lambda device: device.name == "cpu"),
    "eager": ("on every eager device", lambda device: not device.lazy),
    "accelerators": ("on every device but the CPU", lambda device: device.name != "cpu"),
    "lazy": ("on lazy devices", lambda device: device.lazy),
    "xla": ("on XLA", lambda device: device.name == "xla"),
}


def _by_kind(dtypes: Dtypes) -> list[Dtypes]:
    """Split the dtypes into the real and the complex ones, leaving out a kind that has none."""
    real = tuple(dtype for dtype in dtypes if not dtype.is_complex)
    complex_ = tuple(dtype for dtype in dtypes if dtype.is_complex)
    return [kind for kind in (real, complex_) if kind]


def _full_precision(dtypes: Dtypes) -> Dtypes:
    """Return the dtypes of 32 bits or more, or all if there is none. 16-bit rounding hides bugs that others show."""
    return tuple(dtype for dtype in dtypes if not is_half(dtype)) or dtypes


def _one(dtypes: Dtypes) -> Dtypes:
    """Return float32 alone if it is offered, and otherwise the first dtype, preferring full precision."""
    return (torch.float32,) if torch.float32 in dtypes else _full_precision(dtypes)[:1]


def _widest_of_each_kind(dtypes: Dtypes) -> Dtypes:
    """Return the most precise real dtype and the most precise complex one."""
    return tuple(min(kind, key=lambda dtype: epsilon(dtype) or math.inf) for kind in _by_kind(dtypes))


def _below_64_bits(dtypes: Dtypes) -> Dtypes:
    """Return the floating and complex dtypes below 64 bits, or the first dtype if there is none."""
    return tuple(dtype for dtype in dtypes if is_inexact(dtype) and not is_double(dtype)) or dtypes[:1]


def _one_of_each_kind(dtypes: Dtypes) -> Dtypes:
    return tuple(dtype for kind in _by_kind(dtypes) for dtype in _one(kind))


_DTYPES: dict[str, tuple[str, Callable[[Dtypes], Dtypes]]] = {
    "each": ("in every dtype of the entry", tuple),
    "one": ("in float32, or the nearest dtype of the entry", _one),
    "one_of_each_kind": ("in float32 and complex64, or the nearest dtypes of the entry", _one_of_each_kind),
    "widest_of_each_kind": ("in the widest real and the widest complex dtype of the entry", _widest_of_each_kind),
    "full_precision": ("in every dtype of the entry with 32 bits or more", _full_precision),
    "below_64_bits": ("in every dtype of the entry below 64 bits", _below_64_bits),
}
# In the dtypes that these leave out, the check would repeat itself or have nothing to do.
_EVEN_IF_ASKED = ("widest_of_each_kind", "below_64_bits")


@attrs.frozen(kw_only=True)
class Check:
    """A registered check. `register_check` describes the fields."""

    name: str
    group: str
    function: Callable[[Trial], None]
    devices: DeviceChoice = attrs.field(validator=v.among(_DEVICES))
    dtypes: DtypeChoice = attrs.field(validator=v.among(_DTYPES))
    weights: WeightChoice = attrs.field(validator=v.among(("initial", "moved", "both")))
    claim: str | None = attrs.field(validator=v.among((None, *CLAIMS)))
    locate: bool | Callable[[Trial], bool]
    diagnose: Callable[[Trial, CheckFailed], None] | None = attrs.field(validator=v.optional_callable)
    lacks: Callable[[ModuleInfo], str | None] | None = attrs.field(validator=v.optional_callable)
    samples: Literal["inputs", "errors"] = attrs.field(validator=v.among(("inputs", "errors")))
    variants: Callable[[ModuleInfo], Sequence[str]] | None = attrs.field(validator=v.optional_callable)
    slow: bool

    @property
    def explanation(self) -> str:
        """The check's docstring: what it does, a bug that it catches, the message, and the fix."""
        return inspect.getdoc(self.function) or "It has no docstring."

    @property
    def summary(self) -> str:
        return self.explanation.partition("\n")[0]

    @property
    def where(self) -> str:
        """The devices and dtypes that it runs on, in words."""
        return f"{_DEVICES[self.devices][0]}, {_DTYPES[self.dtypes][0]}"

    def runs_on(self, device: Device) -> bool:
        return _DEVICES[self.devices][1](device)

    def runs_for(self, entry: ModuleInfo, device: Device) -> bool:
        """Whether the entry gets cases on this device.

        A check for "cpu" needs only one device, so it moves to the accelerators for an entry with no dtypes on the CPU.
        """
        if self.devices == "cpu" and not entry.supported_dtypes("cpu"):
            return not device.lazy
        return self.runs_on(device)

    def chosen_dtypes(self, offered: Dtypes, were_asked_for: bool) -> Dtypes:
        """Return the dtypes in which the check runs, of those offered. Most checks take all that the user names."""
        return offered if were_asked_for and self.dtypes not in _EVEN_IF_ASKED else _DTYPES[self.dtypes][1](offered)

    def missing_fact(self, entry: ModuleInfo) -> str | None:
        """Return what the entry must declare before the check has anything to do, or None."""
        return self.lacks(entry) if self.lacks else None


_CHECKS: dict[str, Check] = {}


def _require_free_names(name: str, group: str) -> None:
    """Raise a UsageError unless the name and the group are identifiers that clash with no others."""
    if not all(isinstance(word, str) and word.isidentifier() for word in (name, group)):
        raise UsageError(f"a check's name and group must be identifiers, not {name!r} and {group!r}")
    if name in _CHECKS:
        raise UsageError(f"the name {name!r} is taken by another check")
    if name == group or name in {check.group for check in _CHECKS.values()} or group in _CHECKS:
        raise UsageError(f"check {name!r} of group {group!r}: one of the names is taken")


def register_check(
    name: str,
    *,
    group: str = "custom",
    devices: DeviceChoice = "all",
    dtypes: DtypeChoice = "each",
    weights: WeightChoice = "initial",
    claim: str | None = None,
    locate: bool | Callable[[Trial], bool] = False,
    diagnose: Callable[[Trial, CheckFailed], None] | None = None,
    lacks: Callable[[ModuleInfo], str | None] | None = None,
    samples: Literal["inputs", "errors"] = "inputs",
    variants: Callable[[ModuleInfo], Sequence[str]] | None = None,
    slow: bool = False,
) -> Callable[[Function], Function]:
    """Adds `function(trial)` as a check. Every built-in check is made this way.

    Its docstring is what `gradspec explain` prints.

    Args:
        name: An identifier that no check or group has.
        group: Every group but `thorough`, `distributed`, `deploy` and `stored` runs by default.
        devices: Where it runs: "all", "cpu", "cpu_alone", "eager", "accelerators", "lazy" or "xla". For an entry with
            no dtypes on the CPU, "cpu" means the eager accelerators, and "cpu_alone" nowhere.
        dtypes: Which of the entry's it takes: "each", "one", "one_of_each_kind", "widest_of_each_kind",
            "full_precision" or "below_64_bits".
        weights: Whether modules are built with their "initial" weights, with "moved" ones, or with "both" in turn.
        claim: The entry's `supports_*` option that skips it with False, and makes a refusal fail with True.
        locate: Whether to search for the first submodule that fails alone, or a function of the trial that says so.
        diagnose: `fn(trial, failure)`, which may add to a failure.
        lacks: `fn(entry)`, which names a fact that the check needs and the entry lacks, or returns None.
        samples: "inputs", or "errors" for those of `module_error_inputs_func`.
        variants: `fn(entry)`, which names several cases to make of each sample.
        slow: Whether it compiles. Such checks run last.

    Examples:
        >>> @register_check("odd")
        ... def check_odd(trial):
        ...     module = trial.build()
        ...     trial.compare(trial.observe(module, run=lambda x: -module(-x)), trial.observe(module))
        >>> run(ModuleInfo(nn.Tanh, inputs=randn(5)), checks="odd", devices="cpu").ok
        True
    """
    if callable(name):
        raise UsageError("register_check needs a name: @register_check('my_check')")

    def register(function: Function) -> Function:
        try:
            signature_of(function).bind("trial")
        except TypeError:
            raise UsageError(f"check {name!r} must be a function of one argument, the trial") from None
        _require_free_names(name, group)
        _CHECKS[name] = Check(
            name=name,
            group=group,
            function=function,
            devices=devices,
            dtypes=dtypes,
            weights=weights,
            claim=claim,
            locate=locate,
            diagnose=diagnose,
            lacks=lacks,
            samples=samples,
            variants=variants,
            slow=slow,
        )
        return function

    return register


@functools.cache
def _load_entry_points() -> None:
    """Load the `gradspec.checks` entry points. Each names a module or a function that registers checks."""
    for point in entry_points("gradspec.checks"):
        with entry_code(f"loading the check entry point {point.name!r}"):
            loaded = point.load()
            if callable(loaded) and all(check.function is not loaded for check in _CHECKS.values()):
                loaded()


def known_checks() -> dict[str, Check]:
    """Return all checks by name, in the order of the reports."""
    _load_entry_points()
    ranks = {
        group: rank
        for rank, group in enumerate(dict.fromkeys([*_GROUPS, *(check.group for check in _CHECKS.values())]))
    }
    return dict(sorted(_CHECKS.items(), key=lambda item: ranks[item[1].group]))


def known_groups() -> list[str]:
    return list(dict.fromkeys(check.group for check in known_checks().values()))


def select_checks(names: str | Iterable[str] | None) -> list[Check]:
    """Return the checks with these names or in these groups. None selects those that run by default."""
    checks = known_checks()
    if names is None:
        return [
            default
            for default in checks.values()
            if default.group not in OPT_IN_GROUPS or default.name in _ASKED_FOR_BY_ENTRIES
        ]
    wanted = v.as_tuple(names)
    for name in wanted:
        if not isinstance(name, str) or (name not in checks and name not in known_groups()):
            raise UsageError(unknown("check", name, [*checks, *known_groups()]))
    return [check for check in checks.values() if check.name in wanted or check.group in wanted]
