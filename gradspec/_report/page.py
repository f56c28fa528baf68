"""A report as one self-contained HTML page. The data goes in as JSON, and the page sets it as text."""

from __future__ import annotations

import importlib.resources
import json
from collections.abc import Sequence
from typing import Any

import attrs

from gradspec._core.dtypes import dtype_name
from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.findings import findings_among
from gradspec._report.results import Result


def _row(result: Result) -> dict[str, Any]:
    names = {name: one_line(getattr(result, name)) for name in ("id", "entry", "check", "group", "device")}
    fields = {"dtype": dtype_name(result.dtype), "status": result.status.value, "subject": wording.subject(result)}
    picture = {"map": attrs.asdict(result.error_map)} if result.error_map else {}
    return names | fields | picture | {"text": "\n".join(wording.details(result)).strip()}


def page(results: Sequence[Result], environment: dict[str, Any], complete: bool, notes: Sequence[str]) -> str:
    data = {"results": list(map(_row, results)), "environment": environment, "complete": complete, "notes": notes}
    positions = {result.id: at for at, result in enumerate(results)}
    findings = findings_among(result for result in results if not result.ok)
    data["findings"] = [[positions[result.id] for result in finding.results] for finding in findings]
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return template.replace("{{data}}", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
