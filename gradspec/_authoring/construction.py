"""Works out constructor arguments that give a module like an existing one: guesses from attributes, then checks."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from gradspec._authoring.memory import memory_limit
from gradspec._core.calls import FunctionInput
from gradspec._core.trees import ATOMS
from gradspec._modules.attributes import registered_tensors
from gradspec._modules.cloning import copy_constructor_call
from gradspec._modules.constructors import constructor_parameters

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


@contextlib.contextmanager
def _given_up_beyond(layers: int, weights: int) -> Iterator[None]:
    """Stops a constructor as soon as a wrong guess shows, which may be of a thousand layers."""
    left = {"layers": _MOST_GROWTH * layers, "weights": _MOST_GROWTH * weights + _SMALL_MODULE}

    def count(_owner: nn.Module, _name: str, part: Any) -> None:
        if isinstance(part, nn.Module):
            left["layers"] -= 1
        elif part is not None and not nn.parameter.is_lazy(part):
            left["weights"] -= part.numel()
        if min(left.values()) < 0:
            raise MemoryError

    with (
        hooks.register_module_module_registration_hook(count),
        hooks.register_module_parameter_registration_hook(count),
    ):
        yield


@attrs.define
class _Search:
    module: nn.Module
    wanted: dict[str, Any]
    place: str
    weights: int
    deadline: float

    def mismatches(self, kwargs: dict[str, Any]) -> float:
        if time.thread_time() > self.deadline:
            return math.inf
        layers = sum(key.endswith(":") for key in self.wanted)
        try:
            call = copy_constructor_call(FunctionInput(**kwargs))
            with torch.device(self.place), _given_up_beyond(layers, self.weights):
                found = configuration(type(self.module)(**call.kwargs))
        except Exception:
            return math.inf
        structural = [key for key in self.wanted.keys() - found.keys() if not key.partition(":")[2]]
        return len(structural) + sum(self.wanted.get(key, _EMPTY) != value for key, value in found.items())

    def descend(self, guesses: dict[str, list[Any]], required: list[str]) -> dict[str, Any] | None:
        first = {name: listed[0] for name, listed in guesses.items()}
        choices = sorted(
            itertools.islice(itertools.product(*(range(len(guesses[name])) for name in required)), 5000), key=sum
        )
        starts = (
            {**first, **{name: guesses[name][at] for name, at in zip(required, choice, strict=True)}}
            for choice in choices[:_MOST_STARTS]
        )
        best = first
        least = math.inf
        for start in starts:
            if (count := self.mismatches(start)) < least:
                best = start
                least = count
            if least == 0:
                break
        for _, name in itertools.product(range(_ROUNDS), guesses):
            for guess in guesses[name] if least else ():
                if guess is not best[name] and (count := self.mismatches(best | {name: guess})) < least:
                    best = best | {name: guess}
                    least = count
        return best if least == 0 else None


def differs(value: Any, default: Any) -> bool:
    return value is not default and not (is_simple(value) and is_simple(default) and value == default)


def constructor_call(module: nn.Module, ancestors: Sequence[nn.Module] = ()) -> FunctionInput | None:
    """Arguments that give the same layers, shapes and settings; None if none were found in time."""
    if type(module) is nn.Sequential:
        return FunctionInput(*module)
    parameters = constructor_parameters(type(module))
    if isinstance(module, nn.RNNBase) and not module.proj_size:  # Only LSTM accepts it, even at its default.
        parameters.pop("proj_size", None)
    parameters = {name: each for name, each in parameters.items() if name not in ("device", "dtype")}
    wanted = configuration(module)
    guesses = {
        name: _guesses(name, each, module, ancestors, list(wanted.values())) for name, each in parameters.items()
    }
    required = [name for name, each in parameters.items() if each.default is _EMPTY]
    # The meta device keeps a wrong guess from allocating gigabytes, but not every constructor runs on it.
    weights = weight_count(module)
    for place in ("meta", "cpu") if weights < _SMALL_MODULE else ("meta",):
        search = _Search(module, wanted, place, weights, time.thread_time() + _MOST_SECONDS)
        with contextlib.suppress(IndexError), memory_limit(_MOST_BYTES + _BYTES_OF_COPIES * weights):
            if (found := search.descend(guesses, required)) is not None:
                return FunctionInput(
                    **{name: value for name, value in found.items() if differs(value, parameters[name].default)}
                )
    return None
