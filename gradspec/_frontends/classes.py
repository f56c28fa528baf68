"""`suite` and `instantiate_device_type_tests`: from a template to one unittest class for each device."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import attrs

from gradspec._backends.devices import Device
from gradspec._backends.registry import device_named, known_devices, split_index
from gradspec._checks.registry import known_checks, known_groups, select_checks
from gradspec._core.errors import UsageError
from gradspec._frontends.assertions import TestCase
from gradspec._frontends.own_tests import expand_method
from gradspec._frontends.unittest_outcomes import CaseError, GeneratedTest
from gradspec._run.modes import cases_in_both_modes
from gradspec._run.plan import NO_XLA, Options, Test, as_entries, expand, nothing_selected
from gradspec._run.rule_validation import USERS_TESTS
from gradspec._run.runner import run_cases
from gradspec._run.samples import require_sound_entry
from gradspec._run.settings import Settings, load_settings
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.rules import Names
from gradspec._spec.torch_rules import is_torch_device_type
from gradspec._spec.validation import as_tuple

__unittest = True  # Keeps these frames out of tracebacks.


#: The templates of which the run's selection has left no test. The pytest plugin reads it.
EMPTY_TEMPLATES: list[str] = []


@attrs.frozen
class Suite:
    entries: list[ModuleInfo]
    checks: tuple[str, ...] | None


def suite(entries: ModuleInfo | Iterable[ModuleInfo], checks: Names = None, name: str = "TestModule") -> type[TestCase]:
    """Makes a template class of the built-in checks, for `instantiate_device_type_tests`. It can be subclassed.

    Args:
        entries: One entry or several.
        checks: Names of checks or groups.
        name: The class's name.

    Examples:
        >>> scope = {}
        >>> instantiate_device_type_tests(suite(ModuleInfo(nn.Tanh, inputs=randn(3)), "grad"), scope, only_for="cpu")
        >>> [name for name in vars(scope["TestModuleCPU"]) if name.startswith("test_grad")]
        ['test_grad_nn_Tanh_cpu_float64']
    """
    chosen = None if checks is None else as_tuple(checks)
    select_checks(chosen)  # Raises for unknown names.

    def test_was_instantiated(self: TestCase) -> None:
        self.fail(f"{type(self).__name__} is a template: pass it to instantiate_device_type_tests")

    members = {"_gradspec_suite": Suite(as_entries(entries), chosen), "test_was_instantiated": test_was_instantiated}
    return type(name, (TestCase,), members)


def _check_method(test: Test, options: Options) -> Callable[[GeneratedTest], None]:
    """Return the test method that runs all cases of a built-in or registered check."""

    def method(self: GeneratedTest) -> None:
        __tracebackhide__ = True
        try:
            require_sound_entry(test.entry, options.seed)
        except UsageError as error:
            raise CaseError(str(error)) from None
        self.conclude(run_cases(cases_in_both_modes(test, options), options))

    vars(method)["_gradspec_gives_results"] = True  # The pytest plugin misses them if it fails without any.
    return method


def _suite_options(held: Suite, options: Options) -> Options:
    """Return the run's options, with only the checks that both the suite and the run select."""
    if options.checks is None:
        return attrs.evolve(options, checks=held.checks)
    names = [name for name in options.checks if not _is_own_test(name)]
    if held.checks is not None:
        names = [check.name for check in select_checks(names) if check in select_checks(held.checks)]
    return attrs.evolve(options, checks=names)


def _is_own_test(name: str) -> bool:
    return name.startswith("test_") or (name in USERS_TESTS and name not in (*known_checks(), *known_groups()))


def _members(template: type, device: Device, options: Options) -> dict[str, Any]:
    """Return the test methods of the class for one device, by name."""
    members: dict[str, Any] = {}
    if held := getattr(template, "_gradspec_suite", None):
        for test in expand(held.entries, _suite_options(held, options), [device]):
            members[test.name] = _check_method(attrs.evolve(test, test_class=template.__name__), options)
    for name in _test_names(template):
        is_chosen = options.checks is None or bool({name, name.removeprefix("test_")} & set(options.checks))
        if is_chosen and not (held and name == "test_was_instantiated"):
            members.update(expand_method(template, name, device, options))
    for name, method in members.items():
        method.__name__ = method.__qualname__ = name
    return members


def _test_names(template: type) -> list[str]:
    return [name for name in dir(template) if name.startswith("test") and callable(getattr(template, name))]


def _device_types(names: Names) -> list[str]:
    kinds = [split_index(name)[0] for name in as_tuple(names)]
    for kind in kinds:
        if not is_torch_device_type(kind):
            device_named(kind)  # Raises for an unknown one.
    return kinds


def _devices(options: Options, except_for: Names, only_for: Names) -> list[Device]:
    unwanted = _device_types(except_for)
    wanted = known_devices() if only_for is None else _device_types(only_for)
    return [device for device in options.selected_devices() if device.name in wanted and device.name not in unwanted]


@functools.cache
def _say_once(note: str) -> None:
    if not os.environ.get("PYTEST_VERSION") and "unittest" in sys.argv[0]:  # The plugin says it under pytest.
        print(f"gradspec: {note}", file=sys.stderr)


def _require_some_test(cls: type, settings: Settings, options: Options, devices: list[Device]) -> None:
    """Raise a UsageError for a template that gives no test.

    Under pytest, the run's selection may rightly leave one class of several empty, so the plugin decides instead.
    """
    if os.environ.get("PYTEST_VERSION") and (settings.checks or settings.devices or settings.dtypes):
        EMPTY_TEMPLATES.append(cls.__name__)
    elif held := getattr(cls, "_gradspec_suite", None):
        raise nothing_selected(held.entries, _suite_options(held, options), devices)
    else:
        raise UsageError(f"{cls.__name__} has no test to run")


def instantiate_device_type_tests(
    cls: type,
    scope: MutableMapping[str, Any],
    except_for: Names = None,
    only_for: Names = None,
    include_lazy: bool = True,
    allow_mps: bool = True,
    allow_xpu: bool = True,
) -> None:
    """Puts a unittest class for each device, such as `TestFooCPU`, into `scope` in place of the template.

    Args:
        cls: The template: what `suite` returns, or a class of your own tests.
        scope: Usually `globals()`.
        except_for: Devices to leave out.
        only_for: The only devices to use. One that is absent yields no class.
        include_lazy: With False, a registered device `lazy` is left out.
        allow_mps: With False, MPS is left out.
        allow_xpu: With False, XPU is left out.

    Examples:
        >>> class TestFoo(TestCase):
        ...     def test_sum(self, device):
        ...         self.assertEqual(torch.ones(2, device=device).sum(), 2)
        >>> scope = {"TestFoo": TestFoo}
        >>> instantiate_device_type_tests(TestFoo, scope, only_for="cpu")
        >>> list(scope)
        ['TestFooCPU']
    """
    if not isinstance(cls, type):
        raise UsageError(f"instantiate_device_type_tests takes a class, such as suite(entries), not {cls!r:.80}")
    source = scope.get("__file__")
    settings = attrs.evolve(load_settings(), targets=[os.path.relpath(source)] if source else [])
    options = settings.options() if source else attrs.evolve(settings.options(), command=())
    allowed = {"lazy": include_lazy, "mps": allow_mps, "xpu": allow_xpu}
    excluded = [name for name, is_allowed in allowed.items() if not is_allowed]
    devices = _devices(options, [*as_tuple(except_for), *excluded], only_for)
    members = {device: _members(cls, device, options) for device in devices}
    if only_for and not _devices(Options(), None, only_for):
        _say_once(f"{cls.__name__} has no class, since there is no {' or '.join(_device_types(only_for))} device")
    elif not any(members.values()):
        _require_some_test(cls, settings, options, devices)
    if only_for is None and NO_XLA in options.notes():
        _say_once(NO_XLA)
    for name in [name for name, value in scope.items() if value is cls]:
        del scope[name]
    bases = (GeneratedTest, cls) if issubclass(cls, TestCase) else (GeneratedTest, TestCase, cls)
    for device in filter(members.get, devices):
        name = cls.__name__ + device.name.upper()
        if "_gradspec_generated" in vars(scope.get(name, object)):
            raise UsageError(f"{name} exists already, and its tests would be lost; give each suite its own name=")
        fixed = {
            "device_type": device.name,
            "__module__": scope.get("__name__", cls.__module__),
            "_gradspec_generated": True,
        }
        scope[name] = type(name, bases, dict.fromkeys(_test_names(cls)) | members[device] | fixed)
