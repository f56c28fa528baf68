"""Renders a report as one self-contained HTML page. The data goes in as JSON, and the page sets it as text."""

from __future__ import annotations

import importlib.resources
import json
from collections.abc import Sequence
from typing import Any

import attrs

from gradspec._core.dtypes import dtype_name
from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.findings import failing_findings, warning_findings
from gradspec._report.results import Result, Status


def _row(result: Result) -> dict[str, Any]:
    """Return what the page shows of a result."""
    row: dict[str, Any] = {
        name: one_line(getattr(result, name)) for name in ("id", "entry", "check", "group", "device")
    }
    row["dtype"] = dtype_name(result.dtype)
    row["status"] = result.status.value
    row["subject"] = wording.subject(result)
    lines = wording.details(result)
    if result.status is not Status.PASSED:  # The message of a pass lists its waivers already.
        lines += [one_line(f"waived: {waiver.reason}") for waiver in result.waivers]
    row["text"] = "\n".join(lines).strip()
    if result.error_map:
        row["map"] = attrs.asdict(result.error_map)
    return row


def page(results: list[Result], environment: dict[str, Any], complete: bool, notes: Sequence[str]) -> str:
    data = {"results": list(map(_row, results)), "environment": environment, "complete": complete, "notes": notes}
    positions = {result.id: position for position, result in enumerate(results)}
    for name, findings in (("findings", failing_findings(results)), ("warnings", warning_findings(results))):
        data[name] = [[positions[result.id] for result in finding.results] for finding in findings]
        data[f"{name}_notes"] = ["\n".join(wording.samples_lines(finding.only_in_samples)) for finding in findings]
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    # Without any "<", users' text cannot end the script element that holds the data.
    return template.replace("{{data}}", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
