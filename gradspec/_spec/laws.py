"""Relations between two ways of calling one module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from gradspec._core.errors import UsageError
from gradspec._spec import validation as v

_axis = v.must_be("an axis", v.is_int)
_function = v.must_be("a function", callable)
_argument = v.must_be("an argument's name or position", lambda value: isinstance(value, str) or v.is_int(value))


@attrs.frozen
class Causal:
    """The law that no position of the output depends on a later position of the input.

    Args:
        dim: The axis of positions. Other inputs and outputs with that axis are found by trying other sizes.
        input: The position or name of the argument that has it; by default the first one given.
        output: A position, key or field of the result; by default all.

    Examples:
        >>> entry = ModuleInfo(nn.RNN, init=(3, 4), inputs=randn(6, 2, 3), laws=Causal(dim=0, output=0))
        >>> run(entry, checks="causality", devices="cpu").ok
        True
    """

    dim: int = attrs.field(validator=_axis)
    input: str | int = attrs.field(default=0, validator=_argument)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Padding:
    """The law that neither the values at padded positions nor their number changes a real or pooled output.

    The gradients from those outputs must not change either.

    Args:
        mask: The name or position of the argument that marks the positions.
        dim: The axis of positions.
        real: The mask's truth value at real positions.
        output: A position, key or field of the result; by default all.

    Examples:
        >>> def pooled(x, mask):
        ...     return (x * mask[..., None]).sum(1)
        >>> mask = torch.tensor([[True, True, True], [True, False, False]])
        >>> entry = FunctionInfo(pooled, inputs=(randn(2, 3, 4), mask), laws=Padding("mask", dim=1))
        >>> run(entry, checks="padding", devices="cpu").ok
        True
    """

    mask: str | int = attrs.field(validator=_argument)
    dim: int = attrs.field(validator=_axis)
    real: bool = attrs.field(default=True, validator=v.boolean)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Incremental:
    """The law that any split of the sequence into steps gives the output of forward.

    Args:
        step: `step(module, state, *args, **kwargs)` returns `(output, state)`. It gets slices of the sample, and None
            as its first state.
        dim: The axis of positions.
        output: The position, key or field of forward's result that the steps give.

    Examples:
        >>> law = Incremental(lambda module, state, x: module(x, state), dim=0, output=0)
        >>> entry = ModuleInfo(nn.GRU, init=(3, 4), inputs=randn(6, 2, 3), laws=law)
        >>> run(entry, checks="incremental", devices="cpu").ok
        True
    """

    step: Callable[..., Any] = attrs.field(validator=_function)
    dim: int = attrs.field(validator=_axis)
    output: str | int | None = attrs.field(default=None, validator=v.optional_selector)


@attrs.frozen
class Law:
    """The law that two ways of using the module agree, in their outputs and in the gradients that both have.

    Args:
        name: It becomes part of the case's id.
        left: `fn(module, *args, **kwargs)`. It gets its own copy of the module, and may change it.
        right: The other way.

    Examples:
        >>> odd = Law("odd", lambda module, x: -module(x), lambda module, x: module(-x))
        >>> run(ModuleInfo(nn.Tanh, inputs=randn(5), laws=odd), checks="law", devices="cpu").ok
        True
    """

    name: str = attrs.field(validator=v.must_be("a text", lambda value: isinstance(value, str) and bool(value.strip())))
    left: Callable[..., Any] = attrs.field(validator=_function)
    right: Callable[..., Any] = attrs.field(validator=_function)


AnyLaw = Causal | Padding | Incremental | Law
OneLaw = TypeVar("OneLaw", Causal, Padding, Incremental, Law)


def as_laws(given: AnyLaw | Iterable[AnyLaw]) -> tuple[AnyLaw, ...]:
    laws = v.as_tuple(given)
    for law in laws:
        if not isinstance(law, AnyLaw):
            raise UsageError(f"laws must be Causal, Padding, Incremental or Law records, not {law!r:.80}")
    for name, count in Counter(law.name for law in laws_of(Law, laws)).items():
        if count > 1:
            raise UsageError(f"{count} laws are named {name!r}")
    return laws


def laws_of(kind: type[OneLaw], laws: Iterable[AnyLaw]) -> list[OneLaw]:
    return [law for law in laws if isinstance(law, kind)]
