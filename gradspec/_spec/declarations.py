"""What an entry or a sample can say about its gradients and its TorchScript graph."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from typing import Any

import attrs

from gradspec._spec import validation as v


def names_output(selector: str | int | None, path: tuple[str, ...], label: str) -> bool:
    """Whether a position, key or field of the result covers this tensor of it. None covers all."""
    return selector is None or str(selector) in (path[0] if path else "0", label, label.removeprefix("output."))


@attrs.frozen(kw_only=True)
class CustomGradient:
    """A gradient that is not the derivative, on purpose: a straight-through estimator, a padding row.

    `wrt` is an input's name or position, or a parameter's name (`*` is a wildcard). `output` is a position,
    key or field of the result. What is left out means all of them. `reference(module, cotangent, *args,
    **kwargs)` returns the gradient that backward must give instead.
    """

    reason: str = attrs.field(validator=v.explanation)
    wrt: str | int | None = attrs.field(default=None, validator=v.optional_selector)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)
    reference: Callable[..., Any] | None = attrs.field(default=None, validator=v.optional_callable)

    def covers_variable(self, name: str, arguments: list[str]) -> bool:
        if self.wrt is None:
            return True
        if isinstance(self.wrt, int) and not 0 <= self.wrt < len(arguments):
            return False
        wanted = arguments[self.wrt] if isinstance(self.wrt, int) else self.wrt
        return fnmatch.fnmatchcase(name, wanted) or name == wanted or name.startswith((wanted + "[", wanted + "."))

    def covers_output(self, path: tuple[str, ...], label: str) -> bool:
        return names_output(self.output, path, label)


@attrs.frozen(kw_only=True)
class Backward:
    """Liberties that a hand-written backward takes on purpose, to save memory."""

    repeatable: bool = attrs.field(default=True, validator=v.boolean)
    overwrites_cotangent: bool = attrs.field(default=False, validator=v.boolean)
    takes_undefined_cotangent: bool = attrs.field(default=True, validator=v.boolean)


@attrs.frozen
class Autodiff:
    """What TorchScript's symbolic differentiation must do with a module.

    `nonfusible` nodes, such as "aten::linear", must be in a differentiable subgraph and in no fusion
    group. `fusible` nodes must be in a fusion group inside one. With `differentiated=False`, none of
    them may be in a differentiable subgraph; if none are listed, no such subgraph may exist.
    """

    differentiated: bool = attrs.field(default=True, validator=v.boolean)
    nonfusible: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    fusible: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)


custom_gradients = v.each_a(CustomGradient, "CustomGradient records")
optional_autodiff = v.must_be("an Autodiff record", lambda value: value is None or isinstance(value, Autodiff))
