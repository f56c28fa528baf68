"""A report for the terminal: the matrix, failures by cause, and a summary."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from gradspec._core.faults import Kind
from gradspec._core.plain_text import one_line
from gradspec._report import wording
from gradspec._report.findings import findings_among
from gradspec._report.results import Result, Status, tally

_MARKS = {
    Status.PASSED: (".", "green"),
    Status.FAILED: ("F", "bold red"),
    Status.ERROR: ("E", "bold red"),
    Status.INCONCLUSIVE: ("?", "yellow"),
    Status.WARNING: ("w", "yellow"),
    Status.XFAILED: ("x", "cyan"),
    Status.UNSUPPORTED: ("u", "dim"),
    Status.SKIPPED: ("-", "dim"),
}
_QUIET = {Status.PASSED, Status.UNSUPPORTED, Status.SKIPPED}
_MOST_QUIET_ROWS = 30
_MOST_LISTED = 5
_MOST_REASONS = 12
#: For each group, its checks.
Columns = dict[str, list[str]]


def _columns(results: Sequence[Result]) -> Columns:
    """Without the checks that had nothing to do anywhere."""
    shown = [result for result in results if result.kind is not Kind.NOT_APPLICABLE] or results
    active = {result.check for result in shown}
    columns: Columns = {}
    for group, check in dict.fromkeys((result.group, result.check) for result in results if result.check in active):
        columns.setdefault(one_line(group or "checks"), []).append(check)
    return columns


def _row(name: str, statuses: dict[str, Status], columns: Columns) -> Text:
    line = Text(name)
    for group, checks in columns.items():
        line.append("  ")
        for check in checks:
            line.append(*_MARKS[statuses[check]] if check in statuses else (" ", ""))
        line.append(" " * (len(group) - len(checks)))
    line.rstrip()
    return line


def _matrix(results: Sequence[Result]) -> list[Text]:
    columns = _columns(results)
    shown = {check for checks in columns.values() for check in checks}
    cells: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        if result.check in shown:
            cells.setdefault(one_line(result.entry), {}).setdefault(result.check, []).append(result)
    rows = {entry: {check: next(iter(tally(found))) for check, found in row.items()} for entry, row in cells.items()}
    if len(rows) > _MOST_QUIET_ROWS:
        rows = {entry: row for entry, row in rows.items() if set(row.values()) - _QUIET}
    hidden = (
        [Text(f"{count} entries with nothing to report are not shown")] if (count := len(cells) - len(rows)) else []
    )
    if not rows:
        return hidden
    margin = max(map(len, rows))
    head = " " * margin + "".join(f"  {group:{len(checks)}}" for group, checks in columns.items())
    seen = {status for row in rows.values() for status in row.values()}
    legend = [f"{group}: {one_line(' '.join(checks))}" for group, checks in columns.items()]
    legend.append("   ".join(f"{mark} {status}" for status, (mark, _) in _MARKS.items() if status in seen))
    return [
        Text(head.rstrip(), "bold"),
        *(_row(entry.ljust(margin), row, columns) for entry, row in rows.items()),
        *hidden,
        Text(),
        *(Text(line, "dim") for line in legend),
    ]


def failure(alike: Sequence[Result], with_traceback: bool = False) -> list[Text]:
    first, *others = alike
    lines = [Text(wording.headline(first), _MARKS[first.status][1])]
    lines += [Text(f"  {line}") for line in wording.details(first, with_traceback)]
    if others:
        lines.append(Text(f"  the same in {len(others)} more:", "dim"))
        leading = {(each.entry, each.check): each for each in reversed(alike)}
        others.sort(key=lambda each: leading[each.entry, each.check] is not each)  # Show how far it reaches.
        named = [f"{one_line(each.check)}  {wording.subject(each)}" for each in others[:_MOST_LISTED]]
        lines += [Text(f"    {line}", "dim") for line in named + (["..."] if others[_MOST_LISTED:] else [])]
    return lines


def _reasons(results: Sequence[Result]) -> list[Text]:
    reasons = wording.reasons(results)
    if not reasons:
        return []
    rest = [f"and {len(reasons) - _MOST_REASONS} rarer reasons"] if reasons[_MOST_REASONS:] else []
    return [Text("not proved:", "bold"), *(Text(f"  {line}", "dim") for line in reasons[:_MOST_REASONS] + rest)]


def render(results: Sequence[Result], notes: Sequence[str], summary: Text, with_traceback: bool) -> Text:
    blocks = [_matrix(results), _reasons(results)]
    undecided = [result for result in results if result.kind is Kind.UNDECIDED and result.ok]
    for chosen in (undecided, [result for result in results if not result.ok]):
        blocks += [failure(finding.results, with_traceback) for finding in findings_among(chosen)]
    blocks.append([*(Text(one_line(note)) for note in notes), summary])
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)
