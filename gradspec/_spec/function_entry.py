"""The entry for a plain function or an operator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from gradspec._core.calls import FunctionInput
from gradspec._core.errors import UsageError
from gradspec._core.function_module import FunctionMaker
from gradspec._spec.entry import ModuleInfo, written_call
from gradspec._spec.samples import ModuleInput
from gradspec._spec.twin import Twin

_ONLY_FOR_MODULES = ("init", "module_cls", "train_and_eval_differ", "supports_script", "module_memformat_affects_out")


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # The `apply` of an autograd Function.
        return owner.__name__
    name = getattr(function, "__name__", None) or getattr(function, "_name", type(function).__name__)
    return re.sub(r"\W+", "_", name).strip("_")


def _as_sample(given: Any) -> ModuleInput:
    return given if isinstance(given, ModuleInput) else ModuleInput(FunctionInput(), written_call(given))


def _as_twin(twin: Any) -> Twin | None:
    if twin is not None and not callable(twin):
        raise UsageError(f"the twin of a function must be a function, not {twin!r:.80}")
    return None if twin is None else Twin(FunctionMaker(twin))


class FunctionInfo(ModuleInfo):
    """One function or operator, its samples, and the facts that the checks hold it to.

    Args:
        fn: A function, an operator, or the `apply` of an autograd Function. Its arguments keep their names.
        inputs: The arguments of one call, as for `ModuleInfo`.
        samples: Several calls, each in the form of `inputs` or as a `ModuleInput`.
        twin: A plain function that computes the same.
        name: By default that of the function.
        **options: Those of `ModuleInfo` that do not need a constructor or modes.

    Examples:
        >>> entry = FunctionInfo(nn.functional.silu, inputs=randn(4, 8), twin=lambda x: x * x.sigmoid())
        >>> run(entry, checks=["twin", "grad"], devices="cpu").ok
        True
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        inputs: Any = None,
        samples: Iterable[Any] | None = None,
        twin: Callable[..., Any] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if not callable(fn) or isinstance(fn, (type, nn.Module)):
            advice = "for an autograd Function pass its apply, and for a module use ModuleInfo or check_module"
            raise UsageError(f"FunctionInfo takes a function or an operator, not {fn!r:.80}; {advice}")
        name = name or _name_of(fn)
        for option in options.keys() & _ONLY_FOR_MODULES:
            raise UsageError(f"entry {name}: {option} does not apply to a function")
        listed_samples = None if samples is None else list(map(_as_sample, samples))
        super().__init__(
            FunctionMaker(fn), inputs=inputs, samples=listed_samples, twin=_as_twin(twin), name=name, **options
        )

    def __repr__(self) -> str:
        return f"FunctionInfo({self.name})"
