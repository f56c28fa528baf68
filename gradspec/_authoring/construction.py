"""Works out constructor arguments that give a module like an existing one: guesses from attributes, then checks."""

from __future__ import annotations

import contextlib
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

#: Each case chooses them.
PLACEMENT = ("device", "dtype")
_EMPTY = inspect.Parameter.empty
_MOST_STARTS = 150
_MOST_GUESSES = 12
_ROUNDS = 3
_SMALL_MODULE = 1_000_000
_MOST_SECONDS = 3
_MOST_BYTES = 2**30
# For each weight, since a guess may be a submodule, which is copied.
_BYTES_OF_COPIES = 16
# A constructor may build parts that it then replaces.
_MOST_GROWTH = 3


def is_simple(value: Any) -> bool:
    return isinstance(value, ATOMS) or (isinstance(value, (tuple, list)) and all(map(is_simple, value)))


def configuration(module: nn.Module) -> dict[str, Any]:
    """What tells two instances apart, other than the values of their weights."""
    facts: dict[str, Any] = {
        name: tuple(each.shape) for name, each in registered_tensors(module).items() if not nn.parameter.is_lazy(each)
    }
    for prefix, owner in module.named_modules():
        facts[f"{prefix}:"] = type(owner)
        public = {name: value for name, value in vars(owner).items() if not name.startswith("_") and name != "training"}
        facts |= {f"{prefix}:{name}": value for name, value in public.items() if is_simple(value)}
        facts |= {f"{prefix}:{name}": value.__qualname__ for name, value in public.items() if inspect.isroutine(value)}
    return facts


def weight_count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))


def _named_like(name: str, parameter: inspect.Parameter, owners: Sequence[nn.Module]) -> Iterator[Any]:
    for owner, spelled in itertools.product(owners, (name, f"_{name}")):
        value = getattr(owner, spelled, _EMPTY)
        if isinstance(parameter.default, bool) and (value is None or isinstance(value, (Tensor, nn.Module))):
            yield value is not None  # As in `bias=True`.
        elif value is not _EMPTY and not inspect.ismethod(value) and not isinstance(value, nn.Parameter):
            yield value


def _guesses(
    name: str, parameter: inspect.Parameter, module: nn.Module, ancestors: Sequence[nn.Module], facts: list[Any]
) -> list[Any]:
    default = parameter.default
    own, around = (list(_named_like(name, parameter, owners)) for owners in ([module], [*module.modules(), *ancestors]))
    pool = [each for fact in facts for each in (fact if isinstance(fact, (tuple, list)) else [fact])]
    pool += [len(each) for each in module.modules() if isinstance(each, (nn.ModuleList, nn.Sequential))]
    if isinstance(default, bool):
        pool = [not default]
    elif default is _EMPTY:
        pool = [*(each for each in pool if type(each) in (int, float)), *module.children()]
    else:
        pool = [each for each in pool if type(each) is (int if default is None else type(default))]
    distinct: list[Any] = []
    for guess in (*own, *([] if default is _EMPTY else [default]), *around, *pool):
        if not any(
            guess is each or (is_simple(guess) and type(guess) is type(each) and guess == each) for each in distinct
        ):
            distinct.append(guess)
    return distinct[:_MOST_GUESSES]


def _given_up_beyond(layers: int) -> RemovableHandle:
    """Stops a constructor as soon as a wrong guess shows, which may be of a thousand layers."""
    added = itertools.count()

    def count(*_: Any) -> None:
        if next(added) >= _MOST_GROWTH * layers:
            raise MemoryError

    return nn.modules.module.register_module_module_registration_hook(count)


def _mismatches(kind: type, wanted: dict[str, Any], place: str, deadline: float, kwargs: dict[str, Any]) -> float:
    if time.thread_time() > deadline:
        return math.inf
    layers = sum(key.endswith(":") for key in wanted)
    try:
        call = copy_constructor_call(FunctionInput(**kwargs))
        with torch.device(place), _given_up_beyond(layers):
            found = configuration(kind(**call.kwargs))
    except Exception:
        return math.inf
    structural = [key for key in wanted.keys() - found.keys() if not key.partition(":")[2]]
    return len(structural) + sum(wanted.get(key, _EMPTY) != value for key, value in found.items())


def _descend(
    mismatches: Callable[[dict[str, Any]], float], guesses: dict[str, list[Any]], required: list[str]
) -> dict[str, Any] | None:
    """Tries the likeliest combinations of the required arguments, and then improves one argument at a time."""
    best = first = {name: listed[0] for name, listed in guesses.items()}
    least = math.inf
    choices = itertools.islice(itertools.product(*(range(len(guesses[name])) for name in required)), 5000)
    for choice in sorted(choices, key=sum)[:_MOST_STARTS]:
        start = first | {name: guesses[name][at] for name, at in zip(required, choice, strict=True)}
        if least and (count := mismatches(start)) < least:
            best, least = start, count
    for _, name in itertools.product(range(_ROUNDS), guesses):
        for guess in guesses[name]:
            if least and guess is not best[name] and (count := mismatches(best | {name: guess})) < least:
                best, least = best | {name: guess}, count
    return best if least == 0 else None


def stated(kwargs: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """The keywords that an entry has to give."""

    def is_implied(name: str, value: Any) -> bool:
        default = parameters[name].default if name in parameters else attrs.NOTHING
        is_default = value is default or (is_simple(value) and is_simple(default) and value == default)
        return is_default or (name in PLACEMENT and default is not _EMPTY)

    return {name: value for name, value in kwargs.items() if not is_implied(name, value)}


def constructor_call(module: nn.Module, ancestors: Sequence[nn.Module] = ()) -> FunctionInput | None:
    """Arguments that give the same layers, shapes and settings; None if none were found in time."""
    if type(module) is nn.Sequential:
        return FunctionInput(*module)
    parameters = constructor_parameters(type(module))
    if isinstance(module, nn.RNNBase) and not module.proj_size:  # Only LSTM accepts it, even at its default.
        parameters.pop("proj_size", None)
    parameters = {name: each for name, each in parameters.items() if name not in PLACEMENT}
    wanted = configuration(module)
    guesses = {
        name: _guesses(name, each, module, ancestors, list(wanted.values())) for name, each in parameters.items()
    }
    required = [name for name, each in parameters.items() if each.default is _EMPTY]
    # The meta device keeps a wrong guess from allocating gigabytes, but not every constructor runs on it.
    weights = weight_count(module)
    for place in ("meta", "cpu") if weights < _SMALL_MODULE else ("meta",):
        mismatches = functools.partial(_mismatches, type(module), wanted, place, time.thread_time() + _MOST_SECONDS)
        with contextlib.suppress(IndexError), memory_limit(_MOST_BYTES + _BYTES_OF_COPIES * weights):
            if (found := _descend(mismatches, guesses, required)) is not None:
                return FunctionInput(**stated(found, parameters))
    return None
