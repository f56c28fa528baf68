"""The gradient engine and device parity, for plain functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.autograd.gradcheck import GradcheckError

from gradspec._checks.device.parity import check_device_parity
from gradspec._checks.gradients.helpers.first_order import first_order
from gradspec._checks.gradients.helpers.lifting import lifted
from gradspec._checks.gradients.helpers.second_order import SecondOrder
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, as_call
from gradspec._core.dtypes import is_inexact
from gradspec._core.errors import CheckFailed, NoVerdict, UsageError
from gradspec._core.rng import generator
from gradspec._core.tolerances import Tolerance
from gradspec._engine.proving import CheckFunction, prove
from gradspec._frontends.compat import gradcheck_options
from gradspec._frontends.function_trials import bounds_of, differentiable_trial, function_trial, running
from gradspec._modules.cloning import clone_module
from gradspec._numerics import jacobians
from gradspec._numerics.function import DifferenceOptions
from gradspec._numerics.point import Point
from gradspec._spec.declarations import Backward

Function = Callable[..., Any]


class GradientCheckFailed(CheckFailed, GradcheckError):
    """It is an AssertionError, and also the RuntimeError that torch's gradcheck raises."""


def _holds(check_all: Callable[[], None], raise_exception: bool) -> bool:
    """Run the checks, and return whether they pass or raise as torch's gradcheck does."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            check_all()
    except (CheckFailed, NoVerdict) as reason:
        if not raise_exception:
            return False
        if isinstance(reason, NoVerdict):
            raise GradientCheckFailed(f"inconclusive: {reason}") from None
        failure = GradientCheckFailed(reason.summary)
        vars(failure).update(vars(reason))
        raise failure from reason.__cause__
    return True


@attrs.frozen
class _GradientChecker:
    eps: float | None
    bounds: Tolerance | None
    nondet_tol: float
    exhaustive: bool
    backward: Backward = attrs.Factory(Backward)

    def __attrs_post_init__(self) -> None:
        if self.eps is not None and not (isinstance(self.eps, (int, float)) and self.eps > 0):
            raise UsageError(f"eps must be a positive number, not {self.eps!r}")

    def check(self, func: Function, inputs: Any, check: CheckFunction | None = None) -> None:
        options: dict[str, Any] = {
            "gradcheck_nondet_tol": self.nondet_tol,
            "exhaustive": self.exhaustive,
            "backward": self.backward,
        }
        with differentiable_trial(func, as_call(inputs), self.bounds, **options) as trial:
            prove(trial, check or functools.partial(first_order, step=self.eps), "both")


def _call_of(inputs: Any, masked: bool | None) -> FunctionInput:
    return gradcheck_options.with_all_elements_stored(as_call(inputs)) if masked is False else as_call(inputs)


def _unshared(func: Function) -> Function:
    """Return a copy of a module, so that calls do not change the user's own. A function is returned as it is."""
    return clone_module(func) if isinstance(func, nn.Module) else func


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
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Returns True if the gradients of `func(*inputs)` match finite differences, for the inputs that require grad.

    Otherwise it raises an exception that is an AssertionError and a RuntimeError, also if the numerics cannot decide.
    `func` may close over inputs, as over a module whose parameters are passed.

    Args:
        func: A function or a module.
        inputs: A tuple of arguments, or one.
        eps: The step; by default it is derived.
        atol: An absolute error to allow; by default it is derived.
        rtol: The same for a relative one.
        raise_exception: With False, it returns False in place of raising.
        nondet_tol: How far two backward passes may differ.
        exhaustive: Whether to compare the full Jacobians too, each entry at its own size.
        check_undefined_grad: Whether backward must take an undefined cotangent for zero.
        check_grad_dtypes: Changes nothing: the dtypes of gradients are always checked.
        check_batched_grad: Whether backward must work under vmap.
        check_batched_forward_grad: Whether forward mode must work under vmap.
        check_forward_ad: Whether to check forward mode too.
        check_backward_ad: Whether to check backward.
        fast_mode: Changes nothing: there is one method, and it is the fast one.
        masked: With False, the zeros that a sparse input leaves out are varied too.

    Examples:
        >>> gradcheck(torch.tanh, (torch.randn(3, requires_grad=True),), check_forward_ad=True)
        True
    """
    if not check_forward_ad and (check_batched_forward_grad or not check_backward_ad):
        raise UsageError("check_batched_forward_grad=True and check_backward_ad=False need check_forward_ad=True")
    declared = Backward(takes_undefined_cotangent=check_undefined_grad)
    checker = _GradientChecker(eps, bounds_of(atol, rtol), nondet_tol, exhaustive, declared)
    call = _call_of(inputs, masked)

    def check_all() -> None:
        if check_backward_ad:
            checker.check(func, call.args)
        if check_batched_grad:
            gradcheck_options.require_batched_gradients(_unshared(func), call)
        if check_forward_ad:
            gradcheck_options.require_forward_mode(_unshared(func), call, checker.check, check_batched_forward_grad)

    return _holds(check_all, raise_exception)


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
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Returns True if the second derivatives of `func(*inputs)` are right. It fails as `gradcheck` does.

    Args:
        func: A function or a module.
        inputs: A tuple of arguments, or one.
        grad_outputs: A cotangent for each floating output; by default they are random.
        eps: As for `gradcheck`.
        atol: As for `gradcheck`.
        rtol: As for `gradcheck`.
        raise_exception: As for `gradcheck`.
        gen_non_contig_grad_outputs: Whether the cotangents have gaps between their elements.
        nondet_tol: As for `gradcheck`.
        exhaustive: As for `gradcheck`.
        check_undefined_grad: As for `gradcheck`, at second order.
        check_grad_dtypes: As for `gradcheck`.
        check_batched_grad: As for `gradcheck`, at second order.
        check_fwd_over_rev: Whether to check forward mode over backward.
        check_rev_over_rev: Whether to check backward over backward.
        fast_mode: As for `gradcheck`.
        masked: As for `gradcheck`.

    Examples:
        >>> gradgradcheck(torch.tanh, (torch.randn(3, requires_grad=True),))
        True
    """
    if not check_fwd_over_rev and not check_rev_over_rev:
        raise UsageError("check_rev_over_rev=False needs check_fwd_over_rev=True")
    checker = _GradientChecker(eps, bounds_of(atol, rtol), nondet_tol, exhaustive)
    call = _call_of(inputs, masked)
    cotangents = None
    if grad_outputs is not None:
        cotangents = [tensor for tensor in trees.tensor_values(grad_outputs) if is_inexact(tensor.dtype)]

    def check_all() -> None:
        if check_rev_over_rev:
            checker.check(
                func,
                call.args,
                SecondOrder(step=eps, cotangents=cotangents, gapped=gen_non_contig_grad_outputs or None),
            )
        gradients, with_cotangents = gradcheck_options.gradient_function(_unshared(func), call, cotangents)
        if check_rev_over_rev and check_undefined_grad:
            gradcheck_options.require_undefined_gradients(gradients, with_cotangents)
        if check_batched_grad:
            gradcheck_options.require_batched_gradients(gradients, with_cotangents)
        if check_fwd_over_rev:
            gradcheck_options.require_forward_mode(gradients, with_cotangents, checker.check, is_batched=False)

    return _holds(check_all, raise_exception)


Jacobian = tuple[tuple[Tensor, ...], ...]


def _jacobian(
    func: Function,
    inputs: Any,
    build: Callable[[Point], list[list[Tensor]]],
    target: Any = None,
    eps: float | None = None,
) -> Jacobian:
    with differentiable_trial(func, as_call(inputs), target=trees.tensors(target)) as trial:
        try:
            function, first, _ = lifted(trial)
        except NoVerdict as reason:
            raise UsageError(f"there is no Jacobian: {reason}") from None
        blocks = build(Point(function, function.values, DifferenceOptions(eps), generator("jacobian"), first))
    return tuple(tuple(row[: len(function.inputs) or None]) for row in blocks)


def numerical_jacobian(func: Function, inputs: Any, target: Any = None, eps: float | None = None) -> Jacobian:
    """The Jacobian by finite differences: `[output][input]` is a float64 matrix with a row for each output element.

    It covers floating outputs. A complex element counts as two real ones. A Jacobian may have 4,000,000 entries, and
    20,000 rows or columns.

    Args:
        func: A function or a module.
        inputs: A tuple of arguments, or one.
        target: The tensors to vary, which `func` may close over; by default the inputs that require grad.
        eps: The step; by default it is derived.

    Examples:
        >>> ((matrix,),) = numerical_jacobian(lambda x: 2 * x, torch.ones(2, requires_grad=True))
        >>> matrix.round().tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    return _jacobian(func, inputs, lambda point: jacobians.numerical(point)[0], target, eps)


def analytical_jacobian(func: Function, inputs: Any) -> Jacobian:
    """The Jacobian by backward, in the form of `numerical_jacobian`.

    Args:
        func: A function or a module.
        inputs: A tuple of arguments, or one.

    Examples:
        >>> analytical_jacobian(torch.sum, torch.ones(2, requires_grad=True))[0][0].tolist()
        [[1.0, 1.0]]
    """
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
    """Runs a function of tensors on the CPU and on a device, and raises AssertionError unless the results agree.

    Args:
        func: A function or a module.
        args: A tuple of arguments, or one.
        kwargs: The keywords.
        device: The device, with or without an index.
        atol: An absolute error to allow; by default it is derived.
        rtol: The same for a relative one.

    Examples:
        >>> assert_device_parity(torch.tanh, torch.randn(3), device="xla")  # doctest: +SKIP
    """
    trial = function_trial(func, as_call(args, kwargs), str(device), bounds_of(atol, rtol), supports_compile=False)
    try:
        with running(trial):
            prove(trial, check_device_parity, "both")
    except NoVerdict as reason:
        raise CheckFailed(f"inconclusive: {reason}") from None
