"""`grad` and `gradgrad`: backward against finite differences."""

from __future__ import annotations

import functools

from gradspec._checks.gradients.helpers import declared
from gradspec._checks.gradients.helpers.culprit import name_function_at_fault
from gradspec._checks.gradients.helpers.first_order import first_order
from gradspec._checks.gradients.helpers.second_order import SecondOrder
from gradspec._checks.registry import register_check
from gradspec._harness.trial import Trial

_register = functools.partial(
    register_check,
    group="gradients",
    dtypes="widest_of_each_kind",
    weights="both",
    locate=declared.leaves_submodules_checkable,
)


@_register("grad", diagnose=functools.partial(name_function_at_fault, first_order))
def check_grad(trial: Trial) -> None:
    first_order(trial)


@_register("gradgrad", claim="supports_gradgrad", diagnose=functools.partial(name_function_at_fault, SecondOrder()))
def check_gradgrad(trial: Trial) -> None:
    SecondOrder()(trial)
