"""Users' own test methods, expanded over entries, modes and dtypes, under the same rules as the checks."""

from __future__ import annotations

import enum
import functools
import inspect
import unittest
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._backends.registry import running_on
from gradspec._core.dtypes import Dtypes, as_dtypes
from gradspec._core.errors import UsageError
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._run.plan import Options, as_entries, dtypes_on, method_name
from gradspec._run.rule_matching import expecting, rules_for, unexpected_pass
from gradspec._run.rule_validation import USERS_TESTS, validate_entry, validate_shared_rules
from gradspec._spec.decorators import TestMethod, mark, marks_of
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Address, Decoration, Rule, Skip, rules_of, widest_tolerance

__unittest = True  # Keeps these frames out of tracebacks.
Method = Callable[..., Any]


class TrainEvalMode(enum.Enum):
    """The modes that `modules` runs. With both, eval mode runs only for entries with `train_and_eval_differ`."""

    train_only = "train_only"
    eval_only = "eval_only"
    train_and_eval = "train_and_eval"


@attrs.frozen
class _OverEntries:
    entries: list[ModuleInfo]
    allowed_dtypes: Dtypes | None
    mode: TrainEvalMode

    def modes(self, entry: ModuleInfo) -> tuple[bool, ...]:
        if self.mode is TrainEvalMode.train_and_eval and entry.train_and_eval_differ:
            return True, False
        return (self.mode is not TrainEvalMode.eval_only,)


def modules(
    entries: Iterable[ModuleInfo],
    allowed_dtypes: Iterable[torch.dtype] | None = None,
    train_eval_mode: TrainEvalMode | str = TrainEvalMode.train_and_eval,
) -> Callable[[TestMethod], TestMethod]:
    """Runs a method `(self, device, dtype, module_info)` for each entry and dtype; with `training`, if it names it."""
    name = str(getattr(train_eval_mode, "name", train_eval_mode))
    if name not in TrainEvalMode.__members__:
        raise UsageError(
            f"train_eval_mode must be one of {', '.join(TrainEvalMode.__members__)}, not {train_eval_mode!r}"
        )
    over = _OverEntries(
        as_entries(entries), None if allowed_dtypes is None else as_dtypes(allowed_dtypes), TrainEvalMode[name]
    )

    def decorate(method: TestMethod) -> TestMethod:
        if "module_info" not in inspect.signature(method).parameters:
            raise UsageError(f"{method.__name__} must take (self, device, dtype, module_info)")
        if over.allowed_dtypes is not None and not any(
            set(over.allowed_dtypes) & set(dtypes)
            for entry in over.entries
            for dtypes in (entry.dtypes, *entry.device_dtypes.values())
        ):
            raise UsageError(f"{method.__name__}: no entry has any of the allowed_dtypes")
        USERS_TESTS.add(method.__name__.removeprefix("test_"))
        return mark(method, modules=over)

    return decorate


def _under_rules(method: Method, arguments: dict[str, Any], rules: list[Rule], device: Device, seed: int) -> Method:
    for decoration in rules_of(Decoration, rules):
        method = decoration.decorator(method)

    @functools.wraps(method, assigned=("__doc__", "__module__"))
    def test(self: Any) -> None:
        __tracebackhide__ = True
        for rule in rules_of(Skip, rules):
            self.skipTest(rule.reason)
        self._tolerance = widest_tolerance(rules)
        try:
            with running_on(device):
                seed_globals(seed)
                device.seed(seed)
                method(self, **arguments)
        except (unittest.SkipTest, UsageError):
            raise
        except Exception as failure:
            if (expected := expecting(rules, failure)) is None:
                raise
            self.fail_as_expected(expected.reason)
        if surprise := unexpected_pass(rules):
            self.fail(surprise)

    del test.__wrapped__  # pytest would take the arguments for fixtures.
    return test


def _variants(
    method: Method, device: Device, options: Options
) -> Iterator[tuple[ModuleInfo | None, bool | None, torch.dtype | None]]:
    marks = marks_of(method)
    over: _OverEntries | None = marks.get("modules")
    if over is None:
        dtypes = dtypes_on(device, marks["dtypes"], options.dtypes) if "dtypes" in marks else (None,)
        yield from ((None, None, dtype) for dtype in dtypes)
        return
    takes_mode = "training" in inspect.signature(method).parameters
    for entry in over.entries:
        validate_entry(entry)
        offered = dtypes_on(
            device, dtypes_on(device, entry.supported_dtypes(device.name), over.allowed_dtypes), marks.get("dtypes")
        )
        for training in over.modes(entry) if takes_mode else (None,):
            yield from ((entry, training, dtype) for dtype in dtypes_on(device, offered, options.dtypes))


def expand_method(template: type, name: str, device: Device, options: Options) -> Iterator[tuple[str, Method]]:
    method = getattr(template, name)
    own: tuple[Rule, ...] = marks_of(method).get("rules", ())
    validate_shared_rules(own)
    parameters = inspect.signature(method).parameters
    for entry, training, dtype in _variants(method, device, options):
        if "dtype" in parameters and dtype is None and parameters["dtype"].default is inspect.Parameter.empty:
            raise UsageError(f"{name} takes a dtype, so it needs @dtypes(...) or @modules(...)")
        names_mode = entry is not None and len(marks_of(method)["modules"].modes(entry)) > 1
        full_name = method_name(name, entry, training if names_mode else None, device.name, dtype)
        offered = {"device": str(device.torch_device()), "dtype": dtype, "module_info": entry, "training": training}
        arguments = {key: value for key, value in offered.items() if key in parameters and value is not None}
        at = Address(
            entry=entry.name if entry else "",
            check=name.removeprefix("test_"),
            device=device.name,
            is_eager=not device.lazy,
            dtype=dtype or torch.float32,
            training=training is not False,
            test_class=template.__name__,
        )
        rules = rules_for(at, (*own, *(entry.rules if entry else ())), options.rules if entry else ())
        yield full_name, _under_rules(method, arguments, rules, device, derive_seed(options.seed, full_name))
