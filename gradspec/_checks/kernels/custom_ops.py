"""`custom_ops`: each operator outside aten against its own registration."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from gradspec._backends import dynamo
from gradspec._backends.operators import (
    OperatorCall,
    RecordCustomOperators,
    described_call,
    fake_mismatch,
    lacks_fake,
    needs_contiguous_inputs,
)
from gradspec._checks.registry import register_check
from gradspec._core.calls import copy_call, invoke, map_call
from gradspec._core.errors import CheckFailed, NotApplicable, listed, must_work, summarize, within
from gradspec._core.refusals import is_raised_aloud
from gradspec._core.tensors import is_plain, transposed, with_gaps
from gradspec._engine import Trial
from gradspec._engine.variants.variant import Layout, under

_OTHER_LAYOUTS = {"transposed": transposed, "strided": with_gaps}
_ABOUT_LAYOUT = re.compile(r"contiguous|stride|layout|align", re.IGNORECASE)
#: For each test of `torch.library.opcheck`, what its failure says about the operator.
_OBJECTIONS = {
    "test_schema": "does not keep to its schema",
    "test_faketensor": "disagrees with its fake",
    "test_autograd_registration": "is not registered with autograd",
}


def _failure(used: OperatorCall, objection: str, cause: BaseException | None = None) -> CheckFailed:
    """Return the failure of one call of an operator, with its arguments and the line that made the call."""
    failure = CheckFailed(f"operator {used.name} {objection}")
    failure.locate(operator=described_call(used.name, used.call), source=used.line)
    failure.__cause__ = cause
    return failure


def _require_registration(trial: Trial, used: OperatorCall) -> None:
    """Run the tests of `torch.library.opcheck` on one call."""
    tests = [name for name in _OBJECTIONS if used.is_grad_enabled or name != "test_autograd_registration"]
    with dynamo.quiet():
        outcomes = torch.library.opcheck(
            used.operator, used.call.args, used.call.kwargs, test_utils=tests, raise_exception=False
        )
    for test, outcome in outcomes.items():
        if not isinstance(outcome, BaseException):
            continue
        if test == "test_faketensor" and lacks_fake(outcome):
            trial.waive("operator_without_fake", f"operator {used.name} has no fake, so no compiler can trace it")
        else:
            raise _failure(used, f"{_OBJECTIONS[test]}: {summarize(outcome)}", outcome)


def _require_correct_call(trial: Trial, used: OperatorCall) -> None:
    """Require that one call works, passes `opcheck`, and gives the strides that its fake kernel predicts."""
    with torch.no_grad(), must_work(f"operator {used.name}"):
        real = invoke(used.operator, copy_call(used.call))
    _require_registration(trial, used)
    if mismatch := fake_mismatch(used.operator, used.call, real):
        raise _failure(used, f"disagrees with its fake: {mismatch}")


def _require_other_strides(trial: Trial, used: OperatorCall, name: str, layout: Layout) -> None:
    """Check the same call with its tensors in another memory layout, unless the operator rejects that layout."""

    def arranged(tensor: Tensor) -> Tensor:
        return layout(tensor.detach()).requires_grad_(tensor.requires_grad) if is_plain(tensor) else tensor

    used = used._replace(call=map_call(arranged, used.call))
    try:
        with torch.no_grad():
            invoke(used.operator, copy_call(used.call))
    except Exception as error:
        # An operator may reject a layout. Any other exception is raised again below, as a failure.
        if is_raised_aloud(error) or _ABOUT_LAYOUT.search(str(error)):
            trial.waive("layout_rejected", f"operator {used.name} refuses {name} arguments")
            return
    with within(f"with {name} arguments"):
        _require_correct_call(trial, used)


@register_check("custom_ops", group="kernels", devices="eager", dtypes="below_64_bits", weights="moved")
def check_custom_ops(trial: Trial) -> None:
    """Each operator outside aten that forward or backward calls keeps to its registration.

    With the real arguments and with other strides, it must write and alias only as its schema says, and its fake must
    give the kernel's shape, dtype and strides. Compilers rely on all of that.

    Catches: an operator that writes to an argument, and does not declare it.

    Message:

        operator manual::double does not keep to its schema: RuntimeError: Argument x is not defined as mutable but was
        mutated
        operator: manual::double(float32[4, 5])

    Fix: List the argument in `mutates_args`, return a copy, or correct the fake.
    """
    record = RecordCustomOperators()
    try:
        trial.step(under(lambda: record))
    except CheckFailed:
        for used in record.calls:  # An operator that breaks its registration may be why.
            _require_correct_call(trial, used)
        raise
    if not record.calls:
        raise NotApplicable("it calls no operator outside aten")
    for used in record.calls:
        _require_correct_call(trial, used)
        if not needs_contiguous_inputs(used.operator):
            for name, layout in _OTHER_LAYOUTS.items():
                _require_other_strides(trial, used, name, layout)
    trial.note(f"checked {listed(dict.fromkeys(used.name for used in record.calls))}")
    trial.proved()
