"""What an entry must declare before a check has something to do. Each says what is lacking, or returns None."""

from __future__ import annotations

from collections.abc import Callable

from gradspec._core.function_module import FunctionMaker
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.laws import AnyLaw


def lacks_batch_dim(entry: ModuleInfo) -> str | None:
    return "the entry declares no batch_dim" if entry.batch_dim is None else None


def lacks_module(entry: ModuleInfo) -> str | None:
    return "the entry is for a function" if isinstance(entry.module_cls, FunctionMaker) else None


def lacks_backward(entry: ModuleInfo) -> str | None:
    return None if entry.differentiable else "the entry has differentiable=False"


def lacks_twin(entry: ModuleInfo) -> str | None:
    return "the entry declares no twin" if entry.twin is None else None


def lacks_law(kind: type[AnyLaw]) -> Callable[[ModuleInfo], str | None]:
    def lacks(entry: ModuleInfo) -> str | None:
        return None if any(isinstance(law, kind) for law in entry.laws) else f"the entry's laws hold no {kind.__name__}"

    return lacks
