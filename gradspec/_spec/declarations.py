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
    """Declares a gradient that is not the derivative, on purpose: a straight-through estimator, or a padding row.

    Every other pair of input and output is still checked.

    Args:
        reason: Why.
        wrt: An input's name or position, or a parameter's name with `*` as a wildcard; by default all.
        output: A position, key or field of the result; by default all.
        reference: `fn(module, cotangent, *args, **kwargs)`, which returns the gradient that backward must give instead.

    Examples:
        >>> def rounded(x):
        ...     return x + (x.round() - x).detach()
        >>> declared = CustomGradient(wrt="x", reason="straight through", reference=lambda _, cotangent, x: cotangent)
        >>> run(FunctionInfo(rounded, inputs=randn(5), custom_gradients=declared), checks="grad", devices="cpu").ok
        True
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
    """Declares the liberties that a hand-written backward takes on purpose, to save memory or time.

    Args:
        repeatable: False if it can run only once for each forward. That also rules out second order.
        overwrites_cotangent: True if it writes to the cotangent that it is given.
        takes_undefined_cotangent: False if it cannot take None for a cotangent.

    Examples:
        >>> ModuleInfo(nn.Tanh, inputs=randn(3), backward=Backward(repeatable=False)).supports_gradgrad
        False
    """

    repeatable: bool = attrs.field(default=True, validator=v.boolean)
    overwrites_cotangent: bool = attrs.field(default=False, validator=v.boolean)
    takes_undefined_cotangent: bool = attrs.field(default=True, validator=v.boolean)


@attrs.frozen
class Autodiff:
    """Declares what TorchScript's symbolic differentiation must do with a module.

    Args:
        differentiated: With False, none of the nodes may be in a differentiable subgraph; if none are listed, no such
            subgraph may exist.
        nonfusible: Nodes that must be in a differentiable subgraph, and in no fusion group.
        fusible: Nodes that must be in a fusion group inside one.

    Examples:
        >>> ModuleInfo(nn.Linear, init=(3, 2), inputs=randn(4, 3), autodiff=Autodiff(nonfusible=["aten::linear"]))
        ModuleInfo(nn_Linear)
    """

    differentiated: bool = attrs.field(default=True, validator=v.boolean)
    nonfusible: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    fusible: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)


custom_gradients = v.each_a(CustomGradient, "CustomGradient records")
optional_autodiff = v.must_be("an Autodiff record", lambda value: value is None or isinstance(value, Autodiff))
