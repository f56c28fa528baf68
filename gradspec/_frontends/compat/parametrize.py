"""`parametrize` and `subtest`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import attrs
import torch

from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError
from gradspec._frontends.compat.decorators import marks_with_torchs
from gradspec._spec.decorators import TestMethod, mark, marks_of
from gradspec._spec.entry import ModuleInfo

Method = Callable[..., Any]


@attrs.frozen
class subtest:
    """One value of `parametrize`, with a name or decorators of its own.

    Args:
        arg_values: The value, or a tuple of them.
        name: The end of the test's name.
        decorators: For this test alone.

    Examples:
        >>> @parametrize("size", [1, subtest(0, name="empty", decorators=[unittest.expectedFailure])])
        ... def test_it(self, device, size): ...
    """

    arg_values: Any
    name: str | None = None
    decorators: Sequence[Callable[[Method], Method]] | None = None


@attrs.frozen
class Parametrization:
    """What one copy of a test gets."""

    suffix: str = ""
    arguments: dict[str, Any] = attrs.Factory(dict)
    decorators: tuple[Callable[[Method], Method], ...] = ()

    def __add__(self, other: Parametrization) -> Parametrization:
        return Parametrization(
            self.suffix + other.suffix, self.arguments | other.arguments, self.decorators + other.decorators
        )

    def decorated(self, method: Method) -> Method:
        """Decorators may mark a function in place, so they get a copy."""

        @functools.wraps(method)
        def copy(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        return functools.reduce(lambda test, decorator: decorator(test), self.decorators, cast(Method, copy))


def _label(name: str, value: Any, position: int) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, ModuleInfo):
        return value.name
    if value is None or isinstance(value, (int, float, str)):
        return f"{name}_{str(value).replace('.', '_')}"
    return f"{name}{position}"


def _parametrization(
    names: list[str], given: Any, position: int, name_fn: Callable[..., str] | None
) -> Parametrization:
    one = given if isinstance(given, subtest) else subtest(given)
    values = list(one.arg_values) if len(names) > 1 else [one.arg_values]
    if len(values) != len(names):
        raise UsageError(f"parametrize: {', '.join(names)} need {len(names)} values, not {values!r:.80}")
    labels = [_label(name, value, position) for name, value in zip(names, values, strict=True)]
    suffix = one.name or (name_fn(*values) if name_fn else "_".join(labels))
    return Parametrization(
        f"_{suffix}" if suffix else "", dict(zip(names, values, strict=True)), tuple(one.decorators or ())
    )


def parametrize(
    arg_str: str, arg_values: Iterable[Any], name_fn: Callable[..., str] | None = None
) -> Callable[[TestMethod], TestMethod]:
    """Makes a test method for each value, named after it. Several of them give every combination.

    Args:
        arg_str: The names of parameters, separated by commas.
        arg_values: Values, tuples of them, or `subtest` records.
        name_fn: Gives the name for the values.

    Examples:
        >>> @parametrize("size, bias", [(1, False), (8, True)])
        ... def test_it(self, device, size, bias): ...
    """
    names = [name.strip() for name in arg_str.split(",") if name.strip()]
    made = [_parametrization(names, given, position, name_fn) for position, given in enumerate(arg_values)]
    if not made:
        raise UsageError(f"parametrize: there are no values for {arg_str}, so there would be no test")

    def decorate(test: TestMethod) -> TestMethod:
        return mark(test, parametrizations=[outer + inner for outer in made for inner in parametrizations_of(test)])

    return decorate


def parametrizations_of(method: Method) -> list[Parametrization]:
    return marks_of(method).get("parametrizations", [Parametrization()])


def _bound(method: Method, chosen: Parametrization) -> Method:
    def test(self: Any) -> Any:
        return method(self, **chosen.arguments)

    vars(test).update({name: value for name, value in vars(method).items() if name != "__wrapped__"})
    return test


def instantiate_parametrized_tests(cls: type) -> type:
    """Expands `parametrize` in a class that has no devices. It works as a class decorator.

    Args:
        cls: The class, which is changed in place.

    Examples:
        >>> @instantiate_parametrized_tests
        ... class TestSizes(TestCase):
        ...     @parametrize("size", [1, 2])
        ...     def test_it(self, size): ...
        >>> [name for name in vars(TestSizes) if name.startswith("test")]
        ['test_it_size_1', 'test_it_size_2']
    """
    for name, method in list(vars(cls).items()):
        if callable(method) and "parametrizations" in marks_with_torchs(method):
            delattr(cls, name)
            for chosen in parametrizations_of(method):
                if hasattr(cls, name + chosen.suffix):
                    raise UsageError(f"two tests would be named {name}{chosen.suffix}; name them with subtest")
                setattr(cls, name + chosen.suffix, _bound(chosen.decorated(method), chosen))
    return cls
