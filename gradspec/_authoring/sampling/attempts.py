"""Builds and calls a module with one guess, and records how far it got and which code it ran."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Hashable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._authoring.branches import Arc, recording_arcs
from gradspec._authoring.sampling.crashes import Crash, NotFinite, TooLarge, Unusable, crash_from
from gradspec._authoring.sampling.input_values import FirstLayer, Shape
from gradspec._authoring.sampling.interface import Guess, Interface
from gradspec._authoring.search_device import drawn, placed, random_state, reseed
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, invoke, map_call
from gradspec._core.tensors import dense
from gradspec._modules.casting import cast_module
from gradspec._modules.cloning import copy_constructor_call
from gradspec._modules.uninitialized_weights import constructed_with_values

#: A module with more weights takes seconds for each check, so the search first looks for a smaller one.
MOST_WEIGHTS = 2_000_000
#: For a model whose sizes cannot be chosen, such as one on a ResNet-50. With gradients it fits the sandbox's memory.
MOST_WEIGHTS_AT_ALL = 40_000_000
# Building a module of this size takes longer than calling it, so the search for inputs calls the same one again.
_WEIGHTS_WORTH_KEEPING = 100_000


class Stage(enum.IntEnum):
    """The step at which an attempt stopped."""

    CONSTRUCTOR = enum.auto()
    #: The module was built, and the guess has no inputs.
    BUILT = enum.auto()
    EVAL_MODE = enum.auto()
    TRAIN_MODE = enum.auto()
    OUTPUT = enum.auto()
    DONE = enum.auto()


@attrs.define(eq=False)
class Attempt:
    """What happened with one guess."""

    guess: Guess
    stage: Stage = Stage.CONSTRUCTOR
    crash: Crash | None = None
    #: The weights that the constructor registered, or the distinct layers that forward has called.
    steps: int = 0
    first_layer: FirstLayer = attrs.Factory(FirstLayer)
    weights: int = 0
    #: The branches taken, the classes of the layers, and whether random numbers were drawn.
    features: frozenset[Hashable] = frozenset()
    output_shapes: tuple[Shape, ...] = ()
    #: Whether the output asks for a gradient, and all of it is zero.
    is_flat: bool = False

    @property
    def works(self) -> bool:
        return self.stage is Stage.DONE

    @property
    def arcs(self) -> list[Arc]:
        return [feature for feature in self.features if isinstance(feature, tuple)]

    @property
    def layer_classes(self) -> list[type]:
        return [feature for feature in self.features if isinstance(feature, type)]

    @property
    def progress(self) -> tuple[Stage, int, tuple[int, ...]]:
        """A key by which an attempt that got further is greater."""
        return self.stage, self.steps, self.crash.trail if self.crash else ()


def built(maker: Any, init: FunctionInput, dtype: torch.dtype) -> nn.Module:
    """Build a module from arguments that may hold specs, with the same weights on every call."""
    reseed()
    arguments = drawn(init, dtype, requires_grad=False)
    module, _, _ = constructed_with_values(lambda: invoke(maker, copy_constructor_call(arguments)), seed=0)
    return placed(cast_module(module, dtype))


def require_finite_outputs(outputs: list[Tensor]) -> None:
    """Raise `Unusable` unless there is an output, and all of it is finite."""
    if not any(output.numel() for output in outputs):
        raise Unusable("the output holds no tensor, or only empty ones")
    if not all(dense(output).isfinite().all() for output in outputs):
        raise NotFinite("the output is not finite")


def _is_flat(module: nn.Module, call: FunctionInput, outputs: list[Tensor]) -> bool:
    """Return whether every gradient is zero, as it is where a clamp or a threshold saturates."""
    leaves = [tensor for tensor in (*call_tensors(call), *module.parameters()) if tensor.requires_grad]
    outputs = [output for output in outputs if output.requires_grad]
    try:
        gradients = torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)), allow_unused=True)
    except Exception:  # The check `grad` reports a backward that raises.
        return False
    return not any(gradient is not None and dense(gradient).any() for gradient in gradients)


@attrs.define
class Runner:
    """Makes attempts on one class, each only once, until its time is up."""

    interface: Interface
    #: CPU seconds. Most searches end by their count of attempts; this is for modules that are slow to build or call.
    seconds: float
    dtype: torch.dtype = torch.float32
    most_weights: int = MOST_WEIGHTS
    _start: float = attrs.Factory(time.process_time)
    _attempts: dict[str, Attempt] = attrs.Factory(dict)
    _kept: tuple[str, nn.Module, Attempt] | None = None

    @property
    def is_exhausted(self) -> bool:
        return time.process_time() - self._start > self.seconds

    @property
    def is_overdue(self) -> bool:
        """Whether twice the time is spent, which also ends the work that was allowed to finish."""
        return time.process_time() - self._start > 2 * self.seconds

    def attempt(self, guess: Guess) -> Attempt:
        """Try a guess quickly, to see how far it gets."""
        if (key := repr(guess)) not in self._attempts:
            self._attempts[key] = self._run(guess, is_search=True)
        return self._attempts[key]

    def measured(self, guess: Guess) -> Attempt:
        """Try a guess on a new module, and record its features."""
        if (key := f"measured {guess!r}") not in self._attempts:
            with recording_arcs(self.interface.kind) as arcs:
                attempt = self._run(guess, is_search=False)
            attempt.features |= arcs
            self._attempts[key] = attempt
        return self._attempts[key]

    def _run(self, guess: Guess, is_search: bool) -> Attempt:
        attempt = Attempt(guess)
        try:
            module = self._kept_module(attempt) if is_search else self._build(attempt)
            attempt.stage = Stage.BUILT
            if guess.inputs is not None:
                self._call(module, attempt, is_search)
        except (Exception, SystemExit) as error:
            attempt.crash = crash_from(error, self.interface, guess)
        return attempt

    def _kept_module(self, attempt: Attempt) -> nn.Module:
        key = repr(attempt.guess.init)
        if self._kept is not None and self._kept[0] == key:
            _, module, earlier = self._kept
            attempt.weights, attempt.first_layer = earlier.weights, earlier.first_layer
            return module
        module = self._build(attempt)
        self._kept = (key, module, attempt) if attempt.weights > _WEIGHTS_WORTH_KEEPING else None
        return module

    def _build(self, attempt: Attempt) -> nn.Module:
        with self._limiting_weights(attempt):
            module = built(self.interface.maker, self.interface.init_call(attempt.guess), self.dtype)
        sizes = [weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        if not all(sizes):
            raise Unusable("a weight has no elements")
        # A small width that is divided further ends here. The output is then constant, and so is all that follows.
        if any(isinstance(layer, nn.LayerNorm) and layer.normalized_shape == (1,) for layer in module.modules()):
            raise Unusable("a LayerNorm has a single feature")
        attempt.weights = sum(sizes)
        if attempt.weights > self.most_weights:
            raise TooLarge(f"it has {attempt.weights:,} weights")
        attempt.first_layer = FirstLayer.of(module)
        attempt.features = frozenset(map(type, module.modules()))
        return module

    @contextlib.contextmanager
    def _limiting_weights(self, attempt: Attempt) -> Iterator[None]:
        """Stop a constructor as soon as it has too many weights, before it spends time on filling them."""
        total = 0

        def count(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
            nonlocal total
            attempt.steps += 1
            total += 0 if weight is None or nn.parameter.is_lazy(weight) else weight.numel()
            # A module that leaves weights uninitialised is built twice.
            if total > 2 * self.most_weights:
                raise TooLarge(f"it has more than {self.most_weights:,} weights")

        with nn.modules.module.register_module_parameter_registration_hook(count):
            yield

    def _call(self, module: nn.Module, attempt: Attempt, is_search: bool) -> None:
        reseed()
        call = drawn(self.interface.forward_call(attempt.guess), self.dtype)
        state_before = random_state()
        outputs_by_mode = []
        for stage in (Stage.EVAL_MODE, Stage.TRAIN_MODE):
            attempt.stage = stage
            module.train(stage is Stage.TRAIN_MODE)
            with _counting_layers(attempt):
                outputs_by_mode.append(trees.tensors(invoke(module, map_call(torch.clone, call))))
        attempt.stage, attempt.steps = Stage.OUTPUT, 0
        for outputs in outputs_by_mode:
            require_finite_outputs(outputs)
        if not torch.equal(state_before, random_state()):
            attempt.features |= {"draws random numbers"}
        attempt.output_shapes = tuple(tuple(dense(output).shape) for output in outputs)
        attempt.is_flat = is_search and _is_flat(module, call, outputs)
        attempt.stage = Stage.DONE


@contextlib.contextmanager
def _counting_layers(attempt: Attempt) -> Iterator[None]:
    finished: set[int] = set()
    try:
        with nn.modules.module.register_module_forward_hook(lambda layer, *_: finished.add(id(layer))):
            yield
    finally:
        attempt.steps = len(finished)
