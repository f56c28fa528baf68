"""`grad` and `gradgrad`: backward against finite differences."""

from __future__ import annotations

import functools

import torch

from gradspec._backends.autograd import is_missing_derivative
from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.culprit import name_function_at_fault
from gradspec._checks.gradients.helpers.first_order import first_order
from gradspec._checks.gradients.helpers.second_order import SecondOrder
from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_backward
from gradspec._checks.shared.on_device import with_draws_of
from gradspec._checks.shared.torch_bugs import FIRST_ORDER_BUGS, SECOND_ORDER_BUGS, run_naming_torch_bugs
from gradspec._core.errors import CheckFailed, Unsupported, within
from gradspec._engine import Trial
from gradspec._engine.observation import GRADIENT, SECOND_ORDER
from gradspec._engine.proving import CheckFunction
from gradspec._engine.variants.variant import RECORDING, Variant

_register = functools.partial(
    register_check,
    group="gradients",
    dtypes="widest_of_each_kind",
    weights="both",
    lacks=lacks_backward,
    locate=declared.leaves_submodules_checkable,
)


def _prove_on_any_device(trial: Trial, prove_order: CheckFunction, order: int) -> None:
    """Runs the check. A device without float64 is compared with the CPU, once the CPU's gradient has passed."""
    if torch.float64 not in trial.device.missing_dtypes:
        return prove_order(trial)
    if trial.on_cpu.attempt() is None:
        return prove_order(trial)
    with within("on the CPU"):
        prove_order(trial.on_cpu)
    expected = trial.on_cpu.step(RECORDING, Variant(order=order))
    try:
        actual = with_draws_of(expected, trial.varied(Variant(order=order)))
    except CheckFailed as failure:
        if order == 2 and is_missing_derivative(failure.__cause__):
            raise Unsupported(f"there is no second derivative: {failure.__cause__}") from failure.__cause__
        raise
    trial.compare(actual, expected.only(GRADIENT, SECOND_ORDER), (trial.device.name, "cpu"))
    trial.note(f"{trial.device.name} has no float64; checked on the CPU, and compared with that")


@_register("grad", diagnose=functools.partial(name_function_at_fault, first_order))
def check_grad(trial: Trial) -> None:
    """Backward gives the derivative of forward, for every input and parameter.

    The truth is finite differences in float64, at the initial weights and at perturbed ones. Backward must also
    repeat, take any cotangent, and be right when only some tensors require grad. If a written-out stop-gradient or a
    straight-through estimator explains the whole difference, the message names its line. For a lenient entry that is a
    warning, unless it also keeps a parameter from training.

    Catches: a hand-written backward that averages the gradient of a bias over the batch, where it should sum.

    Message:

        d(output)/d(parameter 'weights.0') is wrong: worst at weights.0[2], backward 0.7641, finite differences 3.057 ±
        1e-09
        backward is 0.25 times the true gradient everywhere (a mean where a sum belongs?)

    Fix: Correct backward. Declare a gradient that is not the derivative on purpose with `custom_gradients`, and a
    backward that runs only once or overwrites its cotangent with `backward=Backward(...)`.
    """
    check = functools.partial(_prove_on_any_device, prove_order=first_order, order=1)
    run_naming_torch_bugs(trial, check, FIRST_ORDER_BUGS)


@_register("gradgrad", claim="supports_gradgrad", diagnose=functools.partial(name_function_at_fault, SecondOrder()))
def check_gradgrad(trial: Trial) -> None:
    """The derivative of backward is right, as gradient penalties and meta-learning need.

    Cotangents are tried contiguous and strided. It says nothing about first order, which is `grad`.

    Catches: a backward that uses a detached result of forward.

    Message:

        d(gradient of input 'x')/d(input 'x') is wrong: worst at x[1, 1], backward 0, finite differences -3.917 ± 7e-09
        backward gives no gradient (a .detach(), .data or no_grad on the way, or a None returned?)

    Fix: Write backward with differentiable operations on saved tensors. Otherwise mark it `once_differentiable`, which
    makes the case `unsupported`, or set `supports_gradgrad=False`.
    """
    check = functools.partial(_prove_on_any_device, prove_order=SecondOrder(), order=2)
    run_naming_torch_bugs(trial, check, SECOND_ORDER_BUGS)
