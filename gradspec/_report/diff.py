"""What changed between two reports."""

from __future__ import annotations

from collections.abc import Sized

import attrs

from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report import text, wording
from gradspec._report.report import Report
from gradspec._report.results import RED, Result, Status

_MOST_LISTED = 20


@attrs.frozen
class Changes:
    """`lost` passed before and proves nothing now. Pairs are (old, new)."""

    broke: list[Result]
    fixed: list[tuple[Result, Result]]
    lost: list[tuple[Result, Result]]
    other: list[tuple[Result, Result]]
    added: list[Result]
    removed: list[Result]


def _works(result: Result) -> bool:
    return result.status is Status.PASSED or result.kind is Kind.UNEXPECTED_PASS


def _is_broken(result: Result) -> bool:
    return result.status in RED and not _works(result)


def changes(old: Report, new: Report) -> Changes:
    before, after = ({result.id: result for result in report.results} for report in (old, new))
    found = Changes([], [], [], [], [], [result for key, result in before.items() if key not in after])
    for key, now in after.items():
        was = before.get(key)
        if _is_broken(now) and (was is None or not _is_broken(was)):
            found.broke.append(now)
        elif was is None:
            found.added.append(now)
        elif _works(now) and (_is_broken(was) or was.status is Status.XFAILED):
            found.fixed.append((was, now))
        elif was.status is not now.status:
            (found.lost if _works(was) and not _works(now) else found.other).append((was, now))
    return found


def _section(title: str, lines: list[str]) -> list[str]:
    rest = [f"  and {len(lines) - _MOST_LISTED} more"] if lines[_MOST_LISTED:] else []
    return ["", f"{title}:", *(f"  {line}" for line in lines[:_MOST_LISTED]), *rest] if lines else []


def describe_changes(old: Report, new: Report, found: Changes) -> str:
    lines = [
        one_line(f"{key}: {old.environment.get(key)} -> {value}")
        for key, value in new.environment.items()
        if old.environment.get(key) != value
    ]
    for alike in wording.by_cause(found.broke):
        lines += ["", *(line.plain for line in text.failure(alike))]
    for title, pairs in (("fixed", found.fixed), ("no longer proved", found.lost), ("otherwise changed", found.other)):
        lines += _section(title, [f"{one_line(now.id)}  {was.status} -> {now.status}" for was, now in pairs])
    lines += _section("only in the old report", [one_line(result.id) for result in found.removed])
    counts: dict[str, Sized] = {
        "broke": found.broke,
        "fixed": found.fixed,
        "no longer proved": found.lost,
        "otherwise changed": found.other,
    }
    counts |= {"new": found.added, "gone": found.removed}
    last = ", ".join(f"{len(listed)} {title}" for title, listed in counts.items() if listed) or "no change"
    partial = "" if old.complete and new.complete else " (a report is incomplete)"
    return "\n".join([*lines, "", last + partial]).lstrip("\n")
