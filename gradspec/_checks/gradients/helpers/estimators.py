"""Recognises autograd Functions whose backward is not meant to be the derivative, by how they behave.

Three kinds count. A step function, such as rounding or a spike, has no useful derivative, so any gradient that it
returns is a surrogate. So is a gradient that passes a clamp unchanged.
 A Function whose forward is the identity exists only to change the gradient, as gradient
reversal does. And a backward may return None for an argument that is plain data, such as a target.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.autograd import (
    backward,
    custom_nodes,
    function_of,
    is_function_context,
    recording_calls,
    replacing_method,
    source_leaves,
)
from gradspec._backends.modes import FunctionMode
from gradspec._checks.gradients.helpers.culprit import line_of_backward
from gradspec._checks.gradients.helpers.stop_gradients import Constants, Stop
from gradspec._core import trees
from gradspec._core.dtypes import epsilon, is_float8, is_inexact
from gradspec._core.errors import CheckFailed, must_work
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import copy_tensor, is_plain, same_values
from gradspec._core.user_code import users_line
from gradspec._engine import ModuleFunction

_SURROGATE = "the surrogate gradient of {}"
# A Function behaves alike in all its calls, so a few of them are enough to classify it.
_MOST_CALLS_TRIED = 4
# The sample, and a wider one with the other sign. A ReLU is flat or the identity for one of them at most.
_PROBE_FACTORS = (1.0, -3.0)
# A small move may carry a few elements of a step function over a jump.
_LEAST_FLAT_SHARE = 0.9
# Any change that float32 can hold shows whether a value goes into a rounding.
_ROUNDING_PROBE_STEP = 1e-3
_ROUNDING_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "argmax", "argmin", "bucketize", "bernoulli"}


@attrs.frozen
class Estimator:
    """An argument of an autograd Function whose gradient is not the derivative by design."""

    function: Any
    position: int
    stop: Stop
    #: Whether backward returns a gradient for the argument. If not, it treats the argument as a constant.
    passes_gradient: bool


@attrs.frozen
class _Call:
    """A copy of the arguments of one call of a Function, and the user's line that made it."""

    args: tuple[Any, ...]
    line: str
    #: The positions of the arguments that are computed from the module's later inputs, and from nothing else.
    plain_data: set[int]


class _FindRounding(FunctionMode):
    """Records what is rounded to a few levels."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").rstrip("_")
        dtypes = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        if (name in _ROUNDING_FUNCTIONS or any(map(is_float8, dtypes))) and args and isinstance(args[0], Tensor):
            self.rounded.append(args[0].detach().clone())
        return func(*args, **kwargs)


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and is_plain(value) and value.numel() > 0


def _calls_of(module: ModuleFunction, function: Any) -> list[_Call]:
    """Runs forward, and returns the Function's first few calls."""
    seen: list[tuple[tuple[Any, ...], str, dict[int, list[Tensor]]]] = []

    def record(args: tuple[Any, ...]) -> None:
        if len(seen) < _MOST_CALLS_TRIED:
            copies = tuple(copy_tensor(arg) if isinstance(arg, Tensor) else arg for arg in args)
            sources = {position: source_leaves(arg) for position, arg in enumerate(args) if _has_gradient(arg)}
            seen.append((copies, users_line(), sources))

    with recording_calls(function, record):
        leaves = module.forward(module.values).leaves
    later_inputs = set(map(id, leaves[1 : len(module.inputs)]))
    calls = []
    for args, line, sources in seen:
        # The first argument is what the Function works on, so a missing gradient for that is never excused.
        others = list(sources)[1:]
        plain_data = {position for position in others if set(map(id, sources[position])) <= later_inputs}
        calls.append(_Call(args, line, plain_data))
    return calls


class _Probe:
    """Calls a Function with other values for one argument."""

    def __init__(self, module: ModuleFunction, function: Any, call: _Call, position: int) -> None:
        self._module = module
        self._function = function
        self._args = call.args
        self._position = position
        self._source = generator(module.case.seed, "estimators")
        self.value: Tensor = call.args[position].detach()

    def _noise(self, like: Tensor) -> Tensor:
        return noise_like(like.new_empty(like.shape, device="cpu"), self._source).to(like.device)

    def outputs(self, value: Tensor) -> list[Tensor]:
        """Returns the Function's floating outputs for this value of the argument."""
        args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in self._args]
        args[self._position] = value.clone()
        self._module.restart()  # For the same random numbers in each call.
        with must_work("forward"), self._module.surroundings():
            result = self._function.apply(*args)
        return [output for output in trees.tensor_values(result) if is_inexact(output.dtype)]

    def gradient(self) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the argument's gradient under random cotangents, and those cotangents."""
        leaf = self.value.clone().requires_grad_()
        outputs = self.outputs(leaf)
        cotangents = [self._noise(output) for output in outputs]
        with must_work("backward"), self._module.surroundings():
            (gradient,) = backward(outputs, [cotangent.clone() for cotangent in cotangents], [leaf])
        return gradient, cotangents

    def _values_tried(self) -> Iterator[Tensor]:
        return (factor * self.value for factor in _PROBE_FACTORS)

    def is_identity(self) -> bool:
        return all(torch.equal(self.outputs(value)[0], value) for value in self._values_tried())

    def is_step_function(self) -> bool:
        """Whether a small change of the argument leaves nearly all of the output exactly as it was."""
        step = epsilon(self.value.dtype) ** 0.5  # Far above rounding, and far below the width of any level.
        for value in self._values_tried():
            before = self.outputs(value)[0]
            after = self.outputs(value * (1 + step * self._noise(value)))[0]
            if before.shape != after.shape or (before == after).sum() < _LEAST_FLAT_SHARE * before.numel():
                return False
        return True

    def is_clamp(self) -> bool:
        """Whether forward clamps on both sides. One side is not enough: that may be a ReLU that forgets its mask."""
        value = max(_PROBE_FACTORS, key=abs) * self.value
        output = self.outputs(value)[0]
        if output.shape != value.shape or value.is_complex():
            return False
        is_cut_twice = value.min() < output.min() and output.max() < value.max()
        return bool(is_cut_twice) and torch.equal(output, value.clamp(output.min(), output.max()))

    def _rounded_values(self, value: Tensor) -> list[Tensor]:
        with _FindRounding() as search:
            self.outputs(value)
        return search.rounded

    def is_rounded(self) -> bool:
        """Whether forward rounds something that depends on the argument."""
        before = self._rounded_values(self.value)
        after = self._rounded_values(self.value * (1 + _ROUNDING_PROBE_STEP * self._noise(self.value)))
        return not all(map(same_values, before, after))


def _can_broadcast(shape: torch.Size, target: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _classify(probe: _Probe, is_plain_data: bool, is_quantiser: bool) -> tuple[str, bool] | None:
    """Returns what the Function does with the argument's gradient and whether it passes one, or None.

    `is_quantiser` says that an earlier argument has a surrogate gradient.
    """
    gradient, cotangents = probe.gradient()
    if gradient is None:
        return ("the None that {} returns", False) if is_plain_data else None
    # A learned step size goes into the rounding too, so its gradient is part of the same estimate.
    if is_quantiser and _can_broadcast(gradient.shape, cotangents[0].shape) and probe.is_rounded():
        return _SURROGATE, True
    if gradient.shape != cotangents[0].shape:
        return None
    if probe.is_identity():
        return None if torch.equal(gradient, cotangents[0]) else ("the gradient that {} reverses or scales", True)
    # A quantiser that takes its scale from the data is not flat, so it is known by its rounding and its backward.
    is_passed_on = bool(((gradient == cotangents[0]) | (gradient == 0)).all())
    if gradient.any() and (probe.is_step_function() or (is_passed_on and probe.is_rounded())):
        return _SURROGATE, True
    if torch.equal(gradient, cotangents[0]) and probe.is_clamp():
        return _SURROGATE, True
    return None


def _estimator_in(
    module: ModuleFunction, function: Any, calls: Sequence[_Call], position: int, is_quantiser: bool
) -> Estimator | None:
    """Returns the estimator for one argument of a Function, if all its calls show the same one."""
    calls = [call for call in calls if position < len(call.args) and _has_gradient(call.args[position])]
    try:
        kinds = {
            _classify(_Probe(module, function, call, position), position in call.plain_data, is_quantiser)
            for call in calls
        }
    except CheckFailed:  # It rejects the other values, so nothing is known about it.
        return None
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        return None
    wording, passes_gradient = kind
    stop = Stop(wording.format(f"{function.__name__}.backward"), line_of_backward(function, calls[0].line))
    return Estimator(function, position, stop, passes_gradient)


def find_estimators(module: ModuleFunction) -> list[Estimator]:
    """Returns the arguments of the module's autograd Functions whose gradient is not the derivative by design."""
    functions = dict.fromkeys(map(function_of, custom_nodes(module.forward(module.values).results)))
    estimators: list[Estimator] = []
    for function in functions:
        if function.__module__.startswith("torch."):  # Checkpointing, hooks and compiled graphs.
            continue
        calls = _calls_of(module, function)
        for position in range(max((len(call.args) for call in calls), default=0)):
            is_quantiser = any(found.function is function and found.passes_gradient for found in estimators)
            if estimator := _estimator_in(module, function, calls, position, is_quantiser):
                estimators.append(estimator)
    return estimators


def _forward_at_constant(estimator: Estimator, constants: Constants, original: Any, *args: Any) -> Any:
    """Runs forward with the argument as it is for the sample, and adds the argument's change to the result."""
    position = estimator.position + is_function_context(args[0])
    if position >= len(args) or not isinstance(value := args[position], Tensor):
        return original(*args)
    constant = constants.value_for(estimator.stop, value)
    if constant is None:
        return original(*args)
    result = original(*args[:position], constant.clone(), *args[position + 1 :])
    if not estimator.passes_gradient:
        return result
    if isinstance(result, tuple):
        return (result[0] + (value - constant), *result[1:])
    return result + (value - constant)


def _backward_of_identity(estimator: Estimator, original: Any, context: Any, *cotangents: Any) -> Any:
    """Runs backward, and gives the argument the gradient of the sum that `_forward_at_constant` makes."""
    result = original(context, *(None if cotangent is None else cotangent.clone() for cotangent in cotangents))
    gradients = list(result) if isinstance(result, tuple) else [result]
    if (surrogate := gradients[estimator.position]) is not None and cotangents[0] is not None:
        gradients[estimator.position] = cotangents[0].sum_to_size(surrogate.shape)
    return tuple(gradients)


@contextlib.contextmanager
def holding_estimators(estimators: Sequence[Estimator], constants: Constants) -> Iterator[None]:
    """Replaces each active estimator with the identity plus a constant, whose gradient is its derivative.

    Gradients still flow through it, so whatever comes before it is checked as well. The Function's other arguments
    keep their own forward and backward.
    """
    with contextlib.ExitStack() as stack:
        for estimator in estimators:
            forward = functools.partial(_forward_at_constant, estimator, constants)
            stack.enter_context(replacing_method(estimator.function, "forward", forward))
            if estimator.passes_gradient and estimator.stop in constants.active:
                identity = functools.partial(_backward_of_identity, estimator)
                stack.enter_context(replacing_method(estimator.function, "backward", identity))
        yield
