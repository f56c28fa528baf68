"""Writes values as Python source that a person can read and edit."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._authoring.construction import constructor_call
from gradspec._authoring.stand_ins import looks_continuous, looks_like_mask, spec_like
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.tensors import is_plain
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.laws import Causal, Padding
from gradspec._spec.tensor_specs import TensorSpec

_WIDTH = 110
_INDENT = "    "
_MOST_LITERAL = 64
_MOST_LITERAL_MASK = 4096
# So few values that take no gradient may mean something together, as the corners of a box do.
_MOST_GIVEN = 20
# More parts than this fill their lines, if each is one word.
_MOST_LINES_OF_WORDS = 8
_TAKEN = ("entries", "torch", "gradspec", "sys", "pathlib")


class Inexpressible(ValueError):
    """A value has no source."""


@attrs.frozen
class Group:
    """Parts between brackets, on one line if they fit."""

    opening: str
    parts: Sequence[Source]
    closing: str = ")"
    #: In portable source, the stem and number of the variable that is to hold the only part.
    variable: tuple[str, int] | None = None

    def flat(self) -> str:
        inner = ", ".join(part if isinstance(part, str) else part.flat() for part in self.parts)
        return f"{self.opening}{inner}{',' if self.opening.endswith('(') and self._is_lone_tuple else ''}{self.closing}"

    @property
    def _is_lone_tuple(self) -> bool:
        return len(self.parts) == 1 and self.opening[:-1].rstrip()[-1:] in ("", "=", ":")


Source = str | Group


def text(source: Source, indent: str = "") -> str:
    if isinstance(source, str) or len(indent + source.flat()) <= _WIDTH:
        return source if isinstance(source, str) else source.flat()
    inner = indent + _INDENT
    lines = [f"{text(part, inner)}," for part in source.parts]
    if len(lines) > _MOST_LINES_OF_WORDS and not any(" " in line for line in lines):
        lines = textwrap.wrap(" ".join(lines), _WIDTH - len(inner), break_long_words=False, break_on_hyphens=False)
    return "".join([source.opening, "\n", *(f"{inner}{line}\n" for line in lines), indent, source.closing])


def labelled(label: str, source: Source) -> Source:
    return label + source if isinstance(source, str) else attrs.evolve(source, opening=label + source.opening)


def aliases_for(home: str, name: str) -> Iterator[str]:
    """Yield names for `name` from the module `home`, the plainest first: Attention, then BeitAttention."""
    yield name
    alias = name
    for part in reversed(home.split(".")):
        words = [word for word in part.split("_") if word and word.lower() not in (name.lower(), "modeling")]
        if name[0].isupper():
            alias = "".join(word[0].upper() + word[1:] for word in words) + alias
        else:
            alias = "_".join([*words, alias])
        if alias.isidentifier():
            yield alias
    yield from (f"{name}_{count}" for count in itertools.count(2))


class Writer:
    """Collects the imports and the shared values that the expressions need."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        self.variables: dict[object, tuple[Source, Source, Any]] = {}
        self.repeated: set[int] = set()
        self._names: dict[str, object] = dict.fromkeys(_TAKEN)

    def imported(self, home: str, name: str = "") -> str:
        """What the name is called in the file. With no name, the module itself is imported."""
        if home == "__main__" or not all(map(str.isidentifier, home.split("."))):
            raise Inexpressible(f"{name or home} cannot be imported")
        alias = name
        if name:
            alias = next(
                free for free in aliases_for(home, name) if self._names.get(free, (home, name)) == (home, name)
            )
            self._names[alias] = (home, name)
        self.imports.setdefault(home, set()).add(name if alias == name else f"{name} as {alias}")
        return alias

    def own(self, name: str) -> str:
        return self.imported("gradspec", name)

    def _torch(self, rest: str) -> str:
        return f"{self.imported('torch')}torch.{rest}"

    def _home_of(self, thing: Any) -> str:
        return thing.__module__

    def named(self, thing: Any) -> str:
        """A class or function, by import."""
        name = getattr(thing, "__name__", "")
        for prefix, owner in (("", nn), (".functional", nn.functional)):
            if getattr(owner, name, None) is thing:
                return f"{self.imported('torch', 'nn')}{prefix}.{name}"
        if getattr(torch, name, None) is thing:
            return self._torch(name)
        if getattr(sys.modules.get(getattr(thing, "__module__", "")), name, None) is not thing:
            raise Inexpressible(f"{getattr(thing, '__qualname__', type(thing).__name__)} cannot be imported")
        return self.imported(self._home_of(thing), name)

    def keywords(self, kwargs: dict[str, Any]) -> list[Source]:
        return [
            labelled(f"{key}=", self.value(each)) if key.isidentifier() else labelled("**", self.value({key: each}))
            for key, each in kwargs.items()
        ]

    def call(self, function: str, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None) -> Group:
        return Group(f"{function}(", [*map(self.value, args), *self.keywords(kwargs or {})])

    def function_input(self, call: FunctionInput) -> Group:
        given = [*call.args, *call.kwargs.values()]
        counts = Counter(id(each) for each in given if isinstance(each, (Tensor, TensorSpec)))
        self.repeated = {key for key, count in counts.items() if count > 1}
        return self.call(self.own("FunctionInput"), call.args, call.kwargs)

    def variable(self, stem: str, key: object, source: Source, value: Any = None) -> Source:
        """A name for the source, the same for the same key. `value` is kept, so that its id stays its own."""
        if key not in self.variables:
            names = (f"{stem}_{count}" if count > 1 else stem for count in itertools.count(1))
            name = next(each for each in names if each not in self._names)
            self._names[name] = None
            self.variables[key] = (name, source, value)
        return self.variables[key][0]

    def _spec(self, spec: TensorSpec) -> Group:
        options: dict[str, Any] = {}
        if spec.kind == "mask":
            options["p"] = spec.share
        elif spec.kind == "integer" and not spec.low:
            options["high"] = spec.high
        elif spec.kind != "normal":
            options |= {"low": spec.low, "high": spec.high}
        if spec.kind in ("normal", "uniform") and not spec.requires_grad:
            options["requires_grad"] = False
        function = {"normal": "randn", "uniform": "rand", "integer": "randint", "mask": "randmask"}[spec.kind]
        return self.call(self.own(function), spec.shape, options)

    def _tensor(self, tensor: Tensor) -> Source:
        """Activations become random specs. Masks and indices mean something, and stay as they are."""
        if not is_plain(tensor):
            raise Inexpressible(f"a tensor with layout {tensor.layout}")
        values = tensor.detach()
        shape = tuple(tensor.shape)
        is_activation = is_inexact(tensor.dtype) and not looks_like_mask(tensor)
        if is_activation and (tensor.requires_grad or (values.numel() > _MOST_GIVEN and looks_continuous(values))):
            return self._spec(spec_like(tensor))
        is_implied = tensor.dtype in (torch.int64, torch.bool, torch.float32) and tensor.numel()
        options = {} if is_implied else {"dtype": tensor.dtype}
        if tensor.numel() > 4 and (values == values.flatten()[0]).all():
            return self.call(self._torch("full"), (shape, values.flatten()[0].item()), options)
        if tensor.numel() <= (_MOST_LITERAL if tensor.dtype == torch.int64 else _MOST_LITERAL_MASK):
            return self.call(self._torch("tensor"), [_rounded(values.tolist())], options)
        if tensor.dtype != torch.int64:
            raise Inexpressible(f"a {tensor.dtype} tensor of shape {shape} is too large to write out")
        return self._spec(spec_like(tensor))

    def _object(self, value: Any) -> Source:
        if isinstance(value, nn.Module):
            if (arguments := constructor_call(value)) is None:
                raise Inexpressible(f"the constructor arguments of a {type(value).__name__} are not known")
            return self.call(self.named(type(value)), arguments.args, arguments.kwargs)
        if hasattr(type(value), "to_diff_dict"):  # A configuration of transformers.
            fields = {
                key: each
                for key, each in value.to_diff_dict().items()
                if key not in ("transformers_version", "model_type")
            }
            kernel = getattr(value, "_attn_implementation", None)
            fields |= {"attn_implementation": kernel} if kernel else {}
            return self.variable("config", id(value), self.call(self.named(type(value)), (), fields), value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self.call(self.named(type(value)), (), fields)
        if isinstance(value, (Causal, Padding, CustomGradient)):
            fields = attrs.asdict(value, recurse=False, filter=lambda field, each: each != field.default)
            return self.call(self.own(type(value).__name__), (), fields)
        if isinstance(value, functools.partial):
            return self.call(self.named(functools.partial), (value.func, *value.args), value.keywords)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(self.named(type(value)), value)
        raise Inexpressible(f"a {type(value).__name__} has no source")

    def value(self, value: Any) -> Source:
        if isinstance(value, Group):
            return value
        if id(value) in self.variables:
            return self.variables[id(value)][0]
        if isinstance(value, (Tensor, TensorSpec)):
            source = self._tensor(value) if isinstance(value, Tensor) else self._spec(value)
            return self.variable("shared", id(value), source, value) if id(value) in self.repeated else source
        if isinstance(value, enum.Enum):
            return f"{self.named(type(value))}.{value.name}"
        if isinstance(value, (torch.dtype, torch.device)):
            return self._torch(str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else repr(value))
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            plain = repr(value)
            return f'"{plain[1:-1]}"' if isinstance(value, str) and plain[0] == "'" and '"' not in value else plain
        if type(value) is list:
            return Group("[", list(map(self.value, value)), "]")
        if type(value) in (tuple, torch.Size):
            return Group("(", list(map(self.value, value)))
        if type(value) is dict:
            return Group(
                "{", [labelled(f"{text(self.value(key))}: ", self.value(each)) for key, each in value.items()], "}"
            )
        is_importable = isinstance(value, type) or (
            callable(value) and hasattr(value, "__name__") and not isinstance(value, nn.Module)
        )
        return self.named(value) if is_importable else self._object(value)

    def preamble(self) -> str:
        lines = [f"import {home}" for home, names in sorted(self.imports.items()) if "" in names]
        for home, names in sorted(self.imports.items()):
            if listed := sorted(filter(None, names)):
                line = f"from {home} import {', '.join(listed)}"
                lines.append(line if len(line) <= _WIDTH else text(Group(f"from {home} import (", listed)))
        shared = [text(labelled(f"{name} = ", source)) for name, source, _ in self.variables.values()]
        return "\n\n".join("\n".join(block) for block in (lines, shared) if block)


def _rounded(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.5g}") if isinstance(values, float) else values
