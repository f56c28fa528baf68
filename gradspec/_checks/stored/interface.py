"""The options of a module's constructor, forward and configuration classes, and how they have changed."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._core.calls import FunctionInput
from gradspec._core.signatures import signature_of
from gradspec._core.source_files import source_file
from gradspec._spec.samples import ModuleInput

CONSTRUCTOR = "the constructor"
FORWARD = "forward"
#: Stands for a default that is no plain value, such as a class. Only the module's results can tell if it changed.
_NOT_PLAIN = "<not a plain value>"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@attrs.frozen
class Signature:
    """The named parameters of a function, as values that JSON can hold."""

    required: list[str]
    defaults: dict[str, Any]
    takes_any_keyword: bool

    def __contains__(self, name: str) -> bool:
        return name in self.required or name in self.defaults


#: Signatures by what a message calls them: `CONSTRUCTOR`, `FORWARD`, or the name of a configuration class.
Interface = dict[str, Signature]


def _plain(value: Any) -> Any:
    if isinstance(value, (enum.Enum, torch.dtype)):
        return str(value)
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value != value:
        return "nan"  # It would differ from itself.
    return value if value is None or type(value) in (bool, int, float, str) else _NOT_PLAIN


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(signature_of(function).parameters.values())
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]


def _signature(function: Callable[..., Any]) -> Signature:
    parameters = _parameters(function)
    named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    return Signature(
        required=[parameter.name for parameter in named if parameter.default is parameter.empty],
        defaults={
            parameter.name: _plain(parameter.default) for parameter in named if parameter.default is not parameter.empty
        },
        takes_any_keyword=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
    )


def _configurations(sample: ModuleInput) -> Iterator[Any]:
    """Yield the constructor's arguments that are instances of the user's classes, other than layers."""
    for value in (*sample.constructor_input.args, *sample.constructor_input.kwargs.values()):
        if not isinstance(value, (nn.Module, enum.Enum, torch.Tensor)) and source_file(type(value)):
            yield value


def _functions(maker: Any, sample: ModuleInput, module: nn.Module | None) -> dict[str, Callable[..., Any]]:
    functions = {CONSTRUCTOR: maker} | {type(value).__name__: type(value) for value in _configurations(sample)}
    if isinstance(maker, type):  # Its forward is known even if it cannot be constructed.
        functions[FORWARD] = vars(maker).get("forward", maker.forward).__get__(maker)  # type: ignore[attr-defined]
    elif module is not None:
        functions[FORWARD] = module.forward
    return functions


def interface_of(maker: Any, sample: ModuleInput, module: nn.Module | None = None) -> Interface:
    """Return the signatures through which a sample uses a class or factory."""
    return {label: _signature(function) for label, function in _functions(maker, sample, module).items()}


def _calls(sample: ModuleInput) -> dict[str, FunctionInput]:
    return {CONSTRUCTOR: sample.constructor_input, FORWARD: sample.forward_input or FunctionInput()}


def _is_default(signature: Signature, name: str, value: Any) -> bool:
    return name in signature.defaults and _plain(value) == signature.defaults[name] != _NOT_PLAIN


def _without_keywords(sample: ModuleInput, is_dropped: Callable[[str, str, Any], bool]) -> ModuleInput:
    """Return the sample without the keyword arguments for which `is_dropped(label, name, value)` holds."""
    calls = {}
    for label, call in _calls(sample).items():
        keywords = {name: value for name, value in call.kwargs.items() if not is_dropped(label, name, value)}
        calls[label] = FunctionInput(*call.args, **keywords)
    forward_input = sample.forward_input and calls[FORWARD]
    return attrs.evolve(sample, constructor_input=calls[CONSTRUCTOR], forward_input=forward_input)


def _is_new_option(label: str, name: str, old: Interface, new: Interface) -> bool:
    return label in old and label in new and name in new[label].defaults and name not in old[label]


def without_new_defaults(sample: ModuleInput, old: Interface, new: Interface) -> ModuleInput:
    """Drop the keywords that only spell out the default of a new option, so that the old code can take the sample."""

    def is_new_default(label: str, name: str, value: Any) -> bool:
        return _is_new_option(label, name, old, new) and _is_default(new[label], name, value)

    return _without_keywords(sample, is_new_default)


def without_new_options(sample: ModuleInput, old: Interface, new: Interface) -> ModuleInput:
    """Drop the keywords of all new options, whatever their values."""
    return _without_keywords(sample, lambda label, name, _: _is_new_option(label, name, old, new))


def new_options_in(sample: ModuleInput, old: Interface, new: Interface) -> list[str]:
    """Return the options to which a sample gives another value than their default, and which the old code lacks."""
    values = {label: dict(call.kwargs) for label, call in _calls(sample).items()}
    for label, call in _calls(sample).items():
        if label in new:
            values[label] |= dict(zip([*new[label].required, *new[label].defaults], call.args, strict=False))
    for configuration in _configurations(sample):
        values[type(configuration).__name__] = getattr(configuration, "__dict__", {})
    names = []
    for label, arguments in values.items():
        for name, value in arguments.items():
            if _is_new_option(label, name, old, new) and not _is_default(new[label], name, value):
                names.append(name)
    return names


def _is_other_default(old: Any, new: Any) -> bool:
    """Compare values of one type only. `None` to `1e-5`, or `3` to `(3, 3)`, often spells out what was meant."""
    are_numbers = isinstance(old, (int, float)) and isinstance(new, (int, float))
    return old != new and _NOT_PLAIN not in (old, new) and (are_numbers or type(old) is type(new))


def breaking_changes(old: Interface, new: Interface, compares_names: bool = False) -> list[str]:
    """Describe each change after which a call that worked raises, or does something else.

    Required arguments are mostly passed by position, so a new name for one counts only with `compares_names`.
    """
    changes = []
    for label in [label for label in old if label in new]:
        before, now = old[label], new[label]
        for name, default in before.defaults.items():
            if name in now.required:
                changes.append(f"the option {name!r} of {label} no longer has a default")
            elif name not in now and not now.takes_any_keyword and not name.startswith("_"):
                changes.append(f"{label} no longer has the option {name!r}")
            elif name in now.defaults and _is_other_default(default, now.defaults[name]):
                changes.append(f"the default of {name!r} in {label} was {default!r}, and is now {now.defaults[name]!r}")
        needs_more = len(now.required) > len(before.required) and not before.takes_any_keyword
        if needs_more or compares_names:
            changes += [f"{label} now requires the argument {name!r}" for name in now.required if name not in before]
    return changes
