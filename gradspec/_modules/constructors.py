"""The parameters that a module's constructor really takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradspec._backends.xla import unpatched
from gradspec._core.signatures import signature_of

_VARIADIC = {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def _wrapped_constructors(cls: type) -> list[Any]:
    """Returns the original `__init__` that a decorator of the class's own has kept in its closure, bound to no self."""
    try:
        enclosed = inspect.getclosurevars(vars(cls).get("__init__")).nonlocals.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # The class inherits its `__init__`, or that is no Python function.
        return []
    return [functools.partial(value, None) for value in enclosed if getattr(value, "__name__", "") == "__init__"]


def _candidates(maker: Any) -> Iterator[Any]:
    """Yields the maker, and then what it may pass its arguments on to: a decorator's original, or a base class."""
    if not isinstance(maker, type):
        yield maker
        return
    for base in maker.__mro__:
        if issubclass(base, nn.Module) and base is not nn.Module:
            yield base
            yield from _wrapped_constructors(base)


def constructor_parameters(maker: Any) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of a class or a factory. One that takes only `*args, **kwargs` is looked through."""
    for candidate in _candidates(unpatched(maker)):
        with contextlib.suppress(TypeError, ValueError):  # It has no signature.
            parameters = signature_of(candidate).parameters
            named = {name: parameter for name, parameter in parameters.items() if parameter.kind not in _VARIADIC}
            if named or not parameters:
                if candidate is nn.RNNBase and maker is not nn.RNNBase:  # Each subclass supplies the mode.
                    del named["mode"]
                return named
    return {}
