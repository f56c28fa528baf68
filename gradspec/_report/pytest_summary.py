"""What gradspec adds to the end of pytest's output. pytest itself shows only passes, failures and skips."""

from __future__ import annotations

from gradspec._report import github, wording
from gradspec._report.report import Report
from gradspec._report.results import is_partial_pass


def summary_lines(report: Report) -> list[str]:
    """Return the lines for warnings and waivers. On GitHub Actions, add annotations and write the job summary."""
    lines = []
    for warning in report.warnings:
        lines.append(f"gradspec: warning: {wording.warning_line(warning.results, warning.only_in_samples)}")
    lines += [f"gradspec: {reason}" for reason in wording.reasons(filter(is_partial_pass, report.results))]
    if counts := wording.waiver_counts(report.results):
        lines.append(f"gradspec: waivers: {counts}")
    return [*map(github.inert, lines), *github.publish(report)]
