"""Infers constructor arguments that rebuild an existing module: it guesses them from attributes, and checks them."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradspec._authoring.memory import memory_limit
from gradspec._core.calls import FunctionInput
from gradspec._core.trees import ATOMS
from gradspec._modules.attributes import registered_tensors
from gradspec._modules.cloning import copy_constructor_call
from gradspec._modules.constructors import constructor_parameters

#: An entry leaves these arguments out, since each case chooses them.
PLACEMENT = ("device", "dtype")
_EMPTY = inspect.Parameter.empty
# The limits of the search: combinations of required arguments that are ranked and that are tried, values for one
# argument, and passes over all arguments. Together with the time limit, they keep one submodule to a few seconds.
_MOST_COMBINATIONS = 5000
_MOST_STARTS = 150
_MOST_GUESSES = 12
_ROUNDS = 3
_MOST_SECONDS = 3
# A module with more weights is only ever built on the meta device.
_SMALL_MODULE = 1_000_000
_MOST_BYTES = 2**30
# Further bytes for each weight, since a guess may be a submodule, which is copied.
_BYTES_OF_COPIES = 16
# A constructor may build submodules that it then replaces, so it may add this many times as many as the module has.
_MOST_GROWTH = 3


def is_simple(value: Any) -> bool:
    """Return whether the value is a number, a string or the like, or a sequence of such values."""
    return isinstance(value, ATOMS) or (isinstance(value, (tuple, list)) and all(map(is_simple, value)))


def configuration(module: nn.Module) -> dict[str, Any]:
    """Return what tells two instances apart, other than the values of their weights.

    A tensor's name maps to its shape, "path:" to the class of a submodule, and "path:name" to one of its settings.
    """
    facts: dict[str, Any] = {}
    for name, tensor in registered_tensors(module).items():
        if not nn.parameter.is_lazy(tensor):
            facts[name] = tuple(tensor.shape)
    for path, layer in module.named_modules():
        facts[f"{path}:"] = type(layer)
        public = {name: value for name, value in vars(layer).items() if not name.startswith("_") and name != "training"}
        facts |= {f"{path}:{name}": value for name, value in public.items() if is_simple(value)}
        facts |= {f"{path}:{name}": value.__qualname__ for name, value in public.items() if inspect.isroutine(value)}
    return facts


def weight_count(module: nn.Module) -> int:
    """Return the number of elements in the module's parameters. Lazy ones have none yet."""
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _named_like(name: str, parameter: inspect.Parameter, owners: Sequence[nn.Module]) -> Iterator[Any]:
    """Yield the values that these modules keep under the parameter's name."""
    for owner, attribute in itertools.product(owners, (name, f"_{name}")):
        value = getattr(owner, attribute, _EMPTY)
        if isinstance(parameter.default, bool) and (value is None or isinstance(value, (Tensor, nn.Module))):
            yield value is not None  # As in `bias=True`.
        elif value is not _EMPTY and not inspect.ismethod(value) and not isinstance(value, nn.Parameter):
            yield value


def _values_of_same_type(default: Any, module: nn.Module, facts: list[Any]) -> list[Any]:
    """Return the sizes and settings of the module that a parameter with this default could have taken."""
    if isinstance(default, bool):
        return [not default]
    values: list[Any] = []
    for fact in facts:
        values += fact if isinstance(fact, (tuple, list)) else [fact]
    values += [len(layer) for layer in module.modules() if isinstance(layer, (nn.ModuleList, nn.Sequential))]
    if default is _EMPTY:
        return [*(value for value in values if type(value) in (int, float)), *module.children()]
    wanted_type = int if default is None else type(default)
    return [value for value in values if type(value) is wanted_type]


def _is_same_value(first: Any, second: Any) -> bool:
    return first is second or (is_simple(first) and type(first) is type(second) and first == second)


def _guesses(
    name: str, parameter: inspect.Parameter, module: nn.Module, ancestors: Sequence[nn.Module], facts: list[Any]
) -> list[Any]:
    """Return the values that one argument may have had, the likeliest first."""
    candidates = list(_named_like(name, parameter, [module]))
    if parameter.default is not _EMPTY:
        candidates.append(parameter.default)
    candidates += _named_like(name, parameter, [*module.modules(), *ancestors])
    candidates += _values_of_same_type(parameter.default, module, facts)
    distinct: list[Any] = []
    for candidate in candidates:
        if not any(_is_same_value(candidate, earlier) for earlier in distinct):
            distinct.append(candidate)
    return distinct[:_MOST_GUESSES]


def _limiting_layers(layers: int) -> RemovableHandle:
    """Stop a constructor that adds far more layers than the module has. A wrong guess may ask for a thousand."""
    added = itertools.count()

    def count(*_: Any) -> None:
        if next(added) >= _MOST_GROWTH * layers:
            raise MemoryError

    return nn.modules.module.register_module_module_registration_hook(count)


def _mismatches(kind: type, wanted: dict[str, Any], device: str, deadline: float, kwargs: dict[str, Any]) -> float:
    """Build a module from the keywords, and count how its configuration differs. It is infinite if that raises."""
    if time.thread_time() > deadline:
        return math.inf
    layers = sum(key.endswith(":") for key in wanted)
    try:
        call = copy_constructor_call(FunctionInput(**kwargs))
        with torch.device(device), _limiting_layers(layers):
            found = configuration(kind(**call.kwargs))
    except Exception:
        return math.inf
    # A setting that only the original has may have been added after its construction, so it does not count.
    missing = [key for key in wanted.keys() - found.keys() if not key.partition(":")[2]]
    return len(missing) + sum(wanted.get(key, _EMPTY) != value for key, value in found.items())


def _descend(
    mismatches: Callable[[dict[str, Any]], float], guesses: dict[str, list[Any]], required: list[str]
) -> dict[str, Any] | None:
    """Try the likeliest combinations of the required arguments, and then improve one argument at a time."""
    likeliest = {name: values[0] for name, values in guesses.items()}
    best, fewest = likeliest, math.inf
    positions = itertools.product(*(range(len(guesses[name])) for name in required))
    for choice in sorted(itertools.islice(positions, _MOST_COMBINATIONS), key=sum)[:_MOST_STARTS]:
        start = likeliest | {name: guesses[name][position] for name, position in zip(required, choice, strict=True)}
        if fewest and (count := mismatches(start)) < fewest:
            best, fewest = start, count
    for _, name in itertools.product(range(_ROUNDS), guesses):
        for guess in guesses[name]:
            if fewest and guess is not best[name] and (count := mismatches(best | {name: guess})) < fewest:
                best, fewest = best | {name: guess}, count
    return best if fewest == 0 else None


def stated(kwargs: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """Return the keywords that an entry has to give: those that differ from their defaults and are no placement."""

    def is_implied(name: str, value: Any) -> bool:
        default = parameters[name].default if name in parameters else attrs.NOTHING
        is_default = value is default or (is_simple(value) and is_simple(default) and value == default)
        return is_default or (name in PLACEMENT and default is not _EMPTY)

    return {name: value for name, value in kwargs.items() if not is_implied(name, value)}


def constructor_call(module: nn.Module, ancestors: Sequence[nn.Module] = ()) -> FunctionInput | None:
    """Return arguments that give the same layers, shapes and settings, or None if none were found in time."""
    if type(module) is nn.Sequential:
        return FunctionInput(*module)
    parameters = constructor_parameters(type(module))
    if isinstance(module, nn.RNNBase) and not module.proj_size:  # Only LSTM accepts it, even at its default.
        parameters.pop("proj_size", None)
    parameters = {name: parameter for name, parameter in parameters.items() if name not in PLACEMENT}
    wanted = configuration(module)
    facts = list(wanted.values())
    guesses = {name: _guesses(name, parameter, module, ancestors, facts) for name, parameter in parameters.items()}
    if not all(guesses.values()):
        return None
    required = [name for name, parameter in parameters.items() if parameter.default is _EMPTY]
    # The meta device keeps a wrong guess from allocating gigabytes, but not every constructor runs on it.
    weights = weight_count(module)
    for device in ("meta", "cpu") if weights < _SMALL_MODULE else ("meta",):
        mismatches = functools.partial(_mismatches, type(module), wanted, device, time.thread_time() + _MOST_SECONDS)
        with memory_limit(_MOST_BYTES + _BYTES_OF_COPIES * weights):
            if (found := _descend(mismatches, guesses, required)) is not None:
                return FunctionInput(**stated(found, parameters))
    return None
