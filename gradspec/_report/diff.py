"""What changed between two reports."""

from __future__ import annotations

from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report import text
from gradspec._report.findings import findings_among
from gradspec._report.report import Report
from gradspec._report.results import Result, Status

_MOST_LISTED = 20
_TITLES = ("broke", "fixed", "no longer proved", "otherwise changed", "new", "gone")


def _works(result: Result) -> bool:
    return result.status is Status.PASSED or result.kind is Kind.UNEXPECTED_PASS


def _is_broken(result: Result | None) -> bool:
    return result is not None and not result.ok and not _works(result)


def _change(was: Result | None, now: Result) -> str | None:
    if _is_broken(now) and not _is_broken(was):
        return "broke"
    if was is None:
        return "new"
    if _works(now) and (_is_broken(was) or was.status is Status.XFAILED):
        return "fixed"
    if was.status is now.status:
        return None
    return "no longer proved" if _works(was) and not _works(now) else "otherwise changed"


def changes(old: Report, new: Report) -> dict[str, list[Result]]:
    """By title, the new results, and the old ones that are gone."""
    before = {result.id: result for result in old.results}
    found: dict[str, list[Result]] = {title: [] for title in _TITLES}
    for now in new.results:
        if title := _change(before.pop(now.id, None), now):
            found[title].append(now)
    return found | {"gone": list(before.values())}


def is_partial(old: Report, new: Report) -> bool:
    """Whether a case may have broken that the new run never came to."""
    is_lone_shard = new.environment.get("shards") not in (None, old.environment.get("shards"))
    return not new.complete or not new.results or is_lone_shard


def describe_changes(old: Report, new: Report, found: dict[str, list[Result]]) -> str:
    lines = [
        one_line(f"{key}: {old.environment.get(key)} -> {value}")
        for key, value in new.environment.items()
        if old.environment.get(key) != value
    ]
    for finding in findings_among(found["broke"]):
        lines += ["", *(line.plain for line in text.failure(finding.results))]
    before = {result.id: result.status for result in old.results}
    for title, results in found.items():
        if results and title not in ("broke", "new"):
            lines += ["", f"{title}:"]
            for each in results[:_MOST_LISTED]:
                lines.append(f"  {one_line(each.id)}  {before[each.id]} -> {title if title == 'gone' else each.status}")
            lines += [f"  and {len(results) - _MOST_LISTED} more"] if results[_MOST_LISTED:] else []
    last = ", ".join(f"{len(results)} {title}" for title, results in found.items() if results) or "no change"
    partial = "" if old.complete and not is_partial(old, new) else " (a report is incomplete)"
    return "\n".join([*lines, "", last + partial]).lstrip("\n")
