"""Reports a failure whose cause is known, and is probably intended or not the module's."""

from __future__ import annotations

from gradspec._core.errors import CheckFailed
from gradspec._engine import Trial


def report_explained(trial: Trial, failure: CheckFailed, explanation: str, cause: str) -> None:
    """Raises the failure with its explanation or, for a lenient entry, records a warning and returns.

    A failure keeps its first line, which rules match. A warning starts with the explanation instead, because the
    terminal shows only that line.

    Args:
        trial: The case.
        failure: What the check found.
        explanation: Why it happens, in one line with no measured numbers.
        cause: Results with the same text here are one finding.
    """
    if not trial.entry.lenient:
        failure.details.append(explanation)
        failure.cause = cause
        raise failure
    warning = CheckFailed(
        explanation, failure.headline, kind=failure.kind, tensor=failure.tensor, suggestion=failure.suggestion
    )
    warning.tensors = failure.tensors
    warning.place = failure.place
    warning.cause = cause
    trial.warn(warning)
