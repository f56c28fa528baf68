"""The gradient engine and device parity, for plain functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradspec._backends.autograd import graph_leaves
from gradspec._backends.registry import known_devices, require_device, running_on, split_index
from gradspec._checks.device.parity import check_device_parity
from gradspec._checks.gradients.helpers.first_order import first_order
from gradspec._checks.gradients.helpers.lifting import lifted
from gradspec._checks.gradients.helpers.second_order import SecondOrder
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, as_call, call_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.function_module import FunctionModule
from gradspec._core.rng import generator
from gradspec._core.tolerances import Tolerance
from gradspec._harness.instances import instance_entry
from gradspec._harness.locate import instance_trial
from gradspec._harness.passes import prove
from gradspec._harness.trial import CaseContext, Trial
from gradspec._numerics import jacobians
from gradspec._numerics.function import DifferenceOptions
from gradspec._numerics.point import Point

Function = Callable[..., Any]


def function_trial(
    func: Function, call: FunctionInput, device: str | None = None, bounds: Tolerance | None = None, **options: Any
) -> Trial:
    if not callable(func):
        raise UsageError(f"func must be callable, not {func!r:.80}")
    module = func if isinstance(func, nn.Module) else FunctionModule(func)
    entry = instance_entry(module, call, **options)
    places = [tensor.device for tensor in call_tensors(call) if tensor.device.type in known_devices().keys() - {"cpu"}]
    name, index = split_index(device or next(iter(places), "cpu"))
    chosen = require_device(name)
    return instance_trial(entry, chosen, module.training, 0, CaseContext(tolerance=bounds)).on(chosen, index)


def _bounds(atol: float | None, rtol: float | None) -> Tolerance | None:
    if any(each is not None and not (isinstance(each, (int, float)) and each >= 0) for each in (atol, rtol)):
        raise UsageError(f"atol and rtol must be numbers, 0 or more, not {atol!r} and {rtol!r}")
    return None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)


def _differentiable_trial(func: Function, inputs: Any, eps: float | None = None, **options: Any) -> Trial:
    call = as_call(inputs)
    given = [tensor for tensor in call_tensors(call) if tensor.requires_grad]
    if not given:
        raise UsageError("no input requires grad, so there is no gradient to check")
    if eps is not None and not (isinstance(eps, (int, float)) and eps > 0):
        raise UsageError(f"eps must be a positive number, not {eps!r}")

    @functools.wraps(func, updated=())
    def guarded(*args: Any) -> Any:
        result = func(*args)
        # A function that reads the tensors from elsewhere never sees a step, and would pass whatever it does.
        if not checked:
            checked.append(True)
            leaves = set(map(id, graph_leaves(trees.tensors(result))))
            if leaves.intersection(map(id, given)):
                raise UsageError("func uses an input through a closure or an attribute; it must use its arguments")
        return result

    checked: list[bool] = []
    return function_trial(func if isinstance(func, nn.Module) else guarded, call, **options)


def _holds(trial: Trial, check: Callable[[Trial], None], raise_exception: bool) -> bool:
    try:
        # In this order, since inference_mode resets what a device may set.
        with torch.inference_mode(False), torch.enable_grad(), running_on(trial.device, trial.conditions.replica):
            prove(trial, check, "both")
    except (CheckFailed, NoVerdict) as slope_test:
        if raise_exception:
            if isinstance(slope_test, NoVerdict):
                raise CheckFailed(f"inconclusive: {slope_test}") from None
            raise
        return False
    return True


def gradcheck(
    func: Function,
    inputs: Any,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    *,
    nondet_tol: float = 0.0,
    exhaustive: bool = False,
) -> bool:
    """True if the gradients of `func(*inputs)` are proved right, for the inputs that require grad.

    Otherwise it raises AssertionError or returns False; also if the numerics cannot decide. The step and
    the tolerances are derived unless given. `exhaustive` also compares the full Jacobians.
    """
    trial = _differentiable_trial(
        func, inputs, eps, bounds=_bounds(atol, rtol), gradcheck_nondet_tol=nondet_tol, exhaustive=exhaustive
    )
    return _holds(trial, functools.partial(first_order, step=eps), raise_exception)


def gradgradcheck(
    func: Function,
    inputs: Any,
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    gen_non_contig_grad_outputs: bool = False,
    *,
    nondet_tol: float = 0.0,
    exhaustive: bool = False,
) -> bool:
    """As `gradcheck`, for the gradients of the gradients. `grad_outputs` has a tensor for each floating output."""
    trial = _differentiable_trial(
        func, inputs, eps, bounds=_bounds(atol, rtol), gradcheck_nondet_tol=nondet_tol, exhaustive=exhaustive
    )
    cotangents = (
        None
        if grad_outputs is None
        else [leaf.value for leaf in trees.tensor_leaves(grad_outputs) if is_inexact(leaf.value.dtype)]
    )
    check = SecondOrder(step=eps, cotangents=cotangents, gapped=gen_non_contig_grad_outputs or None)
    return _holds(trial, check, raise_exception)


def _jacobian(
    func: Function, inputs: Any, build: Callable[[Point], list[list[Tensor]]]
) -> tuple[tuple[Tensor, ...], ...]:
    trial = _differentiable_trial(func, inputs)
    with running_on(trial.device, trial.conditions.replica), torch.enable_grad():
        try:
            function, first, _ = lifted(trial)
        except NoVerdict as reason:
            raise UsageError(f"there is no Jacobian: {reason}") from None
        blocks = build(Point(function, function.values, DifferenceOptions(), generator("jacobian"), first))
    return tuple(tuple(row[: len(function.inputs)]) for row in blocks)


def numerical_jacobian(func: Function, inputs: Any) -> tuple[tuple[Tensor, ...], ...]:
    """By finite differences: `[output][input]` is a float64 matrix with a row for each output element.

    It covers floating outputs and the inputs that require grad. A complex element counts as two real ones.
    """
    return _jacobian(func, inputs, lambda point: jacobians.numerical(point)[0])


def analytical_jacobian(func: Function, inputs: Any) -> tuple[tuple[Tensor, ...], ...]:
    """By backward, in the form of `numerical_jacobian`."""
    return _jacobian(func, inputs, jacobians.analytical)


def assert_device_parity(
    func: Function,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device = "xla",
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Runs a function of tensors on the CPU and on `device`, and compares outputs and gradients."""
    trial = function_trial(func, as_call(args, kwargs), str(device), _bounds(atol, rtol), supports_compile=False)
    _holds(trial, check_device_parity, raise_exception=True)
