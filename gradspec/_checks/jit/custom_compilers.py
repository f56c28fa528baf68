"""`register_compiler`: a check for any compiler or inference runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from gradspec._backends import dynamo
from gradspec._checks.jit.side_by_side import (
    FIRST_CALL,
    NEW_VALUES,
    USUAL_STEPS,
    Captured,
    SideBySide,
    Step,
    register_compiler_check,
    side_by_side,
)
from gradspec._checks.jit.torch_compile import compiled_with, compiles_like_eager
from gradspec._checks.shared.axes import varying_axes
from gradspec._checks.shared.operator_search import Runner, name_operator
from gradspec._core.calls import FunctionInput, call_tensors, copy_call
from gradspec._core.errors import Exceptions, NotApplicable, Unsupported, UsageError, must_work, unknown
from gradspec._core.refusals import ANY_EXCEPTION
from gradspec._core.signatures import signature_of
from gradspec._engine import Trial
from gradspec._engine.observation import Observation
from gradspec._engine.proving import CheckFunction
from gradspec._engine.variants.axes import Axis, resized_apart
from gradspec._modules.cloning import clone_module
from gradspec._spec.validation import as_tuple, is_exception_type

# A capture takes a size of 1 for one that never changes, so such a sample is captured at another.
_CAPTURED_SIZE = 7
_OTHER_SIZES = (2, 11)


class RegisteredCompiler(NamedTuple):
    """What a script needs to call it."""

    backend: dynamo.Backend | None
    capture: Callable[..., Any] | None
    has_gradients: bool


REGISTERED_COMPILERS: dict[str, RegisteredCompiler] = {}


@attrs.frozen
class _Compiler:
    """A registered compiler or runtime that is given as a capture function."""

    name: str
    capture: Callable[..., Any]
    has_gradients: bool
    refusals: Exceptions

    def captured(self, module: nn.Module, call: FunctionInput, axes: Sequence[Axis] = ()) -> Captured:
        """Captures the module, and tells the capture function the dynamic axes if it takes them."""
        call = copy_call(resized_apart(call, axes, _CAPTURED_SIZE) if any(axis.size < 2 for axis in axes) else call)
        options = {}
        if self._takes_axes:
            positions = range(len(call_tensors(call)))
            options["dynamic_axes"] = [
                sorted(dim for axis in axes for dim in axis.places.get(position, ())) for position in positions
            ]
        run = self.capture(module, call.args, call.kwargs, **options)
        return Captured(run=run, owner=module, order=int(self.has_gradients), outputs_only=not self.has_gradients)

    @property
    def _takes_axes(self) -> bool:
        return "dynamic_axes" in signature_of(self.capture).parameters

    def _beside_eager(self, trial: Trial, axes: Sequence[Axis]) -> SideBySide:
        capture = functools.partial(self.captured, axes=axes)
        return side_by_side(trial, self.name, capture, self.refusals, in_eval_mode=not self.has_gradients)

    def observe_operators(self, trial: Trial, module: nn.Module, order: int) -> Observation:
        with must_work("the capture"):
            captured = self.captured(clone_module(module), trial.call)
        return trial.observe(captured.owner, run=captured.run, order=order, keep_state=True)

    def __call__(self, trial: Trial) -> None:
        if not self.has_gradients and trial.training and trial.entry.train_and_eval_differ:
            raise NotApplicable("an inference runtime is judged in eval mode")
        if not self.has_gradients and not trial.training and trial.entry.train_and_eval_differ is None:
            raise NotApplicable("the case without a mode in its name judges eval mode")
        steps = USUAL_STEPS if self.has_gradients else (FIRST_CALL, NEW_VALUES)
        axes = varying_axes(trial) if self._takes_axes else []
        try:
            pair = self._beside_eager(trial, axes)
        except Unsupported as refusal:
            if not axes:
                raise
            self._beside_eager(trial, []).steps(*steps)
            raise Unsupported(f"right at the sample's sizes, but with dynamic axes {refusal}") from refusal.__cause__
        if all(axis.size > 1 for axis in axes):
            pair.steps(*steps)
        if axes:
            for size in _OTHER_SIZES:
                pair.step(Step(f"at size {size}"), resized_apart(trial.call, axes, size))


def _as_capture(backend: dynamo.Backend) -> Callable[..., Any]:
    """Returns a capture function for an inference backend, which never sees a graph that needs gradients."""

    def capture(module: nn.Module, _args: Any, _kwargs: Any) -> Callable[..., Any]:
        counting = dynamo.Counting(backend)
        compiled = dynamo.compiled(module, counting)

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                result = compiled(*args, **kwargs)
            if not counting.ran:
                raise Unsupported("no compiled graph ran")
            return result

        return run

    return capture


def _with_fresh_compiler(backend: dynamo.Backend, compiler: _Compiler, trial: Trial) -> None:
    with dynamo.fresh_compiler(backend):
        attrs.evolve(compiler, refusals=(*compiler.refusals, *dynamo.own_errors()))(trial)


def register_compiler(
    name: str,
    *,
    backend: dynamo.Backend | None = None,
    capture: Callable[..., Any] | None = None,
    group: str = "jit",
    gradients: bool = True,
    declines: type[BaseException] | Iterable[type[BaseException]] | None = None,
) -> None:
    """Adds a check that holds a compiler or an inference runtime to eager's results.

    Args:
        name: The check's name. Without `backend` and `capture`, it also names a `torch.compile` backend.
        backend: A `torch.compile` backend, or its name.
        capture: `fn(module, args, kwargs)`, which returns what to call in the module's place. For gradients, that must
            use the module's own parameters and buffers. If it has a parameter `dynamic_axes`, it gets the declared axes
            of each input tensor, and its result is tried at other sizes.
        group: The check's group.
        gradients: False for an inference runtime, which is judged on its outputs in eval mode.
        declines: The exception classes that are refusals; any other then fails. By default every exception of the
            capture or the first call is one.

    Examples:
        >>> register_compiler("fx", capture=lambda module, args, kwargs: torch.fx.symbolic_trace(module))
        >>> run(ModuleInfo(nn.Tanh, inputs=randn(5)), checks="fx", devices="cpu").ok
        True
    """
    refusals = ANY_EXCEPTION if declines is None else as_tuple(declines)
    if not all(map(is_exception_type, refusals)):
        raise UsageError(f"compiler {name!r}: declines must be exception classes, not {declines!r:.80}")
    function: CheckFunction
    runner: Runner
    if capture is not None:
        if backend is not None or not callable(capture):
            raise UsageError(f"compiler {name!r}: give backend=, or a function as capture=, and not both")
        compiler = _Compiler(name, capture, gradients, refusals)
        function = compiler.__call__
        runner = compiler.observe_operators
    else:
        backend = name if backend is None else backend
        if not callable(backend) and backend not in dynamo.backend_names():
            raise UsageError(unknown("torch.compile back end", backend, dynamo.backend_names()))
        function = functools.partial(compiles_like_eager, backend=backend, refusals=refusals)
        if not gradients:
            function = functools.partial(
                _with_fresh_compiler, backend, _Compiler(name, _as_capture(backend), False, refusals)
            )
        runner = compiled_with(backend)

    def check(trial: Trial) -> None:
        function(trial)

    check.__doc__ = getattr(capture, "__doc__", None) or f"The compiler {name} gives eager's results."
    register_compiler_check(
        name,
        group=group,
        dtypes="one_of_each_kind" if gradients else "one",
        claim="supports_compile" if gradients else "supports_export",
        diagnose=functools.partial(name_operator, runner, has_gradients=gradients),
    )(check)
    REGISTERED_COMPILERS[name] = RegisteredCompiler(backend, capture, gradients)
