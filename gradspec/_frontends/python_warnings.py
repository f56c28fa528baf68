"""Shows a run's warnings as Python warnings, for front ends that print no report."""

from __future__ import annotations

import warnings

from gradspec._core.faults import Place
from gradspec._report import wording
from gradspec._report.findings import warning_findings
from gradspec._report.results import Result


def show_warnings(results: list[Result]) -> None:
    """Issue a UserWarning for each cause, at its line in the user's code. Only a strict run makes one fail."""
    for finding in warning_findings(results):
        place = finding.results[0].place or Place()
        line = wording.warning_line(finding.results, finding.only_in_samples)
        text = "gradspec: " + line.removeprefix(f"{wording.location(finding.results[0])}: ")
        try:
            warnings.warn_explicit(text, UserWarning, place.file, place.line or 0)
        except UserWarning:  # The filter "error" is in force, as in many test suites.
            warnings.showwarning(text, UserWarning, place.file, place.line or 0)
