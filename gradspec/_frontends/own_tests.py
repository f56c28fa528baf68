"""Users' own test methods, expanded over entries, modes and dtypes, under the same rules as the checks."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import unittest
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import torch

from gradspec._backends.devices import Device
from gradspec._backends.registry import running_on
from gradspec._core.dtypes import Dtypes, as_dtypes
from gradspec._core.errors import UsageError
from gradspec._core.rng import derive_seed, seed_globals
from gradspec._core.signatures import signature_of
from gradspec._frontends.compat.decorators import marks_with_torchs
from gradspec._frontends.compat.parametrize import Parametrization, parametrizations_of
from gradspec._run.modes import eval_samples_of, has_undeclared_modes
from gradspec._run.plan import Options, as_entries, dtypes_on, method_name
from gradspec._run.rule_matching import candidate_rules, expecting, rules_for, unexpected_pass
from gradspec._run.rule_validation import USERS_TESTS, validate_entry, validate_shared_rules
from gradspec._spec.decorators import TestMethod, mark
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Address, Decoration, Rule, Skip, rules_of, widest_tolerance

__unittest = True  # Keeps these frames out of tracebacks.
Method = Callable[..., Any]


class TrainEvalMode(enum.Enum):
    """The modes that `modules` runs: `train_only`, `eval_only` or `train_and_eval`.

    With both, eval mode is a test of its own for an entry with `train_and_eval_differ=True`. If the entry does not say,
    eval mode is a subtest, which runs if the two modes are found to differ.

    Examples:
        >>> only_eval = modules([ModuleInfo(nn.Tanh, inputs=randn(3))], train_eval_mode=TrainEvalMode.eval_only)
    """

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
    skip_if_dynamo: bool = True,
) -> Callable[[TestMethod], TestMethod]:
    """Runs a method `(self, device, dtype, module_info)` for each entry and dtype, under the entry's rules.

    If the method has a parameter `training`, it also runs in each mode.

    Args:
        entries: The entries.
        allowed_dtypes: The only dtypes to use.
        train_eval_mode: A `TrainEvalMode`, or its name.
        skip_if_dynamo: PyTorch's option. No test runs under dynamo here, so it changes nothing.

    Examples:
        >>> class TestNames(TestCase):
        ...     @modules([ModuleInfo(nn.Tanh, inputs=randn(3))], allowed_dtypes=[torch.float32])
        ...     def test_has_a_name(self, device, dtype, module_info):
        ...         self.assertTrue(module_info.name)
    """
    name = str(getattr(train_eval_mode, "name", train_eval_mode))
    if name not in TrainEvalMode.__members__:
        raise UsageError(
            f"train_eval_mode must be one of {', '.join(TrainEvalMode.__members__)}, not {train_eval_mode!r}"
        )
    over = _OverEntries(
        as_entries(entries), None if allowed_dtypes is None else as_dtypes(allowed_dtypes), TrainEvalMode[name]
    )

    def decorate(method: TestMethod) -> TestMethod:
        if "module_info" not in signature_of(method).parameters:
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
    """Return a test that calls the method with these arguments, and applies skips, tolerances and xfails to it."""
    for decoration in rules_of(Decoration, rules):
        method = decoration.decorator(method)

    @functools.wraps(method, assigned=("__doc__", "__module__"))
    def test(self: Any) -> None:
        __tracebackhide__ = True
        for rule in rules_of(Skip, rules):
            self.skipTest(rule.reason)
        self._tolerance = widest_tolerance(rules)
        if self._tolerance is not None:
            self.precision = max(self.precision, self._tolerance.atol)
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


def _in_detected_modes(in_train_mode: Method, in_eval_mode: Method, modes_differ: Callable[[], object]) -> Method:
    """Return a test that runs in train mode and then, if the modes turn out to differ, in eval mode.

    Eval mode cannot be a test of its own: detecting a difference runs the module, and collecting tests must not.
    """

    @functools.wraps(in_train_mode, assigned=("__doc__", "__module__"))
    def test(self: Any) -> None:
        __tracebackhide__ = True
        precision = self.precision
        skips = []
        try:
            in_train_mode(self)
        except unittest.SkipTest as skip:
            skips.append(skip)
        runs_eval_mode = bool(modes_differ())
        if runs_eval_mode:
            self.precision = precision  # A tolerance for train mode does not carry over.
            with self.subTest(training=False):
                try:
                    in_eval_mode(self)
                except unittest.SkipTest as skip:
                    skips.append(skip)
        is_skipped_in_every_mode = len(skips) == 1 + runs_eval_mode
        if is_skipped_in_every_mode or self.has_failed_as_expected:
            raise skips[0]

    del test.__wrapped__
    return test


class _Combination(NamedTuple):
    """The entry, mode and dtype of one generated test. What the method does not take is None."""

    entry: ModuleInfo | None = None
    training: bool | None = None
    dtype: torch.dtype | None = None
    #: Whether the test's name says the mode.
    names_mode: bool = False
    #: Whether the test also runs in eval mode if that turns out to differ.
    detects_modes: bool = False


def _combinations(method: Method, device: Device, options: Options) -> Iterator[_Combination]:
    marks = marks_with_torchs(method)
    over: _OverEntries | None = marks.get("modules")
    listed_dtypes = marks["device_dtypes"].get(device.name, marks.get("dtypes"))
    if over is None:
        dtypes = (None,) if listed_dtypes is None else dtypes_on(device, listed_dtypes, options.dtypes)
        yield from (_Combination(dtype=dtype) for dtype in dtypes)
        return
    takes_mode = "training" in signature_of(method).parameters
    for entry in over.entries:
        validate_entry(entry)
        offered = entry.supported_dtypes(device.name)
        for allowed in (over.allowed_dtypes, listed_dtypes, options.dtypes):
            offered = dtypes_on(device, offered, allowed)
        modes = over.modes(entry) if takes_mode else (None,)
        detects_modes = takes_mode and over.mode is TrainEvalMode.train_and_eval and has_undeclared_modes(entry)
        for training, dtype in itertools.product(modes, offered):
            yield _Combination(entry, training, dtype, len(modes) > 1, detects_modes)


def _tests_with(
    chosen: Parametrization, template: type, name: str, device: Device, options: Options
) -> Iterator[tuple[str, Method]]:
    """Yield the name and the method of each test that one parametrization of a template's method gives."""
    method = chosen.decorated(getattr(template, name))
    method_rules = marks_with_torchs(method)["rules"]
    validate_shared_rules(method_rules)
    parameters = signature_of(method).parameters
    needs_dtype = "dtype" in parameters and parameters["dtype"].default is inspect.Parameter.empty

    def make_test(entry: ModuleInfo | None, training: bool | None, dtype: torch.dtype | None, seed: int) -> Method:
        offered = {"device": str(device.torch_device()), "dtype": dtype, "module_info": entry, "training": training}
        arguments = {key: value for key, value in offered.items() if key in parameters and value is not None}
        address = Address(
            entry=entry.name if entry else "",
            check=name.removeprefix("test_"),
            device=device.name,
            is_eager=not device.lazy,
            dtype=dtype or chosen.arguments.get("dtype", torch.float32),
            training=training is not False,
            test_class=template.__name__,
        )
        if entry is None:
            rules = rules_for(address, method_rules, ())
        else:
            rules = rules_for(address, (*method_rules, *candidate_rules(address, entry.rules)), options.rules)
        return _under_rules(method, arguments | chosen.arguments, rules, device, seed)

    for entry, training, dtype, names_mode, detects_modes in _combinations(method, device, options):
        if needs_dtype and dtype is None and "dtype" not in chosen.arguments:
            if marks_with_torchs(method)["device_dtypes"]:  # It is for other devices.
                return
            raise UsageError(f"{name} takes a dtype, so it needs @dtypes(...) or @modules(...)")
        full_name = method_name(name + chosen.suffix, entry, training if names_mode else None, device.name, dtype)
        seed = derive_seed(options.seed, full_name)
        test = make_test(entry, training, dtype, seed)
        if entry is not None and detects_modes:
            modes_differ = functools.partial(eval_samples_of, entry, device.name, options)
            test = _in_detected_modes(test, make_test(entry, False, dtype, seed), modes_differ)
        yield full_name, test


def expand_method(template: type, name: str, device: Device, options: Options) -> dict[str, Method]:
    """Return the tests that a method of the template gives on a device, by name."""
    tests: dict[str, Method] = {}
    for chosen in parametrizations_of(getattr(template, name)):
        for full_name, test in _tests_with(chosen, template, name, device, options):
            if tests.setdefault(full_name, test) is not test:
                raise UsageError(f"two tests would be named {full_name}; name them with subtest")
    return tests
