"""Finds and describes what changed between two reports."""

from __future__ import annotations

from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report import text, wording
from gradspec._report.findings import findings_among
from gradspec._report.report import Report
from gradspec._report.results import Result, Status, is_partial_pass, split_warnings

_MOST_LISTED = 20
BROKE = "broke"
_NEW_WARNINGS = "newly warned"
_FIXED = "fixed"
_NO_LONGER_VERIFIED = "no longer verified"
_OTHER = "otherwise changed"
_NEW = "new"
_GONE = "gone"


def _works(result: Result) -> bool:
    """Return whether the check verified the whole module. It did so, too, if only a stale rule fails the case."""
    is_full_pass = result.status is Status.PASSED and not is_partial_pass(result)
    return is_full_pass or result.kind is Kind.UNEXPECTED_PASS


def _is_broken(result: Result | None) -> bool:
    return result is not None and not result.ok and not _works(result)


def _warnings_of(result: Result | None) -> set[tuple[Kind | None, tuple[str, ...] | str]]:
    """Return what identifies each warning of a case, whatever its numbers and its line."""
    if result is None or result.status is not Status.WARNING:
        return set()
    return {(single.kind, single.facts.tensors or wording.without_numbers(single)) for single in split_warnings(result)}


def _status_word(result: Result) -> str:
    return "partly checked" if is_partial_pass(result) else result.status.value


def _change(old: Result | None, new: Result) -> str | None:
    """Return the title under which the change of one case is listed, or None if nothing changed."""
    only_warned = old is not None and old.status is Status.WARNING
    if only_warned and new.status is Status.WARNING and _warnings_of(new) <= _warnings_of(old):
        return None  # Even if only one of the two runs was strict.
    # A warning that failed a strict run does not excuse what is found in its place.
    if _is_broken(new) and (only_warned or not _is_broken(old)):
        return BROKE
    if new.status is Status.WARNING and not _is_broken(old):
        return _NEW_WARNINGS
    if old is None:
        return _NEW
    if _works(new) and (_is_broken(old) or old.status in (Status.XFAILED, Status.WARNING)):
        return _FIXED
    if _status_word(old) == _status_word(new):
        return None
    if _works(old) and not _works(new):
        return _NO_LONGER_VERIFIED
    return _OTHER


def changes(old: Report, new: Report) -> dict[str, list[Result]]:
    """Return the new report's results that changed, and the old report's that are gone, by title."""
    unmatched = {result.id: result for result in old.results}
    titles = (BROKE, _NEW_WARNINGS, _FIXED, _NO_LONGER_VERIFIED, _OTHER, _NEW)
    by_title: dict[str, list[Result]] = {title: [] for title in titles}
    for result in new.results:
        if title := _change(unmatched.pop(result.id, None), result):
            by_title[title].append(result)
    return by_title | {_GONE: list(unmatched.values())}


def is_partial(old: Report, new: Report) -> bool:
    """Return whether a case may have broken that the new run never reached."""
    is_lone_shard = new.environment.get("shards") not in (None, old.environment.get("shards"))
    return not new.complete or not new.results or is_lone_shard


def _listing(title: str, results: list[Result], old_results: dict[str, Result]) -> list[str]:
    lines = ["", f"{title}:"]
    for result in results[:_MOST_LISTED]:
        now = _GONE if title == _GONE else _status_word(result)
        lines.append(f"  {one_line(result.id)}  {_status_word(old_results[result.id])} -> {now}")
    if len(results) > _MOST_LISTED:
        lines.append(f"  and {len(results) - _MOST_LISTED} more")
    return lines


def describe_changes(old: Report, new: Report, by_title: dict[str, list[Result]]) -> str:
    """Return the text of `gradspec diff` for the changes that `changes` found."""
    lines = []
    for key, value in new.environment.items():
        if old.environment.get(key) != value:
            lines.append(one_line(f"{key}: {old.environment.get(key)} -> {value}"))
    for finding in findings_among(by_title[BROKE], new.results):
        lines += ["", *(line.plain for line in text.finding_lines(finding))]
    if warnings := findings_among(by_title[_NEW_WARNINGS], new.results):
        lines += ["", f"{_NEW_WARNINGS}:"]
        lines += [f"  {wording.warning_line(warning.results, warning.only_in_samples)}" for warning in warnings]
    old_results = {result.id: result for result in old.results}
    for title in (_FIXED, _NO_LONGER_VERIFIED, _OTHER, _GONE):
        if by_title[title]:
            lines += _listing(title, by_title[title], old_results)
    summary = ", ".join(f"{len(results)} {title}" for title, results in by_title.items() if results) or "no change"
    if not old.complete or is_partial(old, new):
        summary += " (a report is incomplete)"
    return "\n".join([*lines, "", summary]).lstrip("\n")
