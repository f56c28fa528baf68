"""Drafts an expectations file that accepts the findings of a report."""

from __future__ import annotations

import re

import tomli_w

from gradspec._core.dtypes import dtype_name
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report.report import Report
from gradspec._report.results import RED, Result, Status
from gradspec._run.expectations import FORMAT

_LONGEST_PATTERN = 120
_LONGEST_REASON = 200
_FIRST_NUMBER = re.compile(r"(?<= differs): |(?<= is wrong): |(?<![\w.'])-?\d|\[\d")


def _pattern_for(message: str) -> str:
    """A pattern for the failure's first words, which holds for any seed."""
    first = message.partition("\n")[0]
    stable = _FIRST_NUMBER.split(first)[0].rstrip(" :([")
    return re.sub(r"\\([ '\-])", r"\1", re.escape((stable or first)[:_LONGEST_PATTERN]))


def can_be_accepted(result: Result) -> bool:
    """No further rule helps with a rule that is out of date, or with a proof that is required."""
    return result.status in RED and result.kind is not Kind.UNEXPECTED_PASS


def _rule_for(result: Result) -> dict[str, str]:
    """All but the samples."""
    selectors = {
        "entry": result.entry,
        "check": result.check,
        "device": result.device,
        "dtype": dtype_name(result.dtype),
        "mode": "train" if result.training else "eval",
    }
    if result.status is Status.ERROR:
        return {"action": "skip", **selectors}
    return {"action": "xfail", **selectors, "match": _pattern_for(result.message)}


def draft(report: Report) -> str:
    """A strict expected failure for each failure, and a skip for each error. Their reason is their finding."""
    version = str(report.environment.get("torch") or "")
    release = {"torch": ".".join(version.split(".")[:2])} if version else {}
    blocks = [f"format = {FORMAT}\n"]
    for finding in report.findings:
        samples: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for result in filter(can_be_accepted, finding.results):
            samples.setdefault(tuple(_rule_for(result).items()), []).append(result.sample)
        seen = one_line(finding.results[0].message.partition("\n")[0])
        shared = {"exact_case": True, **release, "reason": f"not yet reviewed: {seen[:_LONGEST_REASON]}"}
        for fields, names in samples.items():
            blocks.append(f"[[rule]]\n{tomli_w.dumps({**dict(fields), 'sample': names, **shared})}")
    return "\n".join(blocks).replace("\N{NO-BREAK SPACE}", r"\u00a0")  # A bare one would be read as a space.
