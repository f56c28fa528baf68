"""`errors`: bad inputs raise what the entry declares."""

from __future__ import annotations

import re
from collections.abc import Callable

from gradspec._checks.registry import register_check
from gradspec._core.calls import invoke
from gradspec._core.errors import CheckFailed, NotApplicable, UsageError, failure_from, summarize
from gradspec._harness.observer import sent_to
from gradspec._harness.trial import Trial
from gradspec._spec.samples import ErrorModuleInput, ModuleErrorEnum


def _require_error(declared: ErrorModuleInput, stage: str, action: Callable[[], object]) -> None:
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


@register_check("errors", group="values", devices="eager", dtypes="one", samples="errors")
def check_errors(trial: Trial) -> None:
    declared = trial.context.error
    if declared is None:
        raise NotApplicable("the entry declares no error inputs")
    if declared.error_on is ModuleErrorEnum.CONSTRUCTION_ERROR:
        _require_error(declared, "the constructor", trial.builder.construct)
    elif trial.sample.forward_input is None:
        raise UsageError("a forward error needs a forward input")
    else:
        module = trial.move(trial.builder.build(materialize=False))
        _require_error(declared, "forward", lambda: invoke(module, sent_to(trial.place, trial.call)))
    trial.proved()
