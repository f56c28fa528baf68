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

from gradspec._authoring.construction import constructor_call, is_simple
from gradspec._authoring.credentials import REDACTED, is_credential, is_secret_name
from gradspec._authoring.stand_ins import looks_continuous, looks_like_mask, spec_like
from gradspec._core.calls import FunctionInput
from gradspec._core.tensors import is_plain
from gradspec._modules.constructors import constructor_parameters
from gradspec._spec.declarations import CustomGradient
from gradspec._spec.laws import Causal, Padding
from gradspec._spec.tensor_specs import TensorSpec

_WIDTH = 110
_INDENT = "    "
# More indices than this become a spec. A mask has no spec that keeps its pattern, so it may be longer.
_MOST_LITERAL_INDICES = 64
_MOST_LITERAL_MASK = 4096
# So few values that take no gradient may mean something together, as the corners of a box do.
_MOST_RELATED_VALUES = 20
# A group with more parts than this fills its lines, if each part is one word.
_MOST_LINES_OF_WORDS = 8
# Names that a file of entries uses for other things.
_RESERVED_NAMES = ("entries", "torch", "gradspec", "sys", "pathlib", "numpy")
_SPEC_FUNCTIONS = {"normal": "randn", "uniform": "rand", "integer": "randint", "mask": "randmask"}
#: The `home` of the functions that a file of entries defines for itself.
HELPERS = "gradspec_helpers"
_HELPER_DEFINITIONS = {
    "with_attributes": '''\
def with_attributes(module_cls, attributes):
    """Return a factory that builds the module, and then sets attributes as the recorded program did."""

    @functools.wraps(module_cls, updated=())
    def build(*args, **kwargs):
        module = module_cls(*args, **kwargs)
        for path, value in attributes.items():
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, value)
        return module

    return build''',
}


class Inexpressible(ValueError):
    """A value cannot be written as source."""


@attrs.frozen
class Group:
    """Parts between brackets, such as a call or a list. They go on one line if they fit."""

    opening: str
    parts: Sequence[Source]
    closing: str = ")"
    #: In portable source, the stem and number of the variable that is to hold the only part.
    variable: tuple[str, int] | None = None
    #: Whether the parts are the fields of a config, of which a module may need only a few.
    is_settings: bool = False

    def flat(self) -> str:
        """Return the source on one line."""
        inner = ", ".join(part if isinstance(part, str) else part.flat() for part in self.parts)
        comma = "," if self._is_tuple_of_one else ""
        return f"{self.opening}{inner}{comma}{self.closing}"

    @property
    def _is_tuple_of_one(self) -> bool:
        # The bracket of a tuple follows nothing, a keyword or a key. That of a call follows a name.
        before_bracket = self.opening[:-1].rstrip()[-1:]
        return len(self.parts) == 1 and self.opening.endswith("(") and before_bracket in ("", "=", ":")


Source = str | Group


def text(source: Source, indent: str = "") -> str:
    """Lay out the source, with a line for each part of a group that does not fit on one line."""
    if isinstance(source, str):
        return source
    if len(indent + source.flat()) <= _WIDTH:
        return source.flat()
    inner = indent + _INDENT
    lines = [f"{text(part, inner)}," for part in source.parts]
    if len(lines) > _MOST_LINES_OF_WORDS and not any(" " in line for line in lines):
        lines = textwrap.wrap(" ".join(lines), _WIDTH - len(inner), break_long_words=False, break_on_hyphens=False)
    return "".join([source.opening, "\n", *(f"{inner}{line}\n" for line in lines), indent, source.closing])


def labelled(label: str, source: Source) -> Source:
    """Put a label such as `bias=` in front of the source."""
    if isinstance(source, str):
        return label + source
    return attrs.evolve(source, opening=label + source.opening)


def string_literal(value: str | bytes) -> str:
    """Return the literal, in double quotes where that needs no escape."""
    literal = repr(value)
    if isinstance(value, str) and literal[0] == "'" and '"' not in value:
        return f'"{literal[1:-1]}"'
    return literal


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


def _rounded(values: Any) -> Any:
    """Round the floats in nested lists to five digits."""
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.5g}") if isinstance(values, float) else values


def _stated_fields(config: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that its constructor takes, without the texts that are at their defaults.

    Such a default may have been read from the environment, and it is read from there again.
    """
    fields = {}
    for field in dataclasses.fields(config):
        if field.init:
            value = getattr(config, field.name)
            if not (isinstance(value, str) and is_simple(field.default) and value == field.default):
                fields[field.name] = value
    return fields


class Writer:
    """Writes expressions, and collects the imports and the shared variables that they need.

    It never writes a credential.
    """

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        #: For each key, the variable's name, its source, and the value that it stands for.
        self.variables: dict[object, tuple[Source, Source, Any]] = {}
        #: The ids of the tensors and specs that the current call is given more than once.
        self.repeated: set[int] = set()
        #: The names of the arguments, fields and keys that lead to the value being written, the outermost first.
        self.path: list[str] = []
        self._helpers: set[str] = set()
        self._names: dict[str, object] = dict.fromkeys((*_RESERVED_NAMES, *_HELPER_DEFINITIONS))

    def imported(self, home: str, name: str = "") -> str:
        """Import a name from the module `home`, and return what it is called in the file.

        With no name, the module itself is imported and the result is empty.
        """
        if home == "__main__" or not all(map(str.isidentifier, home.split("."))):
            raise Inexpressible(f"{name or home} cannot be imported")
        if home == HELPERS:
            self._helpers.add(name)
            return self.imported("functools") + name
        alias = name
        if name:
            origin = (home, name)
            alias = next(free for free in aliases_for(home, name) if self._names.get(free, origin) == origin)
            self._names[alias] = origin
        self.imports.setdefault(home, set()).add(name if alias == name else f"{name} as {alias}")
        return alias

    def own(self, name: str) -> str:
        """Import one of gradspec's own names."""
        return self.imported("gradspec", name)

    def _torch(self, rest: str) -> str:
        return f"{self.imported('torch')}torch.{rest}"

    def _home_of(self, thing: Any) -> str:
        return thing.__module__

    def named(self, thing: Any) -> str:
        """Import a class or a function, and return its name."""
        name = getattr(thing, "__name__", "")
        for prefix, owner in (("", nn), (".functional", nn.functional)):
            if getattr(owner, name, None) is thing:
                return f"{self.imported('torch', 'nn')}{prefix}.{name}"
        if getattr(torch, name, None) is thing:
            return self._torch(name)
        if getattr(sys.modules.get(getattr(thing, "__module__", "")), name, None) is not thing:
            raise Inexpressible(f"{getattr(thing, '__qualname__', type(thing).__name__)} cannot be imported")
        return self.imported(self._home_of(thing), name)

    def argument(self, name: str, value: Any) -> Source:
        """Write a value that is stored under a name. The name helps to tell what the value is."""
        self.path.append(name)
        try:
            return self.value(value)
        finally:
            self.path.pop()

    def keywords(self, kwargs: dict[str, Any]) -> list[Source]:
        """Write the keyword arguments of a call."""
        parts = []
        for name, value in kwargs.items():
            if name.isidentifier():
                parts.append(labelled(f"{name}=", self.argument(name, value)))
            else:
                parts.append(labelled("**", self.value({name: value})))
        return parts

    def call(
        self, function: str, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None, names: Iterable[str] = ()
    ) -> Group:
        """Write a call. `names` are those of the positional parameters, as far as they are known."""
        named_args = zip(itertools.chain(names, itertools.repeat("")), args, strict=False)
        return Group(f"{function}(", [*itertools.starmap(self.argument, named_args), *self.keywords(kwargs or {})])

    def function_input(self, call: FunctionInput, names: Iterable[str] = ()) -> Group:
        """Write a `FunctionInput(...)`. A tensor that it is given twice becomes a variable."""
        given = [*call.args, *call.kwargs.values()]
        counts = Counter(id(value) for value in given if isinstance(value, (Tensor, TensorSpec)))
        self.repeated = {key for key, count in counts.items() if count > 1}
        return self.call(self.own("FunctionInput"), call.args, call.kwargs, names)

    def variable(self, stem: str, key: object, source: Source, value: Any = None) -> Source:
        """Return the name of a variable that holds the source. The same key gives the same variable.

        `value` is kept alive, so that no other object can get its id.
        """
        if key not in self.variables:
            numbered = (f"{stem}_{count}" for count in itertools.count(2))
            name = next(name for name in itertools.chain([stem], numbered) if name not in self._names)
            self._names[name] = None
            self.variables[key] = (name, source, value)
        return self.variables[key][0]

    def _plain_call(self, function: str, args: Iterable[Any], options: dict[str, Any]) -> Group:
        """Write a call whose arguments the writer has chosen itself, so that they need no scrutiny."""
        keywords = [labelled(f"{name}=", self._plain(value)) for name, value in options.items()]
        return Group(f"{function}(", [*map(self._plain, args), *keywords])

    def _plain(self, value: Any) -> Source:
        """Write a number, a dtype, or nested lists or tuples of them."""
        if isinstance(value, list):
            return Group("[", list(map(self._plain, value)), "]")
        if isinstance(value, tuple):
            return Group("(", list(map(self._plain, value)))
        if isinstance(value, torch.dtype):
            return self._torch(str(value).removeprefix("torch."))
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or isinstance(value, (int, float, complex)):
            return repr(value)
        return self.value(value)

    def _spec(self, spec: TensorSpec) -> Group:
        options: dict[str, Any] = {}
        if spec.kind == "mask":
            options["p"] = spec.share
        elif spec.kind == "integer" and not spec.low:
            options["high"] = spec.high
        elif spec.kind != "normal":
            options |= {"low": spec.low, "high": spec.high}
        if spec.kind == "integer" and spec.dtype != torch.int64:
            options["dtype"] = spec.dtype
        if spec.kind in ("normal", "uniform") and not spec.requires_grad:
            options["requires_grad"] = False
        return self._plain_call(self.own(_SPEC_FUNCTIONS[spec.kind]), spec.shape, options)

    def _literal_tensor(self, tensor: Tensor) -> Group:
        """Write the tensor's own values."""
        values = tensor.detach()
        is_dtype_implied = values.dtype in (torch.int64, torch.bool, torch.float32) and values.numel()
        options = {} if is_dtype_implied else {"dtype": values.dtype}
        if values.numel() > 4 and (values == values.flatten()[0]).all():
            return self._plain_call(self._torch("full"), (tuple(values.shape), values.flatten()[0].item()), options)
        if values.numel() > _MOST_LITERAL_MASK:
            raise Inexpressible(f"a {values.dtype} tensor of shape {tuple(values.shape)} is too large to write out")
        return self._plain_call(self._torch("tensor"), [_rounded(values.tolist())], options)

    def _tensor(self, tensor: Tensor) -> Source:
        """Write activations as random specs. Masks and a few indices mean something, and stay as they are."""
        if not is_plain(tensor):
            raise Inexpressible(f"a tensor with layout {tensor.layout}")
        values = tensor.detach()
        is_activation = tensor.requires_grad or (values.numel() > _MOST_RELATED_VALUES and looks_continuous(values))
        if is_activation and not looks_like_mask(tensor):
            return self._spec(spec_like(tensor))
        if tensor.dtype == torch.int64 and tensor.numel() > _MOST_LITERAL_INDICES and values.min() < values.max():
            return self._spec(spec_like(tensor))
        return self._literal_tensor(tensor)

    def _string(self, value: str | bytes) -> Source:
        if isinstance(value, bytes):
            return string_literal(REDACTED.encode() if is_credential(value.decode("latin-1"), self.path) else value)
        return string_literal(REDACTED if is_credential(value, self.path) else value)

    def _sequence(self, values: Sequence[Any]) -> Source:
        parts = []
        for position, value in enumerate(values):
            # A text may name the item after it, as in `["--token", ...]` or `("Authorization", ...)`.
            previous = values[position - 1] if position else None
            is_named = isinstance(previous, str) and (previous.startswith("-") or len(values) == 2)
            parts.append(self.argument(str(previous), value) if is_named else self.value(value))
        return Group("[", parts, "]") if isinstance(values, list) else Group("(", parts)

    def _key(self, key: Any) -> str:
        return text(self.value(key))

    def _dictionary(self, items: dict[Any, Any]) -> Source:
        parts = []
        for key, value in items.items():
            name = key if isinstance(key, str) else ""
            parts.append(labelled(f"{self._key(key)}: ", self.argument(name, value)))
        return Group("{", parts, "}", is_settings=all(isinstance(key, str) for key in items))

    def _settings(self, kind: type, fields: dict[str, Any]) -> Group:
        """Write a config as a call of its class."""
        return attrs.evolve(self.call(self.named(kind), (), fields), is_settings=True)

    def _submodule(self, module: nn.Module) -> Source:
        """Write a module that is itself an argument."""
        arguments = constructor_call(module)
        if arguments is None:
            raise Inexpressible(f"the constructor arguments of a {type(module).__name__} are not known")
        names = constructor_parameters(type(module))
        return self.call(self.named(type(module)), arguments.args, arguments.kwargs, names)

    def _transformers_config(self, config: Any) -> Source:
        fields = dict(config.to_diff_dict())
        for implied in ("transformers_version", "model_type"):
            fields.pop(implied, None)
        if kernel := getattr(config, "_attn_implementation", None):
            fields["attn_implementation"] = kernel
        return self.variable("config", id(config), self.call(self.named(type(config)), (), fields), config)

    def _object(self, value: Any) -> Source:
        """Write an instance of a class that has no literal."""
        if isinstance(value, nn.Module):
            return self._submodule(value)
        if hasattr(type(value), "to_diff_dict"):
            return self._transformers_config(value)
        if dataclasses.is_dataclass(value):
            return self._settings(type(value), _stated_fields(value))
        if isinstance(value, (Causal, Padding, CustomGradient)):
            fields = attrs.asdict(value, recurse=False, filter=lambda field, given: given != field.default)
            return self.call(self.own(type(value).__name__), (), fields)
        if isinstance(value, functools.partial):
            return self.call(self.named(functools.partial), (value.func, *value.args), value.keywords)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(self.named(type(value)), value, names=value._fields)
        raise Inexpressible(f"a {type(value).__name__} has no source")

    def value(self, value: Any) -> Source:
        """Write any value, or raise Inexpressible."""
        if isinstance(value, Group):
            return value
        if id(value) in self.variables:
            return self.variables[id(value)][0]
        if isinstance(value, (Tensor, TensorSpec)):
            source = self._tensor(value) if isinstance(value, Tensor) else self._spec(value)
            return self.variable("shared", id(value), source, value) if id(value) in self.repeated else source
        if isinstance(value, enum.Enum):
            return f"{self.named(type(value))}.{value.name}"
        if isinstance(value, torch.device):
            return self._torch(repr(value))
        if type(value) is int and value > 999 and any(map(is_secret_name, self.path[-1:])):
            return "0"  # A password of four or more digits, which a config file has read as a number.
        if value is None or isinstance(value, (float, torch.dtype)) or type(value) in (bool, int, complex):
            return self._plain(float(value) if isinstance(value, float) else value)
        if type(value) in (str, bytes):
            return self._string(value)
        if type(value) in (list, tuple, torch.Size):
            return self._sequence(value)
        if type(value) is dict:
            return self._dictionary(value)
        is_function = callable(value) and hasattr(value, "__name__") and not isinstance(value, nn.Module)
        if is_function or isinstance(value, type):
            return self.named(value)
        return self._object(value)

    def preamble(self) -> str:
        """Return the imports, helpers and variables that the expressions written so far need."""
        imports = [f"import {home}" for home, names in sorted(self.imports.items()) if "" in names]
        for home, names in sorted(self.imports.items()):
            if listed := sorted(filter(None, names)):
                line = f"from {home} import {', '.join(listed)}"
                imports.append(line if len(line) <= _WIDTH else text(Group(f"from {home} import (", listed)))
        helpers = [f"\n{_HELPER_DEFINITIONS[name]}\n" for name in sorted(self._helpers)]
        variables = [text(labelled(f"{name} = ", source)) for name, source, _ in self.variables.values()]
        return "\n\n".join("\n".join(block) for block in (imports, helpers, variables) if block)
