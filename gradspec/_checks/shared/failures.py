"""Makes a failure that concerns several tensors."""

from __future__ import annotations

from collections.abc import Sequence

from gradspec._core.errors import CheckFailed
from gradspec._core.faults import Kind


def failure_in(tensors: Sequence[str], summary: str, kind: Kind = Kind.BROKEN_CONTRACT) -> CheckFailed:
    """Returns a failure that lists all wrong tensors, so that a rule for it does not cover a further one."""
    failure = CheckFailed(summary, kind=kind, tensor=tensors[0])
    failure.tensors = tuple(tensors)
    return failure
