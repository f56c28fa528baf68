"""The options and arguments of a module class, and guesses at their values."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import attrs
from torch import nn

from gradspec._authoring.construction import PLACEMENT
from gradspec._authoring.sampling.hints import Hints, distinct
from gradspec._authoring.source import Group, Writer
from gradspec._core.calls import FunctionInput
from gradspec._core.signatures import signature_of
from gradspec._modules.constructors import constructor_parameters

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_CONFIG_NAME = re.compile(r"(^|_)(config|cfg|conf|args|hparams|opts?|params)$")
_CONFIG_CLASS = re.compile(r"(Config|Cfg|Args|Params)$")
#: Starts the names that stand for the items of `*args`: "*0", "*1" and so on.
EXTRA = "*"


@attrs.frozen
class Config:
    """Stands for a config object. Its fields are options of their own, named like `config.hidden_size`."""

    kind: type


@attrs.frozen
class Guess:
    """Values for a constructor and for forward, by name. What is left out keeps its default."""

    init: dict[str, Any]
    #: None until inputs have been chosen.
    inputs: dict[str, Any] | None = None

    def with_init(self, changes: Mapping[str, Any]) -> Guess:
        """Return the guess with other options. The value `Parameter.empty` restores an option's default."""
        return attrs.evolve(self, init=_updated(self.init, changes))

    def with_inputs(self, changes: Mapping[str, Any]) -> Guess:
        """Return the guess with other arguments of forward."""
        return attrs.evolve(self, inputs=_updated(self.inputs or {}, changes))


def _updated(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**values, **changes}.items() if value is not Parameter.empty}


def is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def untyped(name: str, default: Any = Parameter.empty) -> Parameter:
    """Make a parameter of which only the name is known."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default)


def _named_parameters(method: Any) -> dict[str, Parameter]:
    """Return the named parameters after `self`. Annotations that are text are evaluated where they can be."""
    parameters = list(signature_of(method).parameters.values())[1:]
    scope = getattr(inspect.unwrap(method), "__globals__", {})
    named = {}
    for parameter in parameters:
        if isinstance(parameter.annotation, str):
            with contextlib.suppress(Exception):  # It may name a type that is imported only for type checkers.
                parameter = parameter.replace(annotation=eval(parameter.annotation, scope))
        if parameter.kind not in _VARIADIC:
            named[parameter.name] = parameter
    return named


def _has_parameter_of_kind(method: Any, kind: object) -> bool:
    return any(parameter.kind is kind for parameter in signature_of(method).parameters.values())


def _forward_parameters(kind: Any) -> dict[str, Parameter]:
    """Return the parameters of the nearest forward that names any, or one positional input."""
    for base in kind.__mro__:
        forward = vars(base).get("forward")
        if not inspect.isfunction(forward) or base is nn.Module:
            continue
        if (named := _named_parameters(forward)) or not _has_parameter_of_kind(forward, Parameter.VAR_POSITIONAL):
            return named
    return {"x": Parameter("x", Parameter.POSITIONAL_ONLY)}


def is_config_class(value: Any) -> bool:
    """Return whether it is a dataclass or a configuration class of transformers."""
    is_class = isinstance(value, type) and not issubclass(value, nn.Module)
    return is_class and (dataclasses.is_dataclass(value) or hasattr(value, "to_diff_dict"))


@functools.lru_cache(maxsize=256)
def config_fields(kind: Any) -> dict[str, Parameter]:
    """Return the fields that the constructor of a config class takes."""
    with contextlib.suppress(TypeError, ValueError):
        return _named_parameters(kind.__init__)
    return {}


def _config_values(config: Any) -> dict[str, Any] | None:
    """Return keywords that build a config object again, or None if the value is no config."""
    if isinstance(config, (argparse.Namespace, SimpleNamespace)):
        return dict(vars(config))
    kind: type = type(config)
    if not is_config_class(kind):
        return None
    if not hasattr(config, "to_diff_dict"):
        return {name: getattr(config, name) for name in config_fields(kind) if hasattr(config, name)}
    values = config.to_diff_dict()
    if kernel := getattr(config, "_attn_implementation", None):
        values["attn_implementation"] = kernel
    return {name: value for name, value in values.items() if name not in ("transformers_version", "model_type")}


def _by_name(names: list[str], call: FunctionInput) -> dict[str, Any]:
    """Name the positional values of a call. If `*args` takes some of them, all stay positional."""
    if len(call.args) > len(names):
        names = [f"{EXTRA}{position}" for position in range(len(call.args))]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


class Interface:
    """What a class takes: the options of its constructor and the arguments of its forward.

    `maker` builds the module. It is the class itself unless a factory is given.
    """

    def __init__(self, kind: type[nn.Module], maker: Any = None) -> None:
        self.kind: type = kind
        self.maker = maker or kind
        self.hints = Hints(kind)
        self.arguments = _forward_parameters(kind)
        self._constructor = constructor_parameters(inspect.unwrap(self.maker))
        if inspect.unwrap(self.maker) is kind:
            self._constructor |= _named_parameters(kind.__init__)
        self.takes_other_options = _has_parameter_of_kind(kind.__init__, Parameter.VAR_KEYWORD)
        self.takes_other_arguments = _has_parameter_of_kind(kind.forward, Parameter.VAR_POSITIONAL)

    def options(self, init: Mapping[str, Any]) -> dict[str, Parameter]:
        """Return the constructor's parameters, with the fields of the configs in `init` in place of the configs."""
        options = {name: parameter for name, parameter in self._constructor.items() if name not in PLACEMENT}
        given_by_position = sum(name.startswith(EXTRA) for name in init)
        options = dict(list(options.items())[given_by_position:])
        for name, value in init.items():
            if isinstance(value, Config):
                options.pop(name, None)
                options |= {f"{name}.{field}": parameter for field, parameter in self._fields(name, value).items()}
            elif name not in options and name.rpartition(".")[2].isidentifier() and name not in PLACEMENT:
                options[name] = untyped(name.rpartition(".")[2])
        return options

    def _fields(self, name: str, config: Config) -> dict[str, Parameter]:
        if config.kind is SimpleNamespace:
            return {field: untyped(field) for field in self.hints.attributes_read_from(name)}
        return {field: parameter for field, parameter in config_fields(config.kind).items() if field not in PLACEMENT}

    def config_classes(self, parameter: Parameter) -> list[type]:
        """Return the config classes that may suit a parameter, the likeliest first. There are none for a plain one."""
        annotated = [parameter.annotation, *typing.get_args(parameter.annotation)]
        found = [kind for kind in annotated if is_config_class(kind)]
        if not _CONFIG_NAME.search(parameter.name):
            return found
        wanted = self.hints.attributes_read_from(parameter.name)
        neighbours = [getattr(self.kind, "config_class", None), *vars(sys.modules[self.kind.__module__]).values()]
        classes: list[type] = [
            value for value in neighbours if isinstance(value, type) and not issubclass(value, nn.Module)
        ]
        nearby = [kind for kind in classes if _CONFIG_CLASS.search(kind.__name__) and config_fields(kind)]
        nearby.sort(key=lambda kind: -sum(field in config_fields(kind) for field in wanted))
        if found and type(None) not in annotated and not any(field in config_fields(found[0]) for field in wanted):
            found, nearby = nearby[:1] + found, nearby[1:]  # The annotation names a base class of all configs.
        return distinct([*found, *nearby[:2], *([SimpleNamespace] if wanted else [])])

    def guess_from(self, init: FunctionInput, inputs: FunctionInput) -> Guess:
        """Name the values of an existing sample, so that they can be varied."""
        options = {}
        for name, value in _by_name(_positional(self._constructor), init).items():
            fields = _config_values(value)
            options[name] = value if fields is None else Config(type(value))
            options |= {f"{name}.{field}": setting for field, setting in (fields or {}).items()}
        return Guess(options, _by_name(_positional(self.arguments), inputs))

    def init_call(self, guess: Guess, writer: Writer | None = None) -> FunctionInput:
        """Return the constructor's arguments. With a writer, each config is source and not an object."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, value in guess.init.items():
            if "." in name:
                continue
            if isinstance(value, Config):
                value = _assembled(value, _fields_in(guess.init, name), writer)
            parameter = self._constructor.get(name)
            if name.startswith(EXTRA) or (parameter and parameter.kind is Parameter.POSITIONAL_ONLY):
                args.append(value)
            else:
                kwargs[name] = value
        return FunctionInput(*args, **kwargs)

    def forward_call(self, guess: Guess) -> FunctionInput:
        """Return the arguments of forward. The leading required ones go by position, as a person would pass them."""
        kwargs = dict(guess.inputs or {})
        extras = [name for name in kwargs if name.startswith(EXTRA)]
        args: list[Any] = []
        for name in _positional(self.arguments):
            if name not in kwargs or (args and not extras and not is_required(self.arguments[name])):
                break
            args.append(kwargs.pop(name))
        return FunctionInput(*args, *map(kwargs.pop, extras), **kwargs)


def _positional(parameters: Mapping[str, Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.kind is not Parameter.KEYWORD_ONLY]


def _fields_in(init: Mapping[str, Any], config: str) -> dict[str, Any]:
    prefix = f"{config}."
    return {name.removeprefix(prefix): value for name, value in init.items() if name.startswith(prefix)}


def _assembled(config: Config, fields: dict[str, Any], writer: Writer | None) -> Any:
    """Build a config object or, with a writer, the source of one."""
    if writer is None:
        return config.kind(**fields)
    source = writer.call(writer.named(config.kind), (), fields)
    return Group("", [writer.variable("config", source.flat(), source)], "")
