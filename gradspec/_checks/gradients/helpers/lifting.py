"""Makes a module fit for finite differences: in 64 bits throughout, or else in the widest dtype that it runs in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradspec._backends.autograd import custom_nodes, function_of, has_handwritten_backward, node_name
from gradspec._backends.draws import math_attention
from gradspec._backends.widening import FindNarrowing, Widen
from gradspec._core import tolerances
from gradspec._core.copying import gradient_hooks
from gradspec._core.dtypes import dtype_name, epsilon, is_double, is_half, is_inexact
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, Unsupported, listed
from gradspec._core.tensors import is_plain, same_values
from gradspec._core.tolerances import largest_scale
from gradspec._engine import GraphPass, ModuleFunction, Trial
from gradspec._engine.variants.variant import PLAIN, Variant, under

# Where a value may be rounded to float32 out of sight, a smaller step would leave it standing still. Finite differences
# would then agree with a backward that ignores the value.
_LEAST_STEP_ABOVE_FLOAT32 = 1e-6
_TO_PYTHON = ("item", "tolist", "numpy", "__float__", "__array__")


class _FindNarrowingAndExits(FindNarrowing):
    """Also notices floating values that leave torch. No mode sees in what precision they come back."""

    leaves_torch = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TO_PYTHON and is_inexact(args[0].dtype):
            self.leaves_torch = True
        elif self.leaves_torch and any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
            self.coarsest = max(self.coarsest, torch.float32, key=epsilon)  # It may have come from `from_numpy`.
        return super().__torch_function__(func, types, args, kwargs)


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    """Inside, `torch.tensor(number)` keeps all digits of the number."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def least_step(function: ModuleFunction) -> float:
    """Returns the smallest relative step for finite differences that the function's hidden rounding allows."""
    return _LEAST_STEP_ABOVE_FLOAT32 if _float64_by_default in function.variant.contexts else 0.0


class Lifted(NamedTuple):
    """A module as a function that finite differences can be taken of."""

    function: ModuleFunction
    #: Its first pass, at the sample.
    forward: GraphPass
    #: Why it is not in float64, if it is not.
    obstacle: str = ""


def _function_in(trial: Trial, dtype: torch.dtype) -> ModuleFunction:
    """Builds the module in this dtype, as a function of its differentiable inputs and parameters."""
    cast = trial.varied(Variant(dtype=dtype))
    function = ModuleFunction(trial.case, cast.build(), cast.call, trial.evidence)
    if not function.variables:
        raise NotApplicable("no input or parameter requires grad")
    return function


def _wrote_to_parameters(function: ModuleFunction) -> bool:
    """Whether the last call changed a parameter."""
    if function.case.device.lazy:  # Reading them back would cost a compilation.
        return False
    pairs = zip(function.parameters.values(), function.parameter_values.values(), strict=True)
    return not all(same_values(parameter.detach().to(value.device), value) for parameter, value in pairs)


def _first_pass(trial: Trial, function: ModuleFunction, variant: Variant) -> GraphPass:
    """Runs forward once. If that writes to a parameter, later evaluations start from the state after it."""
    function.variant = variant
    forward = function.forward(function.values)
    if not function.output_names:
        raise NotApplicable("no output is a floating tensor")
    if not _wrote_to_parameters(function):
        function.shares_parameters = True
        return forward
    trial.note("forward writes to its parameters; checked from the state after one call")
    function.start_from_here()
    return function.forward(function.values)


def _in_float64(trial: Trial, base: Variant) -> Lifted:
    """Returns the function in float64, with any narrower tensor that forward makes upcast too."""
    function = _function_in(trial, torch.float64)
    narrowing = _FindNarrowingAndExits(torch.float64)
    try:
        forward = _first_pass(trial, function, base | under(lambda: narrowing))
    except CheckFailed:
        if not narrowing.is_compiled:
            raise
    function.variant = base
    if narrowing.is_compiled:  # That pass ran its Python, and the compiled code is what ships.
        forward = _first_pass(trial, function, base)
    function.steers_autograd = (
        narrowing.steers_autograd
        or narrowing.is_compiled
        or any(map(gradient_hooks, function.parameters.values()))
        or bool(custom_nodes(forward.results))
    )
    if narrowing.coarsest == torch.float64:
        return Lifted(function, forward)
    function.variant = base | under(Widen)
    if narrowing.leaves_torch:
        function.variant |= under(_float64_by_default)
    try:
        forward = function.forward(function.values)
        where = listed(narrowing.places, 3) or "its own tensors"
        trial.note(f"{dtype_name(narrowing.coarsest)} inside the module was lifted to float64, at {where}")
        if narrowing.is_compiled:
            trial.note("for that, its compiled functions ran as Python")
    except CheckFailed:
        function.variant = base
        forward = function.forward(function.values)
    return Lifted(function, forward)


def _in_dtype(trial: Trial, dtype: torch.dtype, variant: Variant) -> Lifted:
    function = _function_in(trial, dtype)
    return Lifted(function, _first_pass(trial, function, variant))


def _with_working_backward(lifted: Lifted) -> Lifted:
    """Runs a hand-written backward once, since a kernel may take a dtype in forward and not in backward."""
    function = lifted.function
    forward = lifted.forward
    if not has_handwritten_backward(forward.results):
        return lifted
    forward.pull([torch.ones_like(output) for output in forward.outputs])
    return lifted._replace(forward=function.forward(function.values))


def _narrow(trial: Trial, base: Variant, obstacle: str) -> Lifted:
    """Returns the function in the case's own dtype, or in float32 in place of a 16-bit one."""
    if is_half(trial.dtype):
        with contextlib.suppress(CheckFailed):
            return _with_working_backward(_in_dtype(trial, torch.float32, base))._replace(obstacle=obstacle)
    return _in_dtype(trial, trial.dtype, base)._replace(obstacle=obstacle)


def _base_of(trial: Trial, variant: Variant) -> Variant:
    return variant | Variant(masks_result=trial.variant.masks_result, order=int(trial.entry.differentiable))


def lifted(trial: Trial, variant: Variant = PLAIN) -> Lifted:
    """Returns the module as a function in float64, or else in the widest dtype that it runs in."""
    base = _base_of(trial, variant)
    if torch.float64 in trial.device.missing_dtypes:
        return _narrow(trial, base, f"{trial.device.name} has no float64")
    if is_double(trial.dtype) or not is_inexact(trial.dtype):
        return _in_float64(trial, base)
    try:
        return _with_working_backward(_in_float64(trial, base))
    except CheckFailed as failure:
        obstacle = f"it does not run in float64 ({failure.summary})"
    with contextlib.suppress(CheckFailed):  # It may close over narrow tensors, which no cast of the module reaches.
        return _with_working_backward(_in_dtype(trial, torch.float64, base | under(Widen)))
    return _narrow(trial, base, obstacle)


def saturation_residue(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> float:
    """Returns the size of a second derivative that a saturated backward's rounding can explain."""
    return tolerances.SATURATION_RESIDUE * largest_scale(outputs) / max(1.0, largest_scale(values))


def _transformable(lifted: Lifted) -> tuple[ModuleFunction, list[Tensor]]:
    """Returns the function and its outputs, or ends the case if torch.func cannot take it."""
    function = lifted.function
    forward = lifted.forward
    if not all(map(is_plain, function.inputs.values())):
        raise NotApplicable("an input is sparse or nested")
    for node in custom_nodes(forward.results):
        if function_of(node).__module__.startswith("torch._higher_order_ops"):
            raise Unsupported(f"{node_name(node)} runs only through dynamo, which gives up under a transform")
    if not any(output.numel() for output in forward.outputs):
        raise NotApplicable("the outputs are empty")
    return function, forward.outputs


Transform = Callable[[Trial, ModuleFunction, list[Tensor]], None]


def _holds_in_float32(trial: Trial, prove: Transform) -> bool:
    """Whether the check passes in float32, for a module with torch's own derivatives only."""
    with contextlib.suppress(CheckFailed, Inconclusive):
        single = _in_dtype(trial, torch.float32, _base_of(trial, under(math_attention)))
        if not has_handwritten_backward(single.forward.results):
            function, outputs = _transformable(single)
            del single  # Its graph is as large as the module.
            prove(trial, function, outputs)
            return True
    return False


def prove_transform(trial: Trial, prove: Transform) -> None:
    """Runs a check of forward mode or vmap. `prove` gets the function and its outputs.

    Both sides are exact, so a large module of torch's own operations needs float64 only to confirm a difference.
    """
    if not is_double(trial.dtype) and trial.is_large and _holds_in_float32(trial, prove):
        return trial.note("checked in float32, since it is large and all its derivatives are torch's own")
    return prove(trial, *_transformable(lifted(trial, under(math_attention))))
