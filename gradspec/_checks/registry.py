"""The table of checks, with what the plan must know of each."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._core.dtypes import Dtypes, epsilon
from gradspec._core.errors import UsageError, unknown
from gradspec._harness.trial import Trial
from gradspec._spec.validation import as_tuple

Function = TypeVar("Function", bound=Callable[[Trial], None])
Where = Literal["everywhere", "cpu", "eager", "accelerators", "lazy", "xla"]

BUILT_IN = {
    "values": ("forward", "precision", "errors"),
    "gradients": ("grad", "gradgrad", "forward_ad", "vmap"),
    "contract": (
        *("noncontiguous", "memory_format", "inplace", "train_eval", "grad_mode", "registration", "state_dict"),
        *("pickle", "deepcopy", "repr", "factory_kwargs", "conversion", "meta_init", "batch_independence"),
    ),
    "jit": ("jit_script", "jit_trace", "jit_autodiff", "compile", "aot_autograd", "export", "dynamic_shapes"),
    "device": ("device_parity", "compile_once", "replicas", "bounded_shapes"),
    "thorough": ("edge_values", "meta_load", "autocast", "checkpoint", "inductor", "spmd"),
}
_FAMILIES = (
    *("values", "gradients", "transforms", "layouts", "modes", "state", "placement", "batches", "special"),
    *("torchscript", "compilers", "parity", "lazy_graphs", "replicas"),
)


def each_dtype(dtypes: Dtypes) -> Dtypes:
    return dtypes


def widest_of_each_kind(dtypes: Dtypes) -> Dtypes:
    """For checks that lift the module to 64 bits anyway."""
    kinds = ([each for each in dtypes if each.is_complex == is_complex] for is_complex in (False, True))
    return tuple(min(kind, key=lambda dtype: epsilon(dtype) or 1) for kind in kinds if kind)


def one_of_each_kind(dtypes: Dtypes) -> Dtypes:
    """For compilers, which are slow: one real dtype and one complex."""
    kinds = (tuple(each for each in dtypes if each.is_complex == is_complex) for is_complex in (False, True))
    return tuple(dtype for kind in kinds for dtype in one_dtype(kind))


def full_precision(dtypes: Dtypes) -> Dtypes:
    """Half precision only if there is nothing else: its rounding hides faults that the others show."""
    return tuple(each for each in dtypes if epsilon(each) < 1e-4) or dtypes


def below_64_bits(dtypes: Dtypes) -> Dtypes:
    return tuple(each for each in dtypes if epsilon(each) > 1e-10) or dtypes[:1]


def one_dtype(dtypes: Dtypes) -> Dtypes:
    """For checks whose answer does not depend on the dtype."""
    return (torch.float32,) if torch.float32 in dtypes else full_precision(dtypes)[:1]


@attrs.frozen
class Check:
    """`claim` is the entry's `supports_*` option for it. With `locates`, a failure is traced to a submodule."""

    name: str
    group: str
    function: Callable[[Trial], None]
    where: Where = "eager"
    dtypes: Callable[[Dtypes], Dtypes] = each_dtype
    claim: str | None = None
    locates: bool = False
    #: Lets the runner skip an entry without `batch_dim` before it starts a process for it.
    needs_batch: bool = False
    #: Says more about the part that fails.
    culprit: Callable[[Trial], str | None] | None = None

    def runs_on(self, device: Device) -> bool:
        return {
            "everywhere": True,
            "cpu": device.name == "cpu",
            "eager": not device.lazy,
            "accelerators": device.name != "cpu",
            "lazy": device.lazy,
            "xla": device.name == "xla",
        }[self.where]


_CHECKS: dict[str, Check] = {}


def built_in(**fields: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        name = function.__name__.removeprefix("check_")
        (group,) = (group for group, names in BUILT_IN.items() if name in names)
        _CHECKS[name] = Check(name, group, function, **fields)
        return function

    return register


@functools.cache
def _built_in_order() -> list[str]:
    for family in _FAMILIES:
        importlib.import_module(f"gradspec._checks.{family}")
    return [name for names in BUILT_IN.values() for name in names]


def known_checks() -> dict[str, Check]:
    return {name: _CHECKS[name] for name in _built_in_order()} | _CHECKS


def known_groups() -> list[str]:
    return list(dict.fromkeys(check.group for check in known_checks().values()))


def add(check: Check) -> None:
    if not (isinstance(check.name, str) and check.name.isidentifier() and check.group.isidentifier()):
        raise UsageError(f"a check's name and group must be identifiers, not {check.name!r} and {check.group!r}")
    if check.name in _built_in_order() or check.name in (*known_groups(), check.group) or check.group in _CHECKS:
        raise UsageError(f"check {check.name!r} of group {check.group!r}: one of the names is taken")
    _CHECKS[check.name] = check


def register_check(name: str, *, group: str = "custom") -> Callable[[Function], Function]:
    """Adds `function(trial)` as a check. It fails a case by raising AssertionError, as `trial.compare` does.

    Checks of any group but `thorough` run by default.
    """
    if callable(name):
        raise UsageError("register_check needs a name: @register_check('my_check')")

    def register(function: Function) -> Function:
        try:
            inspect.signature(function).bind("trial")
        except TypeError:
            raise UsageError(f"check {name!r} must be a function of one argument, the trial") from None
        add(Check(name, group, function, where="everywhere"))
        return function

    return register


def select_checks(names: str | Iterable[str] | None) -> list[Check]:
    checks = known_checks()
    if names is None:
        return [check for check in checks.values() if check.group != "thorough"]
    wanted = as_tuple(names)
    for name in wanted:
        if not isinstance(name, str) or (name not in checks and name not in known_groups()):
            raise UsageError(unknown("check", name, [*checks, *known_groups()]))
    return [check for check in checks.values() if check.name in wanted or check.group in wanted]
