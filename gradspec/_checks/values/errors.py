"""`errors`: bad inputs raise what the entry declares."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import torch
from torch import nn

from gradspec._checks.registry import register_check
from gradspec._core.calls import invoke, sent_to
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, failure_from, summarize
from gradspec._engine import Trial
from gradspec._spec.samples import ErrorModuleInput, ModuleErrorEnum


def _require_error(declared: ErrorModuleInput, stage: str, action: Callable[[], object]) -> None:
    """Fails unless the action raises the declared exception, with a matching message."""
    wanted = declared.error_type.__name__
    try:
        action()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if not isinstance(error, declared.error_type):
            raise failure_from(error, f"{stage} must raise {wanted}, but raised") from error
        if not re.search(declared.error_regex, str(error)):
            raise CheckFailed(f"the message must match {declared.error_regex!r}, but is {summarize(error)}") from error
    else:
        raise CheckFailed(f"{stage} must raise {wanted}, but accepted the input")


def _is_raised_without_values(trial: Trial, declared: ErrorModuleInput) -> bool:
    """Whether the error also comes on the meta device. Then it is about shapes, and precedes any kernel."""
    try:
        invoke(trial.constructor.build(materialize=False).to("meta"), sent_to(torch.device("meta"), trial.call))
    except Exception as error:
        return isinstance(error, declared.error_type) and "meta" not in str(error).lower()
    return False


def _call(trial: Trial, module: nn.Module) -> None:
    invoke(module, sent_to(trial.case.place, trial.call))
    trial.device.sync()


@register_check("errors", group="values", devices="eager", dtypes="one", samples="errors")
def check_errors(trial: Trial) -> None:
    """Each bad input of `module_error_inputs_func` raises the declared exception and message.

    Catches: a layer that accepts an input of the wrong width.

    Message:

        forward must raise ValueError, but accepted the input

    Fix: Validate the input, or correct `error_on`, `error_type` or `error_regex`.
    """
    declared = trial.case.error
    if declared is None:
        raise NotApplicable("the entry declares no error inputs")
    if declared.error_on is ModuleErrorEnum.CONSTRUCTION_ERROR:
        _require_error(declared, "the constructor", trial.constructor.construct)
    elif trial.sample.forward_input is None:
        raise UsageError("a forward error needs a forward input")
    else:
        if trial.device.asserts_asynchronously and not _is_raised_without_values(trial, declared):
            raise NotApplicable(
                "the error depends on values, and a failed assertion in a kernel would spoil the process"
            )
        module = trial.move(trial.constructor.build(materialize=False))
        _require_error(declared, "forward", functools.partial(_call, trial, module))
    trial.proved()
