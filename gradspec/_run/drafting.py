"""Drafts an expectations file that accepts the findings of a report, and nothing else."""

from __future__ import annotations

import re
from typing import Any

import tomli_w

from gradspec._core.dtypes import dtype_name
from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report.report import Report
from gradspec._report.results import RED, Result, Status
from gradspec._report.wording import NUMBER, first_line, short_first_line
from gradspec._run.expectations import FORMAT
from gradspec._spec.rules import ExpectedFailure, Rule, Skip

_UNREVIEWED = "not yet reviewed: "
_LONGEST_PATTERN = 200
_LONGEST_REASON = 200
#: The parts of a message that change with the seed, the machine or an edit: paths and numbers.
_VARYING = re.compile(rf"\S+\.py:\d+|(?<!\S)/\S+|{NUMBER.pattern}")
# The kind says all that can be said of these. Their messages hold sizes, limits and signals, which vary.
_KINDS_WITHOUT_DETAILS = (Kind.CRASH, Kind.TIMEOUT, Kind.OUT_OF_MEMORY)


def _pattern_for(result: Result) -> str:
    """Return a regular expression for the whole first line of the message, which holds for any seed."""
    pieces = _VARYING.sub("\0", first_line(result))[:_LONGEST_PATTERN].split("\0")
    pattern = "^" + ".*".join(map(re.escape, pieces))
    return re.sub(r"\\([ '\-])", r"\1", pattern)  # These need no escape, and the file is meant to be read.


def can_be_accepted(result: Result) -> bool:
    """Return whether a rule can accept the result. None helps with a stale rule, or with an unmet `require`."""
    return result.status in (*RED, Status.WARNING) and result.kind is not Kind.UNEXPECTED_PASS


def _expectation_for(result: Result) -> dict[str, Any]:
    """Return the keys of a rule that identify the result's failure."""
    facts = result.facts
    keys = {
        "status": "" if result.status is Status.FAILED else result.status.value,
        "kind": result.kind and result.kind.value,
        "tensors": facts.tensors,
        "exception": facts.exception,
        "raised_at": facts.raised_at,
    }
    # One check can find several violations that concern no tensor and raise nothing. Only the message tells them
    # apart. The same goes for all results in a report from before facts were stored.
    if not facts.tensors and not facts.exception and result.kind not in _KINDS_WITHOUT_DETAILS:
        keys["match"] = _pattern_for(result)
    return {key: value for key, value in keys.items() if value}


def _rule_for(result: Result) -> dict[str, Any]:
    """Return the keys of a rule for the result, except for the sample."""
    return {
        "action": "xfail",
        "entry": result.entry,
        "check": result.check,
        "device": result.device,
        "dtype": dtype_name(result.dtype),
        "mode": "train" if result.training else "eval",
        **_expectation_for(result),
    }


def draft(report: Report) -> str:
    """Return an expectations file with a strict expected failure for each failure, error and warning of a report."""
    shared_keys: dict[str, Any] = {"exact_case": True}
    if version := report.environment.get("torch"):
        shared_keys["torch"] = ".".join(str(version).split(".")[:2])
    blocks = [f"format = {FORMAT}\n"]
    for finding in report.findings + report.warnings:
        reason = _UNREVIEWED + one_line(short_first_line(finding.results[0]))[:_LONGEST_REASON]
        # Cases that differ only in their sample share a rule.
        samples_by_rule: dict[tuple[tuple[str, Any], ...], list[str]] = {}
        for result in filter(can_be_accepted, finding.results):
            samples_by_rule.setdefault(tuple(_rule_for(result).items()), []).append(result.sample)
        for keys, samples in samples_by_rule.items():
            rule = {**dict(keys), "sample": list(dict.fromkeys(samples)), **shared_keys, "reason": reason}
            blocks.append(f"[[rule]]\n{tomli_w.dumps(rule)}")
    return "\n".join(blocks).replace("\N{NO-BREAK SPACE}", r"\u00a0")  # A bare one would be read as a space.


def is_loose_draft(rule: Rule) -> bool:
    """Return whether an earlier release drafted the rule, as a skip or with only the start of a message to match.

    Such a rule can hide a new bug. It is known by its reason or, once that has been edited, by the keys that `draft`
    always wrote together.
    """
    has_drafted_keys = rule.exact_case and all((rule.entry, rule.checks, rule.sample, rule.dtype, rule.mode))
    is_unreviewed = rule.reason.startswith(_UNREVIEWED)
    if not rule.source or not (has_drafted_keys or is_unreviewed):
        return False
    if isinstance(rule, ExpectedFailure):
        has_facts = rule.kind or rule.tensors or rule.exception or rule.status
        return not has_facts and not rule.match.startswith("^")
    return isinstance(rule, Skip)
