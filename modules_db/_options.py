"""What a reference sees of a module: its weights, and the options that the sample asked for.

A constructor that drops or garbles an option would otherwise mislead the reference in the same way.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradspec import FunctionInput

# Attributes that hold an option of another name, and options that layers pass on to their parts.
_OPTION_OF = {"min_val": "min_value", "max_val": "max_value", "norm": "p"}
_PASSED_ON = {"layer_norm_eps": "eps", "nhead": "num_heads", "d_model": "embed_dim", "batch_first": "batch_first"}
_AFFINE = ("affine", "elementwise_affine")


@functools.cache
def _named_parameters(maker: Any) -> dict[str, inspect.Parameter]:
    is_recurrent = isinstance(maker, type) and issubclass(maker, nn.RNNBase)
    parameters = inspect.signature(nn.RNNBase if is_recurrent else maker).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    if is_recurrent:
        del named["mode"]
    return named


def options_of(maker: Any, call: FunctionInput) -> dict[str, Any]:
    """The constructor's arguments by name, with the defaults of those that the sample leaves out."""
    named = _named_parameters(maker)
    defaults = {name: each.default for name, each in named.items() if each.default is not each.empty}
    options = defaults | dict(zip(named, call.args, strict=False)) | call.kwargs
    if options.get("reduce") is False:
        options["reduction"] = "none"
    return options


def _as_stored(option: Any, stored: Any) -> Any:
    """Modules store one number for all axes as a tuple."""
    if isinstance(stored, tuple) and isinstance(option, (int, float)):
        return (option,) * len(stored)
    return option


class AsSampled:
    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self._module = module
        self._options = options

    def __getattr__(self, name: str) -> Any:
        stored = getattr(self._module, name)
        if name in ("weight", "bias") and any(self._options.get(each) is False for each in (name, *_AFFINE)):
            return None
        if isinstance(stored, nn.Module):
            return AsSampled(
                stored, {new: self._options[old] for old, new in _PASSED_ON.items() if old in self._options}
            )
        option = self._options.get(_OPTION_OF.get(name, name))
        option = self._options.get(name) if option is None else option
        # None asks the module to choose.
        if option is None or stored is None or isinstance(stored, Tensor):
            return stored
        return _as_stored(option, stored)

    def __call__(self, *args: Any) -> Any:
        return self._module(*args)

    def __getitem__(self, index: int) -> Any:
        return self._module[index]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._module)  # type: ignore[call-overload]
