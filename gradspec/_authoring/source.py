"""Writes values as Python source that a person can read and edit."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._authoring.construction import constructor_call
from gradspec._core import tolerances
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
# A tensor with more distinct values than this is an activation, not a table of labels.
_MOST_LEVELS = 8
_TAKEN = (
    "entries",
    "torch",
    "gradspec",
    "nn",
    "ModuleInfo",
    "ModuleInput",
    "FunctionInput",
    "randn",
    "rand",
    "randint",
)


class Inexpressible(ValueError):
    """A value has no source."""


@attrs.frozen
class Group:
    """Parts between brackets, on one line if they fit."""

    opening: str
    parts: Sequence[Source]
    closing: str = ")"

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
    return "".join(
        [source.opening, "\n", *(f"{inner}{text(part, inner)},\n" for part in source.parts), indent, source.closing]
    )


def labelled(label: str, source: Source) -> Source:
    return label + source if isinstance(source, str) else attrs.evolve(source, opening=label + source.opening)


class Writer:
    """Collects the imports and the shared values that the expressions need."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        self.variables: dict[int, tuple[str, Source, Any]] = {}
        self.repeated: set[int] = set()
        self._names: dict[str, Any] = dict.fromkeys(_TAKEN)

    def own(self, name: str) -> str:
        self.imports.setdefault("gradspec", set()).add(name)
        return name

    def _torch(self, rest: str) -> str:
        self.imports.setdefault("torch", set()).add("")
        return f"torch.{rest}"

    def named(self, thing: Any) -> str:
        """A class or function, by import."""
        name = getattr(thing, "__name__", "")
        home = getattr(thing, "__module__", None) or ""
        for prefix, owner in (("nn", nn), ("nn.functional", nn.functional)):
            if getattr(owner, name, None) is thing:
                self.imports.setdefault("torch", set()).add("nn")
                return f"{prefix}.{name}"
        if getattr(torch, name, None) is thing:
            return self._torch(name)
        if (
            home == "__main__"
            or not all(part.isidentifier() for part in home.split("."))
            or getattr(sys.modules.get(home), name, None) is not thing
        ):
            raise Inexpressible(f"{getattr(thing, '__qualname__', type(thing).__name__)} cannot be imported")
        alias = next(
            each for each in (name + "_" * count for count in range(99)) if self._names.setdefault(each, thing) is thing
        )
        self.imports.setdefault(home, set()).add(name if alias == name else f"{name} as {alias}")
        return alias

    def call(self, function: str, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None) -> Group:
        keywords = [
            labelled(f"{key}=", self.value(each)) if key.isidentifier() else labelled("**", self.value({key: each}))
            for key, each in (kwargs or {}).items()
        ]
        return Group(f"{function}(", [*map(self.value, args), *keywords])

    def function_input(self, call: FunctionInput) -> Group:
        given = [*call.args, *call.kwargs.values()]
        counts = Counter(id(each) for each in given if isinstance(each, (Tensor, TensorSpec)))
        self.repeated = {key for key, count in counts.items() if count > 1}
        return self.call(self.own("FunctionInput"), call.args, call.kwargs)

    def _shared(self, stem: str, value: Any, source: Source) -> str:
        name = next(
            each
            for each in (f"{stem}_{count}" if count > 1 else stem for count in range(1, 9999))
            if each not in self._names
        )
        self._names[name] = value
        self.variables[id(value)] = (name, source, value)
        return name

    def _spec(self, spec: TensorSpec) -> Group:
        options: dict[str, Any] = {}
        if spec.kind == "mask":
            options["p"] = spec.share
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
        is_mask = tensor.dtype == torch.bool or (
            tensor.is_floating_point() and bool((values < -tolerances.MASK_MAGNITUDE).any())
        )
        if is_inexact(tensor.dtype) and not is_mask and (tensor.requires_grad or _looks_continuous(values)):
            if tensor.is_complex() or not tensor.numel() or values.min() < 0 < values.max():
                return self._spec(TensorSpec("normal", shape, requires_grad=tensor.requires_grad))
            low, high = (float(f"{each:.3g}") for each in (values.min(), values.max()))
            return self._spec(TensorSpec("uniform", shape, low, high, requires_grad=tensor.requires_grad))
        dtype = (
            {}
            if tensor.dtype in (torch.int64, torch.bool, torch.float32) and tensor.numel()
            else {"dtype": tensor.dtype}
        )
        if tensor.numel() > 4 and (values == values.flatten()[0]).all():
            return self.call(self._torch("full"), (shape, values.flatten()[0].item()), dtype)
        if tensor.numel() <= (_MOST_LITERAL if tensor.dtype == torch.int64 else _MOST_LITERAL_MASK):
            return self.call(self._torch("tensor"), [_rounded(values.tolist())], dtype)
        if tensor.dtype != torch.int64:
            raise Inexpressible(f"a {tensor.dtype} tensor of shape {shape} is too large to write out")
        return self._spec(TensorSpec("integer", shape, int(values.min()), int(values.max()) + 1))

    def _object(self, value: Any) -> Source:
        if isinstance(value, nn.Module):
            if (arguments := constructor_call(value)) is None:
                raise Inexpressible(f"the constructor arguments of a {type(value).__name__} are not known")
            return self.call(self.named(type(value)), arguments.args, arguments.kwargs)
        if hasattr(value, "to_diff_dict"):  # A configuration of transformers.
            fields = {
                key: each
                for key, each in value.to_diff_dict().items()
                if key not in ("transformers_version", "model_type")
            }
            kernel = getattr(value, "_attn_implementation", None)
            return self._shared(
                "config",
                value,
                self.call(self.named(type(value)), (), fields | ({"attn_implementation": kernel} if kernel else {})),
            )
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self.call(self.named(type(value)), (), fields)
        if isinstance(value, CustomGradient):
            return self.call(self.own("CustomGradient"), (), {"wrt": value.wrt, "reason": value.reason})
        if isinstance(value, (Causal, Padding)):
            fields = {each.name: getattr(value, each.name) for each in attrs.fields(type(value))}
            stated = {
                name: each for name, each in fields.items() if each is not attrs.fields_dict(type(value))[name].default
            }
            return self.call(self.own(type(value).__name__), (), stated)
        if isinstance(value, functools.partial):
            return self.call(self.named(functools.partial), (value.func, *value.args), value.keywords)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(self.named(type(value)), value)
        raise Inexpressible(f"a {type(value).__name__} has no source")

    def value(self, value: Any) -> Source:
        if id(value) in self.variables:
            return self.variables[id(value)][0]
        if isinstance(value, (Tensor, TensorSpec)):
            source = self._tensor(value) if isinstance(value, Tensor) else self._spec(value)
            return self._shared("shared", value, source) if id(value) in self.repeated else source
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


def _looks_continuous(values: Tensor) -> bool:
    return values.is_complex() or values.unique().numel() > _MOST_LEVELS
