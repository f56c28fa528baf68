"""Searches for arguments with which a class runs. It goes on from the guess that got furthest before it raised."""

from __future__ import annotations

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

from gradspec._authoring.construction import PLACEMENT, weight_count
from gradspec._authoring.entry_file import Sample
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.rehearsal import working_use
from gradspec._authoring.scan import guesses
from gradspec._authoring.scan.guesses import WIDTH, Shape
from gradspec._core import trees
from gradspec._core.calls import FunctionInput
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


@attrs.frozen
class Guess:
    init: dict[str, Any]
    inputs: dict[str, Any]
    width: int
    #: That of the main input.
    shape: Shape


@attrs.define(eq=False)
class _Attempt:
    """`steps` counts the lines of the class's own code that forward got through; -1 if it was not built."""

    kind: type[nn.Module]
    guess: Guess
    steps: int = -1
    error: str = ""

    def build(self, /, **kwargs: Any) -> nn.Module:
        module = self.kind(**kwargs)
        if (weights := weight_count(module)) > _MOST_WEIGHTS:
            raise ValueError(f"it has {weights:,} weights")
        if any(not nn.parameter.is_lazy(each) and not each.numel() for each in module.parameters()):
            raise ValueError("a weight has no elements")
        self.steps = 0
        sys.settrace(self._count)
        return module

    def _count(self, frame: FrameType, _event: str, _value: Any) -> Any:
        is_helper = frame.f_back and frame.f_back.f_trace and is_users_file(frame.f_code.co_filename)
        is_counted = frame.f_code.co_name == "forward" or bool(is_helper)
        self.steps += is_counted
        return self._count if is_counted else None


def _resized(inputs: dict[str, Any], old: int, new: int) -> dict[str, Any]:
    def change(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec) or new in leaf.shape:
            return leaf
        return attrs.evolve(leaf, shape=tuple(new if size == old else size for size in leaf.shape))

    return trees.map_leaves(change, inputs)


class Search:
    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind
        self._init = constructor_parameters(kind) | guesses.parameters_of(kind.__init__)
        self._forward = guesses.parameters_of(kind.forward)
        if not self._forward and len(signature_of(kind.forward).parameters) > 1:  # It takes `*args`.
            self._forward = {"x": inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)}
        self._required = [name for name, each in self._forward.items() if each.default is each.empty]

    def _calls(self, guess: Guess) -> tuple[FunctionInput, FunctionInput]:
        by_place = [name for name in self._required if self._forward[name].kind is not inspect.Parameter.KEYWORD_ONLY]
        keywords = {name: value for name, value in guess.inputs.items() if name not in by_place}
        return FunctionInput(**guess.init), FunctionInput(*(guess.inputs[name] for name in by_place), **keywords)

    def sample(self, guess: Guess) -> Sample:
        init, inputs = map(PortableWriter().function_input, self._calls(guess))
        return Sample(init, inputs)

    def _with_shape(self, guess: Guess, shape: Shape) -> Guess:
        inputs = {name: guesses.inputs(self._forward[name], shape, guess.width)[0] for name in guess.inputs}
        return attrs.evolve(guess, inputs=inputs, shape=shape)

    def start(self, width: int = WIDTH, out: int = 12, shrinks: bool = True, shape_at: int = 0) -> Guess:
        init = guesses.first_arguments(self._init, width, out, shrinks)
        names = self._required or list(self._forward)[:1]
        return self._with_shape(Guess(init, dict.fromkeys(names), width, ()), guesses.shapes(width)[shape_at])

    def _attempt(self, guess: Guess) -> _Attempt:
        attempt = _Attempt(self._kind, guess)
        tracer = sys.gettrace()
        try:
            working_use(attempt.build, *self._calls(guess), torch.float32)
        except (Exception, SystemExit) as error:
            attempt.error = summarize(error)
        sys.settrace(tracer)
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
            yield attrs.evolve(guess, inputs=_resized(guess.inputs, old, new))

    def _other_arguments(self, guess: Guess, error: str, sizes: list[int]) -> Iterator[Guess]:
        shape_at = guesses.shapes(guess.width).index(guess.shape)
        yield from (self.start(*plan, shape_at) for plan in _PLANS)
        unset = [name for name, each in self._init.items() if each.default is None and name not in PLACEMENT]
        unset = unset if "None" in error else list(filter(guesses.SHRINKABLE.search, unset))
        named = [name for name in self._init if re.search(rf"\b{name}\b", error)]
        quoted = re.findall(r"""['"`](\w+)['"`]""", error)
        for name in dict.fromkeys([*named, *unset, *guess.init]):
            values = guesses.arguments(self._init[name], guess.width, guess.width)
            values += [*quoted, *sizes] if name in named else []
            yield from (attrs.evolve(guess, init=guess.init | {name: value}) for value in values)

    def _guesses(self, failed: list[_Attempt]) -> Iterator[Guess]:
        """The caller adds to `failed` as it tries them."""
        yield self.start()
        while failed:
            failed.remove(attempt := max(failed, key=lambda each: each.steps))
            numbers = map(int, re.findall(r"(?<![\d.])\d{1,9}(?!\.?\d)", attempt.error))
            sizes = [number for number in dict.fromkeys(numbers) if 0 < number <= _LARGEST_SIZE][:6]
            if attempt.steps >= 0:
                yield from self._other_inputs(attempt.guess, attempt.error, sizes)
            yield from self._other_arguments(attempt.guess, attempt.error, sizes)

    def best(self) -> tuple[Guess, str]:
        """The first guess that works; or the one that got furthest, and its error."""
        deadline = time.process_time() + _MOST_SECONDS
        tried: dict[str, _Attempt] = {}
        failed: list[_Attempt] = []
        for guess in self._guesses(failed):
            if (key := repr((guess.init, guess.inputs))) not in tried:
                tried[key] = self._attempt(guess)
                if not tried[key].error:
                    return guess, ""
                failed.append(tried[key])
            if len(tried) == _MOST_GUESSES or time.process_time() > deadline:
                break
        furthest = max(tried.values(), key=lambda each: each.steps)
        return furthest.guess, furthest.error
