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


def _constructors(maker: Any) -> Iterator[Any]:
    """The maker, and then what it may pass its arguments on to: a decorator's original, or a base."""
    if not isinstance(maker, type):
        yield maker
        return
    for base in [base for base in maker.__mro__ if issubclass(base, nn.Module)][:-1]:
        yield base
        with contextlib.suppress(TypeError, ValueError):
            enclosed = inspect.getclosurevars(vars(base).get("__init__")).nonlocals.values()  # type: ignore[arg-type]
            yield from (
                functools.partial(each, None) for each in enclosed if getattr(each, "__name__", "") == "__init__"
            )


def constructor_parameters(maker: Any) -> dict[str, inspect.Parameter]:
    for candidate in _constructors(unpatched(maker)):
        with contextlib.suppress(TypeError, ValueError):
            parameters = signature_of(candidate).parameters
            if not parameters or any(each.kind not in _VARIADIC for each in parameters.values()):
                named = {name: each for name, each in parameters.items() if each.kind not in _VARIADIC}
                if candidate is nn.RNNBase and maker is not nn.RNNBase:  # Each subclass supplies the mode.
                    del named["mode"]
                return named
    return {}
