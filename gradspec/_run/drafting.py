"""Drafts an expectations file from the failures of a report."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tomli_w

from gradspec._core.dtypes import dtype_name
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report.results import Result, Status
from gradspec._run.expectations import FORMAT

_LONGEST_PATTERN = 120
_LONGEST_COMMENT = 200
_FIRST_NUMBER = re.compile(r"(?<= differs): |(?<= is wrong): |(?<![\w.'])-?\d|\[\d")


def _pattern_for(message: str) -> str:
    """A pattern for the failure's first words, which holds for any seed."""
    first = message.partition("\n")[0]
    stable = _FIRST_NUMBER.split(first)[0].rstrip(" :([")
    return re.sub(r"\\([ '\-])", r"\1", re.escape((stable or first)[:_LONGEST_PATTERN]))


def _rule_for(result: Result) -> dict[str, str] | None:
    """All but the samples."""
    selectors = {
        "entry": result.entry,
        "check": result.check,
        "device": result.device,
        "dtype": dtype_name(result.dtype),
        "mode": "train" if result.training else "eval",
    }
    if result.kind in (Kind.CRASH, Kind.TIMEOUT):
        return {"action": "skip", **selectors}
    if result.status is Status.FAILED and result.kind is not Kind.UNEXPECTED_PASS:
        return {"action": "xfail", **selectors, "match": _pattern_for(result.message)}
    return None


def draft(results: Sequence[Result], torch_version: str) -> str:
    """A strict expected failure for each failure, and a skip for each crash, with the reasons left empty."""
    by_rule: dict[tuple[tuple[str, str], ...], list[Result]] = {}
    for result in results:
        if rule := _rule_for(result):
            by_rule.setdefault(tuple(rule.items()), []).append(result)
    release = {"torch": ".".join(torch_version.split(".")[:2])} if torch_version else {}
    shared = {"exact_case": True, **release}
    blocks = [f"format = {FORMAT}\n"]
    for fields, alike in by_rule.items():
        table = {**dict(fields), "sample": [result.sample for result in alike], **shared, "reason": ""}
        seen = one_line(alike[0].message.partition("\n")[0])[:_LONGEST_COMMENT]
        blocks.append(f"# {seen}\n[[rule]]\n{tomli_w.dumps(table)}")
    return "\n".join(blocks).replace("\N{NO-BREAK SPACE}", r"\u00a0")  # A bare one would be read as a space.
