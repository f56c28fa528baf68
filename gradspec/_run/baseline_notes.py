"""What a report says about the cases that `--against` could not compare."""

from __future__ import annotations

from collections.abc import Iterable

from gradspec._checks.stored.snapshot import ACCEPTED, NEW
from gradspec._core.errors import listed
from gradspec._report.results import Result, Status

_MOST_NAMED = 10


def baseline_notes(results: Iterable[Result]) -> list[str]:
    """Return a note on what is new, and one on the accepted changes. Their cases are skipped, and would go unseen."""
    subjects: dict[str, dict[str, None]] = {}
    for result in results:
        is_skipped = result.check == "snapshot" and result.status is Status.SKIPPED
        if is_skipped and result.message.startswith((NEW, ACCEPTED)):
            reason, _, subject = result.message.partition("\n")[0].partition(": ")
            subjects.setdefault(reason, {})[subject] = None
    return [f"not compared, as {reason}: {listed(names, _MOST_NAMED)}" for reason, names in subjects.items()]
