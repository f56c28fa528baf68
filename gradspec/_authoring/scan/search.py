"""Searches for arguments with which a class runs. It goes on from the guess that got furthest before it raised."""

from __future__ import annotations

import contextlib
import heapq
import inspect
import itertools
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import attrs
import torch
from torch import nn

from gradspec._authoring.construction import weight_count
from gradspec._authoring.rehearsal import built, drawn, finite_outputs, working_use
from gradspec._authoring.scan import guesses
from gradspec._authoring.scan.guesses import WIDTH, Shape
from gradspec._core.calls import FunctionInput, map_arguments
from gradspec._core.errors import summarize
from gradspec._core.signatures import signature_of
from gradspec._core.user_code import is_users_file
from gradspec._modules.constructors import constructor_parameters
from gradspec._spec.tensor_specs import TensorSpec

_MOST_GUESSES = 600
_MOST_SECONDS = 8
_MOST_WEIGHTS = 2_000_000
_LARGEST_SIZE = 1024
# The width of inputs and of outputs, and whether large defaults are replaced.
_PLANS = [(WIDTH, 12, True), (WIDTH, WIDTH, True), (32, 48, True), (64, 64, True), (WIDTH, 12, False), (64, 64, False)]
_ANY = inspect.Parameter.POSITIONAL_OR_KEYWORD


@attrs.frozen
class Guess:
    init: dict[str, Any]
    inputs: dict[str, Any]
    width: int
    #: That of the main input.
    shape: Shape


@attrs.define
class _Attempt:
    """`steps` counts the lines of the class's own code that forward got through; -1 if it was not built."""

    guess: Guess
    steps: int = -1
    error: str = ""

    def count(self, frame: FrameType, _event: str, _value: Any) -> Any:
        is_counted = frame.f_code.co_name == "forward" or is_users_file(frame.f_code.co_filename)
        self.steps += is_counted
        return self.count if is_counted else None


@contextlib.contextmanager
def _counting_steps(attempt: _Attempt) -> Iterator[None]:
    before = sys.gettrace()
    attempt.steps = 0
    sys.settrace(attempt.count)
    try:
        yield
    finally:
        sys.settrace(before)


def _resized(value: Any, old: int, new: int) -> Any:
    def change(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec) or new in leaf.shape:
            return leaf
        return attrs.evolve(leaf, shape=tuple(new if size == old else size for size in leaf.shape))

    return map_arguments(change, FunctionInput(value)).args[0]


class Search:
    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind
        self._init = constructor_parameters(kind) | dict(list(guesses.parameters_of(kind.__init__).items())[1:])
        self._forward = dict(list(guesses.parameters_of(kind.forward).items())[1:])
        if not self._forward and len(signature_of(kind.forward).parameters) > 1:  # It takes `*args`.
            self._forward = {"x": inspect.Parameter("x", _ANY)}
        self._required = [name for name, each in self._forward.items() if each.default is each.empty]

    def calls(self, guess: Guess) -> tuple[FunctionInput, FunctionInput]:
        by_place = [name for name in self._required if self._forward[name].kind is not inspect.Parameter.KEYWORD_ONLY]
        keywords = {name: value for name, value in guess.inputs.items() if name not in by_place}
        return FunctionInput(**guess.init), FunctionInput(*(guess.inputs[name] for name in by_place), **keywords)

    def _with_shape(self, guess: Guess, shape: Shape) -> Guess:
        inputs = {name: guesses.inputs(self._forward[name], shape, guess.width)[0] for name in guess.inputs}
        return attrs.evolve(guess, inputs=inputs, shape=shape)

    def start(self, width: int = WIDTH, out: int = 12, shrinks: bool = True, shape_at: int = 0) -> Guess:
        init = guesses.first_arguments(self._init, width, out, shrinks)
        names = self._required or list(self._forward)[:1]
        return self._with_shape(Guess(init, dict.fromkeys(names), width, ()), guesses.shapes(width)[shape_at])

    def _attempt(self, guess: Guess) -> _Attempt:
        attempt = _Attempt(guess)
        try:
            init, call = drawn(self._kind, *self.calls(guess), torch.float32)
            module = built(self._kind, init, torch.float32)
            if (weights := weight_count(module)) > _MOST_WEIGHTS:
                raise ValueError(f"it has {weights:,} weights")
            if any(not nn.parameter.is_lazy(each) and not each.numel() for each in module.parameters()):
                raise ValueError("a weight has no elements")
            with _counting_steps(attempt):
                finite_outputs(module, call)
            working_use(self._kind, *self.calls(guess), torch.float32)
        except (Exception, SystemExit) as error:
            attempt.error = summarize(error)
        return attempt

    def _other_inputs(self, guess: Guess, error: str, sizes: list[int]) -> Iterator[Guess]:
        shapes = guesses.shapes(guess.width)
        yield from (self._with_shape(guess, shape) for shape in shapes)
        lacking = [
            name for name, each in self._forward.items() if each.default is None and re.search("None|required", error)
        ]
        for name in dict.fromkeys([*lacking, *reversed(guess.inputs)]):
            values = guesses.inputs(self._forward[name], guess.shape, guess.width)
            if name in guess.inputs and len(guess.inputs) > 1:
                values += [guesses.inputs(self._forward[name], shape, guess.width)[0] for shape in shapes[:10]]
            yield from (attrs.evolve(guess, inputs=guess.inputs | {name: value}) for value in values)
        # An error often gives the size that was expected, beside the one that came.
        for old, new in itertools.permutations(sizes, 2):
            resized = {name: _resized(value, old, new) for name, value in guess.inputs.items()}
            yield attrs.evolve(guess, inputs=resized)
            yield from (attrs.evolve(guess, inputs=guess.inputs | {name: resized[name]}) for name in resized)

    def _other_arguments(self, guess: Guess, error: str, sizes: list[int]) -> Iterator[Guess]:
        shapes = guesses.shapes(guess.width)
        shape_at = shapes.index(guess.shape)
        yield from (self.start(*plan, shape_at) for plan in _PLANS)
        quoted = re.findall(r"""['"`](\w+)['"`]""", error)
        missing = quoted if "required positional" in error else []
        if missing:
            added = {name: inspect.Parameter(name, _ANY) for name in missing if name not in self._init}
            yield attrs.evolve(guess, init=guess.init | guesses.first_arguments(added, guess.width, guess.width, True))
        unset = [name for name, each in self._init.items() if each.default is None and name not in ("device", "dtype")]
        unset = unset if "None" in error else list(filter(guesses.SHRINKABLE.search, unset))
        named = [name for name in self._init if re.search(rf"\b{name}\b", error)]
        for name in dict.fromkeys([*named, *unset, *(each for each in guess.init if each in self._init)]):
            values = guesses.arguments(self._init[name], guess.width, guess.width)
            values += [*quoted, *sizes] if name in named else []
            yield from (attrs.evolve(guess, init=guess.init | {name: value}) for value in values)
        yield from (self.start(size, size, True, shape_at) for size in sizes if size > 3)

    def _next_to(self, attempt: _Attempt) -> Iterator[Guess]:
        numbers = map(int, re.findall(r"(?<![\d.])\d{1,9}(?!\.?\d)", attempt.error))
        sizes = [number for number in dict.fromkeys(numbers) if 0 < number <= _LARGEST_SIZE][:6]
        if attempt.steps >= 0:
            yield from self._other_inputs(attempt.guess, attempt.error, sizes)
        yield from self._other_arguments(attempt.guess, attempt.error, sizes)

    def best(self) -> tuple[Guess, str]:
        """The first guess that works; or the one that got furthest, and its error."""
        deadline = time.process_time() + _MOST_SECONDS
        tried: set[str] = set()
        failed: list[tuple[int, int, _Attempt]] = []
        waiting: Iterator[Guess] = iter([self.start()])
        furthest = _Attempt(self.start(), steps=-2)
        while len(tried) < _MOST_GUESSES and time.process_time() < deadline:
            if (guess := next(waiting, None)) is None:
                if not failed:
                    break
                waiting = self._next_to(heapq.heappop(failed)[2])
            elif (key := repr((guess.init, guess.inputs))) not in tried:
                tried.add(key)
                attempt = self._attempt(guess)
                if not attempt.error:
                    return guess, ""
                heapq.heappush(failed, (-attempt.steps, len(tried), attempt))
                furthest = max(furthest, attempt, key=lambda each: each.steps)
        return furthest.guess, furthest.error
